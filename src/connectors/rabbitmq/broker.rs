//! Connecting, and declaring what the user asked for.

use std::time::Duration;

use lapin::options::{ExchangeDeclareOptions, QueueBindOptions, QueueDeclareOptions};
use lapin::tcp::{OwnedIdentity, OwnedTLSConfig};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::uri::{AMQPScheme, AMQPUri};
use lapin::{Channel, Connection, ConnectionProperties, DefaultConnectionBuilder, ExchangeKind};
use schemars::JsonSchema;
use serde::Deserialize;

use super::properties;
use crate::secret::Secret;
use crate::tls::{Tls, TlsOptions};
use crate::yaml::Error;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const HEARTBEAT_SECONDS: u16 = 20;
pub const DELAYED_EXCHANGE: &str = "x-delayed-message";

/// A name of at most 255 bytes.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct Name(pub ShortString);

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        short(&text).map(Self)
    }
}

pub fn short(text: &str) -> Result<ShortString, String> {
    ShortString::try_new(text)
        .map_err(|_| format!("AMQP allows 255 bytes here, and this has {}", text.len()))
}

/// What to declare on connecting. Nothing is declared unless asked for.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Declare {
    /// An exchange.
    pub exchange: Option<Exchange>,
    /// A queue.
    pub queue: Option<Queue>,
    /// Binds the queue to the exchange with this key, or with each of a list.
    #[serde(default)]
    binding: Vec<Name>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Exchange {
    /// Default: the sink's `exchange`.
    pub name: Option<Name>,
    /// `direct` (the default), `topic`, `fanout`, `headers`, or a plugin's such as `x-delayed-message`.
    #[serde(rename = "type")]
    pub kind: Option<Name>,
    /// Default: `true`.
    durable: Option<bool>,
    /// The broker's own `x-` arguments.
    #[serde(default)]
    arguments: Arguments,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Queue {
    /// Default: the source's `queue`.
    pub name: Option<Name>,
    /// Makes it a priority queue, with priorities up to this.
    max_priority: Option<std::num::NonZeroU8>,
    /// Default: `true`.
    durable: Option<bool>,
    /// The broker's own `x-` arguments.
    #[serde(default)]
    arguments: Arguments,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(try_from = "serde_json::Map<String, serde_json::Value>")]
#[schemars(with = "serde_json::Map<String, serde_json::Value>")]
struct Arguments(FieldTable);

impl TryFrom<serde_json::Map<String, serde_json::Value>> for Arguments {
    type Error = String;

    fn try_from(map: serde_json::Map<String, serde_json::Value>) -> Result<Self, String> {
        properties::table_from_json(&map).map(Self)
    }
}

pub struct Broker {
    uri: AMQPUri,
    tls: Tls,
    pub declare: Declare,
}

impl Broker {
    /// `exchange` and `queue` are the connector's own, which `declare` need not repeat.
    pub fn compile(
        url: &Secret,
        tls: Option<TlsOptions>,
        mut declare: Declare,
        exchange: Option<&str>,
        queue: Option<&str>,
    ) -> Result<Self, Error> {
        let invalid = |_| {
            Error::new("`url` is not an AMQP URL")
                .help("write amqp://USER:PASSWORD@HOST:5672/VHOST")
        };
        let mut uri: AMQPUri = url.expose().parse().map_err(invalid)?;
        let tls = Tls::compile(tls)?;
        if tls.is_some() && uri.scheme != AMQPScheme::AMQPS {
            return Err(Error::new("`tls` needs a `url` that starts with amqps://"));
        }
        if uri.vhost.is_empty() {
            uri.vhost = "/".into();
        }
        uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
        let names = [
            ("exchange", declare.exchange.as_mut().map(|declared| &mut declared.name), exchange),
            ("queue", declare.queue.as_mut().map(|declared| &mut declared.name), queue),
        ];
        for (what, name, default) in names {
            if let Some(name @ None) = name {
                let default = default
                    .filter(|name| !name.is_empty())
                    .ok_or(format!("`declare.{what}` needs a `name`"));
                *name = Some(Name(default.and_then(short).map_err(Error::new)?));
            }
        }
        if !declare.binding.is_empty() && (declare.exchange.is_none() || declare.queue.is_none()) {
            return Err(Error::new(
                "`declare.binding` needs both `declare.exchange` and `declare.queue`",
            ));
        }
        Ok(Self { uri, tls: tls.unwrap_or_default(), declare })
    }

    pub fn username(&self) -> &str {
        &self.uri.authority.userinfo.username
    }

    pub fn endpoint(&self, queue: &str) -> String {
        let authority = &self.uri.authority;
        format!("the queue {queue} in {} on {}:{}", self.uri.vhost, authority.host, authority.port)
    }

    pub async fn connect(&self, name: &str) -> Result<Connection, String> {
        let pem = self.tls.read()?;
        let identity = pem
            .identity
            .map(|(cert, key)| OwnedIdentity::PKCS8 { pem: cert.into(), key: key.into() });
        let connect = async {
            let connection = DefaultConnectionBuilder::new()?
                .with_uri(self.uri.clone())
                .with_properties(ConnectionProperties::default().with_connection_name(name.into()))
                .with_tls_config(OwnedTLSConfig { identity, cert_chain: pem.ca })
                .connect()
                .await?;
            let channel = connection.create_channel().await?;
            self.declare.apply(&channel).await?;
            channel.close(200, "declared".into()).await?;
            Ok::<_, lapin::Error>(connection)
        };
        let connected = tokio::time::timeout(CONNECT_TIMEOUT, connect).await;
        let connected = connected
            .map_or(Err("no answer".into()), |result| result.map_err(|error| describe(&error)));
        connected.map_err(|error| {
            format!("{}:{}: {error}", self.uri.authority.host, self.uri.authority.port)
        })
    }
}

/// The broker's own words where there are any: they name the queue and the argument.
pub fn describe(error: &lapin::Error) -> String {
    match error.kind() {
        lapin::ErrorKind::ProtocolError(refusal) => refusal.get_message().to_string(),
        _ => error.to_string(),
    }
}

impl Declare {
    async fn apply(&self, channel: &Channel) -> lapin::Result<()> {
        let name = |name: &Option<Name>| name.clone().unwrap_or_default().0;
        if let Some(exchange) = &self.exchange {
            let kind = exchange
                .kind
                .as_ref()
                .map_or(ExchangeKind::Direct, |kind| ExchangeKind::Custom(kind.0.to_string()));
            let options = ExchangeDeclareOptions {
                durable: exchange.durable.unwrap_or(true),
                ..Default::default()
            };
            channel
                .exchange_declare(name(&exchange.name), kind, options, exchange.arguments.0.clone())
                .await?;
        }
        let Some(queue) = &self.queue else { return Ok(()) };
        let mut arguments = queue.arguments.0.clone();
        if let Some(highest) = queue.max_priority {
            arguments.insert("x-max-priority".into(), AMQPValue::LongInt(highest.get().into()));
        }
        let options =
            QueueDeclareOptions { durable: queue.durable.unwrap_or(true), ..Default::default() };
        channel.queue_declare(name(&queue.name), options, arguments).await?;
        let Some(exchange) = &self.exchange else { return Ok(()) };
        for key in &self.binding {
            let options = QueueBindOptions::default();
            channel
                .queue_bind(
                    name(&queue.name),
                    name(&exchange.name),
                    key.0.clone(),
                    options,
                    FieldTable::default(),
                )
                .await?;
        }
        Ok(())
    }
}
