//! The `rabbitmq` sink: what to publish for each message.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use lapin::types::{AMQPValue, ShortString};
use schemars::JsonSchema;
use serde::Deserialize;

use super::broker::{Broker, DELAYED_EXCHANGE, Declare, Name, short};
use super::properties;
use super::publish::{Publication, Publisher};
use crate::connectors::{Output, SinkOptions, SinkUse};
use crate::flow::Preview;
use crate::flow::{Route, Sent, Sink, SinkDefaults, Verdict};
use crate::message::Message;
use crate::message::json::Scanner;
use crate::script::{Compiler, Escape, Stop, Template};
use crate::secret::Secret;
use crate::tls::TlsOptions;
use crate::units::parse_duration;
use crate::yaml::{Error, Text};

const PERSISTENT: u8 = 2;
const DELAY_HEADER: &str = "x-delay";
const DEPTH_POLL: Duration = Duration::from_millis(20);
/// RabbitMQ refuses a longer one: ten years.
const MAX_MILLIS: u64 = 315_360_000_000;

/// Publishes persistent, mandatory and confirmed, with `meta.id` as the `message_id` unless there is one.
/// The `key` goes as the header `message-key`.
/// An unroutable message is a failed delivery. From queue to queue, properties and headers keep their
/// types.
///
/// For a delayed-message exchange, give `headers: { x-delay: 30s }`. Such an exchange returns every
/// mandatory message, so delayed ones are not mandatory, and **one that cannot be routed is lost**. A
/// `delay` stage has no such gap.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RabbitSinkOptions {
    /// `amqp://USER:PASSWORD@HOST:5672/VHOST`, or `amqps://` for TLS.
    url: Secret,
    /// Template. Default: the declared exchange, else the one that routes by queue name.
    exchange: Option<Text>,
    /// Template. Default: none or, without an exchange, the declared queue.
    routing_key: Option<Text>,
    /// Template giving 0 to 255. Default: `meta.priority`.
    priority: Option<Text>,
    /// Template giving a duration, or milliseconds, after which the broker drops the message.
    expiration: Option<Text>,
    /// Templates, sent on top of the message's own. `x-delay` takes a duration or milliseconds.
    #[serde(default)]
    headers: BTreeMap<String, Text>,
    /// What to declare on connecting. Default: nothing. If it differs from what exists, the error says how.
    #[serde(default)]
    declare: Declare,
    /// Holds the sink back while a queue is this long.
    max_depth: Option<MaxDepth>,
    /// `true`, or the files to use. The server's certificate and name are always checked.
    tls: Option<TlsOptions>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct MaxDepth {
    /// The queue to watch.
    queue: Name,
    /// The length at which to hold back.
    messages: NonZeroU32,
}

fn parse_priority(text: &str) -> Result<u8, String> {
    // The cast saturates, as the broker does at the queue's own highest priority.
    text.parse::<f64>()
        .map(|number| number as u8)
        .map_err(|_| format!("`{text}` is not a priority: expected a number"))
}

fn parse_millis(text: &str) -> Result<u64, String> {
    let millis =
        text.parse().or_else(|_| parse_duration(text).map(|duration| duration.as_millis()))?;
    u64::try_from(millis)
        .ok()
        .filter(|&millis| millis <= MAX_MILLIS)
        .ok_or_else(|| format!("`{text}` is over ten years"))
}

/// The plugin would route a message with a longer one at once.
fn parse_delay(text: &str) -> Result<u32, String> {
    parse_millis(text)?.try_into().map_err(|_| {
        format!("`{text}` is over the 49 days that RabbitMQ can delay; use a `delay` stage")
    })
}

impl SinkOptions for RabbitSinkOptions {
    fn compile(self, compiler: &Compiler<'_>, _: SinkUse) -> Result<Output, Error> {
        let name = |text: Option<Text>| {
            text.map(|text| compiler.parsed_template(&text, Escape::None, short)).transpose()
        };
        let (exchange, routing_key) = (name(self.exchange)?, name(self.routing_key)?);
        let (fixed_exchange, fixed_key) = (
            exchange.as_ref().and_then(Template::fixed),
            routing_key.as_ref().and_then(Template::fixed),
        );
        let broker = Broker::compile(
            &self.url,
            self.tls,
            self.declare,
            fixed_exchange,
            fixed_key.filter(|_| exchange.is_none()),
        )?;
        let declared = |name: Option<&Option<Name>>| {
            name.cloned().flatten().map(|name| Template::of(name.0.as_str()))
        };
        let Declare { exchange: declared_exchange, queue: declared_queue, .. } = &broker.declare;
        let exchange = exchange
            .or_else(|| declared(declared_exchange.as_ref().map(|exchange| &exchange.name)));
        let routing_key = match (routing_key, &exchange) {
            (Some(key), _) => key,
            (None, Some(_)) => Template::of(""),
            (None, None) => {
                declared(declared_queue.as_ref().map(|queue| &queue.name)).ok_or_else(|| {
                    Error::new("give an `exchange`, or a queue's name as `routing_key`")
                })?
            }
        };
        let header = |(name, value): (&String, &Text)| match name.as_str() {
            DELAY_HEADER => {
                Ok((name.clone(), compiler.parsed_template(value, Escape::None, parse_delay)?))
            }
            _ => Ok((name.clone(), compiler.template(value, Escape::Header)?)),
        };
        let kind = declared_exchange.as_ref().and_then(|exchange| exchange.kind.as_ref());
        Ok(Output::Sink(Arc::new(RabbitSink {
            exchange: exchange.unwrap_or_else(|| Template::of("")),
            routing_key,
            priority: self
                .priority
                .map(|text| compiler.parsed_template(&text, Escape::None, parse_priority))
                .transpose()?,
            expiration: self
                .expiration
                .map(|text| compiler.parsed_template(&text, Escape::None, parse_millis))
                .transpose()?,
            headers: self.headers.iter().map(header).collect::<Result<_, Error>>()?,
            delays: kind.map_or(self.headers.contains_key(DELAY_HEADER), |kind| {
                kind.0.as_str() == DELAYED_EXCHANGE
            }),
            max_depth: self.max_depth,
            publisher: Publisher::new(broker),
        })))
    }
}

struct RabbitSink {
    publisher: Publisher,
    exchange: Template,
    routing_key: Template,
    priority: Option<Template>,
    expiration: Option<Template>,
    headers: Vec<(String, Template)>,
    /// The exchange is a delayed-message one.
    delays: bool,
    max_depth: Option<MaxDepth>,
}

#[async_trait]
impl Sink for RabbitSink {
    fn preview(&self, message: &Message, scanner: &mut Scanner) -> Result<Preview, Verdict> {
        let Publication { exchange, routing_key, properties, .. } =
            self.prepare(message, scanner)?;
        let mut headers = serde_json::Map::new();
        for (name, template) in &self.headers {
            headers.insert(name.clone(), template.render(message, scanner)?.into());
        }
        Ok(vec![
            ("exchange", exchange.as_str().into()),
            ("routing_key", routing_key.as_str().into()),
            ("priority", (*properties.priority()).into()),
            (
                "expiration",
                properties
                    .expiration()
                    .as_ref()
                    .and_then(|millis| millis.as_str().parse::<u64>().ok())
                    .into(),
            ),
            ("headers", headers.into()),
        ])
    }

    fn defaults(&self) -> SinkDefaults {
        let count =
            self.max_depth.as_ref().map_or(1024, |depth| depth.messages.get().min(1024) as usize);
        SinkDefaults { metered: self.max_depth.is_some(), ..SinkDefaults::batches_of(count) }
    }

    async fn warm_up(&self) {
        self.publisher.warm_up().await;
    }

    fn endpoint(&self) -> Option<String> {
        self.routing_key
            .fixed()
            .filter(|_| self.exchange.fixed() == Some(""))
            .map(|queue| self.publisher.broker.endpoint(queue))
    }

    /// A missing exchange closes the channel, which must not take other exchanges' messages with it.
    fn route(&self, message: &Message, scanner: &mut Scanner) -> Result<Route, Stop> {
        let group = xxhash_rust::xxh3::xxh3_64(self.exchange.render(message, scanner)?.as_bytes());
        Ok(Route { group, ..Route::default() })
    }

    async fn allowance(&self) -> usize {
        let Some(MaxDepth { queue, messages }) = &self.max_depth else { return usize::MAX };
        loop {
            match self.publisher.depth(queue).await {
                Ok(depth) if depth < messages.get() => return (messages.get() - depth) as usize,
                Ok(_) => tokio::time::sleep(DEPTH_POLL).await,
                // The send meets the same error, and reports it.
                Err(_) => return 1,
            }
        }
    }

    fn obstacle(&self) -> Option<String> {
        self.publisher
            .is_blocked()
            .then(|| "blocked by the broker, which is short of memory or disk".into())
    }

    async fn send(&self, batch: &[Message]) -> Sent {
        if let Some(error) = self.max_depth.as_ref().and(self.publisher.depth_error()) {
            return Sent::All(Verdict::unavailable(format!("`max_depth`: {error}")));
        }
        let mut scanner = Scanner::default();
        let publications: Vec<_> =
            batch.iter().map(|message| self.prepare(message, &mut scanner)).collect();
        self.publisher.publish(&publications).await
    }
}

impl RabbitSink {
    fn prepare<'a>(
        &self,
        message: &'a Message,
        scanner: &mut Scanner,
    ) -> Result<Publication<'a>, Verdict> {
        let mut headers = std::borrow::Cow::Borrowed(&message.headers);
        if let Some(key) = &message.key {
            headers.to_mut().set(properties::KEY_HEADER, &key[..]);
        }
        for (name, template) in &self.headers {
            if name == DELAY_HEADER {
                let millis =
                    AMQPValue::LongLongInt(template.parse(message, scanner, parse_delay)?.into());
                headers.to_mut().set(name, properties::typed(&millis));
            } else {
                headers.to_mut().set(name, template.render(message, scanner)?.into_owned());
            }
        }
        let mut properties = properties::from_headers(&headers, self.publisher.broker.username())
            .map_err(Verdict::rejected)?;
        if properties.message_id().is_none() {
            properties = properties.with_message_id(ShortString::truncated(message.meta.id()));
        }
        let own_priority = self
            .priority
            .as_ref()
            .map(|priority| priority.parse(message, scanner, parse_priority))
            .transpose()?;
        if let Some(priority) = own_priority.or(message.meta.priority.map(|number| number as u8)) {
            properties = properties.with_priority(priority);
        }
        if let Some(expiration) = &self.expiration {
            properties = properties.with_expiration(
                expiration.parse(message, scanner, parse_millis)?.to_string().into(),
            );
        }
        let exchange = self.exchange.parse(message, scanner, short)?;
        let is_delayed = self.delays
            && !exchange.as_str().is_empty()
            && headers.get(DELAY_HEADER).is_some_and(|delay| delay != b"0");
        Ok(Publication {
            exchange,
            routing_key: self.routing_key.parse(message, scanner, short)?,
            // A delayed-message exchange returns every mandatory message that it delays, and delivers it too.
            mandatory: !is_delayed,
            properties: properties.with_delivery_mode(PERSISTENT),
            payload: message.bytes(),
        })
    }
}
