//! A consumer for each partition, for as long as one session lasts.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use magnetar_proto::pb::command_subscribe::{InitialPosition, SubType};
use magnetar_proto::pb::{self, MessageIdData, MessageMetadata};

use super::cluster::{Cluster, Session};
use super::command;
use super::connection::{Connection, Delivery, Event, Refusal};
use super::entry::{self, Record};
use crate::clock::Time;
use crate::connectors::SourceSetup;
use crate::flow::{Arrival, Limit};
use crate::formats::too_large;
use crate::message::{Fact, Message, Origin, Settled, Ticket};
use crate::script::Fault;
use crate::units::MIB;

/// What the messages that have been asked for should come to at most.
const PREFETCH_BYTES: usize = 8 * MIB;
/// Chunked messages being put together. Past this the oldest is left for the next session.
const MAX_UNFINISHED: usize = 16;
/// What an unreadable entry is taken to have used of the permits.
const USUAL_MAX_BATCH: i64 = 1000;

pub struct Terms {
    pub cluster: Arc<Cluster>,
    pub topics: BTreeSet<String>,
    pub name: String,
    pub kind: SubType,
    pub start: InitialPosition,
    pub prefetch: usize,
}

pub struct Subscription {
    terms: Arc<Terms>,
    setup: SourceSetup,
    session: Session,
    /// Tickets carry it, since they mean nothing to another session.
    number: i64,
    /// By consumer id.
    consumers: Vec<Consumer>,
    /// The entries that have been read and are not yet safe, by their messages' ticket.
    open: BTreeMap<u64, Open>,
    entries_read: u64,
    unfinished: VecDeque<Chunks>,
    /// Of recent messages. It starts high, so that the first request is a small one.
    usual_size: usize,
}

struct Consumer {
    broker: Arc<Connection>,
    topic: String,
    partition: Option<i64>,
    /// Asked for and not yet read. The broker sends whole batches, so it can go below zero.
    permits: i64,
}

struct Open {
    consumer: usize,
    /// More than one for a chunked message.
    ids: Vec<MessageIdData>,
    unsafe_messages: usize,
}

#[derive(Default)]
struct Chunks {
    /// Each partition numbers its own messages.
    message: (usize, String),
    ids: Vec<MessageIdData>,
    count: i32,
    body: Vec<u8>,
}

impl Subscription {
    pub async fn open(terms: Arc<Terms>, setup: SourceSetup, number: i64) -> Result<Self, Refusal> {
        let (mut session, mut consumers) = (Session::open(&terms.cluster).await?, Vec::new());
        let consumer_name = format!("humpyard {} {:08x}", setup.station.path, fastrand::u32(..));
        for topic in &terms.topics {
            for (index, name) in (0..).zip(session.partitions(topic).await?) {
                let (broker, partition) =
                    (session.owner(&name).await?, (name != *topic).then_some(index));
                let subscribe = pb::CommandSubscribe {
                    topic: name,
                    subscription: terms.name.clone(),
                    sub_type: terms.kind.into(),
                    consumer_id: consumers.len() as u64,
                    consumer_name: Some(consumer_name.clone()),
                    initial_position: Some(terms.start.into()),
                    ..Default::default()
                };
                broker.ask(|request_id| command!(Subscribe, subscribe: pb::CommandSubscribe { request_id, ..subscribe })).await?;
                let topic = topic.trim_start_matches("persistent://").to_owned();
                consumers.push(Consumer { broker, topic, partition, permits: 0 });
            }
        }
        let (open, entries_read, unfinished) = Default::default();
        Ok(Self {
            terms,
            setup,
            session,
            number,
            consumers,
            open,
            entries_read,
            unfinished,
            usual_size: MIB,
        })
    }

    /// Whole entries, so that a stop never leaves one half done. Cancel safe.
    pub async fn next(&mut self, limit: Limit) -> Result<Vec<Arrival>, String> {
        let (mut arrivals, mut bytes) = (Vec::new(), 0);
        while arrivals.len() < limit.count && bytes < limit.bytes {
            self.ask_for_more();
            let event = match self.session.events.try_recv().ok() {
                None if arrivals.is_empty() => self.session.events.recv().await,
                event => event,
            };
            match event {
                Some(Event::Entry(entry)) => {
                    let before = arrivals.len();
                    self.read(*entry, &mut arrivals);
                    bytes +=
                        arrivals[before..].iter().map(|each| each.message.weight()).sum::<usize>();
                }
                Some(Event::Broken(error)) => return Err(error),
                Some(Event::Receipt(..)) | None => break,
            }
        }
        Ok(arrivals)
    }

    fn ask_for_more(&mut self) {
        let all = self.terms.prefetch.min(PREFETCH_BYTES / self.usual_size.max(1));
        let share = (all / self.consumers.len()).max(1) as i64;
        for (consumer_id, consumer) in
            (0..).zip(&mut self.consumers).filter(|(_, each)| each.permits <= share / 2)
        {
            let message_permits = (share - std::mem::replace(&mut consumer.permits, share)) as u32;
            consumer
                .broker
                .tell(&command!(Flow, flow: pb::CommandFlow { consumer_id, message_permits }));
        }
    }

    fn read(&mut self, entry: Delivery, into: &mut Vec<Arrival>) {
        let Delivery { command: delivery, metadata, body, .. } = entry;
        let (is_readable, metadata) = (metadata.is_some(), &metadata.unwrap_or_default());
        let index = delivery.consumer_id as usize;
        let Some(consumer) = self.consumers.get_mut(index) else { return };
        // A bit for each message of a batch that no consumer has acknowledged yet.
        let bits = &delivery.ack_set;
        let is_due = |at: usize| {
            bits.is_empty() || bits.get(at / 64).is_some_and(|word| word >> (at % 64) & 1 == 1)
        };
        let sent = match bits.is_empty() {
            true => i64::from(metadata.num_messages_in_batch()),
            false => bits.iter().map(|word| i64::from(word.count_ones())).sum(),
        };
        consumer.permits -= if is_readable { sent } else { USUAL_MAX_BATCH };
        let size = body.len().max(metadata.uncompressed_size() as usize) / sent.max(1) as usize;
        self.usual_size = size.max(self.usual_size / 2);

        let id = delivery.message_id;
        let origin = Arc::new(self.origin(index, &id, metadata.num_messages_in_batch.is_some()));
        let id =
            MessageIdData { ledger_id: id.ledger_id, entry_id: id.entry_id, ..Default::default() };
        let Some((ids, body)) = self.assemble(index, id, metadata, body) else { return };
        let max_size = self.setup.reading.max_size.0;
        let records = match metadata.total_chunk_msg_size {
            _ if !is_readable => Err(Fault::new(
                "malformed",
                "the entry is damaged, or its key or a property is not UTF-8",
            )),
            Some(size) if size as usize > max_size => Err(too_large("the message", max_size)),
            _ => entry::unpack(metadata, &body).map_err(|error| Fault::new("malformed", error)),
        };
        let (records, fault) = match records {
            Ok(records) => (records, None),
            Err(fault) => (vec![entry::whole(metadata, body)], Some(Box::new(fault))),
        };
        self.entries_read += 1;
        let (before, ticket) =
            (into.len(), Ticket { stream: self.number, position: self.entries_read });
        let time = Time::from_millis(metadata.publish_time.cast_signed());
        for (at, record) in
            records.into_iter().enumerate().filter(|(at, _)| fault.is_some() || is_due(*at))
        {
            let message = message(record, Arc::clone(&origin), at as u64, time);
            into.push(Arrival { message, ticket, fault: fault.clone() });
        }
        match into.len() - before {
            0 => self.acknowledge(index, ids),
            unsafe_messages => {
                _ = self
                    .open
                    .insert(ticket.position, Open { consumer: index, ids, unsafe_messages });
            }
        }
    }

    fn origin(&self, consumer: usize, id: &MessageIdData, is_batch: bool) -> Origin {
        let (Consumer { topic, partition, .. }, MessageIdData { ledger_id, entry_id, .. }) =
            (&self.consumers[consumer], id);
        let identity = format!("{topic}:{ledger_id}:{entry_id}{}", if is_batch { ":" } else { "" });
        let mut origin = self.setup.origin(identity).with("topic", Fact::Text(topic.into()));
        origin
            .facts
            .extend(partition.map(|partition| ("partition".into(), Fact::Number(partition))));
        if is_batch { origin.counting("batch_index") } else { origin }
    }

    /// The entry itself or, if it is a message's last chunk, all of that message.
    fn assemble(
        &mut self,
        consumer: usize,
        id: MessageIdData,
        metadata: &MessageMetadata,
        body: Bytes,
    ) -> Option<(Vec<MessageIdData>, Bytes)> {
        if metadata.num_chunks_from_msg() <= 1 {
            return Some((vec![id], body));
        }
        let message = (consumer, metadata.uuid().to_owned());
        let known = self.unfinished.iter().position(|chunks| chunks.message == message);
        let mut chunks = known.and_then(|at| self.unfinished.remove(at)).unwrap_or_default();
        chunks.message = message;
        chunks.ids.push(id);
        // A producer that has reconnected sends some chunks again.
        if metadata.chunk_id() == chunks.count {
            chunks.count += 1;
            if chunks.body.len() < self.setup.reading.max_size.0 {
                chunks.body.extend_from_slice(&body);
            }
        }
        if chunks.count == metadata.num_chunks_from_msg() {
            return Some((chunks.ids, chunks.body.into()));
        }
        self.unfinished.push_front(chunks);
        self.unfinished.truncate(MAX_UNFINISHED);
        None
    }

    pub fn settle(&mut self, outcomes: &[Settled]) {
        let mut done = BTreeMap::<_, Vec<_>>::new();
        for outcome in outcomes.iter().filter(|each| each.safe && each.ticket.stream == self.number)
        {
            let Some(open) = self.open.get_mut(&outcome.ticket.position) else { continue };
            open.unsafe_messages -= 1;
            if open.unsafe_messages == 0 {
                done.entry(open.consumer).or_default().append(&mut open.ids);
                self.open.remove(&outcome.ticket.position);
            }
        }
        done.into_iter().for_each(|(consumer, ids)| self.acknowledge(consumer, ids));
    }

    fn acknowledge(&self, consumer: usize, message_id: Vec<MessageIdData>) {
        let ack = pb::CommandAck { consumer_id: consumer as u64, message_id, ..Default::default() };
        self.consumers[consumer].broker.tell(&command!(Ack, ack: ack));
    }

    pub fn is_settled(&self) -> bool {
        self.open.is_empty()
    }

    /// The broker answers after it has taken in the acknowledgements.
    pub async fn close(self) {
        let close = (0..).zip(&self.consumers).map(|(consumer_id, consumer)| {
            consumer.broker.ask(move |request_id| {
                command!(CloseConsumer, close_consumer: pb::CommandCloseConsumer { consumer_id, request_id, ..Default::default() })
            })
        });
        join_all(close.collect::<Vec<_>>()).await;
    }
}

fn message(record: Record, origin: Arc<Origin>, position: u64, time: Time) -> Message {
    let (key, Record { facts, payload }) = (record.key(), record);
    let mut message =
        Message::new((!facts.null_value()).then_some(payload), origin, position, time);
    message.key = key;
    facts
        .properties
        .into_iter()
        .for_each(|property| message.headers.push(&property.key, property.value));
    message
}
