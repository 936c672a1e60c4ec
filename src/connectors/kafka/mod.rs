//! `kafka`, on librdkafka.

mod client;
mod consumer;
mod lag;
mod sink;
mod source;

pub use sink::KafkaSinkOptions;
pub use source::KafkaSourceOptions;
