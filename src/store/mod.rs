//! Durable ordered queues and keys, as bytes.
//!
//! Invariants:
//! - Requests take effect in the order in which they were made, so a claim sees every earlier commit.
//! - A commit is atomic, and its callback runs only after it is synced. Commits that wait together
//!   share one sync.
//! - A claimed entry is *leased*: it stays on disk, hidden from other claims, until it is removed or
//!   released. Leases end with the process.

mod census;
mod disk;
mod embedded;
#[cfg(test)]
pub mod memory;
#[cfg(test)]
mod model_test;
mod queue;
mod table;
mod tables;
mod types;
mod worker;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot, watch};

pub use disk::Disk;
pub use embedded::Embedded;
pub use table::Table;
pub use tables::Tables;
pub use types::{Claim, Claimed, Entry, Error, Kind, Op, QueueId, Rank, Role, Usage};
use worker::Request;

/// What the store holds and how it is doing, readable while the disk is stuck.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    /// Lanes are added up: every id here has lane 0.
    pub queues: BTreeMap<QueueId, Usage>,
    pub bytes: u64,
    /// Why writes are failing. They are retried until they succeed.
    pub write_error: Option<String>,
    /// Why the store has stopped for good.
    pub failure: Option<String>,
}

impl Summary {
    pub fn len(&self, queue: &QueueId) -> u64 {
        self.queues.get(queue).map_or(0, |usage| usage.len)
    }
}

#[derive(Clone)]
pub struct Store {
    requests: mpsc::UnboundedSender<Request>,
    summary: watch::Receiver<Summary>,
    sequence: Arc<AtomicU64>,
    limit: u64,
    existed: bool,
}

impl Store {
    /// Opens what `disk` already holds. A store that does not exist is made by the first write.
    pub fn open(disk: Box<dyn Disk>, limit: u64) -> Result<Self, Error> {
        let sequence = Arc::new(AtomicU64::new(1));
        let existed = disk.exists();
        let tables = Tables::load(disk, Arc::clone(&sequence))?;
        let (requests, summary) = worker::spawn(tables);
        Ok(Self { requests, summary, sequence, limit, existed })
    }

    /// The first of `count` numbers that were never given out before, restarts included.
    pub fn sequence(&self, count: usize) -> u64 {
        self.sequence.fetch_add(count as u64, Ordering::Relaxed)
    }

    /// `synced` runs once `ops` are durable, and is dropped if they never become so.
    pub fn commit(&self, ops: Vec<Op>, synced: impl FnOnce() + Send + 'static) {
        self.transact(|tables| ops.into_iter().try_for_each(|op| tables.stage(op)), |()| synced());
    }

    /// A commit that waits for no sync, for changes whose loss costs at most a repeat.
    pub fn tidy(&self, ops: Vec<Op>) {
        self.send(Request::Commit(Box::new(|tables| {
            ops.into_iter().try_for_each(|op| tables.stage(op)).map(|()| None)
        })));
    }

    pub async fn committed(&self, ops: Vec<Op>) -> Result<(), Error> {
        self.transaction(|tables| ops.into_iter().try_for_each(|op| tables.stage(op))).await
    }

    /// Runs `work` alone, and gives its result to `synced` once its changes are durable.
    pub fn transact<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Tables) -> Result<T, Error> + Send + 'static,
        synced: impl FnOnce(T) + Send + 'static,
    ) {
        self.send(Request::Commit(Box::new(|tables| {
            let result = work(tables)?;
            Ok(Some(Box::new(|| synced(result))))
        })));
    }

    /// The same as a future. It takes its place in line when called, not when awaited.
    pub fn transaction<T, F>(&self, work: F) -> impl Future<Output = Result<T, Error>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut Tables) -> Result<T, Error> + Send + 'static,
    {
        let ((reply, answer), store) = (oneshot::channel(), self.clone());
        self.transact(work, |result| _ = reply.send(result));
        async move { answer.await.map_err(|_| store.stopped()) }
    }

    /// Leases the best entries that nobody has leased.
    pub fn claim(
        &self,
        queue: QueueId,
        claim: Claim,
    ) -> impl Future<Output = Result<Claimed, Error>> + use<> {
        self.read(move |tables| tables.claim(&queue, claim))
    }

    /// Leases these entries, bar those that are gone or leased.
    pub async fn lease(&self, queue: QueueId, ranks: Vec<Rank>) -> Result<Vec<Entry>, Error> {
        self.read(move |tables| tables.lease(&queue, &ranks)).await
    }

    /// A page of entries from `from` on, leased or not.
    pub async fn scan(
        &self,
        queue: QueueId,
        from: Rank,
        count: usize,
    ) -> Result<Vec<Entry>, Error> {
        self.read(move |tables| tables.scan(&queue, from, count)).await
    }

    /// The lanes of this queue that hold anything, each with its number of unleased entries.
    pub async fn lanes(&self, queue: QueueId) -> Result<Vec<(u64, u64)>, Error> {
        self.read(move |tables| Ok(tables.lanes(&queue))).await
    }

    /// Every key that starts with `prefix`, less the prefix, with its value.
    pub async fn values(&self, prefix: String) -> Result<Vec<(Bytes, Bytes)>, Error> {
        self.read(move |tables| tables.values(prefix.as_bytes())).await
    }

    /// Syncs and unlocks the store. Later requests fail.
    pub async fn close(&self) {
        self.send(Request::Close);
        self.requests.closed().await;
    }

    pub fn summary(&self) -> watch::Ref<'_, Summary> {
        self.summary.borrow()
    }

    pub fn len(&self, queue: &QueueId) -> u64 {
        self.summary().len(queue)
    }

    /// Whether it was there when it was opened.
    pub fn existed(&self) -> bool {
        self.existed
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// The limit is soft. Writes are never refused, or a full store could not be drained; sources
    /// are held back instead.
    pub fn is_full(&self, summary: &Summary) -> bool {
        summary.bytes >= self.limit || summary.write_error.is_some()
    }

    pub async fn space(&self) {
        self.until(|summary| !self.is_full(summary)).await;
    }

    /// Waits until the summary meets `condition`, which may be never.
    pub async fn until(&self, condition: impl FnMut(&Summary) -> bool) {
        if self.summary.clone().wait_for(condition).await.is_err() {
            std::future::pending::<()>().await;
        }
    }

    pub async fn failed(&self) -> Error {
        self.until(|summary| summary.failure.is_some()).await;
        self.stopped()
    }

    /// Takes its place in line when called, not when awaited.
    fn read<T, F>(&self, read: F) -> impl Future<Output = Result<T, Error>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut Tables) -> Result<T, Error> + Send + 'static,
    {
        let (reply, answer) = oneshot::channel();
        self.send(Request::Read(Box::new(move |tables| {
            _ = reply.send(read(tables)?);
            Ok(())
        })));
        let store = self.clone();
        async move { answer.await.map_err(|_| store.stopped()) }
    }

    fn send(&self, request: Request) {
        // A stopped store drops the request, and with it the acknowledgements that it carries.
        _ = self.requests.send(request);
    }

    fn stopped(&self) -> Error {
        Error::Stopped(self.summary().failure.clone().unwrap_or("the store is closed".into()))
    }
}
