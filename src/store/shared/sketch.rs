//! Runs transactions without a round trip for each read.
//!
//! A key that has not been fetched reads as absent, and is noted. If any was, the result is thrown
//! away, all the noted keys are fetched at once, under their owners' locks, and the transactions run
//! again. A run that notes nothing has seen the truth.

use std::collections::BTreeMap;

use bytes::Bytes;
use foldhash::{HashMap, HashSet};

use super::KeyIn;
use super::leases::{Change, Leases};
use crate::store::transaction::{Draft, Rows};
use crate::store::{Entry, Error, Holder, QueueId, Rank};

/// What has been fetched of one queue.
#[derive(Default)]
pub struct Known {
    pub entries: HashMap<Rank, Option<Entry>>,
    pub keys: HashMap<Bytes, Option<Rank>>,
    pub leased_elsewhere: HashSet<Rank>,
}

/// What a run did to one queue, and what it would have needed to know.
#[derive(Default)]
pub struct Sheet {
    pub missed_keys: Vec<Bytes>,
    pub missed_ranks: Vec<Rank>,
    pub is_cleared: bool,
    pub deleted: HashSet<Rank>,
    pub inserted: BTreeMap<Rank, Entry>,
    inserted_keys: HashMap<Bytes, Rank>,
    pub leases: HashMap<Rank, Change>,
}

impl Sheet {
    pub fn has_missed(&self) -> bool {
        !(self.missed_keys.is_empty() && self.missed_ranks.is_empty())
    }

    pub fn has_changes(&self) -> bool {
        self.is_cleared
            || !(self.deleted.is_empty() && self.inserted.is_empty() && self.leases.is_empty())
    }
}

pub struct Sketch<'a> {
    pub known: &'a BTreeMap<QueueId, Known>,
    pub leases: &'a Leases,
    pub key_in: KeyIn,
    pub sheets: BTreeMap<QueueId, Sheet>,
    pub values: BTreeMap<Bytes, Option<Bytes>>,
}

impl Draft for Sketch<'_> {
    fn edit(&mut self, queue: &QueueId, edit: &mut dyn FnMut(&mut dyn Rows)) {
        let (sheet, known) = (self.sheets.entry(queue.clone()).or_default(), self.known.get(queue));
        edit(&mut SketchedQueue { queue, sheet, known, leases: self.leases, key_in: self.key_in });
    }

    fn set(&mut self, key: &Bytes, value: Option<Bytes>) {
        self.values.insert(key.clone(), value);
    }
}

struct SketchedQueue<'a> {
    queue: &'a QueueId,
    sheet: &'a mut Sheet,
    known: Option<&'a Known>,
    leases: &'a Leases,
    key_in: KeyIn,
}

impl SketchedQueue<'_> {
    fn stored(&self, rank: Rank) -> Option<Entry> {
        let is_gone = self.sheet.is_cleared || self.sheet.deleted.contains(&rank);
        self.known?.entries.get(&rank)?.clone().filter(|_| !is_gone)
    }

    fn erase(&mut self, rank: Rank) {
        match self.sheet.inserted.remove(&rank) {
            Some(entry) => _ = entry.unique.map(|unique| self.sheet.inserted_keys.remove(&unique)),
            None => _ = self.sheet.deleted.insert(rank),
        }
        if self.holder(rank) == Holder::ThisNode {
            self.release(rank);
        }
    }
}

impl Rows for SketchedQueue<'_> {
    fn find(&mut self, unique: &[u8]) -> Result<Option<Entry>, Error> {
        if let Some(rank) = self.sheet.inserted_keys.get(unique) {
            return Ok(self.sheet.inserted.get(rank).cloned());
        }
        let known = self.known.and_then(|known| known.keys.get(unique));
        self.sheet.missed_keys.extend(known.is_none().then(|| Bytes::copy_from_slice(unique)));
        Ok(known.and_then(|&rank| self.stored(rank?)))
    }

    fn get(&mut self, rank: Rank) -> Result<Option<Entry>, Error> {
        if let Some(entry) = self.sheet.inserted.get(&rank) {
            return Ok(Some(entry.clone()));
        }
        let is_known = self.known.is_some_and(|known| known.entries.contains_key(&rank));
        self.sheet.missed_ranks.extend((!is_known).then_some(rank));
        Ok(self.stored(rank))
    }

    fn holder(&self, rank: Rank) -> Holder {
        let is_elsewhere =
            || self.known.is_some_and(|known| known.leased_elsewhere.contains(&rank));
        match (self.leases.holder(self.queue, rank), self.sheet.leases.get(&rank)) {
            (Holder::Forfeited, _) => Holder::Forfeited,
            (_, Some(Change::Taken(_))) => Holder::ThisNode,
            (_, Some(Change::Ended)) => Holder::Nobody,
            (Holder::Nobody, None) if is_elsewhere() => Holder::AnotherNode,
            (holder, None) => holder,
        }
    }

    fn insert(&mut self, entry: &Entry) {
        self.sheet.inserted_keys.extend(entry.unique.clone().map(|unique| (unique, entry.rank)));
        self.sheet.inserted.insert(entry.rank, entry.clone());
    }

    fn remove(&mut self, entry: &Entry) {
        self.erase(entry.rank);
    }

    fn lease(&mut self, entry: &Entry) {
        if self.sheet.inserted.contains_key(&entry.rank) {
            let affinity = super::affinity(self.key_in, self.queue, entry);
            self.sheet.leases.insert(entry.rank, Change::Taken(affinity));
        }
    }

    fn remove_leased(&mut self, rank: Rank) {
        match self.holder(rank) {
            Holder::ThisNode => self.erase(rank),
            _ => self.release(rank),
        }
    }

    fn release(&mut self, rank: Rank) {
        if matches!(self.holder(rank), Holder::ThisNode | Holder::Forfeited) {
            self.sheet.leases.insert(rank, Change::Ended);
        }
    }

    fn clear(&mut self) -> Result<(), Error> {
        let held = self.leases.of(self.queue, None).map(|(rank, _)| (rank, Change::Ended));
        *self.sheet = Sheet {
            is_cleared: true,
            leases: held.collect(),
            missed_keys: std::mem::take(&mut self.sheet.missed_keys),
            missed_ranks: std::mem::take(&mut self.sheet.missed_ranks),
            ..Sheet::default()
        };
        Ok(())
    }
}
