//! `rabbitmq`, on lapin. Each source and sink has a connection of its own: a blocked one writes
//! nothing, acknowledgements included.

mod broker;
mod properties;
mod publish;
mod sink;
mod source;

pub use sink::RabbitSinkOptions;
pub use source::RabbitSourceOptions;
