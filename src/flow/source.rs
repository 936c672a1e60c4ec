//! What a connector implements to be read from. The [`Pump`](super::Pump) does the rest.

use async_trait::async_trait;

use crate::message::{Custody, Message, Settled, Ticket};
use crate::script::Fault;

#[async_trait]
pub trait Source: Send {
    /// Called once the pipeline is live, before it is reported ready.
    fn start(&mut self) {}

    /// Who has a message until it is acknowledged.
    fn custody(&self) -> Custody {
        Custody::Source
    }

    /// Waits for messages; `None` once there will be no more. After an error the pump waits, then
    /// calls again, and the source reconnects; an empty batch says that it has. Must be cancel safe.
    async fn next(&mut self, limit: Limit) -> Result<Option<Vec<Arrival>>, SourceError>;

    /// Acknowledges the safe messages. The others must come again after a restart.
    async fn settle(&mut self, outcomes: &[Settled]);

    /// While paused, `next` is not called: give back what was fetched ahead.
    async fn set_paused(&mut self, _paused: bool) {}

    /// Messages that were read ahead and cannot be read again. Called once, at a stop.
    fn leftovers(&mut self) -> Vec<Arrival> {
        Vec::new()
    }

    /// Makes the acknowledgements so far durable, and disconnects.
    async fn close(&mut self) {}
}

/// How much `next` may return. The message that crosses `bytes` is the last.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub count: usize,
    pub bytes: usize,
}

impl Limit {
    /// Takes from the front of `waiting` as much as the limit allows.
    pub fn take(self, waiting: &mut std::collections::VecDeque<Arrival>) -> Vec<Arrival> {
        let mut bytes = 0;
        let fitting = waiting.iter().take(self.count).take_while(|arrival| {
            let fits = bytes < self.bytes;
            bytes += arrival.message.weight();
            fits
        });
        let count = fitting.count();
        if count == waiting.len() {
            std::mem::take(waiting).into()
        } else {
            waiting.drain(..count).collect()
        }
    }
}

pub struct Arrival {
    pub message: Message,
    pub ticket: Ticket,
    /// Makes the message a dead letter at once.
    pub fault: Option<Box<Fault>>,
}

impl Arrival {
    pub fn new(message: Message, ticket: Ticket) -> Self {
        Self { message, ticket, fault: None }
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum SourceError {
    #[error("{0}")]
    Unavailable(String),
    /// Trying again will not help. The source ends, and so does the run, with a failure.
    #[error("{0}")]
    Fatal(String),
}
