//! The least that each path can do on the libraries that humpyard uses, with the same syncs and
//! confirmations, and with no errors, retries or options. They run as this program's own child.

pub mod brokers;
mod file;
pub mod pubsub;
pub mod pulsar;
pub mod store;

pub const COMMAND: &str = "bare";

/// What every contender must make of a message.
pub fn made_of(work: &str, message: &str) -> Option<Vec<u8>> {
    let mut made = Vec::new();
    file::apply(work, message.as_bytes(), &mut made).then_some(made)
}

pub async fn run(arguments: &[&str]) {
    match *arguments {
        ["file", "csv"] => file::convert_table(),
        ["file", work] => file::copy(work),
        ["kafka-kafka", from, to] => brokers::kafka_to_kafka(from, to),
        ["kafka-rabbitmq", from, to] => brokers::kafka_to_rabbitmq(from, to).await,
        ["rabbitmq-http", from, to] => brokers::rabbitmq_to_http(from, to).await,
        ["http-kafka", from, to] => brokers::http_to_kafka(from, to).await,
        ["http-http", from, to] => brokers::http_to_http(from, to).await,
        ["pubsub-out", topic] => pubsub::publish(topic).await,
        ["pubsub-in", subscription] => pubsub::pull(subscription).await,
        ["pulsar-out", topic] => pulsar::publish(topic),
        ["pulsar-in", topic] => pulsar::consume(topic),
        _ => panic!("there is no bare loop for {arguments:?}"),
    }
}
