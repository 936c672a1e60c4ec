//! `priority`: a hold ranked by urgency.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use schemars::JsonSchema;
use serde::Deserialize;

use super::StageOptions;
use crate::clock::Time;
use crate::flow::{
    Batch, Demand, Hold, Next, Node, Outlet, Placed, Reach, Release, Site, Stage, StageKind,
};
use crate::message::{Custody, Envelope};
use crate::script::{self, Compiler, Script};
use crate::store::{Kind, QueueId};
use crate::units::Period;
use crate::yaml::{Error, Text};

/// Reads ahead of a slow sink, into the store, and always releases the highest number first; first in,
/// first out within a number.
///
/// It releases only what can be sent at once, so an urgent message waits only for the deliveries in flight.
/// With several sinks it goes at the pace of the slowest; put it in a branch to avoid that.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PriorityOptions {
    /// Rhai giving a number. Default: `meta.priority`, or 0.
    by: Option<Text>,
    /// Waiting this long adds 1 to a message's priority.
    aging: Option<Period>,
    /// A message that has waited this long is dead-lettered as `expired`.
    ttl: Option<Period>,
    /// Holding this many messages, the stage pushes back. Default: the store's limit.
    capacity: Option<NonZeroU64>,
}

impl StageOptions for PriorityOptions {
    fn compile(self, compiler: &Compiler<'_>) -> Result<StageKind, Error> {
        if self.aging.is_some_and(|aging| aging.0.is_zero()) {
            return Err(Error::new("`aging` must be longer than zero"));
        }
        Ok(StageKind::Node(Arc::new(Priority {
            by: self.by.map(|by| compiler.expression(&by)).transpose()?,
            aging: self.aging.map(|aging| aging.0),
            ttl: self.ttl.map(|ttl| ttl.0),
            capacity: self.capacity.map(NonZeroU64::get),
        })))
    }
}

struct Priority {
    by: Option<Script>,
    aging: Option<Duration>,
    ttl: Option<Duration>,
    capacity: Option<u64>,
}

impl Priority {
    /// Aging is a head start in time, so ranks are fixed and nothing is ever re-sorted.
    fn order(&self, priority: f64, now: Time) -> i64 {
        let rank = self
            .aging
            .map_or(0.0 - priority, |aging| now.0 as f64 - priority * aging.as_micros() as f64);
        // Maps floats to integers that sort the same way.
        let bits = rank.to_bits().cast_signed();
        if bits < 0 { bits ^ i64::MAX } else { bits }
    }
}

impl Stage for Priority {
    fn wire(self: Arc<Self>, Site { outlet, next, residents, .. }: Site<'_>) -> Next {
        let hold = residents.hold(QueueId::new(Kind::Priority, &outlet.station.path));
        let release = Release::when_due(Arc::clone(&next), outlet.clone());
        hold.direct(Some(Release { timed: false, reach: Reach::Exact, ttl: self.ttl, ..release }));
        Arc::new(PriorityNode { stage: self, hold, outlet, next })
    }
}

struct PriorityNode {
    stage: Arc<Priority>,
    hold: Arc<Hold>,
    outlet: Outlet,
    next: Next,
}

#[async_trait]
impl Node for PriorityNode {
    async fn room(&self, demand: Demand) -> usize {
        self.hold.room(demand, self.stage.capacity).await
    }

    fn push(&self, batch: Batch) {
        let now = self.outlet.context.clock.now();
        let prioritised = self.outlet.sift(batch, |message, scanner| match &self.stage.by {
            Some(by) => by.get(message, scanner, script::to_number),
            None => Ok(message.meta.priority.unwrap_or(0.0)),
        });
        let rank = |(priority, mut envelope): (f64, Envelope)| {
            let (order, meta) = (self.stage.order(priority, now), &mut envelope.message.meta);
            (meta.priority, meta.urgency, meta.since) = (Some(priority), Some(order), now);
            Placed { envelope, order, unique: None }
        };
        let mut ranked: Vec<_> = prioritised.into_iter().map(rank).collect();
        ranked.sort_by_key(|placed| placed.order);
        // While nothing is held, what can start at once skips the disk. Not so a keyed message: after a
        // crash it would come back from its source behind the later ones that were stored.
        let may_skip = self.hold.is_open_and_empty()
            && ranked.iter().all(|placed| placed.envelope.message.key.is_none());
        let room = || {
            self.next.room(Demand { reach: Reach::Exact, custody: Custody::Source }).now_or_never()
        };
        let direct = may_skip.then(room).flatten().unwrap_or(0).min(ranked.len());
        let mut held = ranked.split_off(direct);
        if direct > 0 {
            let batch: Batch = ranked.into_iter().map(|placed| placed.envelope).collect();
            self.outlet.passed(&batch);
            self.next.push(batch);
        }
        for Placed { envelope, .. } in &mut held {
            envelope.message.meta.due = self.stage.ttl.map(|ttl| now + ttl);
        }
        self.hold.put(held);
    }
}
