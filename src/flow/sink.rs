//! What a connector implements to be written to. It moves bytes and classifies errors; retries,
//! breakers and order are the [`Delivery`](super::Delivery)'s.

use std::fmt::Display;
use std::time::Duration;

use async_trait::async_trait;
use compact_str::CompactString;

use crate::message::json::Scanner;
use crate::message::{Download, Message};
use crate::script::{Fault, Stop};

#[async_trait]
pub trait Sink: Send + Sync {
    fn defaults(&self) -> SinkDefaults;

    /// Called once the sink is in use, to connect and declare ahead of the first message.
    async fn warm_up(&self) {}

    /// The place that it writes to, as its connector's source would name it.
    fn endpoint(&self) -> Option<String> {
        None
    }

    /// Sends the batch in order, and returns once each message's fate is known.
    async fn send(&self, batch: &[Message]) -> Sent;

    fn route(&self, _message: &Message, _scanner: &mut Scanner) -> Result<Route, Stop> {
        Ok(Route::default())
    }

    /// For a metered sink: waits until it will take messages, and says how many.
    async fn allowance(&self) -> usize {
        usize::MAX
    }

    /// Why sends are hanging, if the sink knows.
    fn obstacle(&self) -> Option<String> {
        None
    }

    fn rehearsal(&self) -> Rehearsal {
        Rehearsal::Sends
    }

    /// For `humpyard test`: what the options come to for this message, by their names.
    fn preview(&self, _message: &Message, _scanner: &mut Scanner) -> Result<Preview, Verdict> {
        Ok(Preview::new())
    }
}

pub type Preview = Vec<(&'static str, serde_json::Value)>;

/// How `humpyard test` stands in for the other end.
#[derive(Clone, PartialEq)]
pub enum Rehearsal {
    /// It takes each message, and [`Sink::send`] is not called.
    Sends,
    /// The same, and it answers for this field of `ctx`.
    Asks(std::sync::Arc<str>),
    /// The same, and it answers with a file for the preview's `to`.
    Downloads,
    /// [`Sink::send`] is called. It does nothing outside but make HTTP requests, which are what counts.
    Requests,
    /// The same, but the messages are what counts.
    Runs,
}

#[derive(Clone, Copy, Debug)]
pub struct SinkDefaults {
    pub concurrency: usize,
    pub batch: Batching,
    /// The sink promises one order for all messages, keyed or not.
    pub sequential: bool,
    /// [`Sink::route`] names more than one destination.
    pub many_destinations: bool,
    /// [`Sink::allowance`] must be asked before sending.
    pub metered: bool,
}

impl SinkDefaults {
    pub fn one_by_one(concurrency: usize) -> Self {
        Self { concurrency, ..Self::batches_of(1) }
    }

    pub fn batches_of(count: usize) -> Self {
        let batch = Batching { count, bytes: 4 * crate::units::MIB, linger: Duration::ZERO };
        Self { concurrency: 1, batch, sequential: false, many_destinations: false, metered: false }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Batching {
    pub count: usize,
    pub bytes: usize,
    pub linger: Duration,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Route {
    /// Each destination has a breaker of its own.
    pub destination: CompactString,
    /// Only messages with equal routes share a batch.
    pub group: u64,
}

pub enum Sent {
    /// A rejection of several messages is split until the culprit is alone.
    All(Verdict),
    Each(Vec<Verdict>),
}

impl Sent {
    /// For a sink that takes messages one by one: in order, up to the first that has to be tried again.
    pub async fn in_turn<'a, F>(batch: &'a [Message], send: impl Fn(&'a Message) -> F) -> Self
    where
        F: Future<Output = Result<Verdict, Verdict>>,
    {
        let mut verdicts = Vec::new();
        while let Some(message) =
            batch.get(verdicts.len()).filter(|_| verdicts.last().is_none_or(Verdict::is_final))
        {
            verdicts.push(send(message).await.unwrap_or_else(|verdict| verdict));
        }
        Self::Each(verdicts)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Delivered,
    /// Delivered, with JSON for the message to take on in this field of `ctx`.
    Answered(Box<(std::sync::Arc<str>, bytes::Bytes)>),
    /// Delivered, with a file for the message to take on.
    Downloaded(Box<Download>),
    Discarded(CompactString),
    /// The destination's fault: the message waits and spends no attempt.
    Unavailable {
        error: String,
        retry_after: Option<Duration>,
    },
    /// Perhaps the message's fault: it spends an attempt.
    Failed {
        error: String,
        retry_after: Option<Duration>,
    },
    /// The message's fault: it is dead-lettered at once.
    Rejected(Box<Fault>),
    /// Spends an attempt and says nothing about the destination.
    Postponed(Option<Duration>),
    /// Not tried, since an earlier message failed.
    Unsent,
}

impl Verdict {
    pub fn unavailable(error: impl Display) -> Self {
        Self::Unavailable { error: error.to_string(), retry_after: None }
    }

    pub fn failed(error: impl Display) -> Self {
        Self::Failed { error: error.to_string(), retry_after: None }
    }

    pub fn rejected(error: impl Display) -> Self {
        Self::Rejected(Fault::new("rejected", error).into())
    }

    pub fn error(&self) -> Option<&str> {
        match self {
            Self::Unavailable { error, .. } | Self::Failed { error, .. } => Some(error),
            Self::Rejected(fault) => Some(&fault.error),
            _ => None,
        }
    }

    /// Whether the message is done with, so that the next of its key may follow.
    pub fn is_final(&self) -> bool {
        self.is_success() || matches!(self, Self::Discarded(_) | Self::Rejected(_))
    }

    pub fn is_success(&self) -> bool {
        matches!(self, Self::Delivered | Self::Answered(_) | Self::Downloaded(_))
    }
}

impl From<Stop> for Verdict {
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::Discard(reason) => Self::Discarded(reason),
            Stop::Retry(wait) => Self::Postponed(wait),
            Stop::Fail(fault) => Self::Rejected(fault.into()),
        }
    }
}
