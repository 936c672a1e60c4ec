//! The `script` sink, and the `http::` functions that only it has.

use std::sync::Arc;

use async_trait::async_trait;
use rhai::{Dynamic, EvalAltResult, Map, Module};
use schemars::JsonSchema;
use serde::Deserialize;

use super::http::stand_in;
use super::http::{Client, DEFAULT_TIMEOUT, parse_method, parse_url};
use super::{Output, SinkOptions, SinkUse};
use crate::flow::Rehearsal;
use crate::flow::{Sent, Sink, SinkDefaults, Verdict};
use crate::message::Message;
use crate::message::json::Scanner;
use crate::script::{self, Compiler, Outcome, Script, ScriptOptions, Stop};
use crate::yaml::Error;

/// Runs Rhai, which has `http::` here, for each message. An error or a `throw` is a failed delivery, except
/// that `throw "rejected"` dead-letters at once, and `throw "unavailable"` waits without spending an
/// attempt, as a failed connection does.
#[derive(Deserialize, JsonSchema)]
pub struct ScriptSinkOptions(ScriptOptions);

impl SinkOptions for ScriptSinkOptions {
    fn compile(self, compiler: &Compiler<'_>, _: SinkUse) -> Result<Output, Error> {
        let script = compiler.script(self.0, Some(("http", http_module())))?;
        Ok(Output::Sink(Arc::new(ScriptSink(Arc::new(script)))))
    }
}

struct ScriptSink(Arc<Script>);

#[async_trait]
impl Sink for ScriptSink {
    fn rehearsal(&self) -> Rehearsal {
        Rehearsal::Runs
    }

    fn defaults(&self) -> SinkDefaults {
        SinkDefaults::one_by_one(8)
    }

    async fn send(&self, batch: &[Message]) -> Sent {
        let (script, batch) = (Arc::clone(&self.0), batch.to_vec());
        let run_until_one_fails = move || {
            let mut going = true;
            let verdicts = batch.iter().map_while(|message| {
                going
                    .then(|| verdict(script.value(message, &mut Scanner::default())))
                    .inspect(|v| going = v.is_final())
            });
            Sent::Each(verdicts.collect())
        };
        let server = stand_in::server();
        tokio::task::spawn_blocking(|| stand_in::SERVER.sync_scope(server, run_until_one_fails))
            .await
            .unwrap_or_else(|error| Sent::All(Verdict::failed(error)))
    }
}

fn verdict(outcome: Result<Dynamic, Stop>) -> Verdict {
    match outcome {
        Ok(_) => Verdict::Delivered,
        Err(Stop::Fail(fault)) if fault.reason == "unavailable" => {
            Verdict::unavailable(fault.error)
        }
        Err(Stop::Fail(fault)) if !matches!(fault.reason.as_str(), "rejected" | "malformed") => {
            Verdict::failed(fault.error)
        }
        Err(stop) => stop.into(),
    }
}

fn http_module() -> Module {
    let mut module = Module::new();
    let function = |name: &str| rhai::FuncRegistration::new(name).with_volatility(true);
    for method in ["get", "delete"] {
        function(method).set_into_module(&mut module, move |url: &str| {
            request(method, url, &Dynamic::UNIT, &Map::new())
        });
        function(method).set_into_module(&mut module, move |url: &str, headers: Map| {
            request(method, url, &Dynamic::UNIT, &headers)
        });
    }
    for method in ["post", "put", "patch"] {
        function(method).set_into_module(&mut module, move |url: &str, body: Dynamic| {
            request(method, url, &body, &Map::new())
        });
        function(method)
            .set_into_module(&mut module, move |url: &str, body: Dynamic, headers: Map| {
                request(method, url, &body, &headers)
            });
    }
    module
}

/// Gives `#{ status, headers, body }` for any reply. Runs on a blocking thread.
fn request(method: &str, url: &str, body: &Dynamic, headers: &Map) -> Outcome<Dynamic> {
    let mut request = reqwest::Request::new(
        parse_method(method).map_err(script::error)?,
        parse_url(url).map_err(script::error)?,
    );
    if !body.is_unit() {
        let (bytes, content_type) = super::http::encode_body(body).map_err(script::error)?;
        request.headers_mut().insert(reqwest::header::CONTENT_TYPE, content_type);
        *request.body_mut() = Some(bytes.into());
    }
    for (name, value) in headers {
        let value = reqwest::header::HeaderValue::from_maybe_shared(
            script::to_bytes(value).map_err(script::error)?,
        );
        let name = reqwest::header::HeaderName::try_from(name.as_str()).map_err(script::error)?;
        request.headers_mut().insert(name, value.map_err(script::error)?);
    }
    *request.timeout_mut() = Some(DEFAULT_TIMEOUT);
    let exchange = async { Client::new(None, DEFAULT_TIMEOUT).send(request).await?.read().await };
    match tokio::runtime::Handle::current().block_on(exchange) {
        Ok(reply) => script::from_json(&reply.to_json()).map_err(script::error),
        Err(Verdict::Unavailable { error, .. }) => {
            let thrown = Map::from([
                ("reason".into(), "unavailable".into()),
                ("error".into(), error.into()),
            ]);
            Err(EvalAltResult::ErrorRuntime(thrown.into(), rhai::Position::NONE).into())
        }
        Err(other) => Err(script::error(other.error().unwrap_or_default())),
    }
}
