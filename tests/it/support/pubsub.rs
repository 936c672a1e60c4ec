//! Google's Python client.

use serde_json::{Value, json};

use super::brokers::Peer;
use super::{eventually, unique};

pub struct PubSub(Peer);

impl PubSub {
    pub fn new() -> Self {
        Self(Peer::start(&["tool", "pubsub"]))
    }

    /// The name of a new topic of the project `test`, and of a subscription to it.
    pub async fn topic(&mut self, ordered: bool) -> String {
        let name = unique("topic");
        self.0.ask("create", &name, json!({ "ordered": ordered })).await;
        name
    }

    pub async fn send(&mut self, topic: &str, bodies: impl IntoIterator<Item = Value>) {
        self.publish(
            topic,
            bodies.into_iter().map(|body| json!({ "data": body.to_string() })).collect(),
        )
        .await;
    }

    pub async fn publish(&mut self, topic: &str, messages: Value) {
        self.0.ask("publish", topic, json!({ "messages": messages })).await;
    }

    /// What is to be had now.
    pub async fn pull(&mut self, subscription: &str, acknowledge: bool) -> Vec<Value> {
        self.0
            .ask("take", subscription, json!({ "acknowledge": acknowledge }))
            .await
            .as_array()
            .unwrap()
            .clone()
    }

    pub async fn take(&mut self, subscription: &str, count: usize) -> Vec<Value> {
        let mut taken = Vec::new();
        eventually(&format!("{subscription} has given {count} messages"), async || {
            taken.extend(self.pull(subscription, true).await);
            (taken.len() >= count).then(|| taken.clone())
        })
        .await
    }
}
