//! Apache's Java client, on the broker at `PULSAR_URL`.

use serde_json::{Value, json};

use super::brokers::{Peer, variable};
use super::{eventually, unique, until};

pub struct Pulsar(Peer);

impl Pulsar {
    pub fn new() -> Self {
        let url = variable("PULSAR_URL");
        let usual =
            || format!("http://{}:8080", reqwest::Url::parse(&url).unwrap().host_str().unwrap());
        let admin = std::env::var("PULSAR_ADMIN_URL").unwrap_or_else(|_| usual());
        Self(Peer::start(&["tool", "pulsar", &url, &admin]))
    }

    /// With no partitions, it is not a partitioned topic.
    pub async fn topic(&mut self, partitions: usize) -> String {
        let name = format!("public/default/{}", unique("topic"));
        self.0.ask("create", &name, json!({ "partitions": partitions })).await;
        name
    }

    /// One to an entry. A body's `key` field becomes the message's key.
    pub async fn send(&mut self, topic: &str, bodies: impl IntoIterator<Item = Value>) {
        self.send_with(topic, bodies, json!({})).await;
    }

    /// `options` are `batch`, `chunk` and `compression`.
    pub async fn send_with(
        &mut self,
        topic: &str,
        bodies: impl IntoIterator<Item = Value>,
        mut options: Value,
    ) {
        let message = |body: Value| json!({ "key": body["key"], "value": body.to_string() });
        options["messages"] = bodies.into_iter().map(message).collect();
        self.produce(topic, options).await;
    }

    pub async fn produce(&mut self, topic: &str, request: Value) {
        self.0.ask("produce", topic, request).await;
    }

    /// Makes the broker drop the topic's producers and consumers, as when it moves to another.
    pub async fn unload(&mut self, topic: &str) {
        self.0.ask("unload", topic, json!({})).await;
    }

    /// The next `count` or more.
    pub async fn take(&mut self, topic: &str, count: usize) -> Vec<Value> {
        let mut taken = Vec::new();
        eventually(&format!("{topic} has given {count} messages"), async || {
            taken.extend(self.0.ask("take", topic, json!({})).await.as_array().unwrap().clone());
            (taken.len() >= count).then(|| taken.clone())
        })
        .await
    }

    /// `backlog`, `consumers`, and the topic's `stored` bytes.
    pub async fn subscription(&mut self, topic: &str, name: &str) -> Value {
        self.0.ask("subscription", topic, json!({ "subscription": name })).await
    }

    pub async fn shows(&mut self, topic: &str, subscription: &str, field: &str, value: u64) {
        let is_so = async || self.subscription(topic, subscription).await[field] == value;
        until(&format!("{subscription} has {field} {value}"), is_so).await;
    }
}
