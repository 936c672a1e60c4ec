//! The `rabbitmq` source.

use std::collections::BTreeSet;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt};
use lapin::message::Delivery;
use lapin::options::{
    BasicAckOptions, BasicCancelOptions, BasicConsumeOptions, BasicNackOptions, BasicQosOptions,
};
use lapin::types::FieldTable;
use lapin::{Channel, Connection, Consumer};
use schemars::JsonSchema;
use serde::Deserialize;

use super::broker::{Broker, Declare, Name, describe};
use super::properties;
use crate::connectors::{Input, SourceOptions, SourcePlan, SourceSetup};
use crate::flow::{Arrival, Limit, Source, SourceError};
use crate::formats::Reading;
use crate::message::{Fact, Message, Settled, Ticket};
use crate::script::Compiler;
use crate::secret::Secret;
use crate::tls::TlsOptions;
use crate::yaml::Error;

const DEFAULT_PREFETCH: u16 = 256;
const CANCEL_TIMEOUT: Duration = Duration::from_secs(5);

/// Consumes a queue, and acknowledges each message once it is safe. It sets `meta.priority`. Properties
/// such as `correlation_id` become headers of those names, and the header `message-key` becomes the `key`.
///
/// A stream is refused. A quorum queue by default drops a message that has been returned 20 times, as by
/// 20 lost connections: give it a dead-letter exchange.
///
/// If an outage outlasts the broker's `consumer_timeout`, the broker takes the prefetched messages back
/// once, the source subscribes again only when there is room, and the few that were waiting at the sink are
/// delivered twice.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RabbitSourceOptions {
    /// `amqp://USER:PASSWORD@HOST:5672/VHOST`, or `amqps://` for TLS.
    url: Secret,
    /// The queue to consume.
    queue: Name,
    /// The most unacknowledged messages. These have left the queue, so a more urgent one cannot overtake
    /// them: on a priority queue, keep it near the sink's `concurrency`. Default: 256.
    prefetch: Option<NonZeroU16>,
    /// What to declare on connecting. Default: nothing. If it differs from what exists, the error says how.
    #[serde(default)]
    declare: Declare,
    /// `true`, or the files to use. The server's certificate and name are always checked.
    tls: Option<TlsOptions>,
}

struct RabbitPlan {
    broker: Broker,
    queue: Name,
    prefetch: u16,
}

impl SourceOptions for RabbitSourceOptions {
    fn compile(self, _: &Compiler<'_>, _: &Reading) -> Result<Input, Error> {
        let broker =
            Broker::compile(&self.url, self.tls, self.declare, None, Some(self.queue.0.as_str()))?;
        let prefetch = self.prefetch.map_or(DEFAULT_PREFETCH, NonZeroU16::get);
        Ok(Input::Source(Arc::new(RabbitPlan { broker, queue: self.queue, prefetch })))
    }
}

impl SourcePlan for RabbitPlan {
    fn open(self: Arc<Self>, setup: SourceSetup) -> Result<Box<dyn Source>, String> {
        Ok(Box::new(RabbitSource {
            plan: self,
            setup,
            session: None,
            consumer: None,
            starting: None,
            sessions: 0,
        }))
    }

    fn endpoints(&self) -> Vec<String> {
        vec![self.broker.endpoint(self.queue.0.as_str())]
    }
}

struct RabbitSource {
    plan: Arc<RabbitPlan>,
    setup: SourceSetup,
    session: Option<Session>,
    consumer: Option<Consumer>,
    /// Kept here so that a cancelled `next` does not abandon a subscription halfway.
    starting: Option<BoxFuture<'static, Result<Subscription, String>>>,
    sessions: i64,
}

/// The session is there if it had to be opened.
type Subscription = (Option<Session>, Consumer);

struct Session {
    connection: Connection,
    channel: Channel,
    /// Delivery tags mean nothing on another channel, so tickets carry this.
    number: i64,
    unacknowledged: BTreeSet<u64>,
}

#[async_trait]
impl Source for RabbitSource {
    /// It subscribes only when asked for messages. So if the broker takes back what has waited past
    /// its `consumer_timeout`, that happens once, and not again until the pipeline has room.
    async fn next(&mut self, limit: Limit) -> Result<Option<Vec<Arrival>>, SourceError> {
        let (Some(session), Some(consumer)) = (&mut self.session, &mut self.consumer) else {
            return self
                .subscribe()
                .await
                .map(|()| Some(Vec::new()))
                .map_err(SourceError::Unavailable);
        };
        let (mut arrivals, mut bytes) = (Vec::new(), 0);
        let mut received = Some(consumer.next().await);
        while let Some(next) = received {
            let delivery = match next.filter(|_| session.channel.status().connected()) {
                Some(Ok(delivery)) => delivery,
                ended => {
                    (self.session, self.consumer) = (None, None);
                    let error = ended.and_then(Result::err).map(|error| describe(&error));
                    return Err(SourceError::Unavailable(
                        error.unwrap_or("the broker ended the subscription".into()),
                    ));
                }
            };
            if delivery
                .properties
                .headers()
                .as_ref()
                .is_some_and(|headers| headers.contains_key("x-stream-offset"))
            {
                return Err(SourceError::Fatal(
                    "this is a stream, which keeps no position: a restart would skip messages"
                        .into(),
                ));
            }
            session.unacknowledged.insert(delivery.delivery_tag);
            bytes += delivery.data.len();
            arrivals.push(arrival(delivery, session.number, &self.setup));
            received = (arrivals.len() < limit.count && bytes < limit.bytes)
                .then(|| consumer.next().now_or_never())
                .flatten();
        }
        Ok(Some(arrivals))
    }

    async fn settle(&mut self, outcomes: &[Settled]) {
        let Some(Session { channel, number, unacknowledged, .. }) = &mut self.session else {
            return;
        };
        let safe =
            outcomes.iter().filter(|outcome| outcome.safe && outcome.ticket.stream == *number);
        let tags: Vec<_> = safe
            .map(|outcome| outcome.ticket.position)
            .filter(|tag| unacknowledged.remove(tag))
            .collect();
        // One acknowledgement covers all that is older than the oldest message still on its way.
        let oldest_open = unacknowledged.first().copied().unwrap_or(u64::MAX);
        let covered =
            tags.iter().copied().filter(|&tag| tag < oldest_open).max().map(|tag| (tag, true));
        let singles = tags.iter().copied().filter(|&tag| tag > oldest_open).map(|tag| (tag, false));
        let acks = covered
            .into_iter()
            .chain(singles)
            .map(|(tag, multiple)| channel.basic_ack(tag, BasicAckOptions { multiple }));
        // If these fail, the channel is gone and the broker delivers the messages again.
        futures_util::future::join_all(acks).await;
    }

    async fn set_paused(&mut self, paused: bool) {
        if paused && self.starting.is_some() {
            _ = self.subscribe().await;
        }
        if let (Some(session), Some(consumer)) = (&self.session, self.consumer.take_if(|_| paused))
            && !matches!(
                tokio::time::timeout(CANCEL_TIMEOUT, hand_back(&session.channel, consumer)).await,
                Ok(Ok(()))
            )
        {
            self.session = None;
        }
    }

    async fn close(&mut self) {
        if let Some(session) = self.session.take() {
            // Only the channel's own close waits for its acknowledgements to be taken in.
            _ = session.channel.close(200, "stopping".into()).await;
            _ = session.connection.close(200, "stopping".into()).await;
        }
    }
}

impl RabbitSource {
    async fn subscribe(&mut self) -> Result<(), String> {
        let starting = self.starting.get_or_insert_with(|| {
            self.sessions += 1;
            let (plan, name, number) = (
                Arc::clone(&self.plan),
                format!("humpyard {}", self.setup.station.path),
                self.sessions,
            );
            let open_channel = self
                .session
                .as_ref()
                .map(|session| session.channel.clone())
                .filter(|c| c.status().connected());
            Box::pin(async move {
                match open_channel {
                    Some(channel) => {
                        Ok((None, plan.consume(&channel).await.map_err(|error| describe(&error))?))
                    }
                    None => plan
                        .start_session(&name, number)
                        .await
                        .map(|(session, consumer)| (Some(session), consumer)),
                }
            })
        });
        let started = starting.await;
        self.starting = None;
        let (session, consumer) = started?;
        self.session = session.or(self.session.take());
        self.consumer = Some(consumer);
        Ok(())
    }
}

impl RabbitPlan {
    async fn start_session(&self, name: &str, number: i64) -> Result<(Session, Consumer), String> {
        let connection = self.broker.connect(name).await?;
        let start = async {
            let channel = connection.create_channel().await?;
            channel.basic_qos(self.prefetch, BasicQosOptions::default()).await?;
            Ok((self.consume(&channel).await?, channel))
        };
        let (consumer, channel) = start.await.map_err(|error| describe(&error))?;
        Ok((Session { connection, channel, number, unacknowledged: BTreeSet::new() }, consumer))
    }

    async fn consume(&self, channel: &Channel) -> lapin::Result<Consumer> {
        channel
            .basic_consume(
                self.queue.0.clone(),
                "".into(),
                BasicConsumeOptions::default(),
                FieldTable::default(),
            )
            .await
    }
}

/// Ends the subscription, and returns to the queue what was fetched but not read.
async fn hand_back(channel: &Channel, mut consumer: Consumer) -> lapin::Result<()> {
    channel.basic_cancel(consumer.tag(), BasicCancelOptions::default()).await?;
    while let Some(delivery) = consumer.next().await {
        channel
            .basic_nack(delivery?.delivery_tag, BasicNackOptions { multiple: false, requeue: true })
            .await?;
    }
    Ok(())
}

fn arrival(delivery: Delivery, session: i64, setup: &SourceSetup) -> Arrival {
    let id = delivery
        .properties
        .message_id()
        .as_ref()
        .map(ToString::to_string)
        .filter(|id| !id.is_empty());
    let origin = setup
        .origin(id.unwrap_or_else(|| uuid::Uuid::new_v4().to_string()))
        .with("routing_key", Fact::Text(delivery.routing_key.as_str().into()))
        .with("exchange", Fact::Text(delivery.exchange.as_str().into()));
    let mut message =
        Message::new(Some(delivery.data.into()), origin.into(), 0, setup.context.clock.now());
    message.headers = properties::to_headers(&delivery.properties);
    message.key = message.headers.get(properties::KEY_HEADER).map(|key| key.to_vec().into());
    message.headers.retain(|name| name != properties::KEY_HEADER);
    message.meta.priority = Some(delivery.properties.priority().unwrap_or(0).into());
    Arrival::new(message, Ticket { stream: session, position: delivery.delivery_tag })
}
