//! A durable queue with a task that releases it, best rank first. Priority, delays, retries, replays
//! and the HTTP source's inbox differ only in the rank that they give.
//!
//! A message is acknowledged upstream once it is synced here, and leaves only once it is safe
//! further on.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::trace;
use super::{Batch, Context, Demand, Next, Outlet, Phase, Reach, expiry, jobs, state};
use crate::clock::Time;
use crate::message::{Ack, Custody, Envelope, Intake, Message, Settled, Ticket};
use crate::store::{Claim, Claimed, Entry, Kind, Op, QueueId, Rank, Work};

const MAX_CLAIM: usize = 4096;

pub struct Hold {
    pub(super) queue: QueueId,
    pub(super) context: Arc<Context>,
    /// `None` while the queue's name is not in any pipeline: its messages are stranded.
    pub(super) release: watch::Sender<Option<Arc<Release>>>,
    state: Arc<Mutex<State>>,
    head_moved: Notify,
}

/// Where a hold's messages go, and when.
pub struct Release {
    pub next: Next,
    pub outlet: Outlet,
    /// Orders are times to wait for. Otherwise messages leave as soon as there is room.
    pub timed: bool,
    pub reach: Reach,
    /// Messages are dead-lettered at their due time, which is this long after they came.
    pub ttl: Option<Duration>,
    /// Messages keep their due time, for `next` to honour.
    pub hands_on_due: bool,
}

impl Release {
    pub fn when_due(next: Next, outlet: Outlet) -> Self {
        Self { next, outlet, timed: true, reach: Reach::Ahead, ttl: None, hands_on_due: false }
    }
}

#[derive(Default)]
struct State {
    /// No unleased entry has a lower order. `None` if there is none at all.
    head: Option<i64>,
    claiming: bool,
    /// Put, but not yet counted by the store.
    unsynced: u64,
}

/// A message and its place in the queue.
pub struct Placed {
    pub envelope: Envelope,
    pub order: i64,
    /// Replaces the held message that has the same one.
    pub unique: Option<Bytes>,
}

impl Placed {
    pub fn until(due: Time, mut envelope: Envelope) -> Self {
        envelope.message.meta.due = Some(due);
        Self { envelope, order: due.0, unique: None }
    }

    /// First in, first out, whatever the clock does.
    pub fn in_turn(envelope: Envelope) -> Self {
        Self { envelope, order: 0, unique: None }
    }
}

impl Hold {
    pub fn spawn(context: &Arc<Context>, queue: QueueId) -> Arc<Self> {
        let (release, state, head_moved) = Default::default();
        let hold =
            Arc::new(Self { queue, context: Arc::clone(context), release, state, head_moved });
        // Before the task runs, so that nothing skips a queue that only looks empty.
        hold.look_again();
        context.spawn_intake(Arc::clone(&hold).run());
        context.spawn(expiry::sweep(Arc::clone(&hold)));
        hold
    }

    pub fn direct(&self, release: Option<Release>) {
        self.release.send_replace(release.map(Arc::new));
    }

    pub fn put(&self, batch: Vec<Placed>) {
        let Some(best) = batch.iter().map(|placed| placed.order).min() else { return };
        let count = batch.len();
        let enter = |(sequence, Placed { envelope, order, unique })| {
            let Envelope { message, ack } = envelope;
            (Entry { rank: Rank { order, sequence }, value: message.encode(), unique }, ack)
        };
        let (entries, mut acks): (Vec<_>, Vec<_>) =
            self.context.store.sequence(count).zip(batch).map(enter).unzip();
        let (queue, now) = (self.queue.clone(), self.context.clock.now());
        let outlet = self.release.borrow().as_ref().map(|release| release.outlet.clone());
        let work = state::with_riders(&mut acks, move |tables| {
            let (mut count, mut ended) = (0, Vec::new());
            tables.edit(&queue, |table| {
                for entry in &entries {
                    let Some(replaced) = table.put(entry)? else { continue };
                    count += 1;
                    // After a crash, a message can replace itself.
                    if jobs::share_of(&replaced) != jobs::share_of(entry) {
                        ended.push(replaced);
                    }
                }
                Ok(())
            })?;
            jobs::discard_stored(tables, &ended, "replaced", now).map(|()| count)
        });
        self.admit(count, best, work, move |replaced| {
            outlet.iter().for_each(|outlet| {
                (0..replaced).for_each(|_| outlet.counters.count_discard("replaced"));
            });
            acks.into_iter().for_each(Ack::safe);
        });
    }

    /// Runs a transaction that adds up to `count` entries, none with an order below `best`.
    pub fn admit<T: Send + 'static>(
        &self,
        count: usize,
        best: i64,
        work: impl Work<T>,
        synced: impl FnOnce(T) + Send + 'static,
    ) {
        let (shared, mut state) = (Arc::clone(&self.state), self.state.lock());
        state.unsynced += count as u64;
        self.context.store.transact(work, move |result| {
            shared.lock().unsynced -= count as u64;
            synced(result);
        });
        self.lower_head(&mut state, Some(best));
    }

    /// A transaction that has been submitted may add an entry of this order.
    pub fn expect(&self, order: i64) {
        self.lower_head(&mut self.state.lock(), Some(order));
    }

    /// Waits until the queue is below `capacity` and the store has space.
    pub async fn room(&self, demand: Demand, capacity: Option<u64>) -> usize {
        let store = &self.context.store;
        if demand.custody == Custody::Source {
            store.space().await;
        }
        let Some(capacity) = capacity else { return usize::MAX };
        loop {
            let unsynced = self.state.lock().unsynced;
            let stored = store.len(&self.queue);
            if let Some(room @ 1..) = capacity.checked_sub(stored + unsynced) {
                return room.try_into().unwrap_or(usize::MAX);
            }
            if unsynced > 0 {
                _ = store.committed(Vec::new()).await;
            } else {
                store.until(|summary| summary.len(&self.queue) != stored).await;
            }
        }
    }

    /// Whether a message could skip the queue without overtaking any other.
    pub fn is_open_and_empty(&self) -> bool {
        let state = self.state.lock();
        state.head.is_none() && !state.claiming && !self.is_held_back()
    }

    fn is_held_back(&self) -> bool {
        let signals = self.context.signals.borrow();
        signals.phase != Phase::Running || signals.is_paused(&self.queue.owner)
    }

    fn lower_head(&self, state: &mut State, order: Option<i64>) {
        let head = state.head.into_iter().chain(order).min();
        if std::mem::replace(&mut state.head, head) != head {
            self.head_moved.notify_one();
        }
    }

    fn look_again(&self) {
        if self.context.store.len(&self.queue) > 0 {
            self.lower_head(&mut self.state.lock(), Some(i64::MIN));
        }
    }

    async fn run(self: Arc<Self>) {
        let mut intake = Intake::new(Custody::Store);
        let (mut signals, mut releases) =
            (self.context.signals.subscribe(), self.release.subscribe());
        let mut others = self.context.store.others(&self.queue);
        self.look_again();
        while signals.borrow().phase == Phase::Running || !intake.is_idle() {
            let release = releases.borrow_and_update().clone();
            let release = release.filter(|_| intake.budget_left() > 0 && !self.is_held_back());
            tokio::select! {
                biased;
                settled = intake.settled() => self.settle(&settled),
                _ = signals.changed() => self.look_again(),
                _ = releases.changed() => {}
                () = others.changed() => self.expect(i64::MIN),
                count = self.demand(release.as_deref()) => {
                    let Some(release) = release else { continue };
                    if self.release_some(&release, count, &mut intake).await.is_err() {
                        return;
                    }
                }
            }
        }
    }

    /// Waits until something is due and the next node has room for it.
    async fn demand(&self, release: Option<&Release>) -> usize {
        let Some(release) = release else { return std::future::pending().await };
        loop {
            let head = self.state.lock().head;
            let due = head.map(|order| Time(if release.timed { order } else { i64::MIN }));
            tokio::select! {
                biased;
                () = self.context.clock.reach(due) => break,
                () = self.head_moved.notified() => {}
            }
        }
        release.next.room(Demand { reach: release.reach, custody: Custody::Store }).await
    }

    async fn release_some(
        &self,
        release: &Release,
        count: usize,
        intake: &mut Intake,
    ) -> Result<(), crate::store::Error> {
        let up_to = if release.timed { self.context.clock.now().0 } else { i64::MAX };
        // Past the budget by one message at most, so that each delivery that ends lets the next best out.
        let half = intake.budget_left() / 2;
        let claim = Claim {
            count: count.min(MAX_CLAIM).min(half / Message::OVERHEAD + 1),
            bytes: half + 1,
            up_to,
        };
        let claiming = {
            let mut state = self.state.lock();
            (state.head, state.claiming) = (None, true);
            self.context.store.claim(self.queue.clone(), claim)
        };
        let Claimed { entries, next, .. } = claiming.await?;
        let mut batch = self.open(entries, intake);
        if release.ttl.is_some() {
            batch = expiry::bury_expired(batch, &release.outlet);
        }
        let now = self.context.clock.now();
        if release.timed {
            release
                .outlet
                .counters
                .lateness
                .record_ages(batch.iter().filter_map(|each| each.message.meta.due), now);
        }
        trace::held(&release.outlet.station, &batch, now);
        if !release.hands_on_due {
            batch.iter_mut().for_each(|envelope| envelope.message.meta.due = None);
        }
        // A reload during the claim must not send these down the old graph.
        let current = self.release.borrow().clone();
        let release = current.as_deref().unwrap_or(release);
        if !matches!(self.queue.kind, Kind::Before(_) | Kind::Moved | Kind::Unclaimed) {
            release.outlet.passed(&batch);
        }
        if !batch.is_empty() {
            release.next.push(batch);
        }
        let mut state = self.state.lock();
        state.claiming = false;
        self.lower_head(&mut state, next);
        Ok(())
    }

    /// Decodes leased entries. One that cannot be read stays leased, and so on disk and out of the way.
    pub(super) fn open(&self, entries: Vec<Entry>, intake: &mut Intake) -> Batch {
        let open = |Entry { rank, value, .. }| {
            let message = decode(&self.queue, &value)?;
            let ack = intake
                .issue(Ticket { stream: rank.order, position: rank.sequence }, message.weight());
            Some(Envelope { message, ack })
        };
        entries.into_iter().filter_map(open).collect()
    }

    /// Removes the safe. The others stay leased until a restart, as at any source.
    pub(super) fn settle(&self, settled: &[Settled]) {
        let safe = settled.iter().filter(|outcome| outcome.safe);
        let ranks =
            safe.map(|safe| Rank { order: safe.ticket.stream, sequence: safe.ticket.position });
        self.context.store.tidy(vec![Op::Remove(self.queue.clone(), ranks.collect())]);
    }
}

pub fn decode(queue: &QueueId, record: &[u8]) -> Option<Message> {
    let report =
        |error| tracing::error!(owner = %queue.owner, %error, "a stored message cannot be read");
    Message::decode(record).map_err(report).ok()
}
