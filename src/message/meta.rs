//! What the runtime knows about a message.

use std::sync::Arc;

use bytes::Bytes;
use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use super::{Download, Format};
use crate::clock::Time;
use crate::store::Role;

const FILE: &str = "file";
const FILE_SIZE: &str = "file_size";
/// Unix microseconds. It tells a downloaded file from a later one of the same name.
const FILE_WRITTEN: &str = "file_written";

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
    /// What few messages have, kept out of the way of the many.
    pub rare: Option<Box<Rare>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Rare {
    pub share: Option<Share>,
    /// The body of the signal that ended the last `wait`, as JSON.
    pub signal: Option<Bytes>,
    /// The `dedupe` stages that the message has passed, and its key at each. Its death frees them.
    pub claims: Vec<(Arc<str>, Bytes)>,
    /// The lane that has the content, for a message that stands for an upload.
    pub upload: Option<u64>,
}

/// A message's part of one record of a job. A record starts as the whole range, which is divided
/// among all that is made from it, and is settled once the ranges that have ended cover it. The same
/// range ending twice, as after a crash, changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    pub job: u128,
    pub line: u64,
    pub first: u64,
    pub last: u64,
}

impl Share {
    pub fn whole(job: u128, line: u64) -> Self {
        Self { job, line, first: 0, last: u64::MAX }
    }

    /// The `index`th of `count` parts. Parts of a range that is too small overlap.
    pub fn part(self, index: u64, count: u64) -> Self {
        let width = u128::from(self.last.saturating_sub(self.first)) + 1;
        let edge = |index: u64| {
            u128::from(self.first) + width * u128::from(index.min(count)) / u128::from(count.max(1))
        };
        let first = u64::try_from(edge(index)).unwrap_or(u64::MAX).min(self.last);
        Self { first, last: (edge(index + 1).saturating_sub(1) as u64).max(first), ..self }
    }
}

impl Meta {
    pub(super) fn new(origin: Arc<Origin>, position: u64, time: Time) -> Self {
        let (priority, urgency, due, death) = Default::default();
        Self {
            origin,
            position,
            time,
            attempts: 0,
            priority,
            urgency,
            due,
            since: time,
            death,
            rare: None,
        }
    }

    pub fn rare_mut(&mut self) -> &mut Rare {
        self.rare.get_or_insert_default()
    }

    pub fn share(&self) -> Option<Share> {
        self.rare.as_ref()?.share
    }

    pub fn take_share(&mut self) -> Option<Share> {
        self.rare.as_mut()?.share.take()
    }

    /// Leaves this message one part of its share, if it has one.
    pub fn narrow_share(&mut self, index: u64, count: u64) {
        if let Some(share) = self.rare.as_mut().and_then(|rare| rare.share.as_mut()) {
            *share = share.part(index, count);
        }
    }

    /// The origin of messages made from this one, numbered as `position_name`. They keep its facts.
    pub fn offspring(&self, position_name: &str, format: Format) -> Origin {
        let parent = Origin::clone(&self.origin);
        let own_position = parent.position_name.clone().filter(|name| name != position_name);
        let mut origin = Origin { identity: format!("{}.", self.id()).into(), format, ..parent }
            .counting(position_name);
        origin.facts.retain(|(name, _)| name != position_name);
        origin
            .facts
            .extend(own_position.map(|name| (name, Fact::Number(self.position.cast_signed()))));
        origin
    }

    /// `meta.file`.
    pub fn file(&self) -> Option<&str> {
        match self.origin.facts.iter().find(|(name, _)| name == FILE) {
            Some((_, Fact::Text(path))) => Some(path),
            _ => None,
        }
    }

    pub fn set_download(&mut self, Download { path, size, written }: Download) {
        let facts = &mut Arc::make_mut(&mut self.origin).facts;
        facts.retain(|(name, _)| ![FILE, FILE_SIZE, FILE_WRITTEN].contains(&name.as_str()));
        facts.extend([
            (FILE.into(), Fact::Text(path)),
            (FILE_SIZE.into(), Fact::Number(size.cast_signed())),
            (FILE_WRITTEN.into(), Fact::Number(written.0)),
        ]);
    }

    /// The file that a `download` fetched, unless this is a record decoded from it.
    pub fn download(&self) -> Option<Download> {
        let number = |wanted| match self.origin.facts.iter().find(|(name, _)| name == wanted) {
            Some(&(_, Fact::Number(number))) => Some(number),
            _ => None,
        };
        let (size, written) = (number(FILE_SIZE)?.cast_unsigned(), Time(number(FILE_WRITTEN)?));
        Some(Download { path: self.file()?.into(), size, written })
    }

    /// The origin of the records that a `decode` makes of this message.
    pub fn records(&self, format: Format) -> Origin {
        let mut origin = self.offspring("line", format);
        origin.facts.retain(|(name, _)| name != FILE_SIZE && name != FILE_WRITTEN);
        origin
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

#[cfg(test)]
mod tests {
    use super::Share;

    #[test]
    fn a_stored_range_that_runs_backwards_can_still_be_parted() {
        let part = Share { job: 1, line: 1, first: 9, last: 3 }.part(1, 2);
        assert!(part.first <= part.last);
    }
}
