//! The two ends of a path: what feeds a contender, and what counts and collects its output.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Bytes;
use futures_util::StreamExt;
use futures_util::future::join_all;
use lapin::options::{
    BasicAckOptions, BasicConsumeOptions, BasicPublishOptions, BasicQosOptions,
    ConfirmSelectOptions, QueueDeclareOptions,
};
use lapin::types::FieldTable;
use lapin::{BasicProperties, Channel};
use parking_lot::Mutex;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Message};

use crate::support::brokers::variable;
use crate::support::{client, eventually, unique};

const PATIENCE: Duration = Duration::from_secs(30);
const CALLERS: usize = 64;

fn kafka(properties: &[(&str, &str)]) -> ClientConfig {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", variable("KAFKA_BROKERS")).set("socket.nagle.disable", "true");
    config.extend(properties.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())));
    config
}

pub fn producer_config() -> ClientConfig {
    kafka(&[
        ("enable.idempotence", "true"),
        ("linger.ms", "1"),
        ("batch.size", "524288"),
        ("queue.buffering.max.messages", "0"),
    ])
}

pub fn kafka_consumer(topic: &str) -> BaseConsumer {
    let own = [
        ("auto.offset.reset", "earliest"),
        ("enable.auto.commit", "false"),
        ("fetch.queue.backoff.ms", "10"),
        ("fetch.wait.max.ms", "100"),
    ];
    let consumer: BaseConsumer =
        kafka(&[&own[..], &[("group.id", &unique("group"))]].concat()).create().unwrap();
    consumer.subscribe(&[topic]).unwrap();
    consumer
}

pub async fn rabbit_channel() -> Channel {
    let connection =
        lapin::Connection::connect(&variable("AMQP_URL"), lapin::ConnectionProperties::default())
            .await
            .unwrap();
    let channel = Box::leak(Box::new(connection)).create_channel().await.unwrap();
    channel.confirm_select(ConfirmSelectOptions::default()).await.unwrap();
    channel
}

/// Persistent, with a thousand confirmations outstanding at a time.
pub async fn publish_confirmed(
    channel: &Channel,
    queue: &str,
    bodies: &[impl AsRef<[u8]>],
    priority: impl Fn(&[u8]) -> u8,
) {
    for bodies in bodies.chunks(1024) {
        let publish = async |body: &[u8]| {
            let properties =
                BasicProperties::default().with_delivery_mode(2).with_priority(priority(body));
            let options = BasicPublishOptions { mandatory: true, immediate: false };
            assert!(
                channel
                    .basic_publish("".into(), queue.into(), options, body, properties)
                    .await
                    .unwrap()
                    .await
                    .unwrap()
                    .is_ack()
            );
        };
        join_all(bodies.iter().map(|body| publish(body.as_ref()))).await;
    }
}

pub async fn subscribe(channel: &Channel, queue: &str, prefetch: u16) -> lapin::Consumer {
    channel.basic_qos(prefetch, BasicQosOptions::default()).await.unwrap();
    channel
        .basic_consume(
            queue.into(),
            "".into(),
            BasicConsumeOptions::default(),
            FieldTable::default(),
        )
        .await
        .unwrap()
}

pub async fn drain(channel: &Channel, queue: &str, count: usize, prefetch: u16) -> Vec<Bytes> {
    let (mut bodies, mut chunks) = (
        Vec::new(),
        subscribe(channel, queue, prefetch).await.take(count).ready_chunks(prefetch.into()),
    );
    while let Some(chunk) = chunks.next().await {
        let tag = chunk.last().unwrap().as_ref().unwrap().delivery_tag;
        bodies.extend(chunk.into_iter().map(|delivery| Bytes::from(delivery.unwrap().data)));
        channel.basic_ack(tag, BasicAckOptions { multiple: true }).await.unwrap();
    }
    bodies
}

pub enum End {
    Topic(String, BaseProducer),
    Queue(String, Channel),
    /// An address for the contender to listen on.
    Callers(String),
    /// A URL, and each body with its time of arrival.
    Server(String, Arc<Mutex<Vec<(Instant, Bytes)>>>),
}

impl End {
    pub async fn topic() -> Self {
        let (name, admin) = (unique("bench"), kafka(&[]).create::<AdminClient<_>>().unwrap());
        let topic = NewTopic::new(&name, 1, TopicReplication::Fixed(1));
        admin.create_topics([&topic], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
        let producer: BaseProducer = producer_config().create().unwrap();
        eventually("it has a leader", async || {
            producer.client().fetch_watermarks(&name, 0, PATIENCE).ok()
        })
        .await;
        Self::Topic(name, producer)
    }

    pub async fn queue(has_priorities: bool) -> Self {
        let (name, channel, mut arguments) =
            (unique("bench"), rabbit_channel().await, FieldTable::default());
        if has_priorities {
            arguments.insert("x-max-priority".into(), 10.into());
        }
        channel
            .queue_declare(
                name.as_str().into(),
                QueueDeclareOptions { durable: true, ..Default::default() },
                arguments,
            )
            .await
            .unwrap();
        Self::Queue(name, channel)
    }

    pub fn callers() -> Self {
        Self::Callers(
            std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string(),
        )
    }

    pub async fn server() -> Self {
        let (listener, received) = (
            tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(),
            Arc::<Mutex<Vec<_>>>::default(),
        );
        let (url, kept) =
            (format!("http://{}/", listener.local_addr().unwrap()), Arc::clone(&received));
        let router = axum::Router::new()
            .fallback(async move |body: Bytes| kept.lock().push((Instant::now(), body)));
        tokio::spawn(async { axum::serve(listener, router).await });
        Self::Server(url, received)
    }

    pub fn name(&self) -> &str {
        let (Self::Topic(name, _)
        | Self::Queue(name, _)
        | Self::Callers(name)
        | Self::Server(name, _)) = self;
        name
    }

    pub async fn feed(&self, lines: &[&str]) {
        match self {
            Self::Topic(topic, producer) => {
                lines.iter().for_each(|&line| {
                    producer.send(BaseRecord::<(), _>::to(topic).payload(line)).unwrap();
                });
                producer.flush(PATIENCE).unwrap();
            }
            Self::Queue(queue, channel) => publish_confirmed(channel, queue, lines, |_| 0).await,
            Self::Callers(address) => {
                eventually("it listens", async || {
                    tokio::net::TcpStream::connect(address).await.ok()
                })
                .await;
                let (http, url) =
                    (client(), reqwest::Url::parse(&format!("http://{address}/")).unwrap());
                let post = async |line: &&str| {
                    let reply =
                        http.post(url.clone()).body((*line).to_owned()).send().await.unwrap();
                    reply.error_for_status().unwrap().bytes().await.unwrap();
                };
                futures_util::stream::iter(lines).for_each_concurrent(CALLERS, post).await;
            }
            Self::Server(..) => panic!("a server is not fed"),
        }
    }

    pub async fn count(&self) -> usize {
        match self {
            Self::Topic(topic, producer) => {
                producer.client().fetch_watermarks(topic, 0, PATIENCE).unwrap().1 as usize
            }
            Self::Queue(queue, channel) => {
                let passive = QueueDeclareOptions { passive: true, ..Default::default() };
                channel
                    .queue_declare(queue.as_str().into(), passive, FieldTable::default())
                    .await
                    .unwrap()
                    .message_count() as usize
            }
            Self::Server(_, received) => received.lock().len(),
            Self::Callers(_) => 0,
        }
    }

    pub async fn contents(&self) -> Vec<Bytes> {
        let count = self.count().await;
        match self {
            Self::Topic(topic, _) => kafka_consumer(topic)
                .iter()
                .take(count)
                .map(|record| record.unwrap().payload().unwrap().to_vec().into())
                .collect(),
            Self::Queue(queue, channel) => drain(channel, queue, count, 1000).await,
            Self::Server(_, received) => received.lock().drain(..).map(|(_, body)| body).collect(),
            Self::Callers(_) => Vec::new(),
        }
    }
}
