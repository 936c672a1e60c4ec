//! What a transaction can do, on any backend.

use bytes::Bytes;

use super::{Entry, Error, Op, QueueId, Rank, Sequence};

/// A backend's changes so far, over what it has stored.
pub(super) trait Draft {
    /// Calls `edit` once.
    fn edit(&mut self, queue: &QueueId, edit: &mut dyn FnMut(&mut dyn Rows));

    /// `None` deletes the key.
    fn set(&mut self, key: &Bytes, value: Option<Bytes>);
}

/// One queue of a [`Draft`].
pub(super) trait Rows {
    fn find(&mut self, unique: &[u8]) -> Result<Option<Entry>, Error>;

    fn get(&mut self, rank: Rank) -> Result<Option<Entry>, Error>;

    fn holder(&self, rank: Rank) -> Holder;

    fn insert(&mut self, entry: &Entry);

    fn remove(&mut self, entry: &Entry);

    fn lease(&mut self, entry: &Entry);

    /// Does nothing unless this process has the lease.
    fn remove_leased(&mut self, rank: Rank);

    fn release(&mut self, rank: Rank);

    fn clear(&mut self) -> Result<(), Error>;
}

/// Who has an entry's lease.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Holder {
    Nobody,
    ThisNode,
    AnotherNode,
    /// This node had it, and was taken for dead. What it would do to the entry is ignored.
    Forfeited,
}

/// The store, as a transaction sees it: with all earlier changes, and with no others under way.
pub struct Tables<'a> {
    pub(super) draft: &'a mut dyn Draft,
    pub(super) sequence: &'a Sequence,
}

impl Tables<'_> {
    pub fn edit<T>(
        &mut self,
        queue: &QueueId,
        edit: impl FnOnce(&mut Table<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (sequence, mut edit, mut result) = (self.sequence, Some(edit), None);
        self.draft.edit(queue, &mut |rows| {
            result = edit.take().map(|edit| edit(&mut Table { rows, sequence }));
        });
        result.unwrap_or_else(|| Err(Error::Stopped("an edit was not run".into())))
    }

    pub fn apply(&mut self, ops: &[Op]) -> Result<(), Error> {
        for op in ops {
            match op {
                Op::Put(queue, entries) => self.edit(queue, |table| {
                    entries.iter().try_for_each(|entry| table.put(entry).map(drop))
                })?,
                Op::PutLeased(queue, entries) => self.edit(queue, |table| {
                    entries.iter().try_for_each(|entry| table.put_leased(entry))
                })?,
                Op::Remove(queue, ranks) => self.draft.edit(queue, &mut |rows| {
                    ranks.iter().for_each(|&rank| rows.remove_leased(rank));
                }),
                Op::Release(queue, ranks) => self.draft.edit(queue, &mut |rows| {
                    ranks.iter().for_each(|&rank| rows.release(rank));
                }),
                Op::Clear(queue) => self.edit(queue, |table| table.rows.clear())?,
                Op::Set(key, value) => self.draft.set(key, Some(value.clone())),
                Op::Delete(key) => self.draft.set(key, None),
            }
        }
        Ok(())
    }
}

/// One queue, as a transaction sees it.
pub struct Table<'a> {
    rows: &'a mut dyn Rows,
    sequence: &'a Sequence,
}

impl Table<'_> {
    /// A rank that no entry has had.
    pub fn rank(&self, order: i64) -> Rank {
        Rank { order, sequence: self.sequence.next() }
    }

    /// The entry with this unique key, leased or not.
    pub fn find(&mut self, unique: &[u8]) -> Result<Option<Entry>, Error> {
        self.rows.find(unique)
    }

    /// Of an entry that this transaction has found, or that this node has claimed.
    pub fn holder(&self, rank: Rank) -> Holder {
        self.rows.holder(rank)
    }

    pub fn is_leased(&self, rank: Rank) -> bool {
        self.holder(rank) != Holder::Nobody
    }

    /// Removes the entry with this unique key, leased or not.
    pub fn take(&mut self, unique: &[u8]) -> Result<Option<Entry>, Error> {
        Ok(self.find(unique)?.inspect(|entry| self.remove(entry)))
    }

    /// Removes the entry of this rank, unless it is leased.
    pub fn take_ranked(&mut self, rank: Rank) -> Result<Option<Entry>, Error> {
        let entry = self.rows.get(rank)?.filter(|_| !self.is_leased(rank));
        Ok(entry.inspect(|entry| self.remove(entry)))
    }

    /// `entry` must be in the queue.
    pub fn remove(&mut self, entry: &Entry) {
        self.rows.remove(entry);
    }

    /// Returns the entry that this one replaces, unless that was leased and so is already on its way.
    pub fn put(&mut self, entry: &Entry) -> Result<Option<Entry>, Error> {
        let holder = self.holder(entry.rank);
        self.rows.remove_leased(entry.rank);
        if holder == Holder::Forfeited {
            return Ok(None);
        }
        let old = entry.unique.as_deref().map(|unique| self.find(unique)).transpose()?.flatten();
        let was_waiting = old.as_ref().is_some_and(|old| !self.is_leased(old.rank));
        old.iter().for_each(|old| self.remove(old));
        self.insert(entry);
        Ok(old.filter(|_| was_waiting))
    }

    pub fn put_leased(&mut self, entry: &Entry) -> Result<(), Error> {
        self.put(entry).map(|_| self.rows.lease(entry))
    }

    /// Adds an entry whose unique key, if it has one, this transaction has found to be free.
    pub fn insert(&mut self, entry: &Entry) {
        self.rows.insert(entry);
    }
}

/// The body of a transaction. It may be run more than once; only its last run counts.
pub trait Work<T>: Fn(&mut Tables<'_>) -> Result<T, Error> + Send + 'static {}

impl<T, F: Fn(&mut Tables<'_>) -> Result<T, Error> + Send + 'static> Work<T> for F {}

/// Work on the tables, and what to do once it is durable.
pub(super) trait Transaction: Send {
    fn run(&mut self, tables: &mut Tables<'_>) -> Result<(), Error>;

    fn needs_sync(&self) -> bool;

    fn finish(self: Box<Self>);
}

pub(super) struct Closures<W, F, T> {
    pub work: W,
    pub finish: F,
    pub result: Option<T>,
    pub needs_sync: bool,
}

impl<W: Work<T>, F: FnOnce(T) + Send, T: Send> Transaction for Closures<W, F, T> {
    fn run(&mut self, tables: &mut Tables<'_>) -> Result<(), Error> {
        (self.work)(tables).map(|result| self.result = Some(result))
    }

    fn needs_sync(&self) -> bool {
        self.needs_sync
    }

    fn finish(self: Box<Self>) {
        if let Some(result) = self.result {
            (self.finish)(result);
        }
    }
}
