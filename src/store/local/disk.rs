//! What the queues need from the storage under them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;

use crate::store::{Error, Usage};

/// Keys with their new values; `None` deletes.
pub type Writes = BTreeMap<Bytes, Option<Bytes>>;
pub type Pairs<'a> = Box<dyn Iterator<Item = Result<(Bytes, Bytes), Error>> + 'a>;

/// An ordered map of bytes. One that does not exist yet reads as empty.
pub trait Disk: Send {
    fn exists(&self) -> bool {
        true
    }

    /// Makes the storage if it does not exist.
    fn create(&mut self) -> Result<(), Error>;

    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, Error>;

    fn range(&self, keys: Range<Bytes>) -> Pairs<'_>;

    /// Applies all of `writes` or none, durably if `sync`. After an error the caller repeats the
    /// same call until it succeeds.
    fn write(&mut self, writes: &Writes, sync: bool) -> Result<(), Error>;

    /// Hears, after a write, how much the queues now hold.
    fn reclaim(&mut self, _live: Usage) {}

    /// Syncs and lets go of the storage.
    fn close(&mut self) -> Result<(), Error>;

    /// For a disk that never blocks: how long to pretend that an access takes.
    fn simulated_latency(&self) -> Option<Duration> {
        None
    }
}
