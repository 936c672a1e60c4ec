//! Reads one parcel's records. Unless the parcel is quick, that may block.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use tokio::runtime::Handle;

use crate::flow::{Arrival, Context, jobs, upload};
use crate::formats::{Reading, Record, Records};
use crate::message::{Format, Message, Origin, Share, Ticket};
use crate::store::{self, Holder, QueueId, Rank};
use crate::units::KIB;

const READ_AHEAD: usize = 256;

pub struct Parcel {
    pub rank: Rank,
    message: Message,
    origin: Arc<Origin>,
    reading: Arc<Reading>,
    progress: Progress,
    /// Known for a parcel that is, or is part of, a job.
    total: u64,
    read: u64,
    safe_up_to: u64,
    bookmark: String,
    pub unread: VecDeque<Arrival>,
}

enum Progress {
    Unopened,
    Reading(Box<dyn Records>),
    Ended,
}

pub fn bookmark(queue: &QueueId, sequence: u64) -> String {
    format!("{}/parcel {sequence}.", queue.owner)
}

impl Parcel {
    pub fn new(queue: &QueueId, rank: Rank, message: Message, reading: Arc<Reading>) -> Self {
        let origin = Arc::new(message.meta.records(reading.format.of_records()));
        Self {
            rank,
            message,
            origin,
            reading,
            progress: Progress::Unopened,
            total: 0,
            read: 0,
            safe_up_to: 0,
            bookmark: bookmark(queue, rank.sequence),
            unread: VecDeque::new(),
        }
    }

    pub fn is_exhausted(&self) -> bool {
        self.unread.is_empty() && matches!(self.progress, Progress::Ended)
    }

    /// Whether reading it neither waits for anything nor takes as long as a change of threads.
    pub fn is_quick(&self, store: &store::Store) -> bool {
        let is_in_memory = self.upload().is_none() && self.message.meta.download().is_none();
        let payload = self.message.bytes();
        is_in_memory
            && !store.is_shared()
            && payload.len() <= 16 * KIB
            && !self.reading.format.is_table()
    }

    fn upload(&self) -> Option<u64> {
        self.message.meta.rare.as_ref()?.upload
    }

    /// As opposed to a payload or a downloaded file, which may be a part of one.
    pub fn is_job(&self) -> bool {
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
    pub fn read_on(&mut self, context: &Context, queue: &QueueId) -> io::Result<()> {
        if self.upload().is_some() && !self.is_own(&context.store, queue)? {
            self.progress = Progress::Ended;
        }
        if matches!(self.progress, Progress::Unopened) {
            let stored = if context.store.is_shared() {
                let fetching = context.bookmarks.fetch(&context.store, &self.bookmark);
                Handle::current().block_on(fetching).map_err(io::Error::other)?
            } else {
                context.bookmarks.get(&self.bookmark)
            };
            self.safe_up_to = self.safe_up_to.max(stored);
            self.count(context)?;
            self.progress = Progress::Reading(self.records(&context.store));
        }
        while self.unread.len() < READ_AHEAD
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
    pub fn rewind(&mut self) {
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
