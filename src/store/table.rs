//! One queue, as a transaction sees it.

use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;

use super::disk::Writes;
use super::queue::{self, Queue};
use super::{Disk, Entry, Error, Rank};

/// The disk, and what is about to be written to it.
pub(super) struct Staged {
    pub disk: Box<dyn Disk>,
    pub writes: Writes,
}

impl Staged {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, Error> {
        self.writes.get(key).map_or_else(|| self.disk.get(key), |staged| Ok(staged.clone()))
    }
}

pub struct Table<'a> {
    pub(super) staged: &'a mut Staged,
    pub(super) queue: &'a mut Queue,
    pub(super) sequence: &'a AtomicU64,
}

impl Table<'_> {
    /// A rank that no entry has had.
    pub fn rank(&self, order: i64) -> Rank {
        Rank { order, sequence: self.sequence.fetch_add(1, Ordering::Relaxed) }
    }

    /// The entry with this unique key, leased or not.
    pub fn find(&self, unique: &[u8]) -> Result<Option<Entry>, Error> {
        if self.queue.usage.len == 0 || self.queue.census.rules_out(unique) {
            return Ok(None);
        }
        let Some(key) = self.staged.get(&self.queue.unique_key(unique))? else { return Ok(None) };
        self.staged.get(&key)?.map(|value| queue::decode(queue::rank_of(&key)?, value)).transpose()
    }

    pub fn is_leased(&self, rank: Rank) -> bool {
        self.queue.leases.contains_key(&rank)
    }

    /// Removes the entry with this unique key, leased or not.
    pub fn take(&mut self, unique: &[u8]) -> Result<Option<Entry>, Error> {
        Ok(self.find(unique)?.inspect(|entry| self.remove(entry)))
    }

    /// Removes the entry of this rank, unless it is leased.
    pub fn take_ranked(&mut self, rank: Rank) -> Result<Option<Entry>, Error> {
        let value = self.staged.get(&self.queue.key(rank))?.filter(|_| !self.is_leased(rank));
        Ok(value
            .map(|value| queue::decode(rank, value))
            .transpose()?
            .inspect(|entry| self.remove(entry)))
    }

    /// `entry` must be in the queue.
    pub fn remove(&mut self, entry: &Entry) {
        self.erase(entry.rank, queue::size(entry), entry.unique.as_deref());
    }

    /// Returns the entry that this one replaces, unless that was leased and so is already on its way.
    pub fn put(&mut self, entry: &Entry) -> Result<Option<Entry>, Error> {
        self.remove_leased(entry.rank);
        let old = entry.unique.as_deref().map(|unique| self.find(unique)).transpose()?.flatten();
        let was_waiting = old.as_ref().is_some_and(|old| !self.is_leased(old.rank));
        old.iter().for_each(|old| self.remove(old));
        self.insert(entry);
        Ok(old.filter(|_| was_waiting))
    }

    /// Adds an entry whose unique key, if it has one, is known to be free.
    pub fn insert(&mut self, entry: &Entry) {
        let key = self.queue.key(entry.rank);
        if let Some(unique) = &entry.unique {
            self.staged.writes.insert(self.queue.unique_key(unique), Some(key.clone()));
            self.queue.census.add(unique);
        }
        self.staged.writes.insert(key, Some(queue::encode(entry)));
        self.queue.add(entry);
    }

    pub(super) fn put_leased(&mut self, entry: &Entry) -> Result<(), Error> {
        self.put(entry).map(|_| self.queue.lease(entry))
    }

    pub(super) fn remove_leased(&mut self, rank: Rank) {
        if let Some(lease) = self.queue.leases.remove(&rank) {
            self.erase(rank, lease.bytes, lease.unique.as_deref());
        }
    }

    fn erase(&mut self, rank: Rank, bytes: u64, unique: Option<&[u8]>) {
        self.queue.forget(rank, bytes);
        self.staged.writes.insert(self.queue.key(rank), None);
        if let Some(unique) = unique {
            self.staged.writes.insert(self.queue.unique_key(unique), None);
            self.queue.census.remove(unique);
        }
    }
}
