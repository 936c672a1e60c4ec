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

use bytes::{Buf, Bytes};

use super::disk::{Disk, Writes};
use super::queue::{self, Queue};
use super::rows::{Staged, StagedQueue};
use crate::store::transaction::{Draft, Rows};
use crate::store::worker::{Answer, Read};
use crate::store::{Claimed, Entry, Error, Lanes, QueueId, Rank, Sequence, Usage};

const QUEUE: &[u8] = b"q";
const VALUE: &[u8] = b"k";
const SEQUENCE: &[u8] = b"s";

pub struct Queues {
    staged: Staged,
    queues: BTreeMap<QueueId, Queue>,
    /// Usage by owner and kind, lanes added up.
    totals: BTreeMap<QueueId, Usage>,
    /// The queues changed since the last tally, with their usage then.
    edited: Vec<(QueueId, Usage)>,
    pub sequence: Arc<Sequence>,
}

impl Draft for Queues {
    fn edit(&mut self, id: &QueueId, edit: &mut dyn FnMut(&mut dyn Rows)) {
        let queue = match self.queues.get_mut(id) {
            Some(queue) => queue,
            None => {
                let queue = Queue::new(self.sequence.next(), Usage::default());
                self.queues.entry(id.clone()).or_insert(queue)
            }
        };
        if !std::mem::replace(&mut queue.is_edited, true) {
            self.edited.push((id.clone(), queue.usage));
        }
        edit(&mut StagedQueue { staged: &mut self.staged, queue });
    }

    fn set(&mut self, key: &Bytes, value: Option<Bytes>) {
        self.staged.writes.insert([VALUE, key].concat().into(), value);
    }
}

impl Queues {
    pub fn load(disk: Box<dyn Disk>) -> Result<Self, Error> {
        let damaged = |what| Error::Damaged(format!("{what} cannot be read"));
        let next = disk.get(SEQUENCE)?.map(|mut next| next.try_get_u64()).transpose();
        let next = next.map_err(|_| damaged("the sequence number"))?.unwrap_or(1);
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
            sequence: Sequence::starting_at(next).into(),
        })
    }

    pub fn disk(&mut self) -> &mut dyn Disk {
        &mut *self.staged.disk
    }

    pub fn totals(&self) -> &BTreeMap<QueueId, Usage> {
        &self.totals
    }

    /// Brings the list of queues up to date with the edits. Must come before a flush or a read.
    pub fn tally(&mut self) -> Result<(), Error> {
        for (id, before) in self.edited.drain(..) {
            let Some(queue) = self.queues.get_mut(&id) else { continue };
            queue.is_edited = false;
            let (number, after) = (queue.number, queue.usage);
            if after != before {
                let record = (after.len > 0).then(|| postcard::to_vec(&(number, &id, after)));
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
        let next = self.sequence.tick().to_be_bytes();
        writes.insert(SEQUENCE.into(), Some(Bytes::copy_from_slice(&next)));
        disk.write(writes, sync)?;
        writes.clear();
        let (len, bytes) = self
            .totals
            .values()
            .fold((0, 0), |(len, bytes), usage| (len + usage.len, bytes + usage.bytes));
        disk.reclaim(Usage { len, bytes });
        Ok(())
    }

    /// Reads do not see a staged change until it is flushed.
    pub fn answer(&mut self, read: &Read) -> Result<Answer, Error> {
        let disk = &*self.staged.disk;
        Ok(match read {
            Read::Claim(id, claim) => Answer::Claimed(match self.queues.get_mut(id) {
                Some(queue) => queue.claim(disk, *claim)?,
                None => Claimed::default(),
            }),
            Read::Scan(id, from, count) => Answer::Entries(match self.queues.get_mut(id) {
                Some(queue) => queue.scan(disk, *from, *count)?,
                None => Vec::new(),
            }),
            Read::Lease(id, ranks) => Answer::Entries(self.lease(id, ranks)?),
            Read::Lanes(id, _) => Answer::Lanes(self.lanes(id.lane(0), usize::MAX)),
            Read::NextLanes(id, count) => Answer::Lanes(self.lanes(id.clone(), *count)),
            Read::Values(prefix) => Answer::Values(self.values(prefix.as_bytes())?),
        })
    }

    fn lanes(&self, from: QueueId, count: usize) -> Lanes {
        let last = from.lane(u64::MAX);
        let lanes = self.queues.range(from..=last).take(count);
        Lanes { lanes: lanes.map(|(id, queue)| (id.lane, queue.unleased())).collect(), edition: 0 }
    }

    fn lease(&mut self, id: &QueueId, ranks: &[Rank]) -> Result<Vec<Entry>, Error> {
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

    fn values(&self, prefix: &[u8]) -> Result<Vec<(Bytes, Bytes)>, Error> {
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
