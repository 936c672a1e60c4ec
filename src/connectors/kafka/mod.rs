//! `kafka`, on librdkafka.

mod client;
mod consumer;
mod sink;
mod source;

pub use sink::KafkaSinkOptions;
pub use source::KafkaSourceOptions;
