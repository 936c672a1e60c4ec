//! The `http` sink.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;

use super::request::{JSON, Requester, StatusKind};
use crate::connectors::{Output, SinkOptions, SinkUse};
use crate::flow::Rehearsal;
use crate::flow::{Route, Sent, Sink, SinkDefaults, Verdict};
use crate::message::Message;
use crate::message::json::{self, Document, Scanner};
use crate::script::{Compiler, ScriptOptions, Stop};
use crate::tls::TlsOptions;
use crate::yaml::{Error, Text};

/// Sends one request per message. With `batch`, messages that have the same URL and headers go as one JSON
/// array. Redirects are never followed. `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY` are honoured,
/// except for loopback.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HttpOptions {
    /// Template. Values are percent-encoded, unless one is the whole URL.
    pub url: Text,
    /// Template. Default: `POST`.
    pub method: Option<Text>,
    /// Templates. The message's own headers are not sent.
    #[serde(default)]
    pub headers: BTreeMap<String, Text>,
    /// Rhai giving the body: text as it is, anything else as JSON. Default: the payload.
    pub body: Option<ScriptOptions>,
    /// Template; for the whole exchange. Default: 30s.
    pub timeout: Option<Text>,
    /// What a status (`404`) or a class (`4xx`) means: `ok`, `unavailable`, `failed` or `rejected`.
    #[serde(default)]
    pub status: BTreeMap<String, StatusKind>,
    /// A private authority or a client certificate, for `https`.
    pub tls: Option<TlsOptions>,
}

impl SinkOptions for HttpOptions {
    fn compile(self, compiler: &Compiler<'_>, usage: SinkUse) -> Result<Output, Error> {
        let requester = Requester::compile(self, "POST", compiler)?;
        Ok(Output::Sink(Arc::new(HttpSink { requester, batched: usage.batched })))
    }
}

struct HttpSink {
    requester: Requester,
    batched: bool,
}

#[async_trait]
impl Sink for HttpSink {
    fn rehearsal(&self) -> Rehearsal {
        Rehearsal::Requests
    }

    fn defaults(&self) -> SinkDefaults {
        self.requester.defaults()
    }

    fn endpoint(&self) -> Option<String> {
        let url = self.requester.fixed_url().filter(|url| super::client::is_this_machine(url))?;
        Some(super::endpoint(url.port_or_known_default()?, url.path()))
    }

    fn route(&self, message: &Message, scanner: &mut Scanner) -> Result<Route, Stop> {
        self.requester.route(message, self.batched, scanner)
    }

    async fn send(&self, batch: &[Message]) -> Sent {
        let request = match self.request(batch) {
            Ok(request) => request,
            Err(Stop::Fail(fault)) => return Sent::All(Verdict::Rejected(fault.into())),
            Err(other) if batch.len() == 1 => return Sent::All(other.into()),
            // It concerns one message, which splitting the batch will find.
            Err(other) => return Sent::All(Verdict::Rejected(other.into_fault().into())),
        };
        Sent::All(match self.requester.send(request).await {
            Ok(response) => {
                response.excerpt().await;
                Verdict::Delivered
            }
            Err(verdict) => verdict,
        })
    }
}

impl HttpSink {
    fn request(&self, batch: &[Message]) -> Result<reqwest::Request, Stop> {
        let mut scanner = Scanner::default();
        let array = self.batched.then(|| self.array(batch, &mut scanner)).transpose()?;
        self.requester.request(&batch[0], array.map(Into::into), &mut scanner)
    }

    fn array(&self, batch: &[Message], scanner: &mut Scanner) -> Result<Vec<u8>, Stop> {
        let (mut array, mut members) = (Vec::new(), Vec::new());
        for message in batch {
            array.push(if array.is_empty() { b'[' } else { b',' });
            // One request has no headers for each message's cause of death.
            if message.meta.death.is_some() {
                json::write(&message.view(), &mut array);
                continue;
            }
            match self.requester.body(message, scanner)? {
                (body, kind) if kind == JSON => array.extend_from_slice(
                    Document::scan(json::without_bom(&body), &mut members)?.json,
                ),
                (text, _) => json::write(&String::from_utf8_lossy(&text), &mut array),
            }
        }
        array.push(b']');
        Ok(array)
    }
}
