//! The `discard` sink.

use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Output, SinkOptions, SinkUse};
use crate::flow::Rehearsal;
use crate::flow::{Sent, Sink, SinkDefaults, Verdict};
use crate::message::Message;
use crate::script::Compiler;
use crate::yaml::Error;

/// Drops every message, counting it as `discarded`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DiscardOptions {}

impl SinkOptions for DiscardOptions {
    fn compile(self, _: &Compiler<'_>, _: SinkUse) -> Result<Output, Error> {
        Ok(Output::Sink(Arc::new(self)))
    }
}

#[async_trait]
impl Sink for DiscardOptions {
    fn rehearsal(&self) -> Rehearsal {
        Rehearsal::Runs
    }

    fn defaults(&self) -> SinkDefaults {
        SinkDefaults::batches_of(4096)
    }

    async fn send(&self, _: &[Message]) -> Sent {
        Sent::All(Verdict::Discarded("discarded".into()))
    }
}
