//! The `kafka` sink.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{
    BaseRecord, DeliveryResult, Producer as _, ProducerContext, ThreadedProducer,
};
use rdkafka::{ClientConfig, ClientContext};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::oneshot;

use super::client::{self, Cluster, Complaints, Sasl};
use crate::connectors::{Output, SinkOptions, SinkUse};
use crate::flow::Preview;
use crate::flow::{Sent, Sink, SinkDefaults, Verdict};
use crate::message::Message;
use crate::message::json::Scanner;
use crate::script::{self, Compiler, Escape, Script, Template};
use crate::tls::TlsOptions;
use crate::yaml::{Error, Text};

const REACH_TIMEOUT: Duration = Duration::from_secs(3);

/// Produces with `acks=all` and idempotence. A key goes to the same partition as with Java's producer.
/// Tombstones, empty values, binary keys, and repeated or valueless headers pass through as they came.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KafkaSinkOptions {
    /// `HOST:PORT`, as a list or with commas.
    brokers: Vec<String>,
    /// Template.
    topic: Text,
    /// Rhai. Default: the message's `key`.
    key: Option<Text>,
    /// `none` (the default), `gzip`, `snappy`, `lz4` or `zstd`.
    compression: Option<String>,
    /// `true`, or the files to use. The server's certificate and name are always checked.
    tls: Option<TlsOptions>,
    /// A login.
    sasl: Option<Sasl>,
    /// librdkafka's own properties, except any that would break a promise.
    #[serde(default)]
    properties: BTreeMap<String, String>,
}

pub fn check_topic(topic: &str) -> Result<(), String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
    if (1..250).contains(&topic.len())
        && topic.chars().all(is_allowed)
        && !matches!(topic, "." | "..")
    {
        Ok(())
    } else {
        Err(format!(
            "`{topic}` is not a topic name: it has up to 249 letters, digits, `.`, `_` and `-`"
        ))
    }
}

impl SinkOptions for KafkaSinkOptions {
    fn compile(self, compiler: &Compiler<'_>, _: SinkUse) -> Result<Output, Error> {
        let Self { brokers, topic, key, compression, tls, sasl, properties } = self;
        let config = Cluster { brokers, tls, sasl, properties }.configure(&[
            ("acks", "all"),
            ("enable.idempotence", "true"),
            ("partitioner", "murmur2_random"),
            ("compression.type", compression.as_deref().unwrap_or("none")),
            ("linger.ms", "1"),
            ("message.timeout.ms", "30000"),
            ("topic.metadata.propagation.max.ms", "5000"),
            // The broker decides what is too large. Batches stay well under its default of 1 MB.
            ("message.max.bytes", "100000000"),
            ("batch.size", "524288"),
        ])?;
        Ok(Output::Sink(Arc::new(KafkaSink {
            config,
            topic: compiler.parsed_template(&topic, Escape::None, check_topic)?,
            key: key.map(|key| compiler.expression(&key)).transpose()?,
            producer: Mutex::default(),
        })))
    }
}

struct KafkaSink {
    config: ClientConfig,
    topic: Template,
    key: Option<Script>,
    producer: Mutex<Option<Producer>>,
}

type Producer = ThreadedProducer<Reporter>;

#[derive(Default)]
struct Reporter(Complaints);

/// Collects a batch's failures, and hands them over when its last message has been reported.
struct Report {
    failures: Mutex<Vec<(usize, Code)>>,
    done: Option<oneshot::Sender<Vec<(usize, Code)>>>,
}

impl Drop for Report {
    fn drop(&mut self) {
        _ = self.done.take().map(|done| done.send(std::mem::take(self.failures.get_mut())));
    }
}

impl ClientContext for Reporter {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.0.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.0.error(error, reason);
    }
}

impl ProducerContext for Reporter {
    type DeliveryOpaque = Box<(Arc<Report>, usize)>;

    fn delivery(&self, result: &DeliveryResult<'_>, receipt: Self::DeliveryOpaque) {
        if let Err((error, _)) = result {
            receipt.0.failures.lock().push((receipt.1, code_of(error)));
        }
    }
}

fn code_of(error: &KafkaError) -> Code {
    error.rdkafka_error_code().unwrap_or(Code::Fail)
}

#[async_trait]
impl Sink for KafkaSink {
    fn preview(&self, message: &Message, scanner: &mut Scanner) -> Result<Preview, Verdict> {
        let (topic, key) = self.address(message, scanner)?;
        Ok(vec![
            ("topic", topic.into()),
            ("key", key.as_deref().map(String::from_utf8_lossy).into()),
        ])
    }

    fn defaults(&self) -> SinkDefaults {
        SinkDefaults::batches_of(8192)
    }

    fn endpoint(&self) -> Option<String> {
        self.topic.fixed().map(|topic| client::endpoint(&self.config, topic))
    }

    async fn send(&self, batch: &[Message]) -> Sent {
        match self.reachable_producer().await {
            Ok(producer) => Sent::Each(self.produce(&producer, batch.iter().collect()).await),
            Err(error) => Sent::All(Verdict::unavailable(error)),
        }
    }
}

impl KafkaSink {
    /// The client would sit on a batch until it timed out, so a cluster in doubt is asked first.
    async fn reachable_producer(&self) -> Result<Producer, String> {
        let current = self
            .producer
            .lock()
            .clone()
            .filter(|producer| producer.client().fatal_error().is_none());
        let producer = match current {
            Some(producer) if producer.context().0.latest().is_none() => return Ok(producer),
            Some(producer) => producer,
            None => self
                .config
                .create_with_context(Reporter::default())
                .map_err(|error| error.to_string())?,
        };
        retire(self.producer.lock().replace(producer.clone()));
        let topic = self.topic.fixed().map(str::to_owned);
        let ask = move || {
            let (answer, complaints) = (
                producer.client().fetch_metadata(topic.as_deref(), REACH_TIMEOUT),
                &producer.context().0,
            );
            match answer {
                Ok(_) => complaints.clear(),
                Err(error) => {
                    let reason = complaints.latest().unwrap_or(error.to_string());
                    complaints.error(error, &reason);
                    return Err(reason);
                }
            }
            Ok(producer)
        };
        tokio::task::spawn_blocking(ask).await.map_err(|error| error.to_string())?
    }

    fn produce<'a>(
        &'a self,
        producer: &'a Producer,
        batch: Vec<&'a Message>,
    ) -> BoxFuture<'a, Vec<Verdict>> {
        Box::pin(async move {
            let (done, failures) = oneshot::channel();
            let mut verdicts = self.enqueue(
                producer,
                &batch,
                Report { failures: Mutex::default(), done: Some(done) },
            );
            let Ok(mut failures) = failures.await else { return Vec::new() };
            failures.sort_unstable_by_key(|&(index, _)| index);
            let mut suspects = Vec::new();
            for (index, code) in failures {
                verdicts[index] = classify(code, producer);
                suspects.extend(matches!(verdicts[index], Verdict::Rejected(_)).then_some(index));
            }
            // The broker refuses a whole record batch for one bad record, so those get another go, apart.
            if suspects.len() > 1 {
                suspects.iter().for_each(|&index| verdicts[index] = Verdict::Unsent);
                for half in suspects.chunks(suspects.len().div_ceil(2)) {
                    let again = self
                        .produce(producer, half.iter().map(|&index| batch[index]).collect())
                        .await;
                    half.iter().zip(again).for_each(|(&index, verdict)| verdicts[index] = verdict);
                    if !half.iter().all(|&index| verdicts[index].is_final()) {
                        break;
                    }
                }
            }
            verdicts
        })
    }

    fn enqueue(&self, producer: &Producer, batch: &[&Message], report: Report) -> Vec<Verdict> {
        let (report, mut scanner) = (Arc::new(report), Scanner::default());
        let mut verdicts = Vec::with_capacity(batch.len());
        for (index, message) in batch.iter().enumerate() {
            let sent = self.enqueue_one(
                producer,
                message,
                Box::new((Arc::clone(&report), index)),
                &mut scanner,
            );
            verdicts.push(sent.err().unwrap_or(Verdict::Delivered));
            if matches!(verdicts.last(), Some(Verdict::Unavailable { .. })) {
                break;
            }
        }
        verdicts.resize(batch.len(), Verdict::Unsent);
        verdicts
    }

    /// The topic and the key.
    fn address(
        &self,
        message: &Message,
        scanner: &mut Scanner,
    ) -> Result<(Cow<'_, str>, Option<Bytes>), Verdict> {
        let topic = self.topic.render(message, scanner)?;
        if self.topic.fixed().is_none() {
            check_topic(&topic).map_err(Verdict::rejected)?;
        }
        let optional =
            |key: &rhai::Dynamic| (!key.is_unit()).then(|| script::to_bytes(key)).transpose();
        let own_key =
            self.key.as_ref().map(|key| key.get(message, scanner, optional)).transpose()?;
        Ok((topic, own_key.unwrap_or_else(|| message.key.clone())))
    }

    fn enqueue_one(
        &self,
        producer: &Producer,
        message: &Message,
        receipt: Box<(Arc<Report>, usize)>,
        scanner: &mut Scanner,
    ) -> Result<(), Verdict> {
        let (topic, key) = self.address(message, scanner)?;
        let mut record = BaseRecord::<[u8], [u8], _>::with_opaque_to(&topic, receipt);
        record.key = key.as_deref();
        record.payload = message.payload().map(|payload| &payload[..]);
        record.headers = message.headers.iter().fold(None, |headers, header| {
            let header = Header { key: &header.name, value: header.value.bytes() };
            Some(headers.unwrap_or_else(OwnedHeaders::new).insert(header))
        });
        producer.send(record).map_err(|(error, _)| classify(code_of(&error), producer))
    }
}

fn classify(code: Code, producer: &Producer) -> Verdict {
    match code {
        Code::MessageSizeTooLarge
        | Code::MessageBatchTooLarge
        | Code::InvalidMessage
        | Code::InvalidMessageSize
        | Code::InvalidRecord
        | Code::InvalidDifferentRecord
        | Code::InvalidTimestamp
        | Code::InvalidTopic => Verdict::rejected(code),
        Code::UnknownTopic
        | Code::UnknownTopicOrPartition
        | Code::UnknownPartition
        | Code::TopicAuthorizationFailed => Verdict::failed(code),
        _ => Verdict::unavailable(producer.context().0.latest().unwrap_or(code.to_string())),
    }
}

/// Dropping a producer joins its threads.
fn retire(producer: Option<Producer>) {
    if let Some(producer) = producer {
        std::thread::spawn(|| drop(producer));
    }
}

impl Drop for KafkaSink {
    fn drop(&mut self) {
        retire(self.producer.get_mut().take());
    }
}
