//! `throttle`: a queue in the store for each key, released at the key's own pace.
//!
//! The pace is applied as messages leave, not as they come. So neither a restart nor an outage further
//! on lets a backlog out in a rush.

mod valve;

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::Deserialize;
use valve::{Backlog, Setting, Valve};

use super::StageOptions;
use crate::clock::Time;
use crate::flow::{Batch, Demand, Next, Node, Outlet, Reach, Site, Stage, StageKind, state};
use crate::message::{Ack, Custody, Envelope};
use crate::script::{self, Compiler, Script};
use crate::store::{Entry, Kind, Rank, Tables};
use crate::units::Rate;
use crate::yaml::{Error, Text};

/// Timers fire late. A key with a backlog may make up this much, or high rates would never be reached.
const CATCH_UP: Duration = Duration::from_millis(20);
/// Past this many keys with a backlog, the stage pushes back.
const MAX_LANES: usize = 250_000;

/// Slows messages down to a rate, and drops none. One busy key does not hold up the others.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ThrottleOptions {
    /// For each key: `100/s`, `20/m`.
    rate: Rate,
    /// How many may leave at once after a quiet time. Default: 1.
    burst: Option<NonZeroU32>,
    /// Rhai. Without it there is one rate for all, and the stage pushes back.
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

impl Pace {
    fn credit(self) -> Duration {
        self.gap.saturating_mul(self.burst - 1)
    }

    fn next_turn(self, paid_until: Time) -> Time {
        Time(paid_until.0.saturating_sub((Time(0) + self.credit()).0))
    }

    fn allowed(self, paid_until: Time, now: Time) -> usize {
        1 + now.since(self.next_turn(paid_until)).div_duration_f64(self.gap) as usize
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
        let mut keyed = self.outlet.sift(batch, |message, scanner| {
            let key = self
                .stage
                .key
                .as_ref()
                .map(|key| key.get(message, scanner, script::to_bytes))
                .transpose()?;
            Ok(xxhash_rust::xxh3::xxh3_64(&key.unwrap_or_default()))
        });
        let (now, first_sequence) = (context.clock.now(), context.store.sequence(keyed.len()));
        let put = |(sequence, (lane, envelope)): (u64, &mut (u64, Envelope))| {
            envelope.message.meta.since = now;
            let rank = Rank { order: envelope.message.meta.urgency.unwrap_or(0), sequence };
            (
                valve.queue.lane(*lane),
                Entry { rank, value: envelope.message.encode(), unique: None },
            )
        };
        let entries: Vec<_> = (first_sequence..).zip(&mut keyed).map(put).collect();
        let riders: Vec<_> =
            keyed.iter_mut().filter_map(|(_, envelope)| envelope.ack.take_riders()).collect();
        let (lanes, acks): (Vec<_>, Vec<_>) =
            keyed.into_iter().map(|(lane, envelope)| (lane, envelope.ack)).unzip();
        let work = move |tables: &mut Tables| {
            entries.iter().try_for_each(|(lane, entry)| {
                tables.edit(lane, |table| table.put(entry).map(drop))
            })?;
            state::put_riders(tables, riders)
        };
        context.store.transact(work, |()| acks.into_iter().for_each(Ack::safe));
        valve.backlog.send_modify(|backlog| backlog.messages += lanes.len());
        valve.arrivals.lock().extend(lanes);
        valve.arrived.notify_one();
    }
}
