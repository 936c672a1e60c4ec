//! `pubsub`: Google Cloud Pub/Sub.
//!
//! It uses the REST API. Google's Rust client offers only the streaming pull, in which the server
//! decides how much to send, and the emulator sends everything.

mod api;
mod leases;
mod sink;
mod source;

pub use sink::PubSubSinkOptions;
pub use source::PubSubSourceOptions;
