//! What the runtime knows about a message.

use std::sync::Arc;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use super::Format;
use crate::clock::Time;
use crate::store::Role;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Meta {
    pub origin: Arc<Origin>,
    /// The offset or line within the origin.
    pub position: u64,
    pub time: Time,
    /// Attempts spent at the current step.
    pub attempts: u32,
    pub priority: Option<f64>,
    /// The order given by the last `priority` stage, lowest first.
    pub urgency: Option<i64>,
    /// When the hold that has the message will act on it: release it, retry it or let it expire.
    pub due: Option<Time>,
    /// When the message reached the hold or sink that has it.
    pub since: Time,
    pub death: Option<Box<Death>>,
}

impl Meta {
    pub(super) fn new(origin: Arc<Origin>, position: u64, time: Time) -> Self {
        let (priority, urgency, due, death) = Default::default();
        Self { origin, position, time, attempts: 0, priority, urgency, due, since: time, death }
    }

    pub fn id(&self) -> String {
        let Origin { identity, position_name, .. } = &*self.origin;
        if position_name.is_some() {
            format!("{identity}{}", self.position)
        } else {
            identity.to_string()
        }
    }
}

/// Where messages came from. Shared by all of one file or partition, so that a message costs no
/// allocation of its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Origin {
    pub source: CompactString,
    pub format: Format,
    /// The message's id or, where messages have positions, the part before the position.
    pub identity: CompactString,
    /// What `meta` calls the position: `offset`, `line`.
    pub position_name: Option<CompactString>,
    pub facts: Vec<(CompactString, Fact)>,
}

impl Origin {
    pub fn new(source: &str, format: Format, identity: impl Into<CompactString>) -> Self {
        let identity = identity.into();
        Self { source: source.into(), format, identity, position_name: None, facts: Vec::new() }
    }

    pub fn counting(self, position_name: &str) -> Self {
        Self { position_name: Some(position_name.into()), ..self }
    }

    pub fn with(mut self, name: &str, fact: Fact) -> Self {
        self.facts.push((name.into(), fact));
        self
    }
}

/// One of a source's own fields of `meta`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Fact {
    Number(i64),
    Text(CompactString),
    Json(String),
}

/// A place in a pipeline at which a message can fail, wait or resume.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Station {
    /// `pipeline/name`, or `pipeline/sink/name` in a branch.
    pub path: Arc<str>,
    pub role: Role,
}

impl Station {
    pub fn new(role: Role, parent: &str, name: &str) -> Self {
        Self { path: format!("{parent}/{name}").into(), role }
    }

    pub fn pipeline(&self) -> &str {
        self.path.split('/').next().unwrap_or_default()
    }

    /// The path within the pipeline.
    pub fn step(&self) -> &str {
        self.path.split_once('/').unwrap_or_default().1
    }
}

/// Why a message is a dead letter.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Death {
    pub station: Station,
    pub reason: CompactString,
    pub error: String,
    pub attempts: u32,
    pub time: Time,
}

impl Death {
    pub const HEADER_PREFIX: &str = "humpyard-";
    /// Counts deaths, to stop a message that feeds back into its own pipeline.
    pub const HOPS_HEADER: &str = "humpyard-hops";
}
