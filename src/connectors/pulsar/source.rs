//! The `pulsar` source.

use std::num::NonZeroU32;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use magnetar_proto::pb::command_subscribe::{InitialPosition, SubType};
use schemars::JsonSchema;
use serde::Deserialize;

use super::cluster::{Cluster, full_name};
use super::connection::Refusal;
use super::subscription::{Subscription, Terms};
use crate::connectors::{Input, SourceOptions, SourcePlan, SourceSetup};
use crate::flow::{Arrival, Limit, Source, SourceError};
use crate::formats::Reading;
use crate::message::Settled;
use crate::script::Compiler;
use crate::secret::Secret;
use crate::tls::TlsOptions;
use crate::yaml::Error;

const DEFAULT_PREFETCH: u32 = 1000;

/// Consumes topics, with all their partitions. A message is acknowledged once it and the rest of its batch
/// are safe. Properties become headers, which a `tags` stage can choose by. To consume a message again
/// later, use `retry_after` or `retry.levels`, and `dead_letter` for after the last.
///
/// When a topic moves to another broker or gains partitions, the messages then on their way are repeated. A
/// chunked message whose last chunk never comes stays unacknowledged.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PulsarSourceOptions {
    /// `pulsar://HOST:6650`, or `pulsar+ssl://`; several hosts with commas.
    url: String,
    /// `TENANT/NAMESPACE/TOPIC`, or a topic of `public/default`.
    topics: Vec<String>,
    /// Made if it is missing.
    subscription: String,
    /// Default: `exclusive`.
    #[serde(default, rename = "type")]
    kind: Kind,
    /// Where a new subscription begins. Default: `earliest`.
    #[serde(default)]
    start: Start,
    /// The most messages asked for ahead; fewer if they are large. Default: 1000.
    prefetch: Option<NonZeroU32>,
    /// A JSON Web Token.
    token: Option<Secret>,
    /// A private authority or a client certificate, for `pulsar+ssl`.
    tls: Option<TlsOptions>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Kind {
    #[default]
    Exclusive,
    Failover,
    Shared,
    KeyShared,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Start {
    #[default]
    Earliest,
    Latest,
}

impl SourceOptions for PulsarSourceOptions {
    fn compile(self, _: &Compiler<'_>, _: &Reading) -> Result<Input, Error> {
        if self.topics.is_empty() || self.subscription.is_empty() {
            return Err(Error::new("`topics` and `subscription` cannot be empty"));
        }
        let topics = self.topics.iter().map(|topic| full_name(topic).map_err(Error::new));
        Ok(Input::Source(Arc::new(Terms {
            cluster: Cluster::compile(&self.url, self.token, self.tls)?,
            topics: topics.collect::<Result<_, _>>()?,
            name: self.subscription,
            kind: match self.kind {
                Kind::Exclusive => SubType::Exclusive,
                Kind::Failover => SubType::Failover,
                Kind::Shared => SubType::Shared,
                Kind::KeyShared => SubType::KeyShared,
            },
            start: match self.start {
                Start::Earliest => InitialPosition::Earliest,
                Start::Latest => InitialPosition::Latest,
            },
            prefetch: self.prefetch.map_or(DEFAULT_PREFETCH, NonZeroU32::get) as usize,
        })))
    }
}

impl SourcePlan for Terms {
    fn open(self: Arc<Self>, setup: SourceSetup) -> Result<Box<dyn Source>, String> {
        let (subscription, starting, sessions, is_paused) = Default::default();
        Ok(Box::new(PulsarSource {
            terms: self,
            setup,
            subscription,
            starting,
            sessions,
            is_paused,
        }))
    }

    fn endpoints(&self) -> Vec<String> {
        self.topics.iter().map(|topic| self.cluster.endpoint(topic)).collect()
    }
}

struct PulsarSource {
    terms: Arc<Terms>,
    setup: SourceSetup,
    subscription: Option<Subscription>,
    /// Kept here so that a cancelled `next` does not abandon it halfway.
    starting: Option<BoxFuture<'static, Result<Subscription, Refusal>>>,
    sessions: i64,
    is_paused: bool,
}

#[async_trait]
impl Source for PulsarSource {
    async fn next(&mut self, limit: Limit) -> Result<Option<Vec<Arrival>>, SourceError> {
        if let Some(subscription) = &mut self.subscription {
            let arrivals = subscription.next(limit).await;
            self.subscription.take_if(|_| arrivals.is_err());
            return arrivals.map(Some).map_err(SourceError::Unavailable);
        }
        let starting = self.starting.get_or_insert_with(|| {
            self.sessions += 1;
            Box::pin(Subscription::open(Arc::clone(&self.terms), self.setup.clone(), self.sessions))
        });
        let started = starting.await;
        self.starting = None;
        self.subscription =
            Some(started.map_err(|refusal| SourceError::Unavailable(refusal.text))?);
        Ok(Some(Vec::new()))
    }

    async fn settle(&mut self, outcomes: &[Settled]) {
        self.subscription.iter_mut().for_each(|subscription| subscription.settle(outcomes));
        self.set_paused(self.is_paused).await;
    }

    /// It leaves the subscription once what it has read is safe, so that other consumers take over.
    async fn set_paused(&mut self, paused: bool) {
        self.is_paused = paused;
        if paused && self.subscription.as_ref().is_none_or(Subscription::is_settled) {
            self.close().await;
        }
    }

    async fn close(&mut self) {
        self.starting = None;
        if let Some(subscription) = self.subscription.take() {
            subscription.close().await;
        }
    }
}
