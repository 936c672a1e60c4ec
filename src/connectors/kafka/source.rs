//! The `kafka` source: the async side of the [`consumer`](super::consumer) thread.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use rdkafka::ClientConfig;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::oneshot;

use super::client::{self, Cluster, Sasl};
use super::consumer::{self, News, Shared};
use crate::connectors::{Input, SourceOptions, SourcePlan, SourceSetup};
use crate::flow::{Arrival, Limit, Source, SourceError};
use crate::formats::Reading;
use crate::message::Settled;
use crate::script::Compiler;
use crate::tls::TlsOptions;
use crate::yaml::Error;

/// Reads as a member of a consumer group, with cooperative rebalancing, and only committed transactions. An
/// offset is committed once every message before it is safe.
///
/// Pushed back or paused, it pauses its partitions and stays in the group. A partition that is taken away
/// first waits up to 4 s for its messages to be delivered or parked. After a kill, the group waits 10 s for
/// the old member; the property `session.timeout.ms` changes that.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KafkaSourceOptions {
    /// `HOST:PORT`, as a list or with commas.
    brokers: Vec<String>,
    /// Names; one that starts with `^` is a regular expression.
    topics: Vec<String>,
    /// The consumer group.
    group: String,
    /// Where a group that has no offsets for a topic begins: `earliest` (the default) or `latest`.
    #[serde(default)]
    start: Start,
    /// `true`, or the files to use. The server's certificate and name are always checked.
    tls: Option<TlsOptions>,
    /// A login.
    sasl: Option<Sasl>,
    /// librdkafka's own properties, except any that would break a promise.
    #[serde(default)]
    properties: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Start {
    #[default]
    Earliest,
    Latest,
}

pub struct KafkaPlan {
    pub config: ClientConfig,
    pub topics: Vec<String>,
    pub start: Start,
}

impl SourceOptions for KafkaSourceOptions {
    fn compile(self, _: &Compiler<'_>, _: &Reading) -> Result<Input, Error> {
        let Self { brokers, topics, group, start, tls, sasl, properties } = self;
        if topics.is_empty() || group.is_empty() {
            return Err(Error::new("`topics` and `group` cannot be empty"));
        }
        topics
            .iter()
            .filter(|topic| !topic.starts_with('^'))
            .try_for_each(|topic| super::sink::check_topic(topic).map_err(Error::new))?;
        let config = Cluster { brokers, tls, sasl, properties }.configure(&[
            ("group.id", &group),
            // Even with `start: latest`: this also applies to a new partition, and to an offset that has expired.
            ("auto.offset.reset", "earliest"),
            // The client commits on a timer, but only the offsets that it is told are safe.
            ("enable.auto.offset.store", "false"),
            ("auto.commit.interval.ms", "500"),
            ("partition.assignment.strategy", "cooperative-sticky"),
            // How long a killed process keeps its partitions from its successor.
            ("session.timeout.ms", "10000"),
            ("heartbeat.interval.ms", "2000"),
            ("queued.max.messages.kbytes", "16384"),
            ("fetch.queue.backoff.ms", "10"),
            ("fetch.wait.max.ms", "100"),
            ("topic.metadata.refresh.interval.ms", "10000"),
        ])?;
        Ok(Input::Source(Arc::new(KafkaPlan { config, topics, start })))
    }
}

impl SourcePlan for KafkaPlan {
    fn open(self: Arc<Self>, setup: SourceSetup) -> Result<Box<dyn Source>, String> {
        Ok(Box::new(KafkaSource { shared: Arc::new(Shared::new(self, setup)), thread: None }))
    }

    fn endpoints(&self) -> Vec<String> {
        self.topics.iter().map(|topic| client::endpoint(&self.config, topic)).collect()
    }
}

struct KafkaSource {
    shared: Arc<Shared>,
    /// Resolves when the thread has left the group.
    thread: Option<oneshot::Receiver<()>>,
}

#[async_trait]
impl Source for KafkaSource {
    async fn next(&mut self, limit: Limit) -> Result<Option<Vec<Arrival>>, SourceError> {
        self.thread.get_or_insert_with(|| consumer::spawn(Arc::clone(&self.shared)));
        loop {
            match self.shared.take(limit) {
                Some(News::Arrivals(arrivals)) => return Ok(Some(arrivals)),
                Some(News::Trouble(error)) => return Err(SourceError::Unavailable(error)),
                None => self.shared.news.notified().await,
            }
        }
    }

    async fn settle(&mut self, outcomes: &[Settled]) {
        self.shared.settle(outcomes);
    }

    async fn close(&mut self) {
        self.shared.close();
        if let Some(thread) = self.thread.take() {
            _ = thread.await;
        }
    }
}

impl Drop for KafkaSource {
    fn drop(&mut self) {
        self.shared.close();
    }
}
