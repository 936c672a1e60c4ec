//! The admin address: health checks, metrics, the dashboard and a JSON API. The command line and the
//! dashboard are clients of that.

mod api;
mod dashboard;
mod guard;
mod history;
mod metrics;
mod overview;
pub mod stored;
pub mod tap;
mod walk;

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use axum::Router;
use axum::extract::State;
use axum::routing::get;
use tokio_util::sync::{CancellationToken, DropGuard};

pub use api::{Listing, Target};

use crate::connectors::http::server::{self, Refusal};
use crate::flow::Phase;
use crate::runtime::Runtime;
use crate::secret::Secret;

/// Serves until it is dropped.
pub struct Admin {
    shared: Arc<Shared>,
    _stop: DropGuard,
}

struct Shared {
    token: Option<Secret>,
    is_loopback: bool,
    /// Empty while the store opens and the pipelines load.
    runtime: OnceLock<Arc<Runtime>>,
    history: history::History,
}

impl Shared {
    fn runtime(&self) -> Result<&Arc<Runtime>, Refusal> {
        self.runtime.get().ok_or_else(|| Refusal::busy("starting"))
    }
}

impl Admin {
    pub fn start(address: SocketAddr, token: Option<Secret>) -> Result<Self, String> {
        let listener = server::bind(address)?;
        tracing::info!(
            url = format!("http://{}", listener.local_addr().unwrap_or(address)),
            "admin listening"
        );
        let shared = Arc::new(Shared {
            token,
            is_loopback: address.ip().is_loopback(),
            runtime: OnceLock::new(),
            history: history::History::default(),
        });
        let router = Router::new()
            .nest("/api", api::routes())
            .route("/metrics", get(metrics::scrape))
            .layer(axum::middleware::from_fn_with_state(Arc::clone(&shared), guard::token))
            .merge(dashboard::routes())
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(ready))
            .layer(axum::middleware::from_fn_with_state(
                Arc::clone(&shared),
                guard::host_and_origin,
            ))
            .with_state(Arc::clone(&shared));
        let stop = CancellationToken::new();
        tokio::spawn(server::serve(listener, router, stop.clone()));
        Ok(Self { shared, _stop: stop.drop_guard() })
    }

    pub fn ready(&self, runtime: &Arc<Runtime>) {
        _ = self.shared.runtime.set(Arc::clone(runtime));
        let (shared, runtime) = (Arc::clone(&self.shared), Arc::clone(runtime));
        tokio::spawn(async move { shared.history.keep(&runtime).await });
    }
}

async fn ready(State(shared): State<Arc<Shared>>) -> Result<&'static str, Refusal> {
    let phase = shared.runtime()?.context.signals.borrow().phase;
    if phase == Phase::Running { Ok("ready\n") } else { Err(Refusal::busy("stopping")) }
}
