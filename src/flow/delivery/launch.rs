//! Picks the next batch and sends it.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio_util::task::AbortOnDropHandle;

use super::breaker::Gate;
use super::dispatcher::{Dispatcher, Event, Flight};
use super::waiting::{Item, LaneId, Slip};
use crate::clock::Time;
use crate::flow::trace;
use crate::flow::{Route, Sent, Sink, Verdict};
use crate::message::Message;
use crate::script::Fault;

/// Others write to the same queue, so what it would take a while ago says little.
const ALLOWANCE_LASTS: Duration = Duration::from_millis(250);
/// How long an open breaker waits for a message that has not failed before, to probe with.
const PROBE_PATIENCE: Duration = Duration::from_millis(20);
/// How soon lanes look again at a destination that is being probed.
const WHILE_PROBING: Duration = Duration::from_secs(1);

/// A batch in the making.
struct Boarding {
    flight: u64,
    messages: Vec<Message>,
    slips: Vec<Slip>,
    bytes: usize,
    seats: usize,
    max_bytes: usize,
    is_probe: bool,
}

impl Boarding {
    fn is_full(&self) -> bool {
        self.slips.len() >= self.seats
    }

    fn route(&self) -> Option<&Route> {
        self.slips.first().map(|slip| &slip.route)
    }

    fn has_space_for(&self, item: &Item) -> bool {
        self.slips.is_empty()
            || (!self.is_full() && self.bytes + item.message.bytes().len() <= self.max_bytes)
    }

    fn goes_the_way_of(&self, item: &Item) -> bool {
        self.route().is_none_or(|route| *route == item.slip.route)
    }
}

impl Dispatcher {
    pub fn launch_flights(&mut self) {
        while self.flights.len() < self.target.policy.concurrency {
            if self.waiting.fresh.is_empty() && self.waiting.turn().is_none() {
                // Room is limited by the allowance, so nothing would come without one.
                self.seats(false);
                return;
            }
            let seats = self.seats(true);
            if seats == 0 || !self.pass_shared_gate() || self.lingers() {
                return;
            }
            self.flight_count += 1;
            let expected = seats.min(self.waiting.fresh.len().next_power_of_two());
            let mut boarding = Boarding {
                flight: self.flight_count,
                messages: Vec::with_capacity(expected),
                slips: Vec::with_capacity(expected),
                bytes: 0,
                seats,
                max_bytes: self.target.policy.batch.bytes,
                is_probe: false,
            };
            // Lanes and fresh messages go first by turns, so neither can starve the other.
            if self.fresh_first {
                self.board_fresh(&mut boarding);
            }
            self.fresh_first = !self.fresh_first;
            self.board_lanes(&mut boarding);
            self.board_fresh(&mut boarding);
            if !boarding.slips.is_empty() {
                self.take_off(boarding);
            }
        }
    }

    /// How many messages the next batch may have. Asks a metered sink for more if need be.
    fn seats(&mut self, must_be_current: bool) -> usize {
        let count = self.target.policy.batch.count;
        if !self.target.policy.metered {
            return count;
        }
        let stale = must_be_current && self.now.since(self.allowance.granted) > ALLOWANCE_LASTS;
        if (stale || self.allowance.left == 0) && self.flights.is_empty() && !self.allowance.asking
        {
            (self.allowance.left, self.allowance.granted, self.allowance.asking) =
                (0, self.now, true);
            let sink = Arc::clone(&self.target.sink);
            self.events.push(async move { Event::Allowed(sink.allowance().await) }.boxed());
        }
        if stale { 0 } else { count.min(self.allowance.left) }
    }

    fn pass_shared_gate(&mut self) -> bool {
        let gate = self.shared_gate();
        if !self.target.policy.patient {
            return true;
        }
        match gate {
            Gate::Free => true,
            Gate::Probing => false,
            Gate::Shut { until } => {
                // An expired message that went back would be loaded again at once.
                self.expire_waiting();
                self.return_chunks(until);
                self.wake_at(until);
                false
            }
            Gate::Probe => self.bring_probe_forward(),
        }
    }

    /// Probes rotate: the message that has been tried least goes first, as far as order allows.
    fn bring_probe_forward(&mut self) -> bool {
        let tries = |item: &Item| item.slip.refusals + item.message.meta.attempts;
        let mut seen = HashSet::default();
        let mut is_first =
            |lane| seen.insert(lane) && !self.waiting.has_lane(lane) && !self.parking.has(lane);
        let candidates = self
            .waiting
            .fresh
            .iter()
            .enumerate()
            .filter(|(_, item)| item.slip.lane.is_none_or(&mut is_first));
        let best = candidates.map(|(index, item)| (tries(item), index)).min();
        if best.is_none_or(|(tries, _)| tries > 0) {
            let (since, _) = *self.probe_due.get_or_insert((self.now, self.waiting.fresh.len()));
            if self.now < since + PROBE_PATIENCE {
                self.wake_at(since + PROBE_PATIENCE);
                return false;
            }
        }
        self.probe_due = None;
        let in_lane = self.waiting.turn().and_then(|lane| self.waiting.head(lane)).map(tries);
        let fresh_first = best.filter(|&(tries, _)| in_lane.is_none_or(|other| tries <= other));
        if let Some((_, index)) = fresh_first {
            self.waiting.fresh.make_contiguous()[..=index].rotate_right(1);
        }
        self.fresh_first = fresh_first.is_some();
        true
    }

    fn lingers(&mut self) -> bool {
        let (batch, fresh) = (self.target.policy.batch, &self.waiting.fresh);
        let Some(oldest) = fresh.front().filter(|_| !batch.linger.is_zero() && !self.is_stopping())
        else {
            return false;
        };
        let until = oldest.message.meta.since + batch.linger;
        let bytes = || fresh.iter().map(|item| item.message.bytes().len()).sum::<usize>();
        let lingers = self.now < until && fresh.len() < batch.count && bytes() < batch.bytes;
        let lingers = lingers && self.waiting.turn().is_none();
        if lingers {
            self.wake_at(until);
        }
        lingers
    }

    fn board_lanes(&mut self, boarding: &mut Boarding) {
        while let Some(lane) = self.waiting.turn().filter(|_| !boarding.is_full()) {
            let boarded_before = boarding.slips.len();
            let fits = |boarding: &Boarding, item: &Item| {
                boarding.has_space_for(item) && boarding.goes_the_way_of(item)
            };
            let mut progressed = false;
            while self.waiting.head(lane).is_some_and(|item| fits(boarding, item)) {
                progressed = true;
                if let Some(item) = self.waiting.pop(lane) {
                    self.board(item, Some(lane), boarding);
                }
            }
            let is_flying = lane.is_ordered() && boarding.slips.len() > boarded_before;
            if !is_flying && self.waiting.vacate(lane) {
                self.parking.chunk_done(lane);
            }
            if !progressed {
                return;
            }
            self.waiting.end_turn();
        }
    }

    fn board_fresh(&mut self, boarding: &mut Boarding) {
        let (mut passed_over, mut passed_lanes) = (Vec::new(), HashSet::default());
        // The last lane to board, which needs no second look.
        let mut boarding_lane = None;
        while self.waiting.fresh.front().is_some_and(|item| boarding.has_space_for(item))
            && let Some(item) = self.waiting.fresh.pop_front()
        {
            let lane = item.slip.lane;
            let unchecked = lane.filter(|_| lane != boarding_lane);
            match unchecked {
                Some(lane) if passed_lanes.contains(&lane) => passed_over.push(item),
                Some(lane) if self.parking.has(lane) => self.park_behind(lane, item),
                Some(lane) if !self.waiting.is_clear_for(lane, boarding.flight) => {
                    self.waiting.join(lane, item);
                }
                _ if !boarding.goes_the_way_of(&item) => {
                    passed_lanes.extend(lane);
                    passed_over.push(item);
                    boarding_lane = None;
                }
                _ => boarding_lane = if self.board(item, None, boarding) { lane } else { None },
            }
            if passed_over.len() > 8 * boarding.seats {
                break;
            }
        }
        passed_over.into_iter().rev().for_each(|item| self.waiting.fresh.push_front(item));
    }

    /// Puts `item` on the flight, unless it has to wait or has waited too long.
    fn board(&mut self, item: Item, from: Option<LaneId>, boarding: &mut Boarding) -> bool {
        let gate = match boarding.route() {
            Some(_) => Gate::Free,
            None => self.breakers.gate(&item.slip.route.destination, self.now),
        };
        let shut_until = match gate {
            Gate::Free | Gate::Probe => None,
            Gate::Probing => Some(self.now + WHILE_PROBING),
            // Lanes wake in a new order each time, so that probes rotate among them.
            Gate::Shut { until } => {
                Some(until + Duration::from_millis(5).mul_f64(self.context.clock.jitter()))
            }
        };
        let not_due = item.message.meta.due.filter(|&due| due > self.now);
        if self.is_expired(&item) {
            self.expire(item);
        } else if shut_until.is_some() && !self.target.policy.patient {
            let error =
                self.breakers.error(&item.slip.route.destination).unwrap_or_default().to_owned();
            self.bury(item, &Fault::new("failed", error));
        } else if let Some(until) = not_due.max(shut_until) {
            self.park_with_lane(item, from, until);
        } else {
            self.seat(item, gate, boarding);
            return true;
        }
        false
    }

    fn seat(&mut self, Item { message, slip }: Item, gate: Gate, boarding: &mut Boarding) {
        if gate == Gate::Probe {
            self.breakers.begin_probe(&slip.route.destination);
            (boarding.is_probe, boarding.seats) = (true, 1);
        }
        if let Some(lane) = slip
            .lane
            .filter(|&lane| boarding.slips.last().is_none_or(|last| last.lane != Some(lane)))
        {
            self.waiting.occupy(lane, boarding.flight);
        }
        boarding.bytes += message.bytes().len();
        boarding.messages.push(message);
        boarding.slips.push(slip);
    }

    fn take_off(&mut self, Boarding { flight, mut messages, slips, is_probe, .. }: Boarding) {
        let spans = trace::Sending::start(&self.target.outlet.station, &mut messages);
        self.allowance.left = self.allowance.left.saturating_sub(slips.len());
        let (sink, messages, count) =
            (Arc::clone(&self.target.sink), Arc::new(messages), slips.len());
        let batch = Arc::clone(&messages);
        let sending = async move { send(&*sink, &batch).await };
        let landed = AbortOnDropHandle::new(tokio::spawn(sending)).map(move |verdicts| {
            Event::Landed(
                flight,
                verdicts.unwrap_or_else(|_| vec![Verdict::failed("the sink crashed"); count]),
            )
        });
        self.events.push(landed.boxed());
        self.flights.insert(
            flight,
            Flight {
                messages,
                slips,
                is_probe,
                fingerprint: self.target.fingerprint,
                took_off: self.now,
                spans,
            },
        );
    }

    pub fn deadline(&self, item: &Item) -> Option<Time> {
        self.target.policy.retry.max_age.map(|age| item.message.meta.since + age)
    }

    pub fn is_expired(&self, item: &Item) -> bool {
        self.deadline(item).is_some_and(|deadline| deadline <= self.now)
    }
}

/// Halves a rejected batch until the culprit is alone.
fn send<'a>(sink: &'a dyn Sink, batch: &'a [Message]) -> BoxFuture<'a, Vec<Verdict>> {
    Box::pin(async move {
        let mut verdicts = match sink.send(batch).await {
            Sent::Each(verdicts) => verdicts,
            Sent::All(Verdict::Rejected(_)) if batch.len() > 1 => {
                let (front, back) = batch.split_at(batch.len() / 2);
                let mut verdicts = send(sink, front).await;
                if verdicts.iter().all(Verdict::is_final) {
                    verdicts.extend(send(sink, back).await);
                }
                verdicts
            }
            Sent::All(verdict) => vec![verdict; batch.len()],
        };
        verdicts.resize(batch.len(), Verdict::Unsent);
        verdicts
    })
}
