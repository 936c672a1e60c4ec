//! What the tests share.

pub mod brokers;
pub mod jobs;
pub mod process;
mod proxy;
mod pubsub;
mod pulsar;
mod service;

use std::time::{Duration, Instant};

pub use process::{Humpyard, Project};
pub use proxy::Proxy;
pub use pubsub::PubSub;
pub use pulsar::Pulsar;
use serde_json::Value;
pub use service::{Reply, Service};

/// Generous, since tests share two cores with brokers. Nothing waits this long when all is well.
const PATIENCE: Duration = Duration::from_secs(150);

/// Polls until `probe` gives something.
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let (began, mut rest) = (Instant::now(), Duration::from_millis(5));
    loop {
        if let Some(found) = probe().await {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(rest).await;
        rest = (rest * 2).min(Duration::from_millis(100));
    }
}

pub async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    eventually(what, async || condition().await.then_some(())).await;
}

/// A name that no other test or run has.
pub fn unique(prefix: &str) -> String {
    format!("{prefix}-{:08x}", fastrand::u32(..))
}

pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}")))
        .collect()
}

pub fn numbered_lines(ids: std::ops::Range<u64>) -> String {
    ids.map(|id| format!("{{\"id\":{id}}}\n")).collect()
}

pub fn sorted_ids<'a>(bodies: impl IntoIterator<Item = &'a Value>) -> Vec<u64> {
    let mut ids: Vec<_> = bodies.into_iter().map(|body| body["id"].as_u64().unwrap()).collect();
    ids.sort_unstable();
    ids
}

pub fn client() -> reqwest::Client {
    _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap()
}

/// One request for each id, and each must be accepted before the next is sent.
pub async fn post_numbered(url: &str, ids: std::ops::Range<u64>) {
    let http = client();
    for id in ids {
        let reply = http.post(url).json(&serde_json::json!({ "id": id })).send().await.unwrap();
        assert_eq!(reply.status(), 200);
    }
}
