//! The stored parcels as a source: whose turn it is, and when one is done with.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;

use arc_swap::ArcSwap;
use async_trait::async_trait;
use futures_util::future::BoxFuture;

use super::parcel::{Parcel, bookmark};
use crate::clock::Time;
use crate::flow::{Arrival, Context, Limit, Source, SourceError, Watermark, hold, upload};
use crate::formats::Reading;
use crate::message::{Custody, Settled};
use crate::store::{self, Claim, Entry, Holder, Op, QueueId, Rank, Tables};
use crate::units::MIB;

/// Jobs take turns, so that a small one does not wait for the end of a large one.
const MAX_OPEN_JOBS: usize = 4;
const CLAIM: Claim = Claim { count: 256, bytes: MIB, up_to: i64::MAX };
/// An upload is a small entry that stands for much work, so a node leaves some for the others.
const CLAIM_AMONG_NODES: Claim = Claim { count: 16, ..CLAIM };

/// A parcel with records that are not yet safe.
struct Unsettled {
    rank: Rank,
    upload: Option<u64>,
    watermark: Watermark,
    is_read: bool,
}

enum Turn {
    Claimed(store::Claimed),
    Read(Box<Parcel>, io::Result<()>),
}

pub struct Parcels {
    queue: QueueId,
    context: Arc<Context>,
    reading: Arc<ArcSwap<Reading>>,
    claimed: VecDeque<Entry>,
    open: VecDeque<Box<Parcel>>,
    /// By the sequence number of their ranks.
    unsettled: BTreeMap<u64, Unsettled>,
    /// What is being waited for. Kept here so that `next` can be cancelled.
    turn: Option<BoxFuture<'static, Result<Turn, String>>>,
    /// The store can have parcels that are not to be had, since other nodes are reading them.
    next_claim: Time,
}

#[async_trait]
impl Source for Parcels {
    fn custody(&self) -> Custody {
        Custody::Store
    }

    async fn next(&mut self, limit: Limit) -> Result<Option<Vec<Arrival>>, SourceError> {
        let context = Arc::clone(&self.context);
        loop {
            if let Some(turn) = &mut self.turn {
                let turn = turn.await;
                self.turn = None;
                match turn.map_err(SourceError::Fatal)? {
                    Turn::Claimed(claimed)
                        if claimed.entries.is_empty() && context.store.is_shared() =>
                    {
                        self.next_claim = context.clock.now() + store::POLL;
                    }
                    Turn::Claimed(claimed) => self.claimed.extend(claimed.entries),
                    Turn::Read(parcel, Ok(())) => self.open.push_front(parcel),
                    Turn::Read(mut parcel, Err(error)) => {
                        parcel.rewind();
                        self.open.push_back(parcel);
                        return Err(SourceError::Unavailable(format!("cannot unpack: {error}")));
                    }
                }
            }
            if self.wants_another() {
                match self.claimed.pop_front() {
                    Some(entry) => self.begin(&entry),
                    None if self.is_behind_the_store() => self.claim(),
                    None => {}
                }
                if self.turn.is_some() {
                    continue;
                }
            }
            let Some(parcel) = self.open.pop_front() else {
                if self.claimed.is_empty() {
                    let (queue, known) = (&self.queue, self.unsettled.len() as u64);
                    context.clock.reach(Some(self.next_claim)).await;
                    context.store.until(|summary| summary.len(queue) > known).await;
                }
                continue;
            };
            if let Some(arrivals) = self.take_from(parcel, limit) {
                return Ok(Some(arrivals));
            }
        }
    }

    async fn settle(&mut self, outcomes: &[Settled]) {
        for run in outcomes.chunk_by(|a, b| a.ticket.stream == b.ticket.stream) {
            let sequence = run[0].ticket.stream.cast_unsigned();
            if let Some(parcel) = self.unsettled.get_mut(&sequence) {
                parcel.watermark.settle_safe(run);
                self.note_progress(sequence);
            }
        }
    }

    async fn close(&mut self) {
        // Whoever takes over under this name must be able to claim them.
        if let Some(Ok(Turn::Claimed(claimed))) =
            futures_util::future::OptionFuture::from(self.turn.take()).await
        {
            self.claimed.extend(claimed.entries);
        }
        let ranks = self
            .claimed
            .iter()
            .map(|entry| entry.rank)
            .chain(self.unsettled.values().map(|parcel| parcel.rank));
        self.context.bookmarks.save_for_other_nodes(&self.context.store);
        self.context.store.tidy(vec![Op::Release(self.queue.clone(), ranks.collect())]);
    }
}

impl Parcels {
    pub fn new(queue: QueueId, context: Arc<Context>, reading: Arc<ArcSwap<Reading>>) -> Self {
        let (claimed, open, unsettled, turn, next_claim) = Default::default();
        Self { queue, context, reading, claimed, open, unsettled, turn, next_claim }
    }

    fn wants_another(&self) -> bool {
        self.open.len() < MAX_OPEN_JOBS && self.open.iter().all(|parcel| parcel.is_job())
    }

    fn is_behind_the_store(&self) -> bool {
        self.context.store.len(&self.queue) > self.unsettled.len() as u64
            && self.context.clock.now() >= self.next_claim
    }

    fn claim(&mut self) {
        let claim = if self.context.store.is_shared() { CLAIM_AMONG_NODES } else { CLAIM };
        let claiming = self.context.store.claim(self.queue.clone(), claim);
        self.turn = Some(Box::pin(async {
            claiming.await.map(Turn::Claimed).map_err(|error| error.to_string())
        }));
    }

    fn begin(&mut self, entry: &Entry) {
        let (rank, message) = (entry.rank, hold::decode(&self.queue, &entry.value));
        let upload = message.as_ref().and_then(|message| message.meta.rare.as_ref()?.upload);
        self.unsettled.insert(
            rank.sequence,
            Unsettled { rank, upload, watermark: Watermark::default(), is_read: false },
        );
        let Some(message) = message else { return };
        let parcel = Parcel::new(&self.queue, rank, message, self.reading.load_full());
        self.read_on(Box::new(parcel));
    }

    fn read_on(&mut self, mut parcel: Box<Parcel>) {
        let (context, queue) = (Arc::clone(&self.context), self.queue.clone());
        let is_quick = parcel.is_quick(&context.store);
        let read = move || {
            let outcome = parcel.read_on(&context, &queue);
            Turn::Read(parcel, outcome)
        };
        self.turn = Some(if is_quick {
            Box::pin(std::future::ready(Ok(read())))
        } else {
            let reading = tokio::task::spawn_blocking(read);
            Box::pin(async { reading.await.map_err(|error| error.to_string()) })
        });
    }

    /// `None` if the parcel has nothing ready.
    fn take_from(&mut self, mut parcel: Box<Parcel>, limit: Limit) -> Option<Vec<Arrival>> {
        let (arrivals, sequence) = (limit.take(&mut parcel.unread), parcel.rank.sequence);
        let unsettled = self.unsettled.get_mut(&sequence)?;
        arrivals.iter().for_each(|arrival| unsettled.watermark.track(arrival.ticket.position));
        if parcel.is_exhausted() {
            unsettled.is_read = true;
            self.note_progress(sequence);
        } else if arrivals.is_empty() {
            self.read_on(parcel);
        } else {
            self.open.push_back(parcel);
        }
        (!arrivals.is_empty()).then_some(arrivals)
    }

    fn note_progress(&mut self, sequence: u64) {
        let (bookmark, Some(parcel)) =
            (bookmark(&self.queue, sequence), self.unsettled.get(&sequence))
        else {
            return;
        };
        if !(parcel.is_read && parcel.watermark.is_settled()) {
            return parcel
                .watermark
                .reached()
                .into_iter()
                .for_each(|read| self.context.bookmarks.set(&bookmark, read));
        }
        let (queue, rank, upload) = (self.queue.clone(), parcel.rank, parcel.upload);
        let remove = Op::Remove(queue.clone(), vec![rank]);
        match upload {
            Some(lane) => {
                let work = move |tables: &mut Tables| {
                    // Otherwise another node has taken over, and is reading the chunks.
                    let is_own = tables.edit(&queue, |parcels| Ok(parcels.holder(rank)))?
                        == Holder::ThisNode;
                    let delete = is_own.then(|| upload::delete(lane));
                    tables.apply(&Vec::from_iter([remove.clone()].into_iter().chain(delete)))
                };
                self.context.store.transact(work, drop);
            }
            None => self.context.store.tidy(vec![remove]),
        }
        self.unsettled.remove(&sequence);
        self.context.bookmarks.remove(&bookmark);
    }
}
