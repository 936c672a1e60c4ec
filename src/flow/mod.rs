//! How messages move: the traits that stages and connectors implement, and the machinery between
//! them, each piece written once.
//!
//! Data is pushed and demand is pulled. A source's [`Pump`] or a [`Hold`] asks the next [`Node`] for
//! room, then pushes that many messages with a direct call. Pushing never waits; memory is bounded
//! because each pump and hold stops at a byte budget of unacknowledged messages.

mod bookmarks;
mod context;
mod conveyor;
mod counters;
mod delivery;
mod duty;
mod expiry;
mod hold;
mod inbox;
pub mod jobs;
mod outlet;
mod pump;
pub mod rendezvous;
mod residents;
mod retry;
mod router;
mod sink;
mod source;
mod stage;
pub mod state;
mod steps;
pub mod trace;
mod unpacker;
pub mod upload;
mod watermark;

use std::sync::Arc;

use async_trait::async_trait;

pub use bookmarks::Bookmarks;
pub use context::{Context, Phase, Signals};
pub use conveyor::Conveyor;
pub use counters::{Backlog, Counters, Exit, Histogram, Observation, Observer};
pub use delivery::{Delivery, DeliveryOptions, Policy, SinkReport, Target};
pub use duty::Duty;
pub use hold::{Hold, Placed, Release, decode};
pub use inbox::Inbox;
pub use outlet::Outlet;
pub use pump::{Feed, Pump, SourceState};
pub use residents::{Resident, Residents};
pub use retry::RetryPolicy;
pub use router::{Branch, Condition, Router};
pub use sink::{Batching, Preview, Rehearsal, Route, Sent, Sink, SinkDefaults, Verdict};
pub use source::{Arrival, Limit, Source, SourceError};
pub use stage::{Site, Stage, StageKind, Terminal};
pub use steps::{Step, StepSlot, Steps};
pub use unpacker::Unpacker;
pub use watermark::Watermark;

use crate::message::{Custody, Envelope};

pub type Batch = Vec<Envelope>;
pub type Next = Arc<dyn Node>;

#[async_trait]
pub trait Node: Send + Sync {
    /// Waits until there is room, and says for how many messages. It is advice, not a reservation.
    async fn room(&self, demand: Demand) -> usize;

    fn push(&self, batch: Batch);
}

/// Who is asking for room.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub reach: Reach,
    /// A full store holds back sources only. What is in the store must be free to leave it.
    pub custody: Custody,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    /// Only what can start at once, so that nothing queues in arrival order.
    Exact,
    /// That, and enough to have the next batches ready.
    Ahead,
    /// What the holds further on will take, however slow the sinks.
    Capacity,
}
