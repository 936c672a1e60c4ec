//! What the source and the sink share: how to reach the cluster.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{ClientConfig, ClientContext};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::secret::Secret;
use crate::tls::{Tls, TlsOptions};
use crate::yaml::Error;

/// Properties that would break a promise, or that an option already sets.
const RESERVED: &[(&str, &str)] = &[
    ("acks", "a message counts as delivered only once all replicas have it"),
    ("request.required.acks", "a message counts as delivered only once all replicas have it"),
    ("enable.idempotence", "retries must neither repeat nor reorder messages"),
    ("delivery.report.only.error", "every delivery must be confirmed"),
    ("transactional.id", "messages are confirmed one batch at a time"),
    ("enable.auto.commit", "offsets are committed only once their messages are safe"),
    ("auto.commit.enable", "offsets are committed only once their messages are safe"),
    ("auto.commit.interval.ms", "offsets are committed only once their messages are safe"),
    ("enable.auto.offset.store", "offsets are committed only once their messages are safe"),
    ("enable.partition.eof", "a topic has no end"),
    ("auto.offset.reset", "use `start`"),
    ("group.id", "use `group`"),
    ("bootstrap.servers", "use `brokers`"),
    ("metadata.broker.list", "use `brokers`"),
];

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Sasl {
    /// Default: `PLAIN`.
    #[serde(default)]
    mechanism: Mechanism,
    /// The account.
    username: String,
    /// Its password.
    password: Secret,
}

#[derive(Default, Deserialize, JsonSchema)]
enum Mechanism {
    #[default]
    #[serde(rename = "PLAIN")]
    Plain,
    #[serde(rename = "SCRAM-SHA-256")]
    ScramSha256,
    #[serde(rename = "SCRAM-SHA-512")]
    ScramSha512,
}

pub struct Cluster {
    pub brokers: Vec<String>,
    pub tls: Option<TlsOptions>,
    pub sasl: Option<Sasl>,
    pub properties: BTreeMap<String, String>,
}

impl Cluster {
    /// `own` are the connector's settings; the user's `properties` go on top.
    pub fn configure(self, own: &[(&str, &str)]) -> Result<ClientConfig, Error> {
        let mut config = ClientConfig::new();
        if self.brokers.iter().all(|broker| broker.trim().is_empty()) {
            return Err(Error::new("`brokers` is empty"));
        }
        config.set("bootstrap.servers", self.brokers.join(",")).set("client.id", "humpyard");
        config.set("socket.keepalive.enable", "true").set("socket.nagle.disable", "true");
        config.set("reconnect.backoff.max.ms", "2000");
        let tls = Tls::compile(self.tls)?;
        let protocols = [["plaintext", "ssl"], ["sasl_plaintext", "sasl_ssl"]];
        config.set(
            "security.protocol",
            protocols[usize::from(self.sasl.is_some())][usize::from(tls.is_some())],
        );
        if let Some(Tls { ca, cert, key }) = tls {
            let files = [
                ("ssl.ca.location", ca),
                ("ssl.certificate.location", cert),
                ("ssl.key.location", key),
            ];
            config.extend(
                files
                    .into_iter()
                    .filter_map(|(name, path)| Some((name.into(), path?.display().to_string()))),
            );
        }
        if let Some(Sasl { mechanism, username, password }) = self.sasl {
            let mechanism = match mechanism {
                Mechanism::Plain => "PLAIN",
                Mechanism::ScramSha256 => "SCRAM-SHA-256",
                Mechanism::ScramSha512 => "SCRAM-SHA-512",
            };
            config
                .set("sasl.mechanism", mechanism)
                .set("sasl.username", username)
                .set("sasl.password", password.expose());
        }
        for (name, value) in own {
            config.set(*name, *value);
        }
        for (name, value) in self.properties {
            let bare = name.strip_prefix("topic.").unwrap_or(&name);
            let reserved = RESERVED.iter().find(|(reserved, _)| *reserved == bare);
            // A commit interval is harmless unless it is zero, which switches commits off.
            if let Some((_, why)) =
                reserved.filter(|_| bare != "auto.commit.interval.ms" || value.parse() == Ok(0))
            {
                return Err(Error::new(format!("the property `{name}` cannot be set: {why}")));
            }
            config.set(name, value);
        }
        config.create_native_config().map_err(|error| match error {
            KafkaError::ClientConfig(_, problem, name, _) => {
                Error::new(format!("the property `{name}`: {problem}"))
            }
            other => Error::new(other),
        })?;
        Ok(config)
    }
}

pub fn endpoint(config: &ClientConfig, topic: &str) -> String {
    format!("the topic {topic} on {}", config.get("bootstrap.servers").unwrap_or_default())
}

/// librdkafka reports why it cannot connect apart from the calls that then time out.
#[derive(Default)]
pub struct Complaints(Mutex<Option<String>>);

impl Complaints {
    pub fn latest(&self) -> Option<String> {
        self.0.lock().clone()
    }

    pub fn clear(&self) {
        *self.0.lock() = None;
    }
}

impl ClientContext for Complaints {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        match facility {
            // An offset was out of range: retention has deleted messages that were not read.
            "OFFSET" => tracing::warn!("Kafka: {message}"),
            _ => tracing::debug!(facility, "librdkafka: {message}"),
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        let mut latest = self.0.lock();
        // "All brokers are down" follows the error that says why.
        if latest.is_none() || error.rdkafka_error_code() != Some(RDKafkaErrorCode::AllBrokersDown)
        {
            let without_timings = reason.split(" (after ").next().unwrap_or(reason);
            *latest = Some(without_timings.to_owned());
        }
    }
}
