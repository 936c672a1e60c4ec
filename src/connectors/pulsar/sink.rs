//! The `pulsar` sink: what to publish for each message.

use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;

use super::cluster::{Cluster, full_name};
use super::compression::Compression;
use super::entry::Record;
use super::publish::{Publication, Publisher};
use crate::clock::{Clock, Time};
use crate::connectors::{Output, SinkOptions, SinkUse};
use crate::flow::Preview;
use crate::flow::{Sent, Sink, SinkDefaults, Verdict};
use crate::message::Message;
use crate::message::json::Scanner;
use crate::script::{self, Compiler, Escape, Script, Template};
use crate::secret::Secret;
use crate::tls::TlsOptions;
use crate::units::parse_duration;
use crate::yaml::{Error, Text};

/// Publishes, and waits for the broker's receipt. A key goes to the partition that Apache's Java client
/// would choose. Headers become properties.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PulsarSinkOptions {
    /// `pulsar://HOST:6650`, or `pulsar+ssl://`; several hosts with commas.
    url: String,
    /// Template: `TENANT/NAMESPACE/TOPIC`, or a topic of `public/default`.
    topic: Text,
    /// Rhai. Default: the message's own.
    key: Option<Text>,
    /// Template giving how long the broker keeps the message from `shared` and `key_shared` subscriptions.
    deliver_after: Option<Text>,
    /// Template giving the time until which it does so.
    deliver_at: Option<Text>,
    /// Default: `none`.
    #[serde(default)]
    compression: Compression,
    /// A JSON Web Token.
    token: Option<Secret>,
    /// A private authority or a client certificate, for `pulsar+ssl`.
    tls: Option<TlsOptions>,
}

impl SinkOptions for PulsarSinkOptions {
    fn compile(self, compiler: &Compiler<'_>, _: SinkUse) -> Result<Output, Error> {
        let delay = match (self.deliver_after, self.deliver_at) {
            (Some(_), Some(_)) => {
                return Err(Error::new("give either `deliver_after` or `deliver_at`"));
            }
            (Some(after), None) => {
                Delay::After(compiler.parsed_template(&after, Escape::None, parse_duration)?)
            }
            (None, Some(at)) => {
                Delay::At(compiler.parsed_template(&at, Escape::None, Time::parse)?)
            }
            (None, None) => Delay::None,
        };
        let cluster = Cluster::compile(&self.url, self.token, self.tls)?;
        let topic = compiler.parsed_template(&self.topic, Escape::Name, full_name)?;
        Ok(Output::Sink(Arc::new(PulsarSink {
            fixed_topic: topic.fixed().and_then(|topic| full_name(topic).ok()),
            topic,
            key: self.key.map(|key| compiler.expression(&key)).transpose()?,
            delay,
            publisher: Publisher::new(cluster, self.compression),
        })))
    }
}

struct PulsarSink {
    topic: Template,
    /// In full.
    fixed_topic: Option<String>,
    key: Option<Script>,
    delay: Delay,
    publisher: Publisher,
}

enum Delay {
    None,
    After(Template),
    At(Template),
}

#[async_trait]
impl Sink for PulsarSink {
    fn preview(&self, message: &Message, scanner: &mut Scanner) -> Result<Preview, Verdict> {
        let deliver_at = self.prepare(message, Time(0), scanner)?.deliver_at;
        let mut preview = vec![("topic", self.topic.render(message, scanner)?.into())];
        if let Some(key) = &self.key {
            preview.push((
                "key",
                String::from_utf8_lossy(&key.get(message, scanner, script::to_bytes)?).into(),
            ));
        }
        match &self.delay {
            Delay::None => {}
            Delay::After(after) => {
                preview.push(("deliver_after", after.render(message, scanner)?.into()));
            }
            Delay::At(_) => {
                preview.push(("deliver_at", deliver_at.map(|time| time.to_string()).into()));
            }
        }
        Ok(preview)
    }

    fn defaults(&self) -> SinkDefaults {
        SinkDefaults::batches_of(8192)
    }

    fn endpoint(&self) -> Option<String> {
        Some(self.publisher.cluster.endpoint(self.fixed_topic.as_ref()?))
    }

    async fn send(&self, batch: &[Message]) -> Sent {
        let (mut scanner, now) = (Scanner::default(), Clock::System.now());
        let publications: Vec<_> =
            batch.iter().map(|message| self.prepare(message, now, &mut scanner)).collect();
        self.publisher.publish(&publications, now).await
    }
}

impl PulsarSink {
    fn prepare(
        &self,
        message: &Message,
        now: Time,
        scanner: &mut Scanner,
    ) -> Result<Publication<'_>, Verdict> {
        let key =
            self.key.as_ref().map(|key| key.get(message, scanner, script::to_bytes)).transpose()?;
        let record = Record::new(
            message.payload(),
            key.as_deref().or(message.key.as_deref()),
            &message.headers,
        );
        Ok(Publication {
            topic: match &self.fixed_topic {
                Some(topic) => topic.into(),
                None => self.topic.parse(message, scanner, full_name)?.into(),
            },
            record: record.map_err(Verdict::rejected)?,
            deliver_at: match &self.delay {
                Delay::None => None,
                Delay::After(after) => Some(now + after.parse(message, scanner, parse_duration)?),
                Delay::At(at) => Some(at.parse(message, scanner, Time::parse)?),
            },
        })
    }
}
