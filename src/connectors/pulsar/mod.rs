//! `pulsar`.
//!
//! It speaks the binary protocol itself, on `magnetar-proto`'s types. That project's client splits a
//! batch before it decompresses it, and so drops what Apache's clients send by default.

mod cluster;
mod compression;
mod connection;
mod entry;
mod publish;
mod sink;
mod source;
mod subscription;

pub use sink::PulsarSinkOptions;
pub use source::PulsarSourceOptions;

/// A `BaseCommand` of one type.
macro_rules! command {
    ($kind:ident, $field:ident: $body:expr) => {
        magnetar_proto::pb::BaseCommand {
            r#type: magnetar_proto::pb::base_command::Type::$kind.into(),
            $field: Some($body),
            ..Default::default()
        }
    };
}
use command;
