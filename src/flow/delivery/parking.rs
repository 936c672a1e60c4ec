//! The messages that a sink has set aside in the store: a queue for each lane.
//!
//! While an ordered lane has a backlog, every later message of its key joins it there. It comes back
//! a chunk at a time, and only while nothing else of the lane is in memory, so no message can overtake
//! another. Memory use depends on the number of lanes, not of messages.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::HashMap;

use super::waiting::{Backing, Item, LaneId, Slip};
use crate::clock::Time;
use crate::flow::{Context, state};
use crate::message::{Ack, Message};
use crate::store::{Entry, Op, QueueId, Rank};

/// Past this many parked keys, the sink pushes back.
const MAX_LANES: usize = 250_000;
const MAX_ABROAD: usize = if cfg!(test) { 64 } else { 4096 };

pub struct Parking {
    context: Arc<Context>,
    queue: QueueId,
    backlogs: HashMap<LaneId, Backlog>,
    sleepers: BTreeSet<(Time, LaneId)>,
    ready: VecDeque<LaneId>,
    /// Lanes that are loading or have a chunk in memory.
    active: usize,
    /// Lanes whose backlog has all been loaded. They count as active until it has been sent.
    finishing: Vec<LaneId>,
    changes: Changes,
    /// A clone for each stored message that has gone on to another node and is not yet safe there.
    abroad: Arc<()>,
}

#[derive(Clone, Copy, PartialEq)]
enum Backlog {
    Asleep(Time),
    Ready,
    /// A claim is under way. `Some` if more was parked since: when to look at that.
    Loading(Option<Time>),
    /// A chunk is in memory. The rest is looked at once that is done, and this time has come.
    Draining(Time),
}

/// The next commit.
#[derive(Default)]
struct Changes {
    lanes: BTreeMap<LaneId, LaneChanges>,
    acks: Vec<Ack>,
}

#[derive(Default)]
struct LaneChanges {
    removed: Vec<Rank>,
    shadowed: Vec<Entry>,
    put: Vec<Entry>,
    released: Vec<Rank>,
}

impl Parking {
    pub fn new(context: Arc<Context>, queue: QueueId) -> Self {
        let (backlogs, sleepers, ready, changes) = Default::default();
        Self {
            context,
            queue,
            backlogs,
            sleepers,
            ready,
            active: 0,
            finishing: Vec::new(),
            changes,
            abroad: Arc::default(),
        }
    }

    pub fn queue(&self, lane: LaneId) -> QueueId {
        self.queue.lane(lane.0)
    }

    pub fn has(&self, lane: LaneId) -> bool {
        !self.backlogs.is_empty() && self.backlogs.contains_key(&lane)
    }

    pub fn is_empty(&self) -> bool {
        self.backlogs.is_empty()
    }

    /// They are in no pump's or hold's budget, so this is what bounds them.
    pub fn has_too_many_abroad(&self) -> bool {
        Arc::strong_count(&self.abroad) > MAX_ABROAD
    }

    pub fn is_full(&self) -> bool {
        self.backlogs.len() >= MAX_LANES
    }

    /// Stores `item`, or gives back its lease if it is stored already and `changed` is false.
    pub fn put(&mut self, lane: LaneId, Item { message, slip }: Item, changed: bool, now: Time) {
        // Unordered messages wait side by side, each for its own time.
        let order =
            if lane.is_ordered() { slip.rank.order } else { message.meta.due.unwrap_or(now).0 };
        let rank = Rank { order, ..slip.rank };
        match slip.backing {
            Backing::Parked(old, leased) if old == lane && !changed => {
                return self.changes_to(lane).released.push(leased);
            }
            Backing::Parked(old, leased) => self.changes_to(old).removed.push(leased),
            Backing::Upstream(ack) => self.changes.acks.push(ack),
        }
        self.changes_to(lane).put.push(Entry { rank, value: message.encode(), unique: None });
    }

    /// Stores a copy of a message in flight, so that a restart finds it ahead of those that follow.
    pub fn shadow(&mut self, lane: LaneId, message: &Message, slip: &mut Slip) {
        if slip.is_upstream()
            && let Backing::Upstream(ack) =
                std::mem::replace(&mut slip.backing, Backing::Parked(lane, slip.rank))
        {
            self.changes.acks.push(ack);
            self.changes_to(lane).shadowed.push(Entry {
                rank: slip.rank,
                value: message.encode(),
                unique: None,
            });
        }
    }

    pub fn remove(&mut self, lane: LaneId, rank: Rank) {
        self.changes_to(lane).removed.push(rank);
    }

    /// An acknowledgement that removes the message once it is safe elsewhere.
    pub fn ack(&self, backing: Backing) -> Ack {
        match backing {
            Backing::Upstream(ack) => ack,
            Backing::Parked(lane, rank) => {
                let (store, queue) = (self.context.store.clone(), self.queue(lane));
                // A stop must not close the store before the removal.
                let unfinished = (self.context.intakes.token(), Arc::clone(&self.abroad));
                Ack::stored(move || {
                    store.tidy(vec![Op::Remove(queue, vec![rank])]);
                    drop(unfinished);
                })
            }
        }
    }

    fn changes_to(&mut self, lane: LaneId) -> &mut LaneChanges {
        self.changes.lanes.entry(lane).or_default()
    }

    /// Must come before any claim, and between two changes to one message.
    pub fn commit(&mut self) {
        if self.changes.lanes.is_empty() {
            return;
        }
        let Changes { lanes, acks } = std::mem::take(&mut self.changes);
        let mut ops = Vec::new();
        for (lane, LaneChanges { removed, shadowed, put, released }) in lanes {
            let queue = || self.queue(lane);
            ops.extend((!shadowed.is_empty()).then(|| Op::PutLeased(queue(), shadowed)));
            ops.extend((!removed.is_empty()).then(|| Op::Remove(queue(), removed)));
            ops.extend((!put.is_empty()).then(|| Op::Put(queue(), put)));
            ops.extend((!released.is_empty()).then(|| Op::Release(queue(), released)));
        }
        if acks.is_empty() {
            self.context.store.tidy(ops);
        } else {
            state::keep(&self.context.store, ops, acks);
        }
    }

    /// Has the lane looked at by `time`, if not sooner. `in_memory` says that part of it still is.
    pub fn wake_by(&mut self, lane: LaneId, time: Time, in_memory: bool) {
        let state = match self.backlogs.get(&lane).copied() {
            Some(Backlog::Ready) => return,
            Some(Backlog::Loading(again)) => {
                Backlog::Loading(Some(again.map_or(time, |again| again.min(time))))
            }
            Some(Backlog::Asleep(earlier)) => Backlog::Asleep(earlier.min(time)),
            Some(Backlog::Draining(earlier)) if in_memory => Backlog::Draining(earlier.min(time)),
            _ if in_memory => Backlog::Draining(time),
            // Whatever stopped the chunk stops the rest of the lane too.
            _ => Backlog::Asleep(time),
        };
        self.set(lane, Some(state));
    }

    /// Notes that a message has joined the back of a backlog.
    pub fn extend(&mut self, lane: LaneId, now: Time) {
        if let Some(Backlog::Loading(again @ None)) = self.backlogs.get_mut(&lane) {
            *again = Some(now);
        }
    }

    /// Nothing of the lane is in memory any more.
    pub fn chunk_done(&mut self, lane: LaneId) {
        if !self.backlogs.is_empty()
            && let Some(&Backlog::Draining(time)) = self.backlogs.get(&lane)
        {
            self.set(lane, Some(Backlog::Asleep(time)));
        }
    }

    /// Each lane's first message says again how long it has to wait.
    pub fn wake_all(&mut self) {
        while let Some(&(_, lane)) = self.sleepers.first() {
            self.set(lane, Some(Backlog::Ready));
        }
    }

    pub fn next_wake(&self) -> Option<Time> {
        self.sleepers.first().map(|&(time, _)| time)
    }

    pub fn wake_due(&mut self, now: Time) {
        while let Some(&(_, lane)) = self.sleepers.first().filter(|(time, _)| *time <= now) {
            self.set(lane, Some(Backlog::Ready));
        }
    }

    pub fn forget_finished(&mut self, has_chunk: impl Fn(LaneId) -> bool) {
        self.finishing.retain(|&lane| !self.backlogs.contains_key(&lane) && has_chunk(lane));
    }

    pub fn next_to_load(&mut self, max_active: usize) -> Option<LaneId> {
        let lane =
            (self.active + self.finishing.len() < max_active).then(|| self.ready.pop_front())??;
        self.set(lane, Some(Backlog::Loading(None)));
        Some(lane)
    }

    /// `rest` is when to look at what the claim left behind.
    pub fn loaded(&mut self, lane: LaneId, rest: Option<Time>) {
        let again = if let Some(&Backlog::Loading(again)) = self.backlogs.get(&lane) {
            again
        } else {
            None
        };
        let state = again.into_iter().chain(rest).min().map(Backlog::Draining);
        self.finishing.extend(state.is_none().then_some(lane));
        self.set(lane, state);
    }

    fn set(&mut self, lane: LaneId, state: Option<Backlog>) {
        let previous = match state {
            Some(state) => self.backlogs.insert(lane, state),
            None => self.backlogs.remove(&lane),
        };
        match previous {
            Some(Backlog::Asleep(time)) => _ = self.sleepers.remove(&(time, lane)),
            Some(Backlog::Loading(_) | Backlog::Draining(_)) => self.active -= 1,
            Some(Backlog::Ready) | None => {}
        }
        match state {
            Some(Backlog::Asleep(time)) => _ = self.sleepers.insert((time, lane)),
            Some(Backlog::Ready) => self.ready.push_back(lane),
            Some(Backlog::Loading(_) | Backlog::Draining(_)) => self.active += 1,
            None => {}
        }
    }
}
