//! Moves waiting messages out of memory: to the store, or to the dead letters when too old.

use std::time::Duration;

use super::dispatcher::Dispatcher;
use super::waiting::{Item, LaneId};
use crate::clock::Time;
use crate::script::Fault;

/// Among many destinations, a key whose messages have waited this long is parked,
/// before they use up the budget of their source.
const SLOW_LANE: Duration = Duration::from_millis(500);

impl Dispatcher {
    /// Parks `item` and all that must follow it. `from` is the lane that it was waiting in.
    pub fn park_with_lane(&mut self, item: Item, from: Option<LaneId>, until: Time) {
        let until = self.deadline(&item).map_or(until, |deadline| deadline.min(until));
        let lane = item
            .slip
            .lane
            .or(from)
            .unwrap_or_else(|| LaneId::unordered(&item.slip.route.destination));
        self.parking.put(lane, item, false, self.now);
        self.park_lane(lane, until);
    }

    /// Parks an unordered message for its retry.
    pub fn park_alone(&mut self, item: Item, due: Time) {
        let lane = LaneId::unordered(&item.slip.route.destination);
        self.parking.put(lane, item, true, self.now);
        self.parking.wake_by(lane, due, self.waiting.has_lane(lane));
    }

    /// Adds `item` to the backlog that its key already has.
    pub fn park_behind(&mut self, lane: LaneId, item: Item) {
        let outranks_the_chunk =
            self.waiting.last(lane).is_some_and(|last| item.slip.rank < last.slip.rank);
        self.parking.put(lane, item, false, self.now);
        self.parking.extend(lane, self.now);
        if outranks_the_chunk {
            self.park_lane(lane, self.now);
        }
    }

    pub fn park_lane(&mut self, lane: LaneId, until: Time) {
        if let Some(flight) =
            self.waiting.flight_of(lane).and_then(|number| self.flights.get_mut(&number))
        {
            let passengers = flight.messages.iter().zip(&mut flight.slips);
            for (message, slip) in passengers.filter(|(_, slip)| slip.lane == Some(lane)) {
                self.parking.shadow(lane, message, slip);
            }
        }
        for item in self.waiting.take_lane(lane) {
            self.parking.put(lane, item, false, self.now);
        }
        self.parking.wake_by(lane, until, self.waiting.has_lane(lane));
    }

    pub fn park_everything(&mut self) {
        while let Some(item) = self.waiting.fresh.pop_front() {
            self.park_with_lane(item, None, self.now);
        }
        for lane in self.waiting.lanes_where(|_| true) {
            self.park_lane(lane, self.now);
        }
    }

    /// Gives loaded messages back to the store, where an operator can get at them.
    pub fn return_chunks(&mut self, until: Time) {
        for lane in self.waiting.lanes_where(|item| !item.slip.is_upstream()) {
            let deadline = self.waiting.head(lane).and_then(|item| self.deadline(item));
            self.park_lane(lane, deadline.map_or(until, |deadline| deadline.min(until)));
        }
    }

    pub fn park_slow_lanes(&mut self) {
        if self.target.policy.many_destinations {
            let is_slow = |item: &Item| {
                item.slip.is_upstream() && self.now.since(item.message.meta.since) > SLOW_LANE
            };
            for lane in self.waiting.lanes_where(is_slow) {
                self.park_lane(lane, self.now);
            }
        }
    }

    pub fn expire_waiting(&mut self) {
        if self.waiting.fresh.iter().any(|item| self.is_expired(item)) {
            for item in std::mem::take(&mut self.waiting.fresh) {
                if self.is_expired(&item) {
                    self.expire(item);
                } else {
                    self.waiting.fresh.push_back(item);
                }
            }
        }
        for lane in self.waiting.lanes_where(|item| self.is_expired(item)) {
            while self.waiting.head(lane).is_some_and(|item| self.is_expired(item))
                && let Some(item) = self.waiting.pop(lane)
            {
                self.expire(item);
            }
            if self.waiting.flight_of(lane).is_none() && self.waiting.vacate(lane) {
                self.parking.chunk_done(lane);
            }
        }
    }

    pub fn expire(&mut self, item: Item) {
        let cause = self
            .breakers
            .error(&item.slip.route.destination)
            .map(|error| format!("; the last error: {error}"));
        self.bury(
            item,
            &Fault::new(
                "expired",
                format!("it waited past `max_age`{}", cause.unwrap_or_default()),
            ),
        );
    }
}
