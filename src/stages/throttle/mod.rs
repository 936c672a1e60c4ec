//! `throttle`: a queue in the store for each key, released at the key's own pace.
//!
//! The pace is applied as messages leave, not as they come. So neither a restart nor an outage further
//! on lets a backlog out in a rush.

mod valve;

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use valve::{Backlog, Setting, Valve};

use super::StageOptions;
use crate::clock::Time;
use crate::flow::{Batch, Demand, Next, Node, Outlet, Reach, Site, Stage, StageKind, state};
use crate::message::{Custody, Envelope};
use crate::script::{self, Compiler, Script};
use crate::store::{self, Entry, Kind, Op, Rank, Table};
use crate::units::Rate;
use crate::yaml::{Error, Text};

/// Timers fire late. A key with a backlog may make up this much, or high rates would never be reached.
const CATCH_UP: Duration = Duration::from_millis(20);
/// Past this many keys with a backlog, the stage pushes back.
const MAX_LANES: usize = 250_000;

/// Slows messages down to a rate, and drops none. A backlog leaves at that rate after an outage or a
/// restart too.
///
/// With `key`, each key has the rate to itself and waits in the store, so a busy key holds up no other.
/// Without one, the stage holds about a second's worth and pushes back.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ThrottleOptions {
    /// For each key: `100/s`, `20/m`.
    rate: Rate,
    /// How many may leave at once after a quiet time. Default: 1.
    burst: Option<NonZeroU32>,
    /// Rhai. Default: one rate for all messages.
    key: Option<Text>,
}

impl StageOptions for ThrottleOptions {
    fn compile(self, compiler: &Compiler<'_>) -> Result<StageKind, Error> {
        let pace = Pace { gap: self.rate.0, burst: self.burst.map_or(1, NonZeroU32::get) };
        Ok(StageKind::Node(Arc::new(Throttle {
            pace,
            key: self.key.map(|key| compiler.expression(&key)).transpose()?,
        })))
    }
}

struct Throttle {
    pace: Pace,
    key: Option<Script>,
}

/// A key's state is the time by which all that it has sent is paid for.
#[derive(Clone, Copy)]
struct Pace {
    gap: Duration,
    burst: u32,
}

struct Bill {
    lane: u64,
    wanted: usize,
    /// As far as this node knows.
    paid_until: Time,
}

impl Pace {
    fn credit(self) -> Duration {
        self.gap.saturating_mul(self.burst - 1)
    }

    fn next_turn(self, paid_until: Time) -> Time {
        Time(paid_until.0.saturating_sub((Time(0) + self.credit()).0))
    }

    fn allowed(self, paid_until: Time, now: Time) -> usize {
        let turn = self.next_turn(paid_until);
        if turn > now { 0 } else { 1 + now.since(turn).div_duration_f64(self.gap) as usize }
    }

    /// Pays for as many of `wanted` as may go now. The payment is an entry of the stage's state, which
    /// expires when the key is paid up. Returns how many, and how far the key is then paid for.
    fn pay(
        self,
        payments: &mut Table<'_>,
        bill: &Bill,
        now: Time,
    ) -> Result<(usize, Time), store::Error> {
        let key = bill.lane.to_be_bytes();
        let stored = payments.take(&key)?.map_or(Time(0), |payment| Time(payment.rank.order));
        let paid_until = stored.max(bill.paid_until);
        let count = self.allowed(paid_until, now).min(bill.wanted);
        let paid_until = paid_until + self.gap.saturating_mul(count as u32);
        let (rank, unique) = (payments.rank(paid_until.0), Some(key.to_vec().into()));
        payments.insert(&Entry { rank, value: bytes::Bytes::new(), unique });
        Ok((count, paid_until))
    }
}

impl Stage for Throttle {
    fn wire(self: Arc<Self>, Site { outlet, next, residents }: Site<'_>) -> Next {
        let path = &outlet.station.path;
        let valve =
            residents.get(path, Some(Kind::Throttled), || Valve::spawn(&outlet.context, path));
        valve.setting.send_replace(Some(Arc::new(Setting {
            pace: self.pace,
            next,
            outlet: outlet.clone(),
        })));
        Arc::new(ThrottleNode { stage: self, valve, outlet })
    }
}

struct ThrottleNode {
    stage: Arc<Throttle>,
    valve: Arc<Valve>,
    outlet: Outlet,
}

#[async_trait]
impl Node for ThrottleNode {
    async fn room(&self, demand: Demand) -> usize {
        if demand.custody == Custody::Source {
            self.outlet.context.store.space().await;
        }
        let Pace { gap, burst } = self.stage.pace;
        let most_waiting = match demand.reach {
            _ if self.stage.key.is_some() => usize::MAX,
            Reach::Capacity => usize::MAX,
            Reach::Exact => burst as usize + CATCH_UP.div_duration_f64(gap) as usize,
            Reach::Ahead => burst as usize + Duration::from_secs(1).div_duration_f64(gap) as usize,
        };
        let mut backlog = self.valve.backlog.subscribe();
        let has_room =
            |backlog: &Backlog| backlog.messages < most_waiting && backlog.lanes < MAX_LANES;
        backlog.wait_for(has_room).await.map_or(0, |backlog| most_waiting - backlog.messages)
    }

    fn push(&self, batch: Batch) {
        let (context, valve) = (&self.outlet.context, &self.valve);
        let keyed = self.outlet.sift(batch, |message, scanner| {
            let key = self
                .stage
                .key
                .as_ref()
                .map(|key| key.get(message, scanner, script::to_bytes))
                .transpose()?;
            Ok(xxhash_rust::xxh3::xxh3_64(&key.unwrap_or_default()))
        });
        let (now, count) = (context.clock.now(), keyed.len());
        let put = |(sequence, (lane, Envelope { mut message, ack })): (u64, (u64, Envelope))| {
            message.meta.since = now;
            let rank = Rank { order: message.meta.urgency.unwrap_or(0), sequence };
            let entry = Entry { rank, value: message.encode(), unique: None };
            (Op::Put(valve.queue.lane(lane), vec![entry]), ack, lane)
        };
        let (ops, acks, lanes): (_, _, Vec<_>) =
            context.store.sequence(count).zip(keyed).map(put).collect();
        state::keep(&context.store, ops, acks);
        valve.backlog.send_modify(|backlog| backlog.messages += lanes.len());
        valve.arrivals.lock().extend(lanes);
        valve.arrived.notify_one();
    }
}
