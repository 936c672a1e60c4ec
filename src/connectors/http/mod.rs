//! `http`.

mod body;
mod client;
mod jobs;
mod listener;
mod receive;
mod request;
pub mod server;
mod sink;
mod source;
pub mod stand_in;

pub use client::{Client, DEFAULT_TIMEOUT};
pub use listener::Listeners;
pub use request::{Requester, StatusKind, encode_body, parse_method, parse_url};
pub use sink::HttpOptions;
pub use source::{HttpPlan, HttpSourceOptions};

fn endpoint(port: u16, path: &str) -> String {
    format!("{path} on this machine's port {port}")
}
