//! An HTTP service for sinks to deliver to.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::eventually;

#[derive(Clone, Debug)]
pub struct Received {
    pub method: String,
    pub uri: String,
    pub headers: HeaderMap,
    pub raw: bytes::Bytes,
    /// Null if it is not JSON.
    pub body: Value,
    pub time: Instant,
    /// What it was answered.
    pub status: u16,
}

pub struct Reply(Response);

impl From<u16> for Reply {
    fn from(status: u16) -> Self {
        Self(StatusCode::from_u16(status).unwrap().into_response())
    }
}

impl From<Value> for Reply {
    fn from(body: Value) -> Self {
        Self(axum::Json(body).into_response())
    }
}

impl Reply {
    pub fn text(body: &'static str) -> Self {
        Self(body.into_response())
    }

    /// A body that starts, and then fails.
    pub fn broken_off() -> Self {
        let parts = [Ok("the start"), Err(std::io::Error::other("cut"))];
        let slowly =
            futures_util::StreamExt::then(futures_util::stream::iter(parts), async |part| {
                tokio::task::yield_now().await;
                part
            });
        Self(axum::body::Body::from_stream(slowly).into_response())
    }

    pub fn status(mut self, status: u16) -> Self {
        *self.0.status_mut() = StatusCode::from_u16(status).unwrap();
        self
    }

    pub fn header(mut self, name: &'static str, value: &str) -> Self {
        self.0.headers_mut().insert(name, value.parse().unwrap());
        self
    }
}

type Handler = Box<dyn FnMut(&Received) -> Reply + Send>;

struct Shared {
    handler: Mutex<Handler>,
    received: Mutex<Vec<Received>>,
    /// Each answer takes one.
    answers: Semaphore,
}

pub struct Service {
    address: SocketAddr,
    shared: Arc<Shared>,
    server: Option<(CancellationToken, tokio::task::JoinHandle<()>)>,
    /// Keeps the port ours while the service is down. It does not listen, so connections are refused.
    _reservation: tokio::net::TcpSocket,
}

impl Service {
    pub fn ok() -> Self {
        Self::answering(|_| 200)
    }

    pub fn answering<R: Into<Reply>>(
        mut handler: impl FnMut(&Received) -> R + Send + 'static,
    ) -> Self {
        let handler =
            Mutex::new(Box::new(move |request: &Received| handler(request).into()) as Handler);
        let shared = Arc::new(Shared {
            handler,
            received: Mutex::default(),
            answers: Semaphore::new(Semaphore::MAX_PERMITS),
        });
        let reservation = socket(([127, 0, 0, 1], 0).into());
        let mut service = Self {
            address: reservation.local_addr().unwrap(),
            shared,
            server: None,
            _reservation: reservation,
        };
        service.come_up();
        service
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn come_up(&mut self) {
        let (shared, stop) = (Arc::clone(&self.shared), CancellationToken::new());
        let router = axum::Router::new()
            .fallback(async move |request: Request| shared.answer(request).await);
        let listener = socket(self.address).listen(1024).unwrap();
        let serving =
            axum::serve(listener, router).with_graceful_shutdown(stop.clone().cancelled_owned());
        self.server = Some((stop, tokio::spawn(async { serving.await.unwrap() })));
    }

    /// Answers the requests in flight, then refuses connections.
    pub async fn go_down(&mut self) {
        let (stop, server) = self.server.take().unwrap();
        stop.cancel();
        self.unstall();
        server.await.unwrap();
    }

    /// From now on requests are recorded, but answered only as [`Self::allow`] says.
    pub fn stall(&self) {
        self.shared.answers.forget_permits(usize::MAX);
    }

    pub fn allow(&self, answers: usize) {
        self.shared.answers.add_permits(answers);
    }

    pub fn unstall(&self) {
        self.stall();
        self.allow(Semaphore::MAX_PERMITS / 2);
    }

    pub fn count(&self) -> usize {
        self.shared.received.lock().len()
    }

    pub fn received(&self) -> Vec<Received> {
        self.shared.received.lock().clone()
    }

    /// The bodies of the requests that were answered with 200.
    pub fn accepted(&self) -> Vec<Value> {
        self.shared
            .received
            .lock()
            .iter()
            .filter(|request| request.status == 200)
            .map(|request| request.body.clone())
            .collect()
    }

    pub async fn has_received(&self, count: usize) -> Vec<Received> {
        eventually(&format!("the service has {count} requests"), async || {
            (self.count() >= count).then(|| self.received())
        })
        .await
    }

    pub async fn has_accepted(&self, count: usize) -> Vec<Value> {
        let enough = || {
            self.shared.received.lock().iter().filter(|request| request.status == 200).count()
                >= count
        };
        eventually(&format!("the service has accepted {count}"), async || {
            enough().then(|| self.accepted())
        })
        .await
    }
}

fn socket(address: SocketAddr) -> tokio::net::TcpSocket {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.set_reuseport(true).unwrap();
    socket.bind(address).unwrap();
    socket
}

impl Shared {
    async fn answer(&self, request: Request) -> Response {
        let (head, body) = request.into_parts();
        let Ok(raw) = axum::body::to_bytes(body, usize::MAX).await else {
            return StatusCode::BAD_REQUEST.into_response();
        };
        let (raw, body) =
            (bytes::Bytes::copy_from_slice(&raw), serde_json::from_slice(&raw).unwrap_or_default());
        let (method, uri) = (head.method.to_string(), head.uri.to_string());
        let mut received = Received {
            method,
            uri,
            headers: head.headers,
            raw,
            body,
            time: Instant::now(),
            status: 0,
        };
        let Reply(response) = self.handler.lock()(&received);
        received.status = response.status().as_u16();
        self.received.lock().push(received);
        self.answers.acquire().await.unwrap().forget();
        response
    }
}
