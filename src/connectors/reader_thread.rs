//! Blocking reads, on a thread that stays a few batches ahead of its source.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::mpsc;

use crate::clock::Time;
use crate::flow::{Arrival, Limit, SourceError};
use crate::formats::Record;
use crate::message::{Message, Origin, Ticket};

const AHEAD: usize = 4;

type Read = Result<Vec<Arrival>, String>;

pub struct ReaderThread {
    batches: mpsc::Receiver<Read>,
    unread: VecDeque<Arrival>,
    /// Comes after `unread`.
    failure: Option<String>,
}

impl ReaderThread {
    /// `open` runs on the thread, and gives the function that reads a batch, or `None` at the end.
    pub fn spawn<F: FnMut() -> Option<Read>>(open: impl FnOnce() -> F + Send + 'static) -> Self {
        let (sender, batches) = mpsc::channel(AHEAD);
        let runtime = Handle::current();
        std::thread::spawn(move || {
            let mut read = open();
            // The place is reserved first, so that a finished batch never waits on this thread.
            while let Ok(place) = runtime.block_on(sender.reserve()) {
                let crashed = |_| Some(Err("an internal error while reading".into()));
                match catch_unwind(AssertUnwindSafe(&mut read)).unwrap_or_else(crashed) {
                    Some(Ok(batch)) if batch.is_empty() => {}
                    Some(Ok(batch)) => place.send(Ok(batch)),
                    Some(failure) => return place.send(failure),
                    None => return,
                }
            }
        });
        Self { batches, unread: VecDeque::new(), failure: None }
    }

    pub async fn next(&mut self, limit: Limit) -> Result<Option<Vec<Arrival>>, SourceError> {
        if self.unread.is_empty() && self.failure.is_none() {
            // All that are ready, so that the thread is woken once for them.
            let mut ready = Vec::new();
            self.batches.recv_many(&mut ready, AHEAD).await;
            for batch in ready {
                match batch {
                    Ok(batch) => self.unread.extend(batch),
                    Err(error) => self.failure = Some(error),
                }
            }
        }
        if self.unread.is_empty() {
            return self.failure.take().map_or(Ok(None), |error| Err(SourceError::Fatal(error)));
        }
        Ok(Some(limit.take(&mut self.unread)))
    }

    pub fn leftovers(&mut self) -> Vec<Arrival> {
        self.batches.close();
        let queued = std::iter::from_fn(|| self.batches.try_recv().ok()).flatten().flatten();
        self.unread.drain(..).chain(queued).collect()
    }
}

pub fn arrivals(
    records: Vec<Record>,
    origin: &Arc<Origin>,
    stream: i64,
    now: Time,
) -> Vec<Arrival> {
    let arrival = |Record { payload, line, fault }| Arrival {
        message: Message::new(Some(payload), Arc::clone(origin), line, now),
        ticket: Ticket { stream, position: line },
        fault,
    };
    records.into_iter().map(arrival).collect()
}
