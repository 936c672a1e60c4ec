//! Kafka, RabbitMQ and HTTP. A message is acknowledged once the other side has confirmed it.

use std::time::Duration;

use axum::body::Bytes;
use futures_util::StreamExt;
use lapin::options::BasicAckOptions;
use rdkafka::Message;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::producer::{
    BaseRecord, DefaultProducerContext, DeliveryResult, Producer, ProducerContext, ThreadedProducer,
};
use tokio::sync::oneshot;

use super::file;
use crate::ends::{kafka_consumer, producer_config, publish_confirmed, rabbit_channel, subscribe};
use crate::support::client;

const BATCH: usize = 8192;
const REQUESTS_AT_ONCE: usize = 16;

/// Waits for one message, and takes what else is there. Says whether there was any.
fn poll(consumer: &BaseConsumer, mut take: impl FnMut(&[u8])) -> bool {
    let waits = [Duration::from_millis(100)].into_iter().chain([Duration::ZERO; BATCH]);
    waits
        .map_while(|wait| consumer.poll(wait))
        .flatten()
        .map(|record| take(record.payload().unwrap()))
        .count()
        > 0
}

pub fn kafka_to_kafka(from: &str, to: &str) {
    let (consumer, producer, mut value) = (
        kafka_consumer(from),
        producer_config().create::<ThreadedProducer<DefaultProducerContext>>().unwrap(),
        Vec::new(),
    );
    loop {
        let forward = |json: &[u8]| {
            value.clear();
            if file::apply("edit", json, &mut value) {
                producer.send(BaseRecord::<(), _>::to(to).payload(&value)).unwrap();
            }
        };
        if poll(&consumer, forward) {
            while producer.in_flight_count() > 0 {
                std::thread::sleep(Duration::from_micros(500));
            }
            _ = consumer.commit_consumer_state(CommitMode::Async);
        }
    }
}

pub async fn kafka_to_rabbitmq(from: &str, to: &str) {
    let (consumer, channel) = (kafka_consumer(from), rabbit_channel().await);
    loop {
        let mut batch = Vec::new();
        if poll(&consumer, |json| batch.push(json.to_vec())) {
            publish_confirmed(&channel, to, &batch, |json| (file::scan(json).1 / 100) as u8).await;
            _ = consumer.commit_consumer_state(CommitMode::Async);
        }
    }
}

pub async fn rabbitmq_to_http(from: &str, to: &str) {
    let (channel, http) = (rabbit_channel().await, client());
    let url = reqwest::Url::parse(to).unwrap();
    let post = |delivery: lapin::Result<lapin::message::Delivery>| {
        let delivery = delivery.unwrap();
        let sending = http.post(url.clone()).body(delivery.data).send();
        async move { sending.await.unwrap().error_for_status().map(|_| delivery.delivery_tag).unwrap() }
    };
    let mut posted =
        subscribe(&channel, from, 256).await.map(post).buffered(REQUESTS_AT_ONCE).ready_chunks(64);
    while let Some(tags) = posted.next().await {
        channel.basic_ack(tags[tags.len() - 1], BasicAckOptions { multiple: true }).await.unwrap();
    }
}

async fn serve<F: Future<Output = ()> + Send>(
    address: &str,
    take: impl Fn(Bytes) -> F + Clone + Send + Sync + 'static,
) {
    let router = axum::Router::new().fallback(async move |body: Bytes| take(body).await);
    axum::serve(tokio::net::TcpListener::bind(address).await.unwrap(), router).await.unwrap();
}

struct Confirmer;

impl rdkafka::ClientContext for Confirmer {}

impl ProducerContext for Confirmer {
    type DeliveryOpaque = Box<oneshot::Sender<bool>>;

    fn delivery(&self, result: &DeliveryResult<'_>, caller: Self::DeliveryOpaque) {
        _ = caller.send(result.is_ok());
    }
}

pub async fn http_to_kafka(from: &str, to: &str) {
    let producer: ThreadedProducer<_> = producer_config().create_with_context(Confirmer).unwrap();
    let topic = to.to_owned();
    let produce = move |body: Bytes| {
        let (caller, confirmed) = oneshot::channel();
        assert!(
            producer
                .send(
                    BaseRecord::<(), _, _>::with_opaque_to(&topic, Box::new(caller))
                        .payload(&body[..])
                )
                .is_ok()
        );
        async { assert!(confirmed.await.unwrap()) }
    };
    serve(from, produce).await;
}

pub async fn http_to_http(from: &str, to: &str) {
    let (http, url) = (client(), reqwest::Url::parse(to).unwrap());
    let post = move |body: Bytes| {
        let sending = http.post(url.clone()).body(body).send();
        async { drop(sending.await.unwrap().error_for_status().unwrap()) }
    };
    serve(from, post).await;
}
