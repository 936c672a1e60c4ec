//! The messages that a sink has in memory and has not yet sent.
//!
//! New messages queue in `fresh`. A key gets a *lane* only while one of its messages is in flight;
//! others of that key step aside into the lane, and have their turn when the flight has landed.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::flow::Route;
use crate::message::{Ack, Message};
use crate::store::Rank;

/// Names the messages that must stay in order, or the unordered ones parked for one destination.
/// It is stored, so the hash must never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LaneId(pub u64);

impl LaneId {
    const UNORDERED: u64 = 1 << 63;

    pub fn ordered(key: &[u8]) -> Self {
        Self(xxhash_rust::xxh3::xxh3_64(key) & !Self::UNORDERED)
    }

    pub fn unordered(destination: &str) -> Self {
        Self(Self::ordered(destination.as_bytes()).0 | Self::UNORDERED)
    }

    pub fn is_ordered(self) -> bool {
        self.0 & Self::UNORDERED == 0
    }
}

pub struct Item {
    pub message: Message,
    pub slip: Slip,
}

/// What the delivery knows about a message.
pub struct Slip {
    pub backing: Backing,
    /// `None` for a message that needs no order.
    pub lane: Option<LaneId>,
    /// Most urgent first, then in order of arrival.
    pub rank: Rank,
    pub route: Route,
    /// How often the destination was unavailable to it, and in which of its episodes of trouble last.
    pub refusals: u32,
    pub refused_in: u64,
}

impl Slip {
    pub fn is_upstream(&self) -> bool {
        matches!(self.backing, Backing::Upstream(_))
    }
}

/// What keeps a message from being lost while it is in memory.
pub enum Backing {
    Upstream(Ack),
    /// A leased entry in the store.
    Parked(LaneId, Rank),
}

#[derive(Default)]
pub struct Waiting {
    pub fresh: VecDeque<Item>,
    lanes: HashMap<LaneId, Lane>,
    /// Lanes with messages and no flight, in turn. May name lanes that have since gone.
    freed: VecDeque<LaneId>,
}

#[derive(Default)]
struct Lane {
    items: VecDeque<Item>,
    flight: Option<u64>,
}

/// Keeps `queue` sorted, at no cost for the usual arrival that belongs at the back.
pub fn insert(queue: &mut VecDeque<Item>, item: Item) {
    if queue.back().is_none_or(|last| last.slip.rank <= item.slip.rank) {
        queue.push_back(item);
    } else {
        queue.insert(queue.partition_point(|other| other.slip.rank < item.slip.rank), item);
    }
}

impl Waiting {
    pub fn len(&self) -> usize {
        self.fresh.len() + self.lanes.values().map(|lane| lane.items.len()).sum::<usize>()
    }

    pub fn is_empty(&self) -> bool {
        self.fresh.is_empty() && self.lanes.values().all(|lane| lane.items.is_empty())
    }

    pub fn has_lane(&self, lane: LaneId) -> bool {
        self.lanes.contains_key(&lane)
    }

    pub fn flight_of(&self, lane: LaneId) -> Option<u64> {
        self.lanes.get(&lane)?.flight
    }

    /// Whether `flight` may take a fresh message of this lane without overtaking another.
    pub fn is_clear_for(&self, lane: LaneId, flight: u64) -> bool {
        self.lanes
            .get(&lane)
            .is_none_or(|lane| lane.flight == Some(flight) && lane.items.is_empty())
    }

    pub fn occupy(&mut self, lane: LaneId, flight: u64) {
        self.lanes.entry(lane).or_default().flight = Some(flight);
    }

    /// Ends the lane's flight, if it has one. Returns whether that leaves nothing of it in memory.
    pub fn vacate(&mut self, id: LaneId) -> bool {
        let Some(lane) = self.lanes.get_mut(&id) else { return true };
        let was_flying = lane.flight.take().is_some();
        let is_empty = lane.items.is_empty();
        if is_empty {
            self.lanes.remove(&id);
        } else if was_flying {
            self.freed.push_back(id);
        }
        is_empty
    }

    pub fn join(&mut self, id: LaneId, mut item: Item) {
        let lane = self.lanes.entry(id).or_default();
        if lane.items.is_empty() && lane.flight.is_none() {
            self.freed.push_back(id);
        }
        item.message.detach();
        insert(&mut lane.items, item);
    }

    /// The lane whose turn it is. It keeps its turn until [`Self::end_turn`].
    pub fn turn(&mut self) -> Option<LaneId> {
        while let Some(&id) = self.freed.front() {
            if self
                .lanes
                .get(&id)
                .is_some_and(|lane| lane.flight.is_none() && !lane.items.is_empty())
            {
                return Some(id);
            }
            self.freed.pop_front();
        }
        None
    }

    pub fn end_turn(&mut self) {
        if !self.freed.is_empty() {
            self.freed.rotate_left(1);
        }
    }

    pub fn head(&self, lane: LaneId) -> Option<&Item> {
        self.lanes.get(&lane)?.items.front()
    }

    pub fn last(&self, lane: LaneId) -> Option<&Item> {
        self.lanes.get(&lane)?.items.back()
    }

    pub fn pop(&mut self, lane: LaneId) -> Option<Item> {
        self.lanes.get_mut(&lane)?.items.pop_front()
    }

    /// Takes out all that waits in the lane. Its flight, if any, goes on.
    pub fn take_lane(&mut self, id: LaneId) -> VecDeque<Item> {
        let Some(lane) = self.lanes.get_mut(&id) else { return VecDeque::new() };
        let items = std::mem::take(&mut lane.items);
        if lane.flight.is_none() {
            self.lanes.remove(&id);
        }
        items
    }

    /// The lanes whose first waiting message meets `condition`, in an order that does not vary.
    pub fn lanes_where(&self, condition: impl Fn(&Item) -> bool) -> Vec<LaneId> {
        let lanes =
            self.lanes.iter().filter(|(_, lane)| lane.items.front().is_some_and(&condition));
        let mut ids: Vec<_> = lanes.map(|(&id, _)| id).collect();
        ids.sort_unstable();
        ids
    }

    /// Puts messages back among the fresh ones, each in its old place.
    pub fn restore(&mut self, items: impl IntoIterator<Item = Item>) {
        let before = self.fresh.len();
        self.fresh.extend(items);
        if self.fresh.len() > before {
            self.fresh.make_contiguous().sort_by_key(|item| item.slip.rank);
        }
    }

    pub fn items_mut(&mut self) -> impl Iterator<Item = &mut Item> {
        self.fresh.iter_mut().chain(self.lanes.values_mut().flat_map(|lane| &mut lane.items))
    }
}
