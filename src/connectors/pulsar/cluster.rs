//! Finds the broker that has a topic.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use magnetar_proto::pb;
use magnetar_proto::pb::command_lookup_topic_response::LookupType;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::command;
use super::connection::{Connection, Event, Refusal};
use crate::secret::Secret;
use crate::tls::{Tls, TlsOptions};
use crate::yaml::Error;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const RECOUNT_EVERY: Duration = Duration::from_secs(15);
const MAX_REDIRECTS: usize = 20;

pub struct Cluster {
    /// `HOST:PORT`, each of which can answer for all.
    addresses: Vec<String>,
    token: Option<Secret>,
    tls: Option<Tls>,
}

/// `persistent://TENANT/NAMESPACE/TOPIC`, from that or a shorter form.
pub fn full_name(topic: &str) -> Result<String, String> {
    let name = topic.strip_prefix("persistent://").unwrap_or(topic);
    match name.split('/').collect::<Vec<_>>()[..] {
        _ if name.starts_with("non-persistent:") => {
            Err("a non-persistent topic would lose messages".into())
        }
        ref parts if parts.contains(&"") => Err(format!("`{topic}` has an empty part")),
        [_] => Ok(format!("persistent://public/default/{name}")),
        [_, _, _] => Ok(format!("persistent://{name}")),
        _ => Err(format!("`{topic}` is not a topic: write TENANT/NAMESPACE/TOPIC")),
    }
}

impl Cluster {
    pub fn compile(
        url: &str,
        token: Option<Secret>,
        tls: Option<TlsOptions>,
    ) -> Result<Arc<Self>, Error> {
        let (scheme, hosts) = url.split_once("://").unwrap_or_default();
        let (tls, port) = match (scheme, Tls::compile(tls)?) {
            ("pulsar", None) => (None, 6650),
            ("pulsar", Some(_)) => {
                return Err(Error::new("with `tls`, `url` must start with pulsar+ssl://"));
            }
            ("pulsar+ssl", tls) => (Some(tls.unwrap_or_default()), 6651),
            _ => return Err(Error::new("`url` must start with pulsar:// or pulsar+ssl://")),
        };
        let address = |host: &str| {
            let host = host.trim().trim_start_matches(&format!("{scheme}://"));
            let url = url::Url::parse(&format!("pulsar://{host}")).ok();
            let url = url.filter(|url| url.username().is_empty() && url.path().len() <= 1);
            url.and_then(|url| Some(format!("{}:{}", url.host_str()?, url.port().unwrap_or(port))))
                .ok_or_else(|| {
                    Error::new("`url` is not a list of brokers")
                        .help("write pulsar://HOST:6650,HOST:6650")
                })
        };
        Ok(Arc::new(Self {
            addresses: hosts.split(',').map(address).collect::<Result<_, _>>()?,
            token,
            tls,
        }))
    }

    pub fn endpoint(&self, topic: &str) -> String {
        let mut addresses = self.addresses.clone();
        addresses.sort();
        format!("{topic} at {}", addresses.join(","))
    }

    async fn connect(
        &self,
        address: &str,
        behind_proxy: Option<&str>,
        events: &mpsc::UnboundedSender<Event>,
    ) -> Result<Arc<Connection>, Refusal> {
        let hello = pb::CommandConnect {
            auth_method_name: self.token.as_ref().map(|_| "token".into()),
            auth_data: self.token.as_ref().map(|token| token.expose().trim().to_owned().into()),
            proxy_to_broker_url: behind_proxy.map(Into::into),
            ..Default::default()
        };
        let connect = async {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            let Some(tls) = &self.tls else {
                return Connection::open(stream, hello, events.clone()).await;
            };
            let host = address.rsplit_once(':').unwrap_or_default().0.trim_matches(['[', ']']);
            let connector = tokio_rustls::TlsConnector::from(Arc::new(tls.client_config()?));
            let stream = connector.connect(host.to_owned().try_into()?, stream).await?;
            Connection::open(stream, hello, events.clone()).await
        };
        let connected = tokio::time::timeout(CONNECT_TIMEOUT, connect).await;
        let connected = connected.unwrap_or_else(|_| Err("no answer".into()));
        connected.map(Arc::new).map_err(|refusal| format!("{address}: {}", refusal.text).into())
    }
}

/// Connections that stand and fall together: after an [`Event::Broken`], open another session.
pub struct Session {
    cluster: Arc<Cluster>,
    /// The address that answered first.
    entrance: String,
    /// By address, and by the broker behind it if it is a proxy.
    connections: HashMap<(String, Option<String>), Arc<Connection>>,
    sender: mpsc::UnboundedSender<Event>,
    pub events: mpsc::UnboundedReceiver<Event>,
    recounts: JoinSet<()>,
}

impl Session {
    pub async fn open(cluster: &Arc<Cluster>) -> Result<Self, Refusal> {
        let mut errors = Vec::new();
        for address in &cluster.addresses {
            let (sender, events) = mpsc::unbounded_channel();
            match cluster.connect(address, None, &sender).await {
                Ok(connection) => {
                    let connections = [((address.clone(), None), connection)].into();
                    let (cluster, entrance) = (Arc::clone(cluster), address.clone());
                    return Ok(Self {
                        cluster,
                        entrance,
                        connections,
                        sender,
                        events,
                        recounts: JoinSet::new(),
                    });
                }
                Err(refusal) => errors.push(refusal.text),
            }
        }
        Err(errors.join("; ").into())
    }

    /// The names of the topic's partitions, or its own if it has none. Adding some breaks the session.
    pub async fn partitions(&mut self, topic: &str) -> Result<Vec<String>, Refusal> {
        let entrance = self.connection(self.entrance.clone(), None).await?;
        let count = count_partitions(&entrance, topic).await?;
        let (name, events) = (topic.to_owned(), self.sender.clone());
        let recount = async move {
            loop {
                tokio::time::sleep(RECOUNT_EVERY).await;
                if count_partitions(&entrance, &name).await.is_ok_and(|now| now != count) {
                    _ = events.send(Event::Broken(format!("{name} has new partitions")));
                    return;
                }
            }
        };
        if count == 0 {
            return Ok(vec![topic.to_owned()]);
        }
        self.recounts.spawn(recount);
        Ok((0..count).map(|number| format!("{topic}-partition-{number}")).collect())
    }

    pub async fn owner(&mut self, partition: &str) -> Result<Arc<Connection>, Refusal> {
        let (mut broker, mut authoritative) =
            (self.connection(self.entrance.clone(), None).await?, None);
        for _ in 0..MAX_REDIRECTS {
            let lookup = pb::CommandLookupTopic {
                topic: partition.into(),
                authoritative,
                ..Default::default()
            };
            let ask = |request_id| command!(Lookup, lookup_topic: pb::CommandLookupTopic { request_id, ..lookup });
            let found = broker.ask(ask).await?.lookup_topic_response.unwrap_or_default();
            if found.response() == LookupType::Failed {
                return Err(Refusal::new(found.error(), found.message()));
            }
            let url = if self.cluster.tls.is_some() {
                found.broker_service_url_tls()
            } else {
                found.broker_service_url()
            };
            let (_, address) =
                url.split_once("://").ok_or("the topic's broker has no listener of this kind")?;
            broker = match found.proxy_through_service_url() {
                true => self.connection(self.entrance.clone(), Some(address.into())).await?,
                false => self.connection(address.into(), None).await?,
            };
            if found.response() == LookupType::Connect {
                return Ok(broker);
            }
            authoritative = found.authoritative;
        }
        Err("the brokers keep referring to each other".into())
    }

    async fn connection(
        &mut self,
        address: String,
        behind: Option<String>,
    ) -> Result<Arc<Connection>, Refusal> {
        let key = (address, behind);
        if let Some(connection) = self.connections.get(&key) {
            return Ok(Arc::clone(connection));
        }
        let connection = self.cluster.connect(&key.0, key.1.as_deref(), &self.sender).await?;
        Ok(Arc::clone(self.connections.entry(key).or_insert(connection)))
    }
}

async fn count_partitions(broker: &Connection, topic: &str) -> Result<u32, Refusal> {
    let ask = |request_id| {
        let request = pb::CommandPartitionedTopicMetadata {
            topic: topic.into(),
            request_id,
            ..Default::default()
        };
        command!(PartitionedMetadata, partition_metadata: request)
    };
    let reply = broker.ask(ask).await?.partition_metadata_response.unwrap_or_default();
    match reply.error {
        Some(_) => Err(Refusal::new(reply.error(), reply.message())),
        None => Ok(reply.partitions()),
    }
}
