//! One queue, with the changes that are about to be written.

use bytes::Bytes;

use super::disk::{Disk, Writes};
use super::queue::{self, Queue};
use crate::store::transaction::Rows;
use crate::store::{Entry, Error, Holder, Rank};

/// The disk, and what is about to be written to it.
pub struct Staged {
    pub disk: Box<dyn Disk>,
    pub writes: Writes,
}

impl Staged {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, Error> {
        self.writes.get(key).map_or_else(|| self.disk.get(key), |staged| Ok(staged.clone()))
    }
}

pub struct StagedQueue<'a> {
    pub staged: &'a mut Staged,
    pub queue: &'a mut Queue,
}

impl Rows for StagedQueue<'_> {
    fn find(&mut self, unique: &[u8]) -> Result<Option<Entry>, Error> {
        if self.queue.usage.len == 0 || self.queue.census.rules_out(unique) {
            return Ok(None);
        }
        let Some(key) = self.staged.get(&self.queue.unique_key(unique))? else { return Ok(None) };
        self.staged.get(&key)?.map(|value| queue::decode(queue::rank_of(&key)?, value)).transpose()
    }

    fn get(&mut self, rank: Rank) -> Result<Option<Entry>, Error> {
        self.staged.get(&self.queue.key(rank))?.map(|value| queue::decode(rank, value)).transpose()
    }

    fn holder(&self, rank: Rank) -> Holder {
        if self.queue.leases.contains_key(&rank) { Holder::ThisNode } else { Holder::Nobody }
    }

    fn insert(&mut self, entry: &Entry) {
        let key = self.queue.key(entry.rank);
        if let Some(unique) = &entry.unique {
            self.staged.writes.insert(self.queue.unique_key(unique), Some(key.clone()));
            self.queue.census.add(unique);
        }
        self.staged.writes.insert(key, Some(queue::encode(entry)));
        self.queue.add(entry);
    }

    fn remove(&mut self, entry: &Entry) {
        self.erase(entry.rank, entry.size(), entry.unique.as_deref());
    }

    fn lease(&mut self, entry: &Entry) {
        self.queue.lease(entry);
    }

    fn remove_leased(&mut self, rank: Rank) {
        if let Some(lease) = self.queue.leases.remove(&rank) {
            self.erase(rank, lease.bytes, lease.unique.as_deref());
        }
    }

    fn release(&mut self, rank: Rank) {
        self.queue.release(rank);
    }

    fn clear(&mut self) -> Result<(), Error> {
        let keys = self.queue.key(Rank::FIRST)..self.queue.key(Rank::LAST);
        let written = self.staged.disk.range(keys.clone()).map(|pair| Ok(pair?.0));
        let staged = self.staged.writes.range(keys).map(|(key, _)| Ok(key.clone()));
        let ranks = written.chain(staged).map(|key: Result<_, Error>| queue::rank_of(&key?));
        for rank in ranks.collect::<Result<Vec<_>, _>>()? {
            self.get(rank)?.iter().for_each(|entry| self.remove(entry));
        }
        Ok(())
    }
}

impl StagedQueue<'_> {
    fn erase(&mut self, rank: Rank, bytes: u64, unique: Option<&[u8]>) {
        self.queue.forget(rank, bytes);
        self.staged.writes.insert(self.queue.key(rank), None);
        if let Some(unique) = unique {
            self.staged.writes.insert(self.queue.unique_key(unique), None);
            self.queue.census.remove(unique);
        }
    }
}
