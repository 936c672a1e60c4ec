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

use super::{
    Arrival, Batch, Context, Demand, Feed, Limit, Next, Node, Outlet, Pump, Resident, Residents,
    Source, SourceError, SourceState, Watermark, hold, jobs, state, upload,
};
use crate::formats::{Reading, Record, Records};
use crate::message::{Ack, Custody, Format, Message, Origin, Settled, Share, Ticket};
use crate::store::{self, Claim, Entry, Kind, Op, QueueId, Rank, Tables};
use crate::units::MIB;

/// Jobs take turns, so that a small one does not wait for the end of a large one.
const MAX_OPEN_JOBS: usize = 4;
const CLAIM: Claim = Claim { count: 256, bytes: MIB, up_to: i64::MAX };

pub struct Unpacker {
    queue: QueueId,
    context: Arc<Context>,
    reading: Arc<ArcSwap<Reading>>,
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
            Arc::new(Self { queue, context: Arc::clone(&context), reading, pump: Mutex::default() })
        });
        unpacker.reading.store(reading.clone().into());
        let feed = Feed { next, outlet, max_size: usize::MAX, encoding: None };
        match &mut *unpacker.pump.lock() {
            (Some(pump), _) => pump.direct(feed),
            (pump, predecessor) => {
                let (claimed, open, unsettled, turn) = Default::default();
                let (queue, reading) = (unpacker.queue.clone(), Arc::clone(&unpacker.reading));
                let source = Parcels { queue, context, reading, claimed, open, unsettled, turn };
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

    fn push(&self, batch: Batch) {
        let store = &self.context.store;
        let entry = |(sequence, message): (u64, &Message)| Entry {
            rank: Rank { order: 0, sequence },
            value: message.encode(),
            unique: None,
        };
        let entries = (store.sequence(batch.len())..)
            .zip(batch.iter().map(|each| &each.message))
            .map(entry)
            .collect();
        let (put, mut acks) = (
            Op::Put(self.queue.clone(), entries),
            Vec::from_iter(batch.into_iter().map(|each| each.ack)),
        );
        let riders: Vec<_> = acks.iter_mut().filter_map(Ack::take_riders).collect();
        let work = |tables: &mut Tables| {
            tables.stage(put).and_then(|()| state::put_riders(tables, riders))
        };
        store.transact(work, |()| acks.into_iter().for_each(Ack::safe));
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
        self.context.store.tidy(vec![Op::Release(self.queue.clone(), ranks.collect())]);
    }
}

impl Parcels {
    fn wants_another(&self) -> bool {
        self.open.len() < MAX_OPEN_JOBS && self.open.iter().all(|parcel| parcel.upload().is_some())
    }

    fn is_behind_the_store(&self) -> bool {
        self.context.store.len(&self.queue) > self.unsettled.len() as u64
    }

    fn claim(&mut self) {
        let claiming = self.context.store.claim(self.queue.clone(), CLAIM);
        self.turn = Some(Box::pin(async {
            claiming.await.map(Turn::Claimed).map_err(|error| error.to_string())
        }));
    }

    fn bookmark(&self, sequence: u64) -> String {
        format!("{}/parcel {sequence}.", self.queue.owner)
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
        let origin = Arc::new(message.meta.offspring("line", reading.format.of_records()));
        let safe_up_to = self.context.bookmarks.get(&self.bookmark(rank.sequence));
        self.read_off_the_executor(Box::new(Parcel {
            rank,
            message,
            origin,
            reading,
            progress: Progress::Unopened,
            total: 0,
            read: 0,
            safe_up_to,
            unread: VecDeque::new(),
        }));
    }

    fn read_off_the_executor(&mut self, mut parcel: Box<Parcel>) {
        let context = Arc::clone(&self.context);
        let reading = tokio::task::spawn_blocking(move || {
            let outcome = parcel.read_on(&context);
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
        let (bookmark, Some(parcel)) = (self.bookmark(sequence), self.unsettled.get(&sequence))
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
        let (remove, upload) = (Op::Remove(self.queue.clone(), vec![parcel.rank]), parcel.upload);
        match upload {
            Some(lane) => self.context.store.transact(
                move |tables| tables.stage(remove).and_then(|()| upload::delete(tables, lane)),
                drop,
            ),
            None => self.context.store.tidy(vec![remove]),
        }
        self.unsettled.remove(&sequence);
        self.context.bookmarks.remove(&bookmark);
    }
}

impl Parcel {
    fn upload(&self) -> Option<u64> {
        self.message.meta.rare.as_ref()?.upload
    }

    fn records(&self, store: &store::Store) -> Box<dyn Records> {
        if let Some(lane) = self.upload() {
            return self.reading.records(upload::Reader::new(store, lane));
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
        if self.upload().is_some() {
            store.transact(move |tables| jobs::set_total(tables, share.job, total, now), drop);
        } else if total == 0 {
            let outcome = jobs::Outcome::new(share, jobs::Ending::Discarded, "empty", "");
            store.transact(move |tables| jobs::record(tables, vec![outcome], now), drop);
        }
        Ok(())
    }

    /// Reads until there is something to pass on, and a little further to find the end of a small parcel.
    fn read_on(&mut self, context: &Context) -> io::Result<()> {
        if matches!(self.progress, Progress::Unopened) {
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
        match message.meta.rare.as_deref_mut() {
            Some(rare) if rare.upload.is_some() => {
                (rare.upload, rare.share) =
                    (None, rare.share.map(|share| Share::whole(share.job, line)));
            }
            _ => message.meta.narrow_share(self.read - 1, self.total),
        }
        let ticket = Ticket { stream: self.rank.sequence.cast_signed(), position: self.read };
        self.unread.push_back(Arrival { message, ticket, fault });
    }
}
