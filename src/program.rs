//! The command line, as something to add to.

use std::process::ExitCode;

use crate::connectors::custom::{self, Sink};
use crate::connectors::{self, Connector};

/// The `humpyard` command, with any sinks of your own.
#[derive(Default)]
pub struct Program {
    connectors: Vec<Connector>,
}

impl Program {
    /// With the built-in stages and connectors.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets pipelines use `S` under this name.
    #[must_use]
    pub fn sink<S: Sink>(mut self, name: &'static str) -> Self {
        self.connectors.push(custom::connector::<S>(name));
        self
    }

    /// Runs the command that the process's arguments name. Call it once, from `main`: it starts an async
    /// runtime and the log.
    pub fn main(self) -> ExitCode {
        _ = connectors::ADDED.set(self.connectors);
        crate::cli::main()
    }
}
