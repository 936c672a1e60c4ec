//! A message pipeline runtime with real priority, durable timers and dead-letter tools.
//!
//! As a library, it is the `humpyard` command with room for sinks of your own: implement [`Sink`], and
//! name it to a [`Program`].
//!
//! ```no_run
#![doc = include_str!("../examples/custom_sink.rs")]
//! ```

#![cfg_attr(
    not(all(
        feature = "kafka",
        feature = "postgres",
        feature = "pulsar",
        feature = "rabbitmq",
        feature = "sftp"
    )),
    allow(
        dead_code,
        reason = "some of the engine serves only connectors that this build leaves out"
    )
)]

// Each module imports only those listed after it, which `layers` holds it to.

mod program;

mod cli;

mod admin;

mod rehearsal;

mod runtime;

mod pipeline;

mod stages;

mod connectors;

mod flow;

mod formats;

mod script;

mod message;

mod store;

#[cfg(feature = "postgres")]
mod database;

mod tls;

mod yaml;

mod causes;
mod clock;
mod secret;
mod units;

#[cfg(test)]
mod fuzz;

#[cfg(test)]
mod layers;

pub use connectors::custom::{Failure, Message, Sink};
pub use program::Program;
