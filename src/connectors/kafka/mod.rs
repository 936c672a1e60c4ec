//! `kafka`, on librdkafka.

mod buffer;
mod client;
mod consumer;
mod lag;
mod member;
mod sink;
mod source;

pub use sink::KafkaSinkOptions;
pub use source::KafkaSourceOptions;
