//! Values that stages keep by key, each until a time. They are entries of a [`Kind::State`] queue,
//! ranked by that time, so one sweep of the queue's head clears away all that has expired.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Context;
use crate::clock::Clock;
use crate::clock::Time;
use crate::message::{Ack, Rider};
use crate::store::{Claim, Entry, Error, Kind, Op, QueueId, Store, Summary, Table, Tables, Work};

const SWEEP_EVERY: Duration = Duration::from_secs(10);
const SWEEP_BATCH: usize = 4096;

/// What a key holds.
pub struct Slot<T> {
    key: Bytes,
    /// Even an expired entry has to be removed before a new one is added.
    stored: Option<Entry>,
    /// With its expiry.
    pub live: Option<(T, Time)>,
}

impl<T: Serialize + DeserializeOwned> Slot<T> {
    pub fn read(table: &mut Table<'_>, key: Bytes, now: Time) -> Result<Self, Error> {
        let stored = table.find(&key)?;
        let decode = |entry: &Entry| {
            Ok::<_, Error>((
                postcard::from_bytes(&entry.value).map_err(damaged)?,
                Time(entry.rank.order),
            ))
        };
        let live =
            stored.as_ref().filter(|entry| entry.rank.order > now.0).map(decode).transpose()?;
        Ok(Self { key, stored, live })
    }

    pub fn take(&mut self) -> Option<T> {
        self.live.take().map(|(value, _)| value)
    }

    /// Nothing else may have written the key since it was read.
    pub fn write(self, table: &mut Table<'_>, value: &T, until: Time) -> Result<(), Error> {
        self.stored.iter().for_each(|old| table.remove(old));
        let value = postcard::to_vec(value).map_err(damaged)?.into();
        table.insert(&Entry { rank: table.rank(until.0), value, unique: Some(self.key) });
        Ok(())
    }
}

fn damaged(error: impl std::fmt::Display) -> Error {
    Error::Damaged(format!("a stage's state cannot be read: {error}"))
}

/// Adds to a transaction that stores messages what their acknowledgements have riding on them.
pub fn with_riders<T, W: Work<T>>(acks: &mut [Ack], work: W) -> impl Work<T> + use<T, W> {
    let riders: Vec<Box<Rider>> = acks.iter_mut().filter_map(Ack::take_riders).collect();
    move |tables: &mut Tables<'_>| {
        let result = work(tables)?;
        for first in &riders {
            for rider in std::iter::successors(Some(first), |rider| rider.next.as_ref()) {
                tables.edit(&rider.queue, |table| table.put(&rider.entry))?;
            }
        }
        Ok(result)
    }
}

/// Commits `ops`, which store the messages of `acks`, and then makes those safe.
pub fn keep(store: &Store, ops: Vec<Op>, mut acks: Vec<Ack>) {
    let work = with_riders(&mut acks, move |tables| tables.apply(&ops));
    store.transact(work, |()| acks.into_iter().for_each(Ack::safe));
}

/// Removes what has expired, whether or not its stage still exists. It ends with the store.
pub async fn sweep(context: Arc<Context>) {
    let states = |summary: &Summary| -> Vec<QueueId> {
        summary.queues.keys().filter(|queue| queue.kind == Kind::State).cloned().collect()
    };
    // A pipeline's test can span years, and its store goes with it.
    if matches!(context.clock, Clock::Stopwatch(_)) {
        return;
    }
    loop {
        context.store.until(|summary| !states(summary).is_empty()).await;
        tokio::time::sleep(SWEEP_EVERY).await;
        let queues = states(&context.store.summary());
        for queue in queues {
            loop {
                let claim =
                    Claim { count: SWEEP_BATCH, bytes: 8 << 20, up_to: context.clock.now().0 };
                let Ok(expired) = context.store.claim(queue.clone(), claim).await else { return };
                if expired.entries.is_empty() {
                    break;
                }
                context.store.tidy(vec![Op::Remove(
                    queue.clone(),
                    expired.entries.iter().map(|entry| entry.rank).collect(),
                )]);
            }
        }
    }
}
