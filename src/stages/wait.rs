//! `wait`: a timed hold whose messages a `signal` sink can wake.

use std::num::NonZeroU64;
use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;

use super::StageOptions;
use super::delay::Deadline;
use crate::flow::rendezvous::Rendezvous;
use crate::flow::{
    Batch, Demand, Hold, Next, Node, Outlet, Release, Site, Stage, StageKind, state,
};
use crate::message::{Ack, Envelope};
use crate::script::{self, Compiler, Script};
use crate::store::{Kind, QueueId};
use crate::yaml::{Error, Text};

/// Holds a message until a `signal` sink sends its key, whose body is then `meta.signal`, or until the time
/// is up, when `meta.signal` is `()`.
///
/// Exactly one of the two happens: a signal that is read after the deadline wakes nobody, even if the
/// timeout has not been delivered yet.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WaitOptions {
    /// Rhai giving the key that a signal must have.
    key: Text,
    /// Template giving how long to wait. Give this or `until`.
    timeout: Option<Text>,
    /// Rhai giving the time to wait until.
    until: Option<Text>,
    /// Holding this many messages, the stage pushes back. Default: the store's limit.
    capacity: Option<NonZeroU64>,
}

impl StageOptions for WaitOptions {
    fn compile(self, compiler: &Compiler<'_>) -> Result<StageKind, Error> {
        Ok(StageKind::Node(Arc::new(Wait {
            key: compiler.expression(&self.key)?,
            deadline: Deadline::compile(("timeout", self.timeout), self.until, compiler)?,
            capacity: self.capacity.map(NonZeroU64::get),
        })))
    }
}

struct Wait {
    key: Script,
    deadline: Deadline,
    capacity: Option<u64>,
}

impl Stage for Wait {
    fn wire(self: Arc<Self>, Site { outlet, next, residents }: Site<'_>) -> Next {
        let hold = residents.hold(QueueId::new(Kind::Wait, &outlet.station.path));
        hold.direct(Some(Release::when_due(next, outlet.clone())));
        Arc::new(WaitNode { stage: self, hold, outlet })
    }

    fn is_timer(&self) -> bool {
        true
    }
}

struct WaitNode {
    stage: Arc<Wait>,
    hold: Arc<Hold>,
    outlet: Outlet,
}

#[async_trait]
impl Node for WaitNode {
    async fn room(&self, demand: Demand) -> usize {
        self.hold.room(demand, self.stage.capacity).await
    }

    fn push(&self, batch: Batch) {
        let (Wait { key, deadline, .. }, now) = (&*self.stage, self.outlet.context.clock.now());
        let sifted = self.outlet.sift(batch, |message, scanner| {
            let deadline =
                message.meta.due.map_or_else(|| deadline.of(message, now, scanner), Ok)?;
            Ok((key.get(message, scanner, script::to_bytes)?, deadline))
        });
        let (mut waiters, mut acks) = (Vec::new(), Vec::new());
        for ((key, deadline), Envelope { mut message, ack }) in sifted {
            (message.meta.since, message.meta.due) = (now, Some(deadline));
            message.meta.rare.iter_mut().for_each(|rare| rare.signal = None);
            waiters.push((key, deadline, message.encode()));
            acks.push(ack);
        }
        // A signal may be there already, so any of them could be due at once.
        let Some(earliest) = waiters.iter().map(|(_, deadline, _)| now.min(*deadline)).min() else {
            return;
        };
        let rendezvous = Rendezvous::new(&self.outlet.station.path, now);
        let work = state::with_riders(&mut acks, move |tables| {
            waiters.iter().try_for_each(|(key, deadline, waiter)| {
                rendezvous.wait(tables, key, *deadline, waiter)
            })
        });
        self.hold.admit(acks.len(), earliest.0, work, |()| acks.into_iter().for_each(Ack::safe));
    }
}
