//! The task behind a [`Delivery`](super::Delivery).

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{mpsc, watch};

use super::breaker::{Breakers, Gate};
use super::parking::Parking;
use super::policy::Order;
use super::waiting::{self, Backing, Item, LaneId, Slip, Waiting};
use super::{Command, Gauge, SinkReport, Target};
use crate::clock::Time;
use crate::flow::trace;
use crate::flow::{Batch, Context, Phase, Route, Signals, Verdict, hold};
use crate::message::json::Scanner;
use crate::message::{Envelope, Message};
use crate::script::{self, Stop};
use crate::store::{Claim, Claimed, Kind, Lanes, POLL, QueueId, Rank};
use crate::units::KIB;

const MIN_CHUNK: usize = 64;
const CHUNK_BYTES: usize = if cfg!(test) { KIB } else { 256 * KIB };
const MIN_ACTIVE_LANES: usize = 64;
const MIN_READ_AHEAD: usize = 16;
const HOUSEKEEPING: Duration = Duration::from_millis(100);

pub enum Event {
    Landed(u64, Vec<Verdict>),
    Loaded(LaneId, Claimed),
    Surveyed(Lanes),
    Allowed(usize),
    StoreStopped,
}

pub struct Flight {
    pub messages: Arc<Vec<Message>>,
    pub slips: Vec<Slip>,
    pub is_probe: bool,
    /// Of the sink that it went to.
    pub fingerprint: u64,
    pub took_off: Time,
    pub spans: trace::Sending,
}

/// How many more messages a metered sink will take.
pub struct Allowance {
    pub left: usize,
    pub granted: Time,
    pub asking: bool,
}

pub struct Dispatcher {
    pub context: Arc<Context>,
    pub target: Target,
    pub waiting: Waiting,
    pub parking: Parking,
    pub breakers: Breakers,
    pub flights: BTreeMap<u64, Flight>,
    pub flight_count: u64,
    pub fresh_first: bool,
    pub allowance: Allowance,
    pub events: FuturesUnordered<BoxFuture<'static, Event>>,
    /// When to look again if no event comes first.
    pub alarm: Option<Time>,
    pub now: Time,
    /// Since when a probe has been due, and how many messages were waiting then.
    pub probe_due: Option<(Time, usize)>,
    gauge: watch::Sender<Gauge>,
    signals: Signals,
    retired: bool,
    /// Until the store has said which keys are parked, sending anything could overtake them.
    surveys: usize,
    /// Of the last survey.
    edition: u64,
    unseen: usize,
    last_housekeeping: Time,
}

impl Dispatcher {
    pub fn new(target: Target, gauge: watch::Sender<Gauge>) -> Self {
        let context = Arc::clone(&target.outlet.context);
        let path = &target.outlet.station.path;
        let (now, signals) = (context.clock.now(), context.signals.borrow().clone());
        Self {
            waiting: Waiting::default(),
            parking: Parking::new(Arc::clone(&context), QueueId::new(Kind::Parked, path)),
            breakers: Breakers::new(Arc::clone(path)),
            flights: BTreeMap::new(),
            flight_count: 0,
            fresh_first: false,
            allowance: Allowance { left: 0, granted: now, asking: false },
            events: FuturesUnordered::new(),
            alarm: None,
            probe_due: None,
            retired: false,
            surveys: 0,
            edition: 0,
            unseen: 0,
            last_housekeeping: now,
            context,
            target,
            now,
            gauge,
            signals,
        }
    }

    pub async fn run(mut self, mut commands: mpsc::UnboundedReceiver<Command>) {
        let (clock, mut signals) = (self.context.clock, self.context.signals.subscribe());
        let mut others = self.context.store.others(&self.parking.queue(LaneId(0)));
        signals.mark_changed();
        self.survey();
        self.warm_up();
        // Keeps a stop waiting for flights whose messages are no source's or hold's any more.
        let mut _busy = None;
        loop {
            tokio::select! {
                biased;
                _ = signals.changed() => {
                    self.now = clock.now();
                    let current = signals.borrow_and_update().clone();
                    self.heed(current);
                }
                Some(event) = self.events.next() => {
                    self.now = clock.now();
                    self.handle(event);
                    while let Some(Some(event)) = self.events.next().now_or_never() {
                        self.handle(event);
                    }
                }
                command = commands.recv() => {
                    self.now = clock.now();
                    let Some(command) = command else { return };
                    self.obey(command);
                }
                () = others.changed() => self.survey_since(self.edition),
                () = clock.reach(self.alarm) => self.now = clock.now(),
            }
            while let Ok(command) = commands.try_recv() {
                self.obey(command);
            }
            // News that came before these messages must be heeded before they are sent.
            if others.have_changed() {
                self.survey_since(self.edition);
            }
            self.advance();
            _busy = (!self.flights.is_empty()).then(|| self.context.intakes.token());
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Push(batch) => self.accept(batch),
            Command::Direct(Some(target)) => self.retarget(target),
            Command::Direct(None) => self.retired = true,
            Command::Report(reply) => {
                let held_back =
                    self.allowance.asking && self.now.since(self.allowance.granted).as_secs() > 0;
                let depth = || held_back.then(|| "held back by `max_depth`".to_owned());
                _ = reply.send(SinkReport {
                    in_flight: self.flights.values().map(|flight| flight.slips.len()).sum(),
                    waiting: self.waiting.len(),
                    outages: self.breakers.outages(),
                    open_breakers: self.breakers.open_count(),
                    obstacle: self.target.sink.obstacle().or_else(depth),
                });
            }
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Landed(flight, verdicts) => self.land(flight, verdicts),
            Event::Loaded(lane, claimed) => self.receive_chunk(lane, claimed),
            Event::Surveyed(Lanes { lanes, edition }) => {
                (self.surveys, self.edition) = (self.surveys - 1, self.edition.max(edition));
                // Or nodes would wake each other for ever, each giving back what it cannot send.
                let shut = self.breakers.shut(self.now);
                let shut =
                    BTreeMap::from_iter(shut.map(|(name, until)| (LaneId::unordered(name), until)));
                let waiting = lanes.into_iter().filter(|&(_, unleased)| unleased > 0);
                for lane in waiting.map(|(lane, _)| LaneId(lane)) {
                    if lane.is_ordered() && self.parking.has(lane) {
                        self.parking.extend(lane, self.now);
                    } else {
                        let time = shut.get(&lane).copied().unwrap_or(self.now);
                        self.parking.wake_by(lane, time, self.waiting.has_lane(lane));
                    }
                }
            }
            Event::Allowed(left) => {
                self.allowance = Allowance { left, granted: self.now, asking: false }
            }
            Event::StoreStopped => self.retired = true,
        }
    }

    fn heed(&mut self, signals: Signals) {
        let previous = std::mem::replace(&mut self.signals, signals);
        if previous.evictions != self.signals.evictions {
            self.park_everything();
        }
        if previous.store_edits != self.signals.store_edits {
            self.parking.wake_all();
            self.survey();
        }
    }

    fn survey(&mut self) {
        if self.context.store.len(&self.parking.queue(LaneId(0))) > 0 {
            self.survey_since(0);
        }
    }

    fn survey_since(&mut self, edition: u64) {
        let (store, queue) = (self.context.store.clone(), self.parking.queue(LaneId(0)));
        let survey = async move { store.lanes(queue, edition).await };
        self.surveys += 1;
        self.events
            .push(survey.map(|lanes| lanes.map_or(Event::StoreStopped, Event::Surveyed)).boxed());
    }

    fn warm_up(&self) {
        let sink = Arc::clone(&self.target.sink);
        self.context.spawn(async move { sink.warm_up().await });
    }

    fn retarget(&mut self, target: Target) {
        let was_retired = std::mem::take(&mut self.retired);
        if target.fingerprint == self.target.fingerprint {
            (self.target.outlet, self.target.onward) = (target.outlet, target.onward);
            if !was_retired {
                return;
            }
        } else {
            self.target = target;
            self.warm_up();
        }
        // A corrected sink gets a fresh start, and so does all that waited for the old one.
        self.breakers.reset();
        self.allowance = Allowance { left: 0, granted: self.now, asking: false };
        self.parking.wake_all();
        let mut scanner = Scanner::default();
        for item in self.waiting.items_mut() {
            item.slip.route = route(&self.target, &item.message, &mut scanner).unwrap_or_default();
            item.slip.refusals = 0;
        }
    }

    fn accept(&mut self, batch: Batch) {
        self.unseen += batch.len();
        self.waiting.fresh.reserve(batch.len());
        let mut scanner = Scanner::default();
        let stalled = self.shared_gate() != Gate::Free;
        for (sequence, Envelope { mut message, ack }) in
            self.context.store.sequence(batch.len()).zip(batch)
        {
            (message.meta.attempts, message.meta.due, message.meta.since) = (0, None, self.now);
            if stalled {
                message.detach();
            }
            let lane = match self.target.policy.order {
                Order::All => Some(LaneId(0)),
                Order::ByKey => message.key.as_deref().map(LaneId::ordered),
                Order::None => None,
            };
            let rank = Rank { order: message.meta.urgency.unwrap_or(0), sequence };
            if let Some(item) =
                self.check_in(message, Backing::Upstream(ack), lane, rank, &mut scanner)
            {
                waiting::insert(&mut self.waiting.fresh, item);
            }
        }
    }

    fn check_in(
        &mut self,
        message: Message,
        backing: Backing,
        lane: Option<LaneId>,
        rank: Rank,
        scanner: &mut Scanner,
    ) -> Option<Item> {
        match route(&self.target, &message, scanner) {
            Ok(route) => Some(Item {
                message,
                slip: Slip { backing, lane, rank, route, refusals: 0, refused_in: 0 },
            }),
            Err(stop) => {
                self.target.outlet.stop(Envelope { message, ack: self.parking.ack(backing) }, stop);
                None
            }
        }
    }

    fn receive_chunk(&mut self, lane: LaneId, Claimed { entries, next, is_contested }: Claimed) {
        let rest = next.map(|order| if lane.is_ordered() { self.now } else { Time(order) });
        // What another node has may come back, and until it is gone the key's messages queue behind it.
        self.parking
            .loaded(lane, rest.into_iter().chain(is_contested.then_some(self.now + POLL)).min());
        let (queue, mut scanner) = (self.parking.queue(lane), Scanner::default());
        for entry in entries {
            let Some(message) = hold::decode(&queue, &entry.value) else { continue };
            let (backing, ordered) =
                (Backing::Parked(lane, entry.rank), lane.is_ordered().then_some(lane));
            let rank = Rank { order: message.meta.urgency.unwrap_or(0), ..entry.rank };
            if let Some(item) = self.check_in(message, backing, ordered, rank, &mut scanner) {
                self.waiting.join(lane, item);
            }
        }
        if !self.waiting.has_lane(lane) {
            self.parking.chunk_done(lane);
        }
    }

    fn advance(&mut self) {
        self.alarm = None;
        let paused = self.signals.is_paused(&self.target.outlet.station.path);
        let stuck = paused || self.breakers.is_open("") || self.is_held_back();
        let leaving = match self.signals.phase {
            Phase::Running => self.retired,
            Phase::Draining => self.retired || stuck,
            Phase::Parking => true,
        };
        if leaving {
            self.park_everything();
        } else if paused {
            self.return_chunks(self.now);
        } else if self.surveys == 0 {
            self.keep_house();
            self.launch_flights();
        }
        self.parking.commit();
        if !leaving && !paused && self.signals.phase == Phase::Running {
            self.load_lanes();
        }
        self.publish_gauge(paused || leaving);
    }

    pub fn is_stopping(&self) -> bool {
        self.signals.phase != Phase::Running
    }

    fn is_held_back(&self) -> bool {
        self.allowance.asking && self.now.since(self.allowance.granted) > Duration::from_secs(1)
    }

    fn keep_house(&mut self) {
        let policy = &self.target.policy;
        if (policy.retry.max_age.is_none() && !policy.many_destinations) || self.waiting.is_empty()
        {
            return;
        }
        if self.now >= self.last_housekeeping + HOUSEKEEPING {
            self.last_housekeeping = self.now;
            self.expire_waiting();
            self.park_slow_lanes();
        }
        self.wake_at(self.last_housekeeping + HOUSEKEEPING);
    }

    fn load_lanes(&mut self) {
        let policy = Arc::clone(&self.target.policy);
        self.parking.wake_due(self.now);
        if self.parking.has_too_many_abroad() {
            return self.wake_at(self.now + HOUSEKEEPING / 10);
        }
        let waiting = &self.waiting;
        self.parking.forget_finished(|lane| {
            waiting.head(lane).is_some_and(|item| !item.slip.is_upstream())
        });
        while let Some(lane) =
            self.parking.next_to_load(MIN_ACTIVE_LANES.max(2 * policy.concurrency))
        {
            let up_to = if lane.is_ordered() { i64::MAX } else { self.now.0 };
            let claim =
                Claim { count: policy.batch.count.max(MIN_CHUNK), bytes: CHUNK_BYTES, up_to };
            let claiming = self.context.store.claim(self.parking.queue(lane), claim);
            let loaded = move |claimed| Event::Loaded(lane, claimed);
            self.events.push(
                claiming.map(move |claimed| claimed.map_or(Event::StoreStopped, loaded)).boxed(),
            );
        }
        if let Some(time) = self.parking.next_wake() {
            self.wake_at(time);
        }
    }

    pub fn wake_at(&mut self, time: Time) {
        self.alarm = Some(self.alarm.map_or(time, |alarm| alarm.min(time)));
    }

    /// The gate that all messages go through. With many destinations, none is shared.
    pub fn shared_gate(&self) -> Gate {
        if self.target.policy.many_destinations {
            Gate::Free
        } else {
            self.breakers.gate("", self.now)
        }
    }

    fn publish_gauge(&mut self, closed: bool) {
        let policy = &self.target.policy;
        let (count, queued) = (policy.batch.count, self.waiting.fresh.len());
        let mut free = policy.concurrency.saturating_sub(self.flights.len()) * count;
        if policy.metered {
            free = free.min(self.allowance.left);
        }
        let read_ahead = (policy.concurrency * count).max(MIN_READ_AHEAD);
        let (exact, ahead) = match self.shared_gate() {
            _ if closed || self.parking.is_full() => (0, 0),
            // One more, so that lanes taking their turns cannot keep an urgent message out.
            Gate::Free => (free + usize::from(self.waiting.turn().is_some()), free + read_ahead),
            // A new message makes the best probe: those that wait may be what is failing.
            Gate::Probe => {
                let one_more = self.probe_due.map_or(queued, |(_, queued)| queued) + 1;
                (one_more, read_ahead.max(one_more))
            }
            Gate::Probing => (0, read_ahead),
            Gate::Shut { until } => {
                self.wake_at(until);
                (0, read_ahead)
            }
        };
        let seen = std::mem::take(&mut self.unseen);
        self.gauge.send_if_modified(|gauge| {
            let current = Gauge {
                exact: exact.saturating_sub(queued),
                ahead: ahead.saturating_sub(queued),
                unseen: gauge.unseen - seen,
                has_parked: !self.parking.is_empty(),
            };
            std::mem::replace(gauge, current) != current
        });
    }
}

fn route(target: &Target, message: &Message, scanner: &mut Scanner) -> Result<Route, Stop> {
    let mut route = target.sink.route(message, scanner)?;
    if let Some(key) = &target.policy.breaker_key {
        route.destination =
            String::from_utf8_lossy(&key.get(message, scanner, script::to_bytes)?).into();
    }
    Ok(route)
}
