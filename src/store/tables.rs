//! Turns operations on queues and keys into writes to a [`Disk`].
//!
//! | Key | Value |
//! |---|---|
//! | `q` number | the queue's id and usage |
//! | `e` number rank | an entry |
//! | `u` number key | the key of the entry with that unique key |
//! | `k` key | a plain value |
//! | `s` | the next sequence number |

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::{Buf, Bytes};

use super::disk::Writes;
use super::queue::{self, Queue};
use super::table::{Staged, Table};
use super::{Claim, Claimed, Disk, Entry, Error, Op, QueueId, Rank, Usage};

const QUEUE: &[u8] = b"q";
const VALUE: &[u8] = b"k";
const SEQUENCE: &[u8] = b"s";

pub struct Tables {
    staged: Staged,
    queues: BTreeMap<QueueId, Queue>,
    /// Usage by owner and kind, lanes added up.
    totals: BTreeMap<QueueId, Usage>,
    /// The queues changed since the last tally, with their usage then.
    edited: Vec<(QueueId, Usage)>,
    sequence: Arc<AtomicU64>,
}

impl Tables {
    pub fn load(disk: Box<dyn Disk>, sequence: Arc<AtomicU64>) -> Result<Self, Error> {
        let damaged = |what| Error::Damaged(format!("{what} cannot be read"));
        if let Some(mut next) = disk.get(SEQUENCE)? {
            let next = next.try_get_u64().map_err(|_| damaged("the sequence number"))?;
            sequence.store(next, Ordering::Relaxed);
        }
        let (mut queues, mut totals) = (BTreeMap::new(), BTreeMap::<_, Usage>::new());
        for pair in disk.range(starting_with(QUEUE)) {
            let (number, id, usage): (u64, QueueId, Usage) =
                postcard::from_bytes(&pair?.1).map_err(|_| damaged("the list of queues"))?;
            let total = totals.entry(id.lane(0)).or_default();
            total.len += usage.len;
            total.bytes += usage.bytes;
            queues.insert(id, Queue::new(number, usage));
        }
        Ok(Self {
            staged: Staged { disk, writes: Writes::new() },
            queues,
            totals,
            edited: Vec::new(),
            sequence,
        })
    }

    pub fn disk(&mut self) -> &mut dyn Disk {
        &mut *self.staged.disk
    }

    pub fn totals(&self) -> &BTreeMap<QueueId, Usage> {
        &self.totals
    }

    /// Reads do not see a staged operation until it is flushed.
    pub fn stage(&mut self, op: Op) -> Result<(), Error> {
        match op {
            Op::Put(id, entries) => self
                .edit(&id, |table| entries.iter().try_for_each(|entry| table.put(entry).map(drop))),
            Op::PutLeased(id, entries) => {
                self.edit(&id, |table| entries.iter().try_for_each(|entry| table.put_leased(entry)))
            }
            Op::Remove(id, ranks) => self.edit(&id, |table| {
                ranks.into_iter().for_each(|rank| table.remove_leased(rank));
                Ok(())
            }),
            Op::Release(id, ranks) => self.edit(&id, |table| {
                ranks.into_iter().for_each(|rank| table.queue.release(rank));
                Ok(())
            }),
            Op::Set(key, value) => {
                self.staged.writes.insert([VALUE, &key].concat().into(), Some(value));
                Ok(())
            }
            Op::Delete(key) => {
                self.staged.writes.insert([VALUE, &key].concat().into(), None);
                Ok(())
            }
        }
    }

    /// Reads and changes one queue. What it reads includes all that is staged.
    pub fn edit<T>(
        &mut self,
        id: &QueueId,
        edit: impl FnOnce(&mut Table<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let queue = match self.queues.get_mut(id) {
            Some(queue) => queue,
            None => {
                let number = self.sequence.fetch_add(1, Ordering::Relaxed);
                self.queues.entry(id.clone()).or_insert(Queue::new(number, Usage::default()))
            }
        };
        if !std::mem::replace(&mut queue.is_edited, true) {
            self.edited.push((id.clone(), queue.usage));
        }
        edit(&mut Table { staged: &mut self.staged, queue, sequence: &self.sequence })
    }

    /// Brings the list of queues up to date with the edits. Must come before a flush or a read.
    pub fn tally(&mut self) -> Result<(), Error> {
        for (id, before) in self.edited.drain(..) {
            let Some(queue) = self.queues.get_mut(&id) else { continue };
            queue.is_edited = false;
            let (number, after) = (queue.number, queue.usage);
            if after != before {
                let record = (after.len > 0).then(|| postcard::to_allocvec(&(number, &id, after)));
                let record =
                    record.transpose().map_err(|error| Error::Damaged(error.to_string()))?;
                self.staged.writes.insert(
                    [QUEUE, &number.to_be_bytes()].concat().into(),
                    record.map(Bytes::from),
                );
                let total = self.totals.entry(id.lane(0)).or_default();
                total.len = total.len + after.len - before.len;
                total.bytes = total.bytes + after.bytes - before.bytes;
                if total.len == 0 {
                    self.totals.remove(&id.lane(0));
                }
            }
            if after.len == 0 {
                self.queues.remove(&id);
            }
        }
        Ok(())
    }

    pub fn has_staged(&self) -> bool {
        !self.staged.writes.is_empty()
    }

    /// Writes what is staged. After an error it is still staged, for the next try.
    pub fn flush(&mut self, sync: bool) -> Result<(), Error> {
        let Staged { disk, writes } = &mut self.staged;
        let next = self.sequence.load(Ordering::Relaxed).to_be_bytes();
        writes.insert(SEQUENCE.into(), Some(Bytes::copy_from_slice(&next)));
        disk.write(writes, sync)?;
        writes.clear();
        Ok(())
    }

    pub fn claim(&mut self, id: &QueueId, claim: Claim) -> Result<Claimed, Error> {
        let Some(queue) = self.queues.get_mut(id) else { return Ok(Claimed::default()) };
        queue.claim(&*self.staged.disk, claim)
    }

    pub fn lease(&mut self, id: &QueueId, ranks: &[Rank]) -> Result<Vec<Entry>, Error> {
        let mut entries = Vec::new();
        let Some(queue) = self.queues.get_mut(id) else { return Ok(entries) };
        for &rank in ranks {
            if !queue.leases.contains_key(&rank)
                && let Some(value) = self.staged.disk.get(&queue.key(rank))?
            {
                let entry = queue::decode(rank, value)?;
                queue.lease(&entry);
                entries.push(entry);
            }
        }
        Ok(entries)
    }

    pub fn scan(&mut self, id: &QueueId, from: Rank, count: usize) -> Result<Vec<Entry>, Error> {
        let Some(queue) = self.queues.get_mut(id) else { return Ok(Vec::new()) };
        queue.scan(&*self.staged.disk, from, count)
    }

    pub fn lanes(&self, id: &QueueId) -> Vec<(u64, u64)> {
        let lanes = self.queues.range(id.lane(0)..=id.lane(u64::MAX));
        lanes.map(|(id, queue)| (id.lane, queue.unleased())).collect()
    }

    pub fn values(&self, prefix: &[u8]) -> Result<Vec<(Bytes, Bytes)>, Error> {
        let prefix = [VALUE, prefix].concat();
        let pairs = self.staged.disk.range(starting_with(&prefix));
        pairs.map(|pair| pair.map(|(key, value)| (key.slice(prefix.len()..), value))).collect()
    }
}

/// For prefixes of text, which never end in 0xFF.
fn starting_with(prefix: &[u8]) -> Range<Bytes> {
    let mut end = prefix.to_vec();
    if let Some(last) = end.last_mut() {
        *last = last.saturating_add(1);
    }
    Bytes::copy_from_slice(prefix)..end.into()
}
