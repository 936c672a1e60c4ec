//! Durable ordered queues and keys, as bytes.
//!
//! Invariants:
//! - Requests take effect in the order in which they were made, so a claim sees every earlier commit.
//! - A commit is atomic, and its callback runs only after it is synced. Commits that wait together
//!   share one sync.
//! - A claimed entry is *leased*: it stays on disk, hidden from other claims, until it is removed or
//!   released. Leases end with the process, or on a shared store when the process is taken for dead.
//! - A transaction may be run more than once before it commits, so it must do nothing but use the
//!   tables.

#[cfg(test)]
mod conformance;
mod local;
mod sequence;
#[cfg(feature = "postgres")]
mod shared;
mod transaction;
mod types;
mod worker;

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot, watch};

pub use local::memory;
pub use local::{Disk, Embedded};
use sequence::{Numbers, Sequence};
use transaction::Closures;
pub use transaction::{Holder, Table, Tables, Work};
pub use types::{Claim, Claimed, Entry, Error, Kind, Lanes, Op, QueueId, Rank, Role, Usage};
use worker::{Answer, Backend, Editions, Read, Request};

/// The entry that crosses this is the last of a scan.
const MAX_PAGE_BYTES: usize = 8 << 20;
/// How often a shared store looks at what the other nodes have done.
pub const POLL: std::time::Duration = std::time::Duration::from_millis(250);

/// What the store holds and how it is doing, readable while the disk is stuck.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    /// Lanes are added up: every id here has lane 0.
    pub queues: BTreeMap<QueueId, Usage>,
    pub bytes: u64,
    /// How many processes share it, if it is shared.
    pub nodes: Option<u64>,
    /// Why writes are failing. They are retried until they succeed.
    pub write_error: Option<String>,
    /// Why the store has stopped for good.
    pub failure: Option<String>,
}

impl Summary {
    pub fn len(&self, queue: &QueueId) -> u64 {
        self.queues.get(queue).map_or(0, |usage| usage.len)
    }

    fn set_queues(&mut self, queues: &BTreeMap<QueueId, Usage>) -> bool {
        let changed = self.queues != *queues;
        if changed {
            self.queues.clone_from(queues);
            self.bytes = queues.values().map(|usage| usage.bytes).sum();
        }
        changed
    }
}

/// Hears when other nodes have changed one owner's queue, or have died.
pub struct Others {
    editions: Option<watch::Receiver<Editions>>,
    queue: QueueId,
    seen: Option<u64>,
}

impl Others {
    /// Cancel safe. Never returns unless the store is shared.
    pub async fn changed(&mut self) {
        if let Some(editions) = &mut self.editions
            && let Ok(now) =
                editions.wait_for(|all| all.get(&self.queue) != self.seen.as_ref()).await
        {
            return self.seen = now.get(&self.queue).copied();
        }
        std::future::pending::<()>().await;
    }

    pub fn have_changed(&mut self) -> bool {
        let Some(editions) = &self.editions else { return false };
        let now = editions.borrow().get(&self.queue).copied();
        std::mem::replace(&mut self.seen, now) != now
    }
}

#[derive(Clone)]
pub struct Store {
    requests: mpsc::UnboundedSender<Request>,
    summary: watch::Receiver<Summary>,
    editions: Option<watch::Receiver<Editions>>,
    sequence: Arc<Sequence>,
    limit: u64,
    existed: bool,
}

impl Store {
    /// Opens what `disk` already holds. A store that does not exist is made by the first write.
    pub fn open(disk: Box<dyn Disk>, limit: u64) -> Result<Self, Error> {
        let existed = disk.exists();
        let (backend, sequence) = local::Local::open(disk)?;
        Ok(Self { existed, ..Self::on(Box::new(backend), sequence, limit) })
    }

    /// Joins the nodes that share `database`. Held entries for which `key_in` finds the same key are
    /// leased by one node at a time, which keeps them in order.
    #[cfg(feature = "postgres")]
    pub async fn join(
        database: crate::database::Database,
        key_in: shared::KeyIn,
        limit: u64,
    ) -> Result<Self, Error> {
        let backend = shared::Shared::join(database, key_in).await?;
        let (editions, sequence) = (Some(backend.editions()), backend.sequence());
        Ok(Self { editions, ..Self::on(Box::new(backend), sequence, limit) })
    }

    fn on(backend: Box<dyn Backend>, sequence: Arc<Sequence>, limit: u64) -> Self {
        let (requests, summary) = worker::spawn(backend);
        Self { requests, summary, editions: None, sequence, limit, existed: true }
    }

    pub fn is_shared(&self) -> bool {
        self.editions.is_some()
    }

    pub fn others(&self, queue: &QueueId) -> Others {
        let (editions, queue) = (self.editions.clone(), queue.lane(0));
        let seen = editions.as_ref().and_then(|editions| editions.borrow().get(&queue).copied());
        Others { editions, queue, seen }
    }

    /// The first `count` of these were never given out before, by any node.
    pub fn sequence(&self, count: usize) -> Numbers {
        self.sequence.take(count)
    }

    /// A rank that no entry has had.
    pub fn rank(&self, order: i64) -> Rank {
        Rank { order, sequence: self.sequence.next() }
    }

    /// `synced` runs once `ops` are durable, and is dropped if they never become so.
    pub fn commit(&self, ops: Vec<Op>, synced: impl FnOnce() + Send + 'static) {
        self.transact(move |tables| tables.apply(&ops), |()| synced());
    }

    /// A commit that waits for no sync, for changes whose loss costs at most a repeat.
    pub fn tidy(&self, ops: Vec<Op>) {
        self.submit(move |tables| tables.apply(&ops), drop, false);
    }

    pub async fn committed(&self, ops: Vec<Op>) -> Result<(), Error> {
        self.transaction(move |tables| tables.apply(&ops)).await
    }

    /// Runs `work` alone, and gives its result to `synced` once its changes are durable.
    pub fn transact<T: Send + 'static>(
        &self,
        work: impl Work<T>,
        synced: impl FnOnce(T) + Send + 'static,
    ) {
        self.submit(work, synced, true);
    }

    /// The same as a future. It takes its place in line when called, not when awaited.
    pub fn transaction<T: Send + 'static, F: Work<T>>(
        &self,
        work: F,
    ) -> impl Future<Output = Result<T, Error>> + use<T, F> {
        self.awaited(work, true)
    }

    /// The same, but its changes may yet be lost in a crash.
    pub fn consult<T: Send + 'static, F: Work<T>>(
        &self,
        work: F,
    ) -> impl Future<Output = Result<T, Error>> + use<T, F> {
        self.awaited(work, false)
    }

    /// Leases the best entries that nobody has leased.
    pub fn claim(
        &self,
        queue: QueueId,
        claim: Claim,
    ) -> impl Future<Output = Result<Claimed, Error>> + use<> {
        self.read(Read::Claim(queue, claim), |answer| match answer {
            Answer::Claimed(claimed) => Some(claimed),
            _ => None,
        })
    }

    /// Leases these entries, bar those that are gone or leased.
    pub async fn lease(&self, queue: QueueId, ranks: Vec<Rank>) -> Result<Vec<Entry>, Error> {
        self.read(Read::Lease(queue, ranks), entries).await
    }

    /// A page of entries from `from` on, leased or not.
    pub async fn scan(
        &self,
        queue: QueueId,
        from: Rank,
        count: usize,
    ) -> Result<Vec<Entry>, Error> {
        self.read(Read::Scan(queue, from, count), entries).await
    }

    /// The lanes of this queue. `since` is 0, or an earlier answer's edition.
    pub async fn lanes(&self, queue: QueueId, since: u64) -> Result<Lanes, Error> {
        self.read(Read::Lanes(queue, since), lanes).await
    }

    /// Up to `count` of the lanes that hold anything, in order, from the lane of `from` on.
    pub async fn next_lanes(&self, from: QueueId, count: usize) -> Result<Vec<QueueId>, Error> {
        let found = self.read(Read::NextLanes(from.clone(), count), lanes).await?;
        Ok(found.lanes.into_iter().map(|(lane, _)| from.lane(lane)).collect())
    }

    /// Every key that starts with `prefix`, less the prefix, with its value.
    pub async fn values(&self, prefix: String) -> Result<Vec<(Bytes, Bytes)>, Error> {
        let values = |answer| if let Answer::Values(values) = answer { Some(values) } else { None };
        self.read(Read::Values(prefix), values).await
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

    fn submit<T: Send + 'static>(
        &self,
        work: impl Work<T>,
        finish: impl FnOnce(T) + Send + 'static,
        needs_sync: bool,
    ) {
        self.send(Request::Commit(Box::new(Closures { work, finish, result: None, needs_sync })));
    }

    fn awaited<T: Send + 'static, F: Work<T>>(
        &self,
        work: F,
        needs_sync: bool,
    ) -> impl Future<Output = Result<T, Error>> + use<T, F> {
        let ((reply, answer), store) = (oneshot::channel(), self.clone());
        self.submit(work, |result| _ = reply.send(result), needs_sync);
        async move { answer.await.map_err(|_| store.stopped()) }
    }

    /// Takes its place in line when called, not when awaited.
    fn read<T>(
        &self,
        read: Read,
        open: fn(Answer) -> Option<T>,
    ) -> impl Future<Output = Result<T, Error>> + use<T> {
        let ((reply, answer), store) = (oneshot::channel(), self.clone());
        self.send(Request::Read(read, reply));
        async move { answer.await.ok().and_then(open).ok_or_else(|| store.stopped()) }
    }

    fn send(&self, request: Request) {
        // A stopped store drops the request, and with it the acknowledgements that it carries.
        _ = self.requests.send(request);
    }

    fn stopped(&self) -> Error {
        Error::Stopped(self.summary().failure.clone().unwrap_or("the store is closed".into()))
    }
}

fn entries(answer: Answer) -> Option<Vec<Entry>> {
    if let Answer::Entries(entries) = answer { Some(entries) } else { None }
}

fn lanes(answer: Answer) -> Option<Lanes> {
    if let Answer::Lanes(lanes) = answer { Some(lanes) } else { None }
}
