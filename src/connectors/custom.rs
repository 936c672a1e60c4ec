//! The library's way to add a sink. It is a small face on [`flow::Sink`], so that the engine's own types
//! stay free to change.

use std::borrow::Cow;
use std::sync::Arc;

use async_trait::async_trait;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Connector, Output, SinkOptions, SinkUse};
use crate::flow::{self, Sent, SinkDefaults, Verdict};
use crate::message;
use crate::script::Compiler;
use crate::yaml::Error;

/// A destination of your own. It is deserialized from its options in the pipeline file, with settings
/// filled in, and must not connect until it is first sent to: `check` and `test` make one too.
///
/// Retries, the breaker, order by key and dead letters are the runtime's. It sends up to 8 messages at
/// once, unless the pipeline says otherwise.
pub trait Sink: DeserializeOwned + Send + Sync + 'static {
    /// Returns `Ok` only once the destination has the message for good, since its source is then
    /// acknowledged. It should give up after a time of its own.
    fn send(&self, message: Message<'_>) -> impl Future<Output = Result<(), Failure>> + Send;
}

/// Why a message was not delivered. The text is for operators, so it must hold no secret.
#[derive(Clone, Debug)]
pub enum Failure {
    /// The destination's fault. The message waits, and spends no attempt.
    Unavailable(String),
    /// Perhaps the message's fault. It spends an attempt.
    Failed(String),
    /// The message's fault. It is a dead letter at once.
    Rejected(String),
}

/// A message that has reached a [`Sink`].
#[derive(Clone, Copy, Debug)]
pub struct Message<'a>(&'a message::Message);

impl<'a> Message<'a> {
    /// What scripts know as `meta.id`. Use it to drop repeats.
    pub fn id(self) -> String {
        self.0.meta.id()
    }

    /// Empty if there is none.
    pub fn payload(self) -> &'a [u8] {
        self.0.bytes()
    }

    /// Messages with the same key come one at a time, in order.
    pub fn key(self) -> Option<&'a [u8]> {
        self.0.key.as_deref()
    }

    /// Of a repeated header, the last.
    pub fn header(self, name: &str) -> Option<&'a [u8]> {
        self.0.headers.get(name)
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Custom<S>(S);

pub fn connector<S: Sink>(name: &'static str) -> Connector {
    Connector::named(name).sink::<Custom<S>>()
}

impl<S> JsonSchema for Custom<S> {
    fn schema_name() -> Cow<'static, str> {
        "Custom".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "description": "A sink of this program's own." })
    }
}

impl<S: Sink> SinkOptions for Custom<S> {
    fn compile(self, _: &Compiler<'_>, _: SinkUse) -> Result<Output, Error> {
        Ok(Output::Sink(Arc::new(self)))
    }
}

#[async_trait]
impl<S: Sink> flow::Sink for Custom<S> {
    fn defaults(&self) -> SinkDefaults {
        SinkDefaults::one_by_one(8)
    }

    async fn send(&self, batch: &[message::Message]) -> Sent {
        let verdict = |failure| match failure {
            Failure::Unavailable(error) => Verdict::unavailable(error),
            Failure::Failed(error) => Verdict::failed(error),
            Failure::Rejected(error) => Verdict::rejected(error),
        };
        let send = |message| async move {
            self.0.send(Message(message)).await.map(|()| Verdict::Delivered).map_err(verdict)
        };
        Sent::in_turn(batch, send).await
    }
}
