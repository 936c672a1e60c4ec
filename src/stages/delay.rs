//! `delay`: a hold ranked by due time.

use std::num::NonZeroU64;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use schemars::JsonSchema;
use serde::Deserialize;

use super::StageOptions;
use crate::clock::Time;
use crate::flow::{
    Batch, Demand, Hold, Next, Node, Outlet, Placed, Release, Site, Stage, StageKind,
};
use crate::message::json::Scanner;
use crate::message::{Envelope, Message};
use crate::script::{self, Compiler, Escape, Script, Stop, Template};
use crate::store::{Kind, QueueId};
use crate::units::parse_duration;
use crate::yaml::{Error, Text};

/// Releases each message at its own time: never early, whatever came before it, for any length of time.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DelayOptions {
    /// Template giving how long to hold the message. Give this or `until`.
    #[serde(rename = "for")]
    duration: Option<Text>,
    /// Rhai giving the time to hold the message until.
    until: Option<Text>,
    /// Template giving the longest wait.
    at_most: Option<Text>,
    /// Rhai. A newer message with the same key replaces the held one, which is discarded as `replaced`.
    key: Option<Text>,
    /// Holding this many messages, the stage pushes back. Default: the store's limit.
    capacity: Option<NonZeroU64>,
}

impl StageOptions for DelayOptions {
    fn compile(self, compiler: &Compiler<'_>) -> Result<StageKind, Error> {
        Ok(StageKind::Node(Arc::new(Delay {
            deadline: Deadline::compile(("for", self.duration), self.until, compiler)?,
            at_most: self.at_most.map(|cap| Deadline::after(&cap, compiler)).transpose()?,
            key: self.key.map(|key| compiler.expression(&key)).transpose()?,
            capacity: self.capacity.map(NonZeroU64::get),
        })))
    }
}

/// A time worked out for each message.
pub enum Deadline {
    Fixed(std::time::Duration),
    After(Template),
    At(Box<Script>),
}

impl Deadline {
    pub fn compile(
        (name, after): (&str, Option<Text>),
        until: Option<Text>,
        compiler: &Compiler<'_>,
    ) -> Result<Self, Error> {
        match (after, until) {
            (Some(after), None) => Self::after(&after, compiler),
            (None, Some(until)) => Ok(Self::At(compiler.expression(&until)?.into())),
            _ => Err(Error::new(format!("give either `{name}` or `until`"))),
        }
    }

    fn after(text: &Text, compiler: &Compiler<'_>) -> Result<Self, Error> {
        let template = compiler.parsed_template(text, Escape::None, parse_duration)?;
        let fixed = template.fixed().and_then(|text| parse_duration(text).ok());
        Ok(fixed.map_or(Self::After(template), Self::Fixed))
    }

    pub fn of(&self, message: &Message, now: Time, scanner: &mut Scanner) -> Result<Time, Stop> {
        match self {
            Self::Fixed(duration) => Ok(now + *duration),
            Self::After(template) => Ok(now + template.parse(message, scanner, parse_duration)?),
            Self::At(script) => script.get(message, scanner, script::to_time),
        }
    }
}

struct Delay {
    deadline: Deadline,
    at_most: Option<Deadline>,
    key: Option<Script>,
    capacity: Option<u64>,
}

impl Delay {
    fn schedule(
        &self,
        message: &Message,
        now: Time,
        scanner: &mut Scanner,
    ) -> Result<(Time, Option<Bytes>), Stop> {
        let key =
            self.key.as_ref().map(|key| key.get(message, scanner, script::to_bytes)).transpose()?;
        // A message moved here from another delay keeps its time.
        if let Some(due) = message.meta.due {
            return Ok((due, key));
        }
        let due = self.deadline.of(message, now, scanner)?;
        let cap = self.at_most.as_ref().map(|cap| cap.of(message, now, scanner)).transpose()?;
        Ok((cap.map_or(due, |cap| cap.min(due)), key))
    }
}

impl Stage for Delay {
    fn wire(self: Arc<Self>, Site { outlet, next, residents, .. }: Site<'_>) -> Next {
        let hold = residents.hold(QueueId::new(Kind::Delay, &outlet.station.path));
        hold.direct(Some(Release::when_due(next, outlet.clone())));
        Arc::new(DelayNode { stage: self, hold, outlet })
    }

    fn is_timer(&self) -> bool {
        true
    }
}

struct DelayNode {
    stage: Arc<Delay>,
    hold: Arc<Hold>,
    outlet: Outlet,
}

#[async_trait]
impl Node for DelayNode {
    async fn room(&self, demand: Demand) -> usize {
        self.hold.room(demand, self.stage.capacity).await
    }

    fn push(&self, batch: Batch) {
        let now = self.outlet.context.clock.now();
        let scheduled =
            self.outlet.sift(batch, |message, scanner| self.stage.schedule(message, now, scanner));
        let place = |((due, unique), mut envelope): (_, Envelope)| {
            envelope.message.meta.since = now;
            Placed { unique, ..Placed::until(due, envelope) }
        };
        self.hold.put(scheduled.into_iter().map(place).collect());
    }
}
