//! The servers of `tests/services`, and independent clients for them.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::{eventually, unique};

/// Tests that restart or block a server wait until they have them all to themselves.
static SERVERS: RwLock<()> = RwLock::const_new(());

pub async fn share_servers() -> RwLockReadGuard<'static, ()> {
    SERVERS.read().await
}

pub async fn own_servers() -> RwLockWriteGuard<'static, ()> {
    SERVERS.write().await
}

pub fn variable(name: &str) -> String {
    std::env::var(name)
        .unwrap_or_else(|_| panic!("{name} is not set: run `eval \"$(tests/services up)\"`"))
}

fn services_command(arguments: &[&str]) -> Command {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/services"));
    command.args(arguments).kill_on_drop(true);
    command
}

pub async fn services(arguments: &[&str]) -> String {
    let output = services_command(arguments).output().await.unwrap();
    assert!(
        output.status.success(),
        "tests/services {arguments:?}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

/// `tls:` options with the servers' authority and a client certificate.
pub async fn mutual_tls() -> String {
    let folder = services(&["get", "tls"]).await;
    format!("{{ ca: {folder}/ca.pem, cert: {folder}/client.pem, key: {folder}/client.key }}")
}

/// The URL of a new, empty schema, for `--store`.
pub async fn new_store() -> String {
    let schema = unique("store").replace('-', "_");
    services(&["tool", "postgres", &format!("CREATE SCHEMA {schema}")]).await;
    format!("{}?options=-csearch_path%3D{schema}", variable("POSTGRES_URL"))
}

pub struct Peer {
    child: Child,
    replies: Lines<BufReader<ChildStdout>>,
}

impl Peer {
    pub fn start(arguments: &[&str]) -> Self {
        let mut child = services_command(arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        Self { replies: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    pub async fn ask(&mut self, action: &str, name: &str, mut request: Value) -> Value {
        (request["do"], request["name"]) = (action.into(), name.into());
        self.child
            .stdin
            .as_mut()
            .unwrap()
            .write_all(format!("{request}\n").as_bytes())
            .await
            .unwrap();
        serde_json::from_str(&self.replies.next_line().await.unwrap().expect("the peer is alive"))
            .unwrap()
    }
}

/// Apache's Java client.
pub struct Kafka(Peer);

impl Kafka {
    pub fn new() -> Self {
        Self(Peer::start(&["tool", "kafka", &variable("KAFKA_BROKERS")]))
    }

    pub async fn topic(&mut self, partitions: usize) -> String {
        self.topic_with(json!({ "partitions": partitions })).await
    }

    pub async fn topic_with(&mut self, options: Value) -> String {
        let name = unique("topic");
        self.0.ask("create", &name, options).await;
        name
    }

    /// From one partition to two.
    pub async fn grow(&mut self, topic: &str) {
        self.0.ask("grow", topic, json!({})).await;
    }

    /// A body's `key` field becomes the record's key.
    pub async fn send(&mut self, topic: &str, bodies: impl IntoIterator<Item = Value>) {
        let records: Vec<_> = bodies
            .into_iter()
            .map(|body| json!({ "key": body["key"], "value": body.to_string() }))
            .collect();
        self.produce(topic, json!({ "records": records })).await;
    }

    pub async fn produce(&mut self, topic: &str, request: Value) {
        self.0.ask("produce", topic, request).await;
    }

    /// Waits until the topic has at least `count` records.
    pub async fn read(&mut self, topic: &str, count: usize) -> Vec<Value> {
        let read = async || {
            self.0
                .ask("read", topic, json!({}))
                .await
                .as_array()
                .cloned()
                .filter(|all| all.len() >= count)
        };
        eventually(&format!("{topic} has {count} records"), read).await
    }

    pub async fn group(&mut self, group: &str) -> Value {
        self.0.ask("group", group, json!({})).await
    }

    pub async fn committed(&mut self, group: &str) -> u64 {
        self.group(group).await["offsets"]
            .as_object()
            .unwrap()
            .values()
            .map(|offset| offset.as_u64().unwrap())
            .sum()
    }

    /// Waits until the group has `count` members and each has partitions.
    pub async fn members(&mut self, group: &str, count: usize) -> Value {
        let is_settled = |members: &Value| {
            members
                .as_object()
                .is_some_and(|all| all.len() == count && all.values().all(|n| n != 0))
        };
        eventually(&format!("{group} has {count} members"), async || {
            Some(self.group(group).await["members"].take()).filter(is_settled)
        })
        .await
    }
}

/// The pika client.
pub struct Rabbit(Peer);

impl Rabbit {
    pub fn new() -> Self {
        Self(Peer::start(&["tool", "rabbitmq", "peer", &variable("AMQP_URL")]))
    }

    pub async fn queue(&mut self, arguments: Value) -> String {
        let name = unique("queue");
        self.0.ask("declare", &name, json!({ "arguments": arguments })).await;
        name
    }

    pub async fn send(&mut self, queue: &str, bodies: impl IntoIterator<Item = Value>) {
        self.send_with(queue, bodies, json!({})).await;
    }

    pub async fn send_with(
        &mut self,
        queue: &str,
        bodies: impl IntoIterator<Item = Value>,
        properties: Value,
    ) {
        let bodies: Vec<_> = bodies.into_iter().map(|body| body.to_string()).collect();
        self.0.ask("publish", queue, json!({ "bodies": bodies, "properties": properties })).await;
    }

    /// `messages` and `consumers`, or null if there is no such queue.
    pub async fn depth(&mut self, queue: &str) -> Value {
        self.0.ask("depth", queue, json!({})).await
    }

    /// Takes all that the queue holds, once that is at least `count`.
    pub async fn drain(&mut self, queue: &str, count: u64) -> Vec<Value> {
        super::until(&format!("{queue} has {count} messages"), async || {
            self.depth(queue).await["messages"].as_u64() >= Some(count)
        })
        .await;
        self.0.ask("drain", queue, json!({})).await.as_array().unwrap().clone()
    }
}

/// The JSON in this field of each record.
pub fn bodies(records: &[Value], field: &str) -> Vec<Value> {
    records
        .iter()
        .map(|record| serde_json::from_str(record[field].as_str().unwrap()).unwrap())
        .collect()
}

pub fn numbered(ids: std::ops::Range<u64>) -> impl Iterator<Item = Value> {
    ids.map(|id| json!({ "id": id }))
}
