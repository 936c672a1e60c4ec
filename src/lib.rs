//! A message pipeline runtime with real priority, durable timers and dead-letter tools.
//!
//! Modules import only those listed after them. `docs/architecture.md` follows a message through.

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

pub use cli::main;
