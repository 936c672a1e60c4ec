//! The `signal` sink.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Output, SinkOptions, SinkUse};
use crate::flow::rendezvous::{Rendezvous, Signalled};
use crate::flow::{Batch, Demand, Hold, Next, Node, Outlet, Release, Residents, Terminal};
use crate::message::Message;
use crate::script::{self, Compiler, Fault, Script};
use crate::store::{Kind, QueueId, Tables};
use crate::units::Period;
use crate::yaml::{Error, Text};

/// Wakes every message that waits for its key at a `wait` stage, now or within `keep`. A repeat of a
/// claimed key is discarded as `duplicate`; a signal that nobody claims is dead-lettered as `unclaimed`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SignalOptions {
    /// The `wait` stage, as `pipeline/stage`.
    to: String,
    /// Rhai giving the key to wake.
    key: Text,
    /// How long a signal waits for its waiter, and repeats of it are discarded. Default: 1h.
    keep: Option<Period>,
}

impl SinkOptions for SignalOptions {
    fn compile(self, compiler: &Compiler<'_>, _: SinkUse) -> Result<Output, Error> {
        let keep = self.keep.map_or(Duration::from_secs(3600), |keep| keep.0);
        Ok(Output::Terminal(Arc::new(Signal {
            to: self.to,
            key: compiler.expression(&self.key)?,
            keep,
        })))
    }
}

struct Signal {
    to: String,
    key: Script,
    keep: Duration,
}

impl Terminal for Signal {
    fn wire(self: Arc<Self>, outlet: Outlet, residents: &mut Residents) -> Next {
        let unclaimed = residents.hold(QueueId::new(Kind::Unclaimed, &outlet.station.path));
        unclaimed
            .direct(Some(Release::when_due(Arc::new(Unclaimed(outlet.clone())), outlet.clone())));
        let waiters = residents.hold(QueueId::new(Kind::Wait, &self.to));
        Arc::new(SignalNode { sink: self, waiters, unclaimed, outlet })
    }

    fn target(&self) -> &str {
        &self.to
    }
}

struct SignalNode {
    sink: Arc<Signal>,
    waiters: Arc<Hold>,
    unclaimed: Arc<Hold>,
    outlet: Outlet,
}

#[async_trait]
impl Node for SignalNode {
    /// Not held back by a full store: signals are what makes room in it.
    async fn room(&self, demand: Demand) -> usize {
        self.outlet.context.unpaused(&self.outlet.station.path, demand).await;
        usize::MAX
    }

    fn push(&self, batch: Batch) {
        let (outlet, now) = (self.outlet.clone(), self.outlet.context.clock.now());
        let (path, keep_until) = (Arc::clone(&outlet.station.path), now + self.sink.keep);
        let keyed = outlet
            .sift(batch, |message, scanner| self.sink.key.get(message, scanner, script::to_bytes));
        let prepare = |(key, envelope): (_, crate::message::Envelope)| {
            // The signal's own part in a job ends here, whatever becomes of the kept copy.
            let mut kept = envelope.message.clone();
            (_, kept.meta.since, kept.meta.due) = (kept.meta.take_share(), now, Some(keep_until));
            ((key, body(&kept), kept.encode()), envelope)
        };
        let (signals, envelopes): (Vec<_>, Batch) = keyed.into_iter().map(prepare).unzip();
        let rendezvous = Rendezvous::new(&self.sink.to, now);
        let work = move |tables: &mut Tables| {
            let send = |(key, body, record): &(_, _, _)| {
                rendezvous.signal(tables, key, body, (&path, record, keep_until))
            };
            signals.iter().map(send).collect::<Result<Vec<_>, _>>()
        };
        self.waiters.admit(0, now.0, work, move |results| {
            for (envelope, result) in envelopes.into_iter().zip(results) {
                if result == Signalled::Taken {
                    outlet.deliver(envelope);
                } else {
                    outlet.discard(envelope, "duplicate");
                }
            }
        });
        self.unclaimed.expect(keep_until.0);
    }
}

/// Never null, which would read as a timeout.
fn body(message: &Message) -> bytes::Bytes {
    Some(message.payload_as_json())
        .filter(|json| message.payload().is_some() && json != "null")
        .unwrap_or("{}".into())
}

struct Unclaimed(Outlet);

#[async_trait]
impl Node for Unclaimed {
    async fn room(&self, _: Demand) -> usize {
        usize::MAX
    }

    fn push(&self, batch: Batch) {
        let fault = Fault::new("unclaimed", "no message waited for this key within `keep`");
        batch.into_iter().for_each(|envelope| self.0.bury(envelope, &fault));
    }
}
