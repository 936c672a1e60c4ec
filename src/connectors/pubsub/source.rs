//! The `pubsub` source.

use std::collections::VecDeque;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use base64::Engine;
use reqwest::Method;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use super::api::{Api, Refusal, Wire, check_name};
use super::leases::Leases;
use crate::clock::Time;
use crate::connectors::{Input, SourceOptions, SourcePlan, SourceSetup};
use crate::flow::{Arrival, Limit, Source, SourceError, Verdict};
use crate::formats::Reading;
use crate::message::{Fact, Message, Settled, Ticket};
use crate::script::{Compiler, Fault};
use crate::units::MIB;
use crate::yaml::Error;

const DEFAULT_MAX_MESSAGES: u32 = 1000;
/// The most that the server gives at once.
const MAX_PULL: usize = 1000;
/// Longer than the server keeps an empty pull waiting.
const PULL_TIMEOUT: Duration = Duration::from_secs(120);
const AFTER_EMPTY_PULL: Duration = Duration::from_millis(50);

/// Pulls from a subscription, extends each message's deadline for as long as it takes, and acknowledges it
/// once it is safe. Attributes become headers, and the ordering key the key.
///
/// It logs in with Google's application default credentials. With `PUBSUB_EMULATOR_HOST` set, it talks to
/// that emulator and looks for none.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PubSubSourceOptions {
    /// The project's id.
    project: String,
    /// Its own name, or `projects/PROJECT/subscriptions/NAME`.
    subscription: String,
    /// The most that this process holds unacknowledged. The rest is left for other workers. Default: 1000.
    max_messages: Option<NonZeroU32>,
    /// Makes the subscription, and its topic, if they are missing.
    declare: Option<Declare>,
    /// A regional endpoint. Default: the global one. `PUBSUB_EMULATOR_HOST` overrides it.
    endpoint: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Declare {
    /// The topic to subscribe to.
    topic: String,
}

struct PubSubPlan {
    api: Arc<Api>,
    subscription: String,
    max_messages: usize,
    topic: Option<String>,
}

impl SourceOptions for PubSubSourceOptions {
    fn compile(self, compiler: &Compiler<'_>, _: &Reading) -> Result<Input, Error> {
        Ok(Input::Source(Arc::new(PubSubPlan {
            api: Api::compile(self.project, self.endpoint.as_deref(), compiler)?.into(),
            subscription: check_name(&self.subscription).map_err(Error::new)?,
            max_messages: self.max_messages.map_or(DEFAULT_MAX_MESSAGES, NonZeroU32::get) as usize,
            topic: self
                .declare
                .map(|declare| check_name(&declare.topic))
                .transpose()
                .map_err(Error::new)?,
        })))
    }
}

impl SourcePlan for PubSubPlan {
    fn open(self: Arc<Self>, setup: SourceSetup) -> Result<Box<dyn Source>, String> {
        let leases =
            Arc::new(Leases::new(Arc::clone(&self.api), self.api.subscription(&self.subscription)));
        Ok(Box::new(PubSubSource {
            _keeping: AbortOnDropHandle::new(tokio::spawn(Arc::clone(&leases).keep())),
            plan: self,
            setup,
            leases,
            pull: None,
            unread: VecDeque::new(),
            is_connected: false,
            usual_size: MIB,
        }))
    }

    fn endpoints(&self) -> Vec<String> {
        self.topic.iter().map(|topic| self.api.topic(topic)).collect()
    }
}

struct PubSubSource {
    plan: Arc<PubSubPlan>,
    setup: SourceSetup,
    leases: Arc<Leases>,
    _keeping: AbortOnDropHandle<()>,
    /// A task, so that what it brings is leased even while the pipeline is pushing back.
    pull: Option<AbortOnDropHandle<Result<Vec<Arrival>, Refusal>>>,
    unread: VecDeque<Arrival>,
    /// The last pull succeeded.
    is_connected: bool,
    /// Of recent messages. It starts high, so that the first pull is a small one.
    usual_size: usize,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Pulled {
    received_messages: Vec<Received>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Received {
    ack_id: String,
    message: Wire,
}

#[async_trait]
impl Source for PubSubSource {
    async fn next(&mut self, limit: Limit) -> Result<Option<Vec<Arrival>>, SourceError> {
        if self.unread.is_empty() {
            while self.pull.is_none() && self.leases.len() >= self.plan.max_messages {
                self.leases.has_room.notified().await;
            }
            let room = self.plan.max_messages.saturating_sub(self.leases.len());
            let count = room.min(limit.count).min(limit.bytes / self.usual_size).clamp(1, MAX_PULL);
            let pull = self.pull.get_or_insert_with(|| {
                let (plan, leases) = (Arc::clone(&self.plan), Arc::clone(&self.leases));
                AbortOnDropHandle::new(tokio::spawn(pull(
                    plan,
                    leases,
                    self.setup.clone(),
                    count,
                    self.is_connected,
                )))
            });
            let pulled = pull.await.unwrap_or_else(|error| Err(Verdict::failed(error).into()));
            (self.pull, self.is_connected) = (None, pulled.is_ok());
            self.unread =
                pulled.map_err(|refusal| SourceError::Unavailable(refusal.text()))?.into();
            if let Some(largest) = self.unread.iter().map(|arrival| arrival.message.weight()).max()
            {
                self.usual_size = largest.max(self.usual_size / 16);
            }
        }
        Ok(Some(limit.take(&mut self.unread)))
    }

    async fn settle(&mut self, outcomes: &[Settled]) {
        self.leases.settle(outcomes.iter().map(|outcome| (outcome.ticket.position, outcome.safe)));
    }

    async fn set_paused(&mut self, paused: bool) {
        if !paused {
            return;
        }
        if let Some(pull) = self.pull.take() {
            pull.abort();
            self.unread.extend(pull.await.ok().and_then(Result::ok).into_iter().flatten());
        }
        self.leases.settle(self.unread.drain(..).map(|arrival| (arrival.ticket.position, false)));
    }

    async fn close(&mut self) {
        self.set_paused(true).await;
        self.leases.answer().await;
    }
}

/// Until it is connected it declares, and does not wait for messages, so that recovery shows at once.
async fn pull(
    plan: Arc<PubSubPlan>,
    leases: Arc<Leases>,
    setup: SourceSetup,
    count: usize,
    is_connected: bool,
) -> Result<Vec<Arrival>, Refusal> {
    if let Some(topic) = plan.topic.as_ref().filter(|_| !is_connected) {
        plan.api.declare(topic, std::slice::from_ref(&plan.subscription)).await?;
    }
    let (path, request) = (
        format!("{}:pull", leases.subscription),
        json!({ "maxMessages": count, "returnImmediately": !is_connected }),
    );
    let pulled: Pulled = plan.api.call(Method::POST, &path, &request, PULL_TIMEOUT).await?;
    if is_connected && pulled.received_messages.is_empty() {
        tokio::time::sleep(AFTER_EMPTY_PULL).await;
    }
    let admit = |Received { ack_id, message }| {
        let position = leases.admit(&message.message_id, ack_id)?;
        Some(arrival(message, Ticket { stream: 0, position }, &plan, &setup))
    };
    Ok(pulled.received_messages.into_iter().filter_map(admit).collect())
}

fn arrival(wire: Wire, ticket: Ticket, plan: &PubSubPlan, setup: &SourceSetup) -> Arrival {
    let origin = setup.origin(format!("{}:{}", plan.subscription, wire.message_id));
    let origin = origin.with("message_id", Fact::Text(wire.message_id.into()));
    let time = Time::parse(&wire.publish_time).unwrap_or_else(|_| setup.context.clock.now());
    let (payload, fault) = match base64::engine::general_purpose::STANDARD.decode(&wire.data) {
        Ok(payload) => (payload, None),
        Err(error) => (wire.data.into(), Some(Fault::new("malformed", error).into())),
    };
    let mut message = Message::new(Some(payload.into()), origin.into(), 0, time);
    message.key = Some(wire.ordering_key).filter(|key| !key.is_empty()).map(Into::into);
    wire.attributes.into_iter().for_each(|(name, value)| message.headers.push(&name, value));
    Arrival { message, ticket, fault }
}
