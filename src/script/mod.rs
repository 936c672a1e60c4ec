//! Rhai scripts and templates, compiled at load and run per message.
//!
//! Rhai defines what a script means. It runs on ordinary maps, filled with only those fields that
//! the script names, and what it changed is spliced back into the payload. The commonest forms are
//! also [lowered](lower) to run without Rhai; whenever that code is unsure, it leaves the message to
//! Rhai.

mod bind;
mod compiler;
mod convert;
mod engine;
mod functions;
mod limits;
mod lower;
mod mistakes;
mod plugins;
mod template;
#[cfg(test)]
pub mod tests;
mod usage;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use compact_str::CompactString;
use rhai::{AST, Dynamic, Engine};

pub use compiler::{Compiler, ScriptOptions};
pub use convert::{from_json, to_bytes, to_json, to_number, to_time};
pub use engine::{Outcome, error};
#[cfg(test)]
pub use functions::FUNCTIONS;
pub use mistakes::META;
pub use plugins::Plugins;
pub use template::{Escape, Template};

use crate::message::json::{Malformed, Scanner};
use crate::message::{Format, Headers, Message};

/// Why a script ended without a value.
#[derive(Clone, Debug, PartialEq)]
pub enum Stop {
    Discard(CompactString),
    /// `None` asks for the retry policy's next step.
    Retry(Option<Duration>),
    Fail(Fault),
}

/// The makings of a dead letter.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub reason: CompactString,
    pub error: String,
}

impl Fault {
    pub fn new(reason: &str, error: impl std::fmt::Display) -> Self {
        Self { reason: reason.into(), error: error.to_string() }
    }
}

impl From<Fault> for Stop {
    fn from(fault: Fault) -> Self {
        Self::Fail(fault)
    }
}

impl From<Malformed> for Stop {
    fn from(error: Malformed) -> Self {
        Fault::new("malformed", error).into()
    }
}

impl Stop {
    /// For places where a script can only give a value.
    pub fn into_fault(self) -> Fault {
        match self {
            Self::Fail(fault) => fault,
            Self::Discard(_) => Fault::new("script", "`discard` cannot be used here"),
            Self::Retry(_) => Fault::new("script", "`retry_after` cannot be used here"),
        }
    }
}

/// What a script wrote. It is applied only once the script has succeeded, so a dead letter or a
/// retry keeps the message as it was.
#[derive(Debug, Default, PartialEq)]
pub struct Changes {
    payload: Option<(Bytes, Format)>,
    key: Option<Option<Bytes>>,
    headers: Option<Headers>,
    ctx: Option<Bytes>,
}

impl Changes {
    pub fn apply(self, message: &mut Message) {
        if let Some((payload, format)) = self.payload {
            message.set_payload(payload, format);
        }
        if let Some(key) = self.key {
            message.key = key;
        }
        if let Some(headers) = self.headers {
            message.headers = headers;
        }
        if self.ctx.is_some() {
            message.ctx = self.ctx;
        }
    }
}

pub struct Script {
    engine: Arc<Engine>,
    ast: AST,
    usage: usage::Usage,
    lowered: Option<lower::Program>,
    vars: Dynamic,
    /// The file that holds the script, and the line on which it starts.
    place: (String, usize),
}

impl Script {
    pub fn run(
        &self,
        message: &Message,
        scanner: &mut Scanner,
    ) -> Result<(Dynamic, Changes), Stop> {
        match self.lowered.as_ref().and_then(|program| program.run(message, scanner, &self.usage)) {
            Some(outcome) => Ok(outcome),
            None => bind::run(self, message, scanner),
        }
    }

    /// The script's value. Whatever it writes is forgotten.
    pub fn value(&self, message: &Message, scanner: &mut Scanner) -> Result<Dynamic, Stop> {
        self.run(message, scanner).map(|(value, _)| value)
    }

    /// The script's value, converted. A value that does not convert is the script's fault.
    pub fn get<T>(
        &self,
        message: &Message,
        scanner: &mut Scanner,
        convert: impl FnOnce(&Dynamic) -> Result<T, String>,
    ) -> Result<T, Stop> {
        convert(&self.value(message, scanner)?).map_err(|problem| self.fail(problem))
    }

    /// The script's value as JSON. If it merely names a part of the payload, that part's own bytes.
    pub fn json(&self, message: &Message, scanner: &mut Scanner) -> Result<Bytes, Stop> {
        if let Some(payload) = message.payload().filter(|_| message.format == Format::Json) {
            let path = self.lowered.as_ref().and_then(lower::Program::path).map(Vec::from_iter);
            if let Some(path) = path.or_else(|| usage::is_only_body(&self.ast).then(Vec::new))
                && let Some(Some(part)) = lower::descend(Some(scanner.scan(payload)?.json), path)
            {
                return Ok(payload.slice_ref(part));
            }
        }
        self.get(message, scanner, |value| convert::Writer(&self.usage).fresh(value))
            .map(Bytes::from)
    }

    pub fn truth(&self, value: &Dynamic) -> Result<bool, Stop> {
        let problem = || format!("expected true or false, got {}", convert::describe(value));
        value.as_bool().map_err(|_| self.fail(problem()))
    }

    pub fn holds(&self, message: &Message, scanner: &mut Scanner) -> Result<bool, Stop> {
        self.truth(&self.value(message, scanner)?)
    }

    pub fn is_lowered(&self) -> bool {
        self.lowered.is_some()
    }

    /// Whether the script or a plugin that it calls may ask for a retry.
    pub fn may_retry(&self) -> bool {
        self.usage.may_retry
    }

    pub fn fail(&self, problem: impl std::fmt::Display) -> Stop {
        let (file, line) = &self.place;
        Fault::new("script", format!("{file}:{line}: {problem}")).into()
    }
}
