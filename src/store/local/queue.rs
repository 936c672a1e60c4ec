//! One queue's state in memory: its size, its leases and where to read next.
//!
//! A log-structured store leaves a tombstone for each removed entry, and a scan from the start would
//! wade through them all. So reads go on from a cursor. The few entries that land behind it (urgent
//! ones, released ones) are remembered by rank and fetched one by one.

use std::collections::BTreeSet;

use bytes::{Buf, BufMut, Bytes};
use foldhash::HashMap;

use super::census::Census;
use super::disk::Disk;
use crate::store::{Claim, Claimed, Entry, Error, MAX_PAGE_BYTES, Rank, Usage};

/// Past this many entries behind the cursor, the cursor goes back instead.
const MAX_BEHIND: usize = if cfg!(test) { 8 } else { 16_384 };
pub const ENTRY: u8 = b'e';
const UNIQUE: u8 = b'u';

pub struct Queue {
    /// Prefixes this queue's keys. An emptied queue gets a new one, and so a range without tombstones.
    pub number: u64,
    pub usage: Usage,
    pub is_edited: bool,
    pub census: Census,
    pub leases: HashMap<Rank, Lease>,
    /// Every unleased entry is at or after the cursor, or in `behind`.
    cursor: Rank,
    behind: BTreeSet<Rank>,
    /// No entry, leased or not, is before this.
    floor: Rank,
}

/// What removing an entry needs to know of it.
pub struct Lease {
    pub bytes: u64,
    pub unique: Option<Bytes>,
}

impl Lease {
    pub fn of(entry: &Entry) -> Self {
        let unique = entry.unique.as_deref().map(Bytes::copy_from_slice);
        Self { bytes: entry.size(), unique }
    }
}

impl Queue {
    pub fn new(number: u64, usage: Usage) -> Self {
        let (leases, behind) = Default::default();
        Self {
            number,
            usage,
            is_edited: false,
            census: Census::new(usage.len == 0),
            leases,
            cursor: Rank::FIRST,
            behind,
            floor: Rank::FIRST,
        }
    }

    pub fn unleased(&self) -> u64 {
        self.usage.len.saturating_sub(self.leases.len() as u64)
    }

    pub fn add(&mut self, entry: &Entry) {
        self.usage.len += 1;
        self.usage.bytes += entry.size();
        self.floor = self.floor.min(entry.rank);
        self.offer(entry.rank);
    }

    pub fn forget(&mut self, rank: Rank, bytes: u64) {
        self.usage.len = self.usage.len.saturating_sub(1);
        self.usage.bytes = self.usage.bytes.saturating_sub(bytes);
        self.leases.remove(&rank);
        self.behind.remove(&rank);
    }

    pub fn release(&mut self, rank: Rank) {
        if self.leases.remove(&rank).is_some() {
            self.offer(rank);
        }
    }

    pub fn lease(&mut self, entry: &Entry) {
        self.behind.remove(&entry.rank);
        self.leases.insert(entry.rank, Lease::of(entry));
    }

    fn offer(&mut self, rank: Rank) {
        if rank < self.cursor {
            self.behind.insert(rank);
            if self.behind.len() > MAX_BEHIND {
                self.cursor = std::mem::take(&mut self.behind).pop_first().unwrap_or(rank);
            }
        }
    }

    pub fn claim(&mut self, disk: &dyn Disk, claim: Claim) -> Result<Claimed, Error> {
        let (mut claimed, mut bytes) = (Claimed::default(), 0);
        let mut ahead = None;
        while self.unleased() > 0 {
            let entry = if let Some(&rank) = self.behind.first() {
                disk.get(&self.key(rank))?.map(|value| decode(rank, value)).transpose()?
            } else {
                let ahead = ahead.get_or_insert_with(|| self.entries_from(disk, self.cursor));
                let is_leased = |entry: &Entry| self.leases.contains_key(&entry.rank);
                ahead.find(|entry| !entry.as_ref().is_ok_and(is_leased)).transpose()?
            };
            let entry = entry.ok_or_else(|| Error::Damaged("a queue has lost entries".into()))?;
            self.cursor = self.cursor.max(entry.rank);
            let satisfied = claimed.entries.len() >= claim.count || bytes >= claim.bytes;
            if satisfied || entry.rank.order > claim.up_to {
                claimed.next = Some(entry.rank.order);
                break;
            }
            bytes += entry.value.len();
            self.lease(&entry);
            claimed.entries.push(entry);
        }
        Ok(claimed)
    }

    pub fn scan(&mut self, disk: &dyn Disk, from: Rank, count: usize) -> Result<Vec<Entry>, Error> {
        let (mut page, mut bytes) = (Vec::new(), 0);
        for entry in self.entries_from(disk, from.max(self.floor)).take(count) {
            let entry = entry?;
            bytes += entry.value.len();
            page.push(entry);
            if bytes >= MAX_PAGE_BYTES {
                break;
            }
        }
        if let Some(first) = page.first().filter(|_| from <= self.floor) {
            self.floor = first.rank;
        }
        Ok(page)
    }

    fn entries_from<'d>(
        &self,
        disk: &'d dyn Disk,
        from: Rank,
    ) -> impl Iterator<Item = Result<Entry, Error>> + use<'d> {
        let end = self.key(Rank::LAST);
        disk.range(self.key(from)..end).map(|pair| {
            let (key, value) = pair?;
            decode(rank_of(&key)?, value)
        })
    }

    pub fn key(&self, rank: Rank) -> Bytes {
        let mut key = Vec::with_capacity(25);
        key.put_u8(ENTRY);
        key.put_u64(self.number);
        key.put_i64(rank.order ^ i64::MIN);
        key.put_u64(rank.sequence);
        key.into()
    }

    /// Under this key is the key of the entry that holds `unique`. A long one is hashed, since keys are
    /// limited to 64 KiB and users' keys are not; the tag keeps the two kinds apart.
    pub fn unique_key(&self, unique: &[u8]) -> Bytes {
        let digest = (unique.len() > 64)
            .then(|| aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, unique));
        let tag = u8::from(digest.is_some());
        [
            &[UNIQUE][..],
            &self.number.to_be_bytes(),
            &[tag],
            digest.as_ref().map_or(unique, AsRef::as_ref),
        ]
        .concat()
        .into()
    }
}

pub fn rank_of(key: &[u8]) -> Result<Rank, Error> {
    let mut rank = key.get(9..25).ok_or_else(|| Error::Damaged("a key is cut short".into()))?;
    Ok(Rank { order: rank.get_i64() ^ i64::MIN, sequence: rank.get_u64() })
}

/// The unique key's length plus one (0 for none), that key, then the value.
pub fn encode(entry: &Entry) -> Bytes {
    let unique = entry.unique.as_deref();
    let length = unique.map_or(0, |unique| unique.len() as u32 + 1);
    [&length.to_be_bytes()[..], unique.unwrap_or_default(), &entry.value].concat().into()
}

pub fn decode(rank: Rank, mut value: Bytes) -> Result<Entry, Error> {
    let cut_short = || Error::Damaged("an entry is cut short".into());
    let unique = match value.try_get_u32().map_err(|_| cut_short())?.checked_sub(1) {
        Some(length) if length as usize > value.len() => return Err(cut_short()),
        length => length.map(|length| value.split_to(length as usize)),
    };
    Ok(Entry { rank, value, unique })
}
