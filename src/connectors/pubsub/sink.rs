//! The `pubsub` sink.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use async_trait::async_trait;
use base64::Engine;
use futures_util::StreamExt;
use reqwest::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::api::{Api, Refusal, Wire, check_name};
use crate::connectors::{Output, SinkOptions, SinkUse};
use crate::flow::Preview;
use crate::flow::{Sent, Sink, SinkDefaults, Verdict};
use crate::message::Message;
use crate::message::json::Scanner;
use crate::script::{Compiler, Escape, Template};
use crate::yaml::{Error, Shorthand, Text};

const MAX_MESSAGES: usize = 1000;
const MAX_BYTES: usize = 10_000_000;
const MAX_ATTRIBUTES: usize = 100;
const MAX_NAME: usize = 256;
/// Of an attribute's value, and of an ordering key.
const MAX_VALUE: usize = 1024;
/// A request can have one ordering key only, so a batch may be many.
const REQUESTS_AT_ONCE: usize = 32;

/// Publishes to a topic, logging in as the source does. Headers become attributes, bar those named
/// `goog...`, which Google reserves. Messages travel as base64, so Google's limit of 10 MB a request is
/// about 7.5 MB of payload.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PubSubSinkOptions {
    /// The project's id.
    project: String,
    /// Template: its own name, or `projects/PROJECT/topics/NAME`.
    topic: Text,
    /// Template. Default: the message's key.
    ordering_key: Option<Text>,
    /// `true` makes the topic if it is missing. Pub/Sub drops what no subscription is waiting for.
    declare: Option<Shorthand<bool, Declare>>,
    /// A regional endpoint. Default: the global one. `PUBSUB_EMULATOR_HOST` overrides it.
    endpoint: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Declare {
    /// Made with the topic, before anything is published.
    #[serde(default)]
    subscriptions: Vec<String>,
}

impl SinkOptions for PubSubSinkOptions {
    fn compile(self, compiler: &Compiler<'_>, _: SinkUse) -> Result<Output, Error> {
        let topic = compiler.parsed_template(&self.topic, Escape::Name, check_name)?;
        let declare = match self.declare {
            None | Some(Shorthand::Short(false)) => None,
            Some(Shorthand::Short(true)) => Some(Vec::new()),
            Some(Shorthand::Long(Declare { subscriptions })) => Some(subscriptions),
        };
        for subscription in declare.iter().flatten() {
            check_name(subscription).map_err(Error::new)?;
            topic
                .fixed()
                .ok_or_else(|| Error::new("to declare `subscriptions`, `topic` must be fixed"))?;
        }
        Ok(Output::Sink(Arc::new(PubSubSink {
            api: Api::compile(self.project, self.endpoint.as_deref(), compiler)?,
            topic,
            ordering_key: self
                .ordering_key
                .map(|key| compiler.template(&key, Escape::None))
                .transpose()?,
            declare,
            is_declared: false.into(),
        })))
    }
}

struct PubSubSink {
    api: Api,
    topic: Template,
    ordering_key: Option<Template>,
    /// The subscriptions to make, if the topic is to be made.
    declare: Option<Vec<String>>,
    is_declared: AtomicBool,
}

#[derive(Serialize)]
struct Publish<'a> {
    messages: &'a [Wire],
}

#[async_trait]
impl Sink for PubSubSink {
    fn preview(&self, message: &Message, scanner: &mut Scanner) -> Result<Preview, Verdict> {
        let (topic, wire) = self.prepare(message, scanner)?;
        Ok(vec![("topic", topic.into()), ("ordering_key", wire.ordering_key.into())])
    }

    fn defaults(&self) -> SinkDefaults {
        SinkDefaults { concurrency: 4, ..SinkDefaults::batches_of(MAX_MESSAGES) }
    }

    async fn warm_up(&self) {
        // The first send meets the same error, and reports it.
        _ = self.declare_once().await;
    }

    fn endpoint(&self) -> Option<String> {
        self.topic.fixed().map(|topic| self.api.topic(topic))
    }

    async fn send(&self, batch: &[Message]) -> Sent {
        if let Err(refusal) = self.declare_once().await {
            return Sent::All(Verdict::unavailable(refusal.text()));
        }
        let (mut verdicts, mut scanner) = (vec![Verdict::Unsent; batch.len()], Scanner::default());
        let mut groups = BTreeMap::<_, (Vec<usize>, Vec<Wire>)>::new();
        for (index, message) in batch.iter().enumerate() {
            match self.prepare(message, &mut scanner) {
                Ok((topic, wire)) => groups
                    .entry((topic, wire.ordering_key.clone()))
                    .or_default()
                    .extend([(index, wire)]),
                Err(verdict) => verdicts[index] = verdict,
            }
        }
        let publish =
            async |((topic, _), (indices, wires)): ((String, String), (Vec<usize>, Vec<Wire>))| {
                indices.into_iter().zip(self.publish_in_order(&topic, &wires).await)
            };
        let requests = Vec::from_iter(groups.into_iter().map(publish));
        let mut published = futures_util::stream::iter(requests).buffer_unordered(REQUESTS_AT_ONCE);
        while let Some(outcomes) = published.next().await {
            outcomes.for_each(|(index, verdict)| verdicts[index] = verdict);
        }
        Sent::Each(verdicts)
    }
}

impl PubSubSink {
    async fn declare_once(&self) -> Result<(), Refusal> {
        if let Some((topic, subscriptions)) = self.topic.fixed().zip(self.declare.as_ref())
            && !self.is_declared.load(Relaxed)
        {
            self.api.declare(topic, subscriptions).await?;
            self.is_declared.store(true, Relaxed);
        }
        Ok(())
    }

    fn prepare(&self, message: &Message, scanner: &mut Scanner) -> Result<(String, Wire), Verdict> {
        let text = |what: &str, bytes: &[u8]| match str::from_utf8(bytes) {
            Ok(text) if text.len() <= MAX_VALUE => Ok(text.to_owned()),
            _ => Err(Verdict::rejected(format!("{what} is not text of at most 1,024 bytes"))),
        };
        let ordering_key = match &self.ordering_key {
            Some(key) => text("`ordering_key`", key.render(message, scanner)?.as_bytes())?,
            None => text("the key", message.key.as_deref().unwrap_or_default())?,
        };
        let mut attributes = BTreeMap::new();
        for header in message
            .headers
            .iter()
            .filter(|header| !header.name.to_ascii_lowercase().starts_with("goog"))
        {
            attributes.insert(
                header.name.to_string(),
                text("a header", header.value.bytes().unwrap_or_default())?,
            );
        }
        if attributes.len() > MAX_ATTRIBUTES || attributes.keys().any(|name| name.len() > MAX_NAME)
        {
            return Err(Verdict::rejected(
                "Pub/Sub takes at most 100 headers, with names of at most 256 bytes",
            ));
        } else if message.bytes().len() > MAX_BYTES {
            return Err(Verdict::rejected("it is over Pub/Sub's limit of 10 MB"));
        }
        let data = base64::engine::general_purpose::STANDARD.encode(message.bytes());
        let topic = self.topic.parse(message, scanner, check_name)?;
        Ok((topic, Wire { data, attributes, ordering_key, ..Wire::default() }))
    }

    /// Stops at the first failure. A request that is rejected is halved until the culprit is alone.
    async fn publish_in_order(&self, topic: &str, wires: &[Wire]) -> Vec<Verdict> {
        let (mut verdicts, mut count) = (Vec::new(), MAX_MESSAGES);
        while verdicts.len() < wires.len() && verdicts.last().is_none_or(Verdict::is_final) {
            let rest = &wires[verdicts.len()..];
            let messages = &rest[..count.min(rest.len())];
            match self
                .publish(topic, messages)
                .await
                .map_or_else(|refusal| refusal.verdict, |()| Verdict::Delivered)
            {
                Verdict::Rejected(_) if messages.len() > 1 => count = messages.len() / 2,
                verdict => {
                    verdicts.resize(verdicts.len() + messages.len(), verdict);
                    count = MAX_MESSAGES.min(count * 2);
                }
            }
        }
        verdicts
    }

    async fn publish(&self, topic: &str, messages: &[Wire]) -> Result<(), Refusal> {
        let (path, request) = (format!("{}:publish", self.api.topic(topic)), Publish { messages });
        match (self.api.post(&path, &request).await, &self.declare) {
            (Err(Refusal { status: Some(StatusCode::NOT_FOUND), .. }), Some(subscriptions)) => {
                self.api.declare(topic, subscriptions).await?;
                self.api.post(&path, &request).await
            }
            (published, _) => published,
        }
    }
}
