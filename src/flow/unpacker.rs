//! Cuts payloads and uploads into a message for each record, in bounded memory.
//!
//! A *parcel* is stored whole and acknowledged. Its records are then read as from any other source,
//! by a [`Pump`], with a bookmark so that a restart goes on where it left off.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;

use arc_swap::ArcSwap;
use async_trait::async_trait;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::{
    Arrival, Batch, Context, Demand, Feed, Limit, Next, Node, Outlet, Pump, Resident, Residents,
    Source, SourceError, SourceState, Watermark, hold, jobs, state, upload,
};
use crate::clock::Time;
use crate::formats::{Reading, Record, Records};
use crate::message::{Custody, Format, Message, Origin, Settled, Share, Ticket};
use crate::store::{self, Claim, Entry, Holder, Kind, Op, QueueId, Rank, Tables};
use crate::units::MIB;

/// Jobs take turns, so that a small one does not wait for the end of a large one.
const MAX_OPEN_JOBS: usize = 4;
const CLAIM: Claim = Claim { count: 256, bytes: MIB, up_to: i64::MAX };
/// An upload is a small entry that stands for much work, so a node leaves some for the others.
const CLAIM_AMONG_NODES: Claim = Claim { count: 16, ..CLAIM };

pub struct Unpacker {
    queue: QueueId,
    context: Arc<Context>,
    reading: Arc<ArcSwap<Reading>>,
    /// Held while a downloaded file is copied into the store, which bounds the memory for that.
    copying: Arc<tokio::sync::Mutex<()>>,
    pump: Mutex<(Option<Pump>, Option<tokio::sync::watch::Receiver<SourceState>>)>,
}

impl Unpacker {
    pub fn wire(
        reading: &Reading,
        outlet: Outlet,
        next: Next,
        residents: &mut Residents,
    ) -> Arc<Self> {
        let (context, path) = (Arc::clone(&outlet.context), Arc::clone(&outlet.station.path));
        let unpacker = residents.get(&path, Some(Kind::Unpacking), || {
            let (queue, reading) = (
                QueueId::new(Kind::Unpacking, &path),
                ArcSwap::from_pointee(reading.clone()).into(),
            );
            Arc::new(Self {
                queue,
                context: Arc::clone(&context),
                reading,
                copying: Arc::default(),
                pump: Mutex::default(),
            })
        });
        unpacker.reading.store(reading.clone().into());
        let feed = Feed { next, outlet, max_size: usize::MAX, encoding: None };
        match &mut *unpacker.pump.lock() {
            (Some(pump), _) => pump.direct(feed),
            (pump, predecessor) => {
                let (claimed, open, unsettled, turn, next_claim) = Default::default();
                let (queue, reading) = (unpacker.queue.clone(), Arc::clone(&unpacker.reading));
                let source =
                    Parcels { queue, context, reading, claimed, open, unsettled, turn, next_claim };
                *pump = Some(Pump::spawn(Box::new(source), feed, predecessor.take()));
            }
        }
        unpacker
    }
}

impl Resident for Unpacker {
    fn retire(&self) {
        let (pump, predecessor) = &mut *self.pump.lock();
        *predecessor = pump.take().map(|pump| pump.state.clone()).or(predecessor.take());
    }
}

#[async_trait]
impl Node for Unpacker {
    async fn room(&self, demand: Demand) -> usize {
        if demand.custody == Custody::Source {
            self.context.store.space().await;
        }
        usize::MAX
    }

    fn push(&self, mut batch: Batch) {
        let store = &self.context.store;
        if store.is_shared() {
            // Any node may read the parcel, and only this one has the file.
            for envelope in batch.extract_if(.., |each| each.message.meta.download().is_some()) {
                let (store, queue, turn) =
                    (store.clone(), self.queue.clone(), Arc::clone(&self.copying));
                self.context.spawn(async move {
                    let _turn = turn.lock().await;
                    _ = upload::store_download(&store, queue, envelope).await;
                });
            }
        }
        let entry = |(sequence, message): (u64, &Message)| Entry {
            rank: Rank { order: 0, sequence },
            value: message.encode(),
            unique: None,
        };
        let messages = batch.iter().map(|each| &each.message);
        let entries = store.sequence(batch.len()).zip(messages).map(entry).collect();
        let acks = batch.into_iter().map(|each| each.ack).collect();
        state::keep(store, vec![Op::Put(self.queue.clone(), entries)], acks);
    }
}

/// A parcel that is being read.
struct Parcel {
    rank: Rank,
    message: Message,
    origin: Arc<Origin>,
    reading: Arc<Reading>,
    progress: Progress,
    /// Known for a parcel that is, or is part of, a job.
    total: u64,
    read: u64,
    safe_up_to: u64,
    bookmark: String,
    unread: VecDeque<Arrival>,
}

enum Progress {
    Unopened,
    Reading(Box<dyn Records>),
    Ended,
}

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

struct Parcels {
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
                run.iter()
                    .filter(|outcome| outcome.safe)
                    .for_each(|safe| parcel.watermark.settle(safe.ticket.position));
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
        let reading = self.reading.load_full();
        let origin = Arc::new(message.meta.records(reading.format.of_records()));
        self.read_off_the_executor(Box::new(Parcel {
            rank,
            message,
            origin,
            reading,
            progress: Progress::Unopened,
            total: 0,
            read: 0,
            safe_up_to: 0,
            bookmark: bookmark(&self.queue, rank.sequence),
            unread: VecDeque::new(),
        }));
    }

    fn read_off_the_executor(&mut self, mut parcel: Box<Parcel>) {
        let (context, queue) = (Arc::clone(&self.context), self.queue.clone());
        let reading = tokio::task::spawn_blocking(move || {
            let outcome = parcel.read_on(&context, &queue);
            Turn::Read(parcel, outcome)
        });
        self.turn = Some(Box::pin(async { reading.await.map_err(|error| error.to_string()) }));
    }

    /// `None` if the parcel has nothing ready.
    fn take_from(&mut self, mut parcel: Box<Parcel>, limit: Limit) -> Option<Vec<Arrival>> {
        let (arrivals, sequence) = (limit.take(&mut parcel.unread), parcel.rank.sequence);
        let unsettled = self.unsettled.get_mut(&sequence)?;
        arrivals.iter().for_each(|arrival| unsettled.watermark.track(arrival.ticket.position));
        if parcel.unread.is_empty() && matches!(parcel.progress, Progress::Ended) {
            unsettled.is_read = true;
            self.note_progress(sequence);
        } else if arrivals.is_empty() {
            self.read_off_the_executor(parcel);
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

fn bookmark(queue: &QueueId, sequence: u64) -> String {
    format!("{}/parcel {sequence}.", queue.owner)
}

impl Parcel {
    fn upload(&self) -> Option<u64> {
        self.message.meta.rare.as_ref()?.upload
    }

    /// As opposed to a payload or a downloaded file, which may be a part of one.
    fn is_job(&self) -> bool {
        self.upload().is_some() && self.message.meta.download().is_none()
    }

    fn records(&self, store: &store::Store) -> Box<dyn Records> {
        if let Some(lane) = self.upload() {
            return self.reading.records(upload::Reader::new(store, lane));
        }
        if let Some(download) = self.message.meta.download() {
            return self.reading.records_of_file(&download);
        }
        let payload = self.message.payload().cloned().unwrap_or_default();
        // After `body = body.attachment`, the text is a JSON string.
        let is_json = self.message.format == Format::Json;
        let text = is_json.then(|| serde_json::from_slice::<String>(&payload).ok()).flatten();
        self.reading.records(io::Cursor::new(text.map_or(payload, Into::into)))
    }

    /// A job is told its size before its first record sets out.
    fn count(&mut self, context: &Context) -> io::Result<()> {
        let Some(share) = self.message.meta.share() else { return Ok(()) };
        let (store, now) = (&context.store, context.clock.now());
        let (mut records, mut total) = (self.records(store), 0);
        while let Some(some) = records.read()? {
            total += some.len() as u64;
        }
        self.total = total;
        if self.is_job() {
            store.transact(move |tables| jobs::set_total(tables, share.job, total, now), drop);
        } else if total == 0 {
            let outcome = move || jobs::Outcome::new(share, jobs::Ending::Discarded, "empty", "");
            store.transact(move |tables| jobs::record(tables, &mut [outcome()], now), drop);
        }
        Ok(())
    }

    /// Reads until there is something to pass on, and a little further to find the end of a small parcel.
    fn read_on(&mut self, context: &Context, queue: &QueueId) -> io::Result<()> {
        if self.upload().is_some() && !self.is_own(&context.store, queue)? {
            self.progress = Progress::Ended;
        }
        if matches!(self.progress, Progress::Unopened) {
            let stored = context.bookmarks.fetch(&context.store, &self.bookmark);
            let stored = Handle::current().block_on(stored).map_err(io::Error::other)?;
            self.safe_up_to = self.safe_up_to.max(stored);
            self.count(context)?;
            self.progress = Progress::Reading(self.records(&context.store));
        }
        while self.unread.len() < CLAIM.count
            && let Progress::Reading(records) = &mut self.progress
        {
            match records.read()? {
                Some(records) => records.into_iter().for_each(|record| self.admit(record)),
                None => self.progress = Progress::Ended,
            }
        }
        Ok(())
    }

    /// Once this node is taken for dead, another reads the parcel, and then deletes its chunks.
    fn is_own(&self, store: &store::Store, queue: &QueueId) -> io::Result<bool> {
        if !store.is_shared() {
            return Ok(true);
        }
        let (queue, rank) = (queue.clone(), self.rank);
        let holder =
            store.consult(move |tables| tables.edit(&queue, |parcels| Ok(parcels.holder(rank))));
        Ok(Handle::current().block_on(holder).map_err(io::Error::other)? == Holder::ThisNode)
    }

    /// The next read starts again, and skips what has been taken.
    fn rewind(&mut self) {
        self.safe_up_to = self.safe_up_to.max(std::mem::take(&mut self.read));
        self.progress = Progress::Unopened;
    }

    fn admit(&mut self, Record { payload, line, fault }: Record) {
        self.read += 1;
        if self.read <= self.safe_up_to {
            return;
        }
        let mut message = self.message.child(payload, &self.origin, line);
        message.meta.rare.iter_mut().for_each(|rare| rare.upload = None);
        match message.meta.share() {
            Some(share) if self.is_job() => {
                message.meta.rare_mut().share = Some(Share::whole(share.job, line));
            }
            _ => message.meta.narrow_share(self.read - 1, self.total),
        }
        let ticket = Ticket { stream: self.rank.sequence.cast_signed(), position: self.read };
        self.unread.push_back(Arrival { message, ticket, fault });
    }
}
