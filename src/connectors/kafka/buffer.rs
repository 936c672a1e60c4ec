//! What the polling thread and the source share: fetched messages, and how far each partition is safe.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::{Condvar, Mutex};
use rdkafka::consumer::{BaseConsumer, Consumer as _, ConsumerContext};
use rdkafka::message::{BorrowedMessage, Headers as _};
use rdkafka::{Message as _, Offset, TopicPartitionList};
use tokio::sync::Notify;

use super::source::KafkaPlan;
use crate::clock::Time;
use crate::connectors::SourceSetup;
use crate::flow::{Arrival, Limit, Watermark};
use crate::message::{Fact, HeaderValue, Message, Origin, Settled, Ticket};
use crate::script::Fault;
use crate::units::MIB;

pub const MAX_BUFFERED: usize = 2 * MIB;
/// A partition that is taken away waits this long for its deliveries, then as long again once the
/// sinks have been asked to park them. Whatever is not safe by then is repeated by its next owner.
const REVOKE_GRACE: Duration = Duration::from_secs(2);

pub enum News {
    Arrivals(Vec<Arrival>),
    Trouble(String),
}

pub struct Shared {
    pub plan: Arc<KafkaPlan>,
    pub setup: SourceSetup,
    pub state: Mutex<State>,
    /// For the source: there is something to take.
    pub news: Notify,
    /// For the thread: there is room, something has settled, or it is time to close.
    pub progress: Condvar,
}

#[derive(Default)]
pub struct State {
    pub buffer: VecDeque<Arrival>,
    pub buffered_bytes: usize,
    /// Sorted by stream. A partition that comes back is a new stream, so old tickets mean nothing.
    partitions: Vec<Partition>,
    streams: i64,
    /// `Some(None)` says that the trouble is over.
    trouble: Option<Option<String>>,
    pub closing: bool,
}

struct Partition {
    stream: i64,
    topic: String,
    number: i32,
    origin: Arc<Origin>,
    watermark: Watermark,
    stored: Option<u64>,
}

impl State {
    fn partition(&mut self, stream: i64) -> Option<&mut Partition> {
        let index =
            self.partitions.binary_search_by_key(&stream, |partition| partition.stream).ok()?;
        self.partitions.get_mut(index)
    }
}

impl Shared {
    pub fn new(plan: Arc<KafkaPlan>, setup: SourceSetup) -> Self {
        Self { plan, setup, state: Mutex::default(), news: Notify::new(), progress: Condvar::new() }
    }

    /// Returns whether the buffer is now full.
    pub fn add(&self, record: &BorrowedMessage<'_>, now: Time) -> bool {
        let (topic, number, offset) =
            (record.topic(), record.partition(), record.offset().cast_unsigned());
        let mut state = self.state.lock();
        let known = state
            .partitions
            .iter()
            .position(|known| known.number == number && known.topic == topic);
        let index = known.unwrap_or_else(|| {
            state.streams += 1;
            let origin = self.setup.origin(format!("{topic}:{number}:")).counting("offset");
            let origin = origin
                .with("topic", Fact::Text(topic.into()))
                .with("partition", Fact::Number(number.into()));
            let (stream, watermark) = (state.streams, Watermark::default());
            state.partitions.push(Partition {
                stream,
                topic: topic.into(),
                number,
                origin: origin.into(),
                watermark,
                stored: None,
            });
            state.partitions.len() - 1
        });
        let partition = &mut state.partitions[index];
        partition.watermark.track(offset);
        let time = record.timestamp().to_millis().map_or(now, Time::from_millis);
        let message = Message::new(
            record.payload().map(Bytes::copy_from_slice),
            Arc::clone(&partition.origin),
            offset,
            time,
        );
        let arrival = complete(
            Arrival::new(message, Ticket { stream: partition.stream, position: offset }),
            record,
        );
        state.buffered_bytes += arrival.message.weight();
        state.buffer.push_back(arrival);
        state.buffered_bytes >= MAX_BUFFERED
    }

    pub fn take(&self, limit: Limit) -> Option<News> {
        let mut state = self.state.lock();
        if state.buffer.is_empty() {
            return state
                .trouble
                .take()
                .map(|trouble| trouble.map_or(News::Arrivals(Vec::new()), News::Trouble));
        }
        let arrivals = limit.take(&mut state.buffer);
        state.buffered_bytes -=
            arrivals.iter().map(|arrival| arrival.message.weight()).sum::<usize>();
        self.progress.notify_one();
        Some(News::Arrivals(arrivals))
    }

    pub fn settle(&self, outcomes: &[Settled]) {
        let mut state = self.state.lock();
        for Settled { ticket, .. } in outcomes.iter().filter(|outcome| outcome.safe) {
            if let Some(partition) = state.partition(ticket.stream) {
                partition.watermark.settle(ticket.position);
            }
        }
        self.progress.notify_one();
    }

    pub fn close(&self) {
        self.state.lock().closing = true;
        self.progress.notify_one();
    }

    pub fn report(&self, trouble: Option<String>) {
        self.state.lock().trouble = Some(trouble);
        self.news.notify_one();
    }

    /// Tells the client which offsets it may commit.
    pub fn store_offsets(&self, consumer: &BaseConsumer<impl ConsumerContext>) {
        let mut offsets = TopicPartitionList::new();
        for partition in &mut self.state.lock().partitions {
            if let Some(safe) =
                partition.watermark.reached().filter(|&safe| partition.stored != Some(safe))
            {
                partition.stored = Some(safe);
                _ = offsets.add_partition_offset(
                    &partition.topic,
                    partition.number,
                    Offset::Offset(safe.cast_signed() + 1),
                );
            }
        }
        if offsets.count() > 0
            && let Err(error) = consumer.store_offsets(&offsets)
        {
            tracing::debug!(%error, "offsets were not stored");
        }
    }

    pub fn revoke(
        &self,
        consumer: &BaseConsumer<impl ConsumerContext>,
        revoked: &TopicPartitionList,
    ) {
        let is_revoked = |partition: &Partition| {
            revoked.find_partition(&partition.topic, partition.number).is_some()
        };
        let mut state = self.state.lock();
        let streams: Vec<_> = state
            .partitions
            .iter()
            .filter(|each| is_revoked(each))
            .map(|each| each.stream)
            .collect();
        for arrival in std::mem::take(&mut state.buffer) {
            match state
                .partition(arrival.ticket.stream)
                .filter(|partition| streams.contains(&partition.stream))
            {
                Some(partition) => partition.watermark.forget_from(arrival.ticket.position),
                None => state.buffer.push_back(arrival),
            }
        }
        state.buffered_bytes = state.buffer.iter().map(|arrival| arrival.message.weight()).sum();
        let is_busy = |state: &mut State| {
            !state.closing
                && state
                    .partitions
                    .iter()
                    .any(|each| streams.contains(&each.stream) && !each.watermark.is_settled())
        };
        if !consumer.assignment_lost()
            && self.progress.wait_while_for(&mut state, is_busy, REVOKE_GRACE).timed_out()
        {
            self.setup.context.evict();
            self.progress.wait_while_for(&mut state, is_busy, REVOKE_GRACE);
        }
        drop(state);
        self.store_offsets(consumer);
        self.state.lock().partitions.retain(|partition| !streams.contains(&partition.stream));
    }
}

fn complete(mut arrival: Arrival, record: &BorrowedMessage<'_>) -> Arrival {
    let message = &mut arrival.message;
    message.key = record.key().map(Bytes::copy_from_slice);
    let Some(headers) = record.headers() else { return arrival };
    for index in 0..headers.count() {
        // The client panics on a header name that is not UTF-8.
        match catch_unwind(AssertUnwindSafe(|| headers.try_get(index))) {
            Ok(Some(header)) => message
                .headers
                .push(header.key, header.value.map_or(HeaderValue::Absent, Into::into)),
            _ => {
                arrival.fault =
                    Some(Fault::new("malformed", "a header's name is not UTF-8").into());
            }
        }
    }
    arrival
}
