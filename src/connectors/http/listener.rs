//! Ports that sources share, and keep through reloads.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use axum::extract::{Request, State};
use axum::http::{Method, StatusCode};
use axum::response::Response;
use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::jobs;
use super::receive::Door;
use super::server::{self, Refusal};
use crate::flow::Context;

#[derive(Default)]
pub struct Listeners(Mutex<HashMap<SocketAddr, Weak<Listener>>>);

/// Closes its port when the last source lets go of it.
pub struct Listener {
    pub address: SocketAddr,
    doors: Doors,
    _stop: DropGuard,
}

type Doors = Arc<Mutex<HashMap<String, Weak<Door>>>>;

impl Listeners {
    pub fn listen(&self, address: SocketAddr, context: &Context) -> Result<Arc<Listener>, String> {
        let mut listeners = self.0.lock();
        if let Some(listener) = listeners.get(&address).and_then(Weak::upgrade) {
            return Ok(listener);
        }
        let socket = server::bind(address)?;
        let (doors, stop) = (Doors::default(), CancellationToken::new());
        let bound = socket.local_addr().unwrap_or(address);
        let router = axum::Router::new().fallback(dispatch).with_state(Arc::clone(&doors));
        // A stop waits for it, so that a message that is safe also gets its answer.
        context.spawn_intake(server::serve(socket, router, stop.clone()));
        let listener = Arc::new(Listener { address: bound, doors, _stop: stop.drop_guard() });
        listeners.insert(address, Arc::downgrade(&listener));
        Ok(listener)
    }
}

impl Listener {
    /// A changed source gets the door of the one that it replaces, with the requests waiting there.
    pub fn door(&self, path: &str) -> Arc<Door> {
        let mut doors = self.doors.lock();
        doors.retain(|_, door| door.strong_count() > 0);
        let door = doors.get(path).and_then(Weak::upgrade).unwrap_or_default();
        doors.insert(path.to_owned(), Arc::downgrade(&door));
        door
    }
}

/// `/a/` and `/a` are one path.
pub fn normalize(path: &str) -> String {
    format!("/{}", percent_encoding::percent_decode_str(path).decode_utf8_lossy().trim_matches('/'))
}

async fn dispatch(State(doors): State<Doors>, request: Request) -> Result<Response, Refusal> {
    let path = normalize(request.uri().path());
    let door = doors.lock().get(&path).and_then(Weak::upgrade);
    if let Some(job) =
        path.strip_prefix("/jobs/").filter(|_| door.is_none() && request.method() == Method::GET)
    {
        let keepers: Vec<_> = doors
            .lock()
            .values()
            .filter_map(|door| door.upgrade()?.keeper.load_full())
            .filter(|keeper| keeper.plan.takes_jobs)
            .collect();
        return jobs::answer(&keepers, job, &request.into_parts().0).await;
    }
    door.ok_or_else(|| Refusal::new(StatusCode::NOT_FOUND, "no source has this path"))?
        .receive(request)
        .await
}
