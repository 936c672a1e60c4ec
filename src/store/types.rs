//! The store's vocabulary. Names, ranks and kinds are written to disk: add variants at the end.

use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct QueueId {
    /// `pipeline/name`, or `pipeline/sink/name` in a branch.
    pub owner: Arc<str>,
    pub kind: Kind,
    /// Divides one owner's queue into many that drain independently.
    pub lane: u64,
}

impl QueueId {
    pub fn state(owner: &str) -> Self {
        Self::new(Kind::State, owner)
    }

    pub fn new(kind: Kind, owner: &str) -> Self {
        Self { owner: owner.into(), kind, lane: 0 }
    }

    pub fn lane(&self, lane: u64) -> Self {
        Self { lane, ..self.clone() }
    }
}

/// Why messages are in a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Kind {
    Priority,
    Delay,
    /// To enter the owner when due: taken in by a source, waiting for a retry, or replayed.
    Before(Role),
    /// Sent by an operator to the owner, whatever its role.
    Moved,
    /// Set aside by a sink, a lane for each key.
    Parked,
    Dead,
    Wait,
    /// Signals that no waiter has claimed yet.
    Unclaimed,
    /// A lane for each key.
    Throttled,
    /// Payloads and uploads that are being cut into records.
    Unpacking,
    /// Not messages: the chunks of uploads, a lane each.
    Upload,
    /// Not messages: values found by their unique key, and ranked by when they expire.
    State,
}

impl Kind {
    /// Whether it holds messages that are still on their way.
    pub fn is_held(self) -> bool {
        !matches!(self, Self::Dead | Self::Upload | Self::State)
    }
}

/// What a name stands for in its pipeline. A source, a stage and a sink may share a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Role {
    Source,
    Stage,
    Router,
    /// A sink's `when`.
    Condition,
    Sink,
}

/// An entry's place in its queue, lowest first, and its identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Rank {
    pub order: i64,
    pub sequence: u64,
}

impl Rank {
    pub const FIRST: Self = Self { order: i64::MIN, sequence: 0 };
    pub const LAST: Self = Self { order: i64::MAX, sequence: u64::MAX };

    pub fn successor(self) -> Self {
        Self { sequence: self.sequence.saturating_add(1), ..self }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub rank: Rank,
    pub value: Bytes,
    /// A later entry with the same key replaces this one.
    pub unique: Option<Bytes>,
}

impl Entry {
    /// What it counts for against the store's limit.
    pub fn size(&self) -> u64 {
        (self.value.len() + self.unique.as_ref().map_or(0, Bytes::len)) as u64
    }
}

#[derive(Clone, Debug)]
pub enum Op {
    /// An entry whose rank is leased is overwritten, and its lease ends.
    Put(QueueId, Vec<Entry>),
    /// Adds entries that the caller goes on working with.
    PutLeased(QueueId, Vec<Entry>),
    /// Removes leased entries.
    Remove(QueueId, Vec<Rank>),
    /// Makes leased entries claimable again.
    Release(QueueId, Vec<Rank>),
    /// Removes every entry, leased or not.
    Clear(QueueId),
    Set(Bytes, Bytes),
    Delete(Bytes),
}

#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub count: usize,
    /// The entry that crosses this is the last.
    pub bytes: usize,
    /// The highest order to take.
    pub up_to: i64,
}

#[derive(Debug, Default, PartialEq)]
pub struct Claimed {
    pub entries: Vec<Entry>,
    /// The order of the best entry left unleased.
    pub next: Option<i64>,
    /// Another node has leases here. Its entries, and others of their keys, were passed over.
    pub is_contested: bool,
}

#[derive(Debug, Default)]
pub struct Lanes {
    /// Those that hold anything, each with the number of entries that this node has not leased.
    pub lanes: Vec<(u64, u64)>,
    /// Given to the next call, it leaves out lanes that have not changed since.
    pub edition: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub len: u64,
    pub bytes: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the data folder {0} is in use by another process; give each process its own `--data`, \
         or reach the running one with `--admin`"
    )]
    InUse(PathBuf),
    #[error(
        "the data folder {folder} has format version {found}, and this build reads up to \
         {supported}; upgrade humpyard"
    )]
    Newer { folder: PathBuf, found: u32, supported: u32 },
    #[error("the store is damaged: {0}; restore the data folder from a copy, or move it aside")]
    Damaged(String),
    #[error("cannot use the data folder {0}: {1}")]
    Io(PathBuf, std::io::Error),
    #[error("cannot use the `--store` database: {0}")]
    Database(String),
    #[error("{0}")]
    Stopped(String),
}
