//! What a stage implements to take its place in a pipeline.

use std::sync::Arc;

use super::{Next, Outlet, Residents, Sink, Step};

#[derive(Clone)]
pub enum StageKind {
    /// Decides on each message at once. Neighbours run as one loop.
    Step(Arc<dyn Step>),
    Node(Arc<dyn Stage>),
    /// Asks something outside, with all of a sink's retries and breaker, and passes the message on.
    Request(Arc<dyn Sink>),
}

impl StageKind {
    /// Whether anything is stored under the stage's name, which must then be unique.
    pub fn keeps_state(&self) -> bool {
        match self {
            Self::Step(step) => step.may_retry(),
            Self::Node(stage) => stage.keeps_state(),
            Self::Request(_) => true,
        }
    }
}

/// A compiled stage that holds messages or waits for something.
pub trait Stage: Send + Sync {
    /// Called at every reload. State that must outlive one lives in `site.residents`.
    fn wire(self: Arc<Self>, site: Site<'_>) -> Next;

    fn keeps_state(&self) -> bool {
        true
    }

    /// Whether the stage honours a due time that a message already has.
    fn is_timer(&self) -> bool {
        false
    }
}

/// A stage's surroundings.
pub struct Site<'a> {
    pub outlet: Outlet,
    pub next: Next,
    pub residents: &'a mut Residents,
}

/// A sink that ends inside the process, and so needs no [`Delivery`](super::Delivery).
pub trait Terminal: Send + Sync {
    fn wire(self: Arc<Self>, outlet: Outlet, residents: &mut Residents) -> Next;

    /// The path of the `wait` stage that it sends to.
    fn target(&self) -> &str;
}
