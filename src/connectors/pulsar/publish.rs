//! Sends a batch as entries, and matches the receipts to them.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use magnetar_proto::pb::{self, ServerError};
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::cluster::{Cluster, Session};
use super::command;
use super::compression::Compression;
use super::connection::{Connection, Event, Refusal, TIMEOUT};
use super::entry::{self, Record};
use crate::clock::Time;
use crate::flow::{Sent, Verdict};
use crate::units::{KIB, display_size};

/// As in Apache's clients. Consumers acknowledge and are sent an entry as a whole.
const BATCH_BYTES: usize = 128 * KIB;
/// Past this many, as a templated topic can make, the session starts afresh.
const MAX_PRODUCERS: usize = 4096;

pub struct Publication<'a> {
    pub topic: Cow<'a, str>,
    pub record: Record,
    pub deliver_at: Option<Time>,
}

pub struct Publisher {
    pub cluster: Arc<Cluster>,
    compression: Compression,
    link: Mutex<Option<Link>>,
}

struct Link {
    session: Session,
    /// By producer id.
    producers: Vec<Producer>,
    /// The ids of each topic's producers, by partition.
    topics: HashMap<String, std::ops::Range<usize>>,
    /// Keyless messages go to another partition with each batch.
    batches: usize,
}

struct Producer {
    broker: Arc<Connection>,
    name: String,
    sequence: u64,
}

/// The messages of one entry, by their index in the batch.
type Members<'a> = Vec<(usize, &'a Publication<'a>)>;

impl Publisher {
    pub fn new(cluster: Arc<Cluster>, compression: Compression) -> Self {
        Self { cluster, compression, link: Mutex::default() }
    }

    pub async fn publish(&self, batch: &[Result<Publication<'_>, Verdict>], now: Time) -> Sent {
        let mut kept = self.link.lock().await;
        // Whatever has come since the last batch says that the session is over.
        let usable = kept
            .take()
            .filter(|link| link.session.events.is_empty() && link.producers.len() < MAX_PRODUCERS);
        let mut link = match usable {
            Some(link) => link,
            None => match Session::open(&self.cluster).await {
                Ok(session) => Link {
                    session,
                    producers: Vec::new(),
                    topics: HashMap::default(),
                    batches: fastrand::usize(..1 << 16),
                },
                Err(refusal) => return Sent::All(classify(&refusal)),
            },
        };
        let mut verdicts: Vec<_> = batch
            .iter()
            .map(|each| each.as_ref().err().cloned().unwrap_or(Verdict::Unsent))
            .collect();
        let mut unanswered = HashMap::default();
        for (id, members) in link.divide(batch, &mut verdicts).await {
            for members in entries(&members, link.producers[id].broker.max_entry) {
                match link.producers[id].send(id as u64, members, self.compression, now) {
                    Ok(sequence) => _ = unanswered.insert((id as u64, sequence), members.to_vec()),
                    Err(verdict) => {
                        members.iter().for_each(|&(index, _)| verdicts[index] = verdict.clone());
                    }
                }
            }
        }
        match link.collect_receipts(&mut unanswered, &mut verdicts).await {
            Ok(()) => *kept = Some(link),
            Err(verdict) => unanswered
                .values()
                .flatten()
                .for_each(|&(index, _)| verdicts[index] = verdict.clone()),
        }
        Sent::Each(verdicts)
    }
}

impl Link {
    /// Each producer's messages, in order.
    async fn divide<'a>(
        &mut self,
        batch: &'a [Result<Publication<'a>, Verdict>],
        verdicts: &mut [Verdict],
    ) -> BTreeMap<usize, Members<'a>> {
        let (mut shares, mut refused) = (BTreeMap::<_, Members<'a>>::new(), HashMap::default());
        self.batches += 1;
        for (index, publication) in batch.iter().enumerate() {
            let Ok(publication @ Publication { topic, record, .. }) = publication else { continue };
            let topic = &**topic;
            if !self.topics.contains_key(topic)
                && !refused.contains_key(topic)
                && let Err(refusal) = self.open_topic(topic).await
            {
                refused.insert(topic, classify(&refusal));
            }
            if let Some(ids) = self.topics.get(topic) {
                let turn = record.facts.partition_key.as_deref().map_or(self.batches, java_hash);
                shares.entry(ids.start + turn % ids.len()).or_default().push((index, publication));
            } else if let Some(verdict) = refused.get(topic) {
                verdicts[index] = verdict.clone();
            }
        }
        shares
    }

    async fn open_topic(&mut self, topic: &str) -> Result<(), Refusal> {
        let first = self.producers.len();
        for partition in self.session.partitions(topic).await? {
            let broker = self.session.owner(&partition).await?;
            let producer = pb::CommandProducer {
                topic: partition,
                producer_id: self.producers.len() as u64,
                ..Default::default()
            };
            let opened = broker.ask(|request_id| command!(Producer, producer: pb::CommandProducer { request_id, ..producer })).await;
            let name = opened.as_ref().ok().and_then(|reply| reply.producer_success.as_ref());
            // Even a refused producer's id is not used again.
            self.producers.push(Producer {
                broker,
                name: name.map(|reply| reply.producer_name.clone()).unwrap_or_default(),
                sequence: 0,
            });
            opened?;
        }
        self.topics.insert(topic.into(), first..self.producers.len());
        Ok(())
    }

    /// An error is the verdict on all that is still unanswered, and ends the session.
    async fn collect_receipts(
        &mut self,
        unanswered: &mut HashMap<(u64, u64), Members<'_>>,
        verdicts: &mut [Verdict],
    ) -> Result<(), Verdict> {
        while !unanswered.is_empty() {
            match timeout(TIMEOUT, self.session.events.recv()).await {
                Ok(Some(Event::Receipt(entry, outcome))) => {
                    let verdict = match outcome {
                        Ok(()) => Verdict::Delivered,
                        // The broker goes on with later entries, so a retry would be out of order.
                        Err(Refusal { code: Some(ServerError::NotAllowedError), text }) => {
                            Verdict::rejected(text)
                        }
                        Err(refusal) => classify(&refusal),
                    };
                    unanswered
                        .remove(&entry)
                        .iter()
                        .flatten()
                        .for_each(|&(index, _)| verdicts[index] = verdict.clone());
                }
                Ok(Some(Event::Broken(error))) => return Err(Verdict::unavailable(error)),
                Ok(Some(Event::Entry(_))) => {}
                Ok(None) | Err(_) => return Err(Verdict::failed("no receipt in time")),
            }
        }
        Ok(())
    }
}

/// Only neighbours with one key share an entry. So the order of all is kept, and `key_shared` works.
fn entries<'m, 'a>(
    members: &'m [(usize, &'a Publication<'a>)],
    max_entry: usize,
) -> impl Iterator<Item = &'m [(usize, &'a Publication<'a>)]> {
    let mut bytes = 0;
    members.chunk_by(move |(_, last), (_, next)| {
        bytes += last.record.size();
        let joins = last.record.facts.partition_key == next.record.facts.partition_key
            && last.deliver_at.or(next.deliver_at).is_none()
            && bytes + next.record.size() <= BATCH_BYTES.min(max_entry / 2);
        bytes *= usize::from(joins);
        joins
    })
}

impl Producer {
    /// Returns the entry's sequence number.
    fn send(
        &mut self,
        producer_id: u64,
        members: &[(usize, &Publication<'_>)],
        compression: Compression,
        now: Time,
    ) -> Result<u64, Verdict> {
        let records: Vec<_> = members.iter().map(|(_, publication)| &publication.record).collect();
        let (metadata, body) = entry::pack(&records, compression).map_err(Verdict::rejected)?;
        let sequence_id = self.sequence;
        let deliver_at = members.first().and_then(|(_, publication)| publication.deliver_at);
        let metadata = pb::MessageMetadata {
            producer_name: self.name.clone(),
            sequence_id,
            publish_time: now.millis().cast_unsigned(),
            // Rounded up: never early.
            deliver_at_time: deliver_at.map(|time| Time(time.0.saturating_add(999)).millis()),
            ..metadata
        };
        if body.len() + prost::Message::encoded_len(&metadata) > self.broker.max_entry {
            return Err(Verdict::rejected(format!(
                "it is over the broker's limit of {}",
                display_size(self.broker.max_entry)
            )));
        }
        let send = pb::CommandSend {
            producer_id,
            sequence_id,
            num_messages: Some(records.len() as i32),
            ..Default::default()
        };
        self.broker
            .send(send, &metadata, body)
            .map_err(|refusal| Verdict::rejected(refusal.text))?;
        self.sequence += records.len() as u64;
        Ok(sequence_id)
    }
}

/// `String.hashCode`, made positive.
fn java_hash(key: &str) -> usize {
    (key.encode_utf16().fold(0_i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()))
        & i32::MAX) as usize
}

fn classify(Refusal { code, text }: &Refusal) -> Verdict {
    use ServerError::{
        AuthorizationError, IncompatibleSchema, InvalidTopicName, NotAllowedError, TopicNotFound,
        TopicTerminatedError,
    };
    match code {
        Some(InvalidTopicName) => Verdict::rejected(text),
        Some(
            AuthorizationError | IncompatibleSchema | NotAllowedError | TopicNotFound
            | TopicTerminatedError,
        ) => Verdict::failed(text),
        _ => Verdict::unavailable(text),
    }
}
