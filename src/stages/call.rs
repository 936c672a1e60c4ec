//! `call`.

use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;

use super::StageOptions;
use crate::connectors::http::{HttpOptions, Requester};
use crate::flow::Rehearsal;
use crate::flow::{Route, Sent, Sink, SinkDefaults, StageKind, Verdict};
use crate::message::Message;
use crate::message::json::Scanner;
use crate::script::{Compiler, Stop};
use crate::yaml::Error;

/// Makes a request for each message, and passes the message on with the reply. It takes a sink's
/// `concurrency`, `ordered`, `retry` and `breaker`, among its options or beside them.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CallOptions {
    /// As for an `http` sink.
    http: HttpOptions,
    /// The field of `ctx` for the reply's body: JSON if it is that, else text.
    into: String,
}

impl StageOptions for CallOptions {
    fn compile(self, compiler: &Compiler<'_>) -> Result<StageKind, Error> {
        Ok(StageKind::Request(Arc::new(Call {
            requester: Requester::compile(self.http, "POST", compiler)?,
            into: self.into.into(),
        })))
    }
}

struct Call {
    requester: Requester,
    into: Arc<str>,
}

#[async_trait]
impl Sink for Call {
    fn rehearsal(&self) -> Rehearsal {
        Rehearsal::Requests
    }

    fn defaults(&self) -> SinkDefaults {
        self.requester.defaults()
    }

    fn route(&self, message: &Message, scanner: &mut Scanner) -> Result<Route, Stop> {
        self.requester.route(message, false, scanner)
    }

    async fn send(&self, batch: &[Message]) -> Sent {
        Sent::in_turn(batch, |message| self.ask(message)).await
    }
}

impl Call {
    async fn ask(&self, message: &Message) -> Result<Verdict, Verdict> {
        let request = self.requester.request(message, None, &mut Scanner::default())?;
        let reply = self.requester.send(request).await?.read().await?;
        Ok(Verdict::Answered((Arc::clone(&self.into), reply.body_json().into()).into()))
    }
}
