//! Everything between a message reaching a sink and its fate: batching, order by key, retries, the
//! breaker and dead letters.
//!
//! Messages wait in memory only while they are about to be sent. One that has to wait longer (for a
//! retry, behind a key that is waiting, or for one dead destination among many) is *parked* in the
//! store and acknowledged upstream, so that it holds up nobody else. A sink with one destination
//! parks nothing for an outage; it offers no room, and the backlog stays at the source.
//!
//! | File | Job |
//! |---|---|
//! | `dispatcher` | The task, which owns all state and never waits on anything but its next event |
//! | `launch` | Picks the next batch |
//! | `landing` | Acts on each message's verdict |
//! | `setting_aside` | Decides what is parked, and what has waited too long |
//! | `waiting` | Messages in memory, in order by key |
//! | `parking` | Messages in the store, in order by key |
//! | `breaker` | Which destinations may be sent to |
//! | `policy` | The options |

mod breaker;
mod dispatcher;
mod landing;
mod launch;
mod parking;
mod policy;
mod setting_aside;
mod waiting;

use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::{mpsc, oneshot, watch};

pub use breaker::Outage;
pub use policy::{DeliveryOptions, Policy};

use super::{Batch, Demand, Next, Node, Outlet, Reach, Sink};
use crate::message::Custody;
use crate::store::Store;

pub struct Delivery {
    commands: mpsc::UnboundedSender<Command>,
    gauge: watch::Sender<Gauge>,
    store: Store,
}

/// A sink and how to deliver to it.
#[derive(Clone)]
pub struct Target {
    pub sink: Arc<dyn Sink>,
    pub policy: Arc<Policy>,
    pub outlet: Outlet,
    /// For a stage: where messages go with their answers.
    pub onward: Option<Next>,
    /// While this stays the same, a reload keeps the running sink and its connections.
    pub fingerprint: u64,
}

#[derive(Debug, Default)]
pub struct SinkReport {
    pub in_flight: usize,
    pub waiting: usize,
    pub outages: Vec<Outage>,
    pub open_breakers: usize,
    pub obstacle: Option<String>,
}

enum Command {
    Push(Batch),
    Direct(Option<Target>),
    Report(oneshot::Sender<SinkReport>),
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Gauge {
    /// Room for messages that would start at once.
    exact: usize,
    /// The same, plus enough to have the next batches ready.
    ahead: usize,
    /// Pushed since these figures were worked out.
    unseen: usize,
    has_parked: bool,
}

impl Delivery {
    /// Whether a parked lane is ranked by due time. The others keep the order of a key.
    pub fn is_timed_lane(lane: u64) -> bool {
        !waiting::LaneId(lane).is_ordered()
    }

    pub fn spawn(target: Target) -> Arc<Self> {
        let context = Arc::clone(&target.outlet.context);
        let (commands, inbox) = mpsc::unbounded_channel();
        let gauge = watch::Sender::default();
        context.spawn(dispatcher::Dispatcher::new(target, gauge.clone()).run(inbox));
        Arc::new(Self { commands, gauge, store: context.store.clone() })
    }

    /// `None` retires the sink: what waits for it is parked until it returns.
    pub fn direct(&self, target: Option<Target>) {
        _ = self.commands.send(Command::Direct(target));
    }

    pub async fn report(&self) -> SinkReport {
        let (reply, report) = oneshot::channel();
        _ = self.commands.send(Command::Report(reply));
        report.await.unwrap_or_default()
    }
}

#[async_trait]
impl Node for Delivery {
    async fn room(&self, demand: Demand) -> usize {
        if demand.custody == Custody::Source && self.gauge.borrow().has_parked {
            let mut gauge = self.gauge.subscribe();
            tokio::select! {
                biased;
                () = self.store.space() => {}
                _ = gauge.wait_for(|gauge| !gauge.has_parked) => {}
            }
        }
        let room = |gauge: &Gauge| match demand.reach {
            Reach::Exact => gauge.exact.saturating_sub(gauge.unseen),
            Reach::Ahead => gauge.ahead.saturating_sub(gauge.unseen),
            Reach::Capacity => usize::MAX,
        };
        self.gauge
            .subscribe()
            .wait_for(|gauge| room(gauge) > 0)
            .await
            .map_or(0, |gauge| room(&gauge))
    }

    fn push(&self, batch: Batch) {
        self.gauge.send_if_modified(|gauge| {
            gauge.unseen += batch.len();
            false
        });
        _ = self.commands.send(Command::Push(batch));
    }
}
