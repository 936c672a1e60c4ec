//! Where waiting messages and signals meet. Each arrival is one transaction with everything that it
//! touches, so a waiter is woken or times out, never both.
//!
//! A waiter is an entry of the stage's timed hold, and waking it is moving it to the front. The first
//! waiter of a key is found by that key alone. Only further waiters and signals need a [`Meeting`].

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::state::Slot;
use crate::clock::Time;
use crate::message::Message;
use crate::store::{Entry, Error, Kind, QueueId, Rank, Tables};

/// Copies of an unclaimed signal past this many are discarded as duplicates.
const MAX_UNCLAIMED: usize = 64;

#[derive(Default, Serialize, Deserialize)]
struct Meeting {
    /// Waiters other than the first have the numbers from 1 to this.
    further_waiters: u64,
    /// The last of their deadlines.
    waited_until: Time,
    signal: Option<Signal>,
}

#[derive(Serialize, Deserialize)]
struct Signal {
    body: Bytes,
    kept_until: Time,
    /// The sinks that hold a copy to dead-letter, and where. Empty once a waiter has claimed it.
    unclaimed: Vec<(Arc<str>, Rank)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Signalled {
    Taken,
    Duplicate,
}

pub struct Rendezvous {
    waiters: QueueId,
    meetings: QueueId,
    now: Time,
}

impl Rendezvous {
    pub fn new(stage: &str, now: Time) -> Self {
        Self { waiters: QueueId::new(Kind::Wait, stage), meetings: QueueId::state(stage), now }
    }

    /// `waiter` is the encoded message.
    pub fn wait(
        &self,
        tables: &mut Tables,
        key: &Bytes,
        deadline: Time,
        waiter: &Bytes,
    ) -> Result<(), Error> {
        let (slot, mut meeting) = self.read(tables, key)?;
        if let Some(signal) = &mut meeting.signal {
            self.wake(tables, waiter, &signal.body)?;
            if signal.unclaimed.is_empty() {
                return Ok(());
            }
            for (sink, rank) in signal.unclaimed.drain(..) {
                tables.edit(&QueueId::new(Kind::Unclaimed, &sink), |unclaimed| {
                    unclaimed.take_ranked(rank)
                })?;
            }
            return self.write(tables, slot, &meeting);
        }
        let is_first = tables.edit(&self.waiters, |waiters| {
            let mut unique = key.clone();
            // An overdue waiter can still have a number of a meeting that has expired.
            while waiters.find(&unique)?.is_some() {
                meeting.further_waiters += 1;
                unique = waiter_key(key, meeting.further_waiters);
            }
            let is_first = unique == key;
            waiters.insert(&Entry {
                rank: waiters.rank(deadline.0),
                value: waiter.clone(),
                unique: Some(unique),
            });
            Ok(is_first)
        })?;
        if is_first {
            return Ok(());
        }
        meeting.waited_until = meeting.waited_until.max(deadline);
        self.write(tables, slot, &meeting)
    }

    /// If nobody is waiting, `sink` keeps `record`, the encoded message, until `keep_until`.
    pub fn signal(
        &self,
        tables: &mut Tables,
        key: &Bytes,
        body: &Bytes,
        (sink, record, keep_until): (&Arc<str>, &Bytes, Time),
    ) -> Result<Signalled, Error> {
        let (slot, mut meeting) = self.read(tables, key)?;
        if meeting
            .signal
            .as_ref()
            .is_some_and(|signal| !(1..MAX_UNCLAIMED).contains(&signal.unclaimed.len()))
        {
            return Ok(Signalled::Duplicate);
        }
        let mut woke_any = false;
        for number in 0..=meeting.further_waiters {
            // One whose time is up may already have been sent on as timed out, before a crash.
            let taken = tables.edit(&self.waiters, |waiters| {
                let waiter = waiters.find(&waiter_key(key, number))?;
                Ok(waiter
                    .filter(|entry| entry.rank.order > self.now.0 && !waiters.is_leased(entry.rank))
                    .inspect(|entry| waiters.remove(entry)))
            })?;
            if let Some(waiter) = taken {
                self.wake(tables, &waiter.value, body)?;
                woke_any = true;
            }
        }
        let signal = meeting.signal.get_or_insert(Signal {
            body: body.clone(),
            kept_until: keep_until,
            unclaimed: Vec::new(),
        });
        signal.kept_until = keep_until;
        if !woke_any {
            let rank = tables.edit(&QueueId::new(Kind::Unclaimed, sink), |unclaimed| {
                let entry = Entry {
                    rank: unclaimed.rank(keep_until.0),
                    value: record.clone(),
                    unique: None,
                };
                unclaimed.insert(&entry);
                Ok(entry.rank)
            })?;
            signal.unclaimed.push((Arc::clone(sink), rank));
        }
        self.write(tables, slot, &meeting).map(|()| Signalled::Taken)
    }

    fn wake(&self, tables: &mut Tables, waiter: &[u8], signal: &Bytes) -> Result<(), Error> {
        let mut message =
            Message::decode(waiter).map_err(|error| Error::Damaged(error.to_string()))?;
        (message.meta.rare_mut().signal, message.meta.due) = (Some(signal.clone()), Some(self.now));
        tables.edit(&self.waiters, |waiters| {
            waiters.insert(&Entry {
                rank: waiters.rank(self.now.0),
                value: message.encode(),
                unique: None,
            });
            Ok(())
        })
    }

    fn read(&self, tables: &mut Tables, key: &Bytes) -> Result<(Slot<Meeting>, Meeting), Error> {
        let mut slot = tables.edit(&self.meetings, |meetings| {
            Slot::<Meeting>::read(meetings, key.clone(), self.now)
        })?;
        let mut meeting = slot.take().unwrap_or_default();
        meeting.signal.take_if(|signal| signal.kept_until <= self.now);
        Ok((slot, meeting))
    }

    fn write(
        &self,
        tables: &mut Tables,
        slot: Slot<Meeting>,
        meeting: &Meeting,
    ) -> Result<(), Error> {
        let until = meeting
            .signal
            .as_ref()
            .map_or(Time(0), |signal| signal.kept_until)
            .max(meeting.waited_until);
        tables.edit(&self.meetings, |meetings| slot.write(meetings, meeting, until))
    }
}

/// No key that is text has 0xFF in it.
fn waiter_key(key: &Bytes, number: u64) -> Bytes {
    if number == 0 {
        key.clone()
    } else {
        [key, &[0xFF][..], &number.to_be_bytes()].concat().into()
    }
}

/// The key that a `wait` or a `delay` holds an entry under.
pub fn key_of(entry: &Entry) -> Option<&[u8]> {
    let unique = entry.unique.as_deref()?;
    Some(
        unique
            .len()
            .checked_sub(9)
            .filter(|&end| unique[end] == 0xFF)
            .map_or(unique, |end| &unique[..end]),
    )
}
