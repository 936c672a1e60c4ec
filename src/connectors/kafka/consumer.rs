//! The thread that polls Kafka. It never stops polling, which would cost the group membership: when
//! its buffer stays full, it pauses its partitions instead.

use std::collections::BTreeSet;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::{Condvar, Mutex};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer as _, ConsumerContext, Rebalance};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::{BorrowedMessage, Headers as _};
use rdkafka::{ClientContext, Message as _, Offset, TopicPartitionList};
use tokio::sync::{Notify, oneshot};

use super::client::Complaints;
use super::source::{KafkaPlan, Start};
use crate::clock::Time;
use crate::connectors::SourceSetup;
use crate::flow::{Arrival, Limit, Watermark};
use crate::message::{Fact, HeaderValue, Message, Origin, Settled, Ticket};
use crate::script::Fault;
use crate::units::MIB;

const POLL: Duration = Duration::from_millis(100);
const MAX_POLLED: usize = 1024;
const MAX_BUFFERED: usize = 2 * MIB;
/// Pausing throws away what the client has fetched, so a short stall is sat out.
const PAUSE_AFTER: Duration = Duration::from_millis(500);
/// A partition that is taken away waits this long for its deliveries, then as long again once the
/// sinks have been asked to park them. Whatever is not safe by then is repeated by its next owner.
const REVOKE_GRACE: Duration = Duration::from_secs(2);
const PIN_TIMEOUT: Duration = Duration::from_secs(10);
const HEALTH_CHECK: Duration = Duration::from_secs(2);

type Consumer = BaseConsumer<Member>;

pub enum News {
    Arrivals(Vec<Arrival>),
    Trouble(String),
}

pub struct Shared {
    plan: Arc<KafkaPlan>,
    setup: SourceSetup,
    state: Mutex<State>,
    /// For the source: there is something to take.
    pub news: Notify,
    /// For the thread: there is room, something has settled, or it is time to close.
    progress: Condvar,
}

#[derive(Default)]
struct State {
    buffer: VecDeque<Arrival>,
    buffered_bytes: usize,
    /// Sorted by stream. A partition that comes back is a new stream, so old tickets mean nothing.
    partitions: Vec<Partition>,
    streams: i64,
    /// `Some(None)` says that the trouble is over.
    trouble: Option<Option<String>>,
    closing: bool,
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

    fn report(&self, trouble: Option<String>) {
        self.state.lock().trouble = Some(trouble);
        self.news.notify_one();
    }

    /// Tells the client which offsets it may commit.
    fn store_offsets(&self, consumer: &Consumer) {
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

    fn revoke(&self, consumer: &Consumer, revoked: &TopicPartitionList) {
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

struct Member {
    shared: Arc<Shared>,
    complaints: Complaints,
}

impl ClientContext for Member {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.complaints.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.complaints.error(error, reason);
    }
}

impl ConsumerContext for Member {
    fn pre_rebalance(&self, consumer: &Consumer, rebalance: &Rebalance<'_>) {
        let source = &*self.shared.setup.station.path;
        match rebalance {
            Rebalance::Assign(assigned) => {
                tracing::info!(source, partitions = assigned.count(), "rebalance: assigned");
                if self.shared.plan.start == Start::Latest
                    && let Err(error) = pin_start(consumer, assigned)
                {
                    tracing::warn!(source, %error, "cannot commit the offsets to start at");
                }
            }
            Rebalance::Revoke(revoked) => {
                if !self.shared.state.lock().closing {
                    tracing::info!(source, partitions = revoked.count(), "rebalance: revoked");
                }
                self.shared.revoke(consumer, revoked);
                // A pause would otherwise still be in force if they came back.
                _ = consumer.resume(revoked);
            }
            Rebalance::Error(error) => self.shared.report(Some(error.to_string())),
        }
    }
}

/// Commits the end of every partition of a topic that the group has never read. Whatever has no offset
/// after that is a partition that was added, and is read from its start.
fn pin_start(consumer: &Consumer, assigned: &TopicPartitionList) -> KafkaResult<()> {
    let mut ends = TopicPartitionList::new();
    for topic in BTreeSet::from_iter(assigned.elements().iter().map(|each| each.topic().to_owned()))
    {
        let (metadata, mut all) =
            (consumer.fetch_metadata(Some(&topic), PIN_TIMEOUT)?, TopicPartitionList::new());
        for partition in metadata.topics().iter().flat_map(|topic| topic.partitions()) {
            all.add_partition(&topic, partition.id());
        }
        let committed = consumer.committed_offsets(all, PIN_TIMEOUT)?;
        if committed.elements().iter().any(|each| each.offset() != Offset::Invalid) {
            continue;
        }
        for number in committed.elements().iter().map(|each| each.partition()) {
            let end = Offset::Offset(consumer.fetch_watermarks(&topic, number, PIN_TIMEOUT)?.1);
            ends.add_partition_offset(&topic, number, end)?;
            // So that this member starts there even if the commit fails.
            assigned
                .find_partition(&topic, number)
                .map_or(Ok(()), |mut own| own.set_offset(end))?;
        }
    }
    if ends.count() == 0 { Ok(()) } else { consumer.commit(&ends, CommitMode::Sync) }
}

pub fn spawn(shared: Arc<Shared>) -> oneshot::Receiver<()> {
    let (left_group, done) = oneshot::channel();
    std::thread::spawn(move || {
        // Only a fatal error ends a client early, and the cure for that is a new one.
        while let Err(error) = Poller::connect(&shared).and_then(Poller::run) {
            shared.report(Some(error.to_string()));
            let mut state = shared.state.lock();
            if !shared
                .progress
                .wait_while_for(&mut state, |state| !state.closing, HEALTH_CHECK)
                .timed_out()
            {
                break;
            }
        }
        _ = left_group.send(());
    });
    done
}

struct Poller<'a> {
    shared: &'a Shared,
    consumer: Arc<Consumer>,
    paused: bool,
    /// When to ask the cluster again whether all is well.
    health_check: Option<Instant>,
}

impl<'a> Poller<'a> {
    fn connect(shared: &'a Arc<Shared>) -> KafkaResult<Self> {
        let member = Member { shared: Arc::clone(shared), complaints: Complaints::default() };
        let consumer: Consumer = shared.plan.config.create_with_context(member)?;
        consumer.subscribe(&shared.plan.topics.iter().map(String::as_str).collect::<Vec<_>>())?;
        Ok(Self { shared, consumer: Arc::new(consumer), paused: false, health_check: None })
    }

    fn run(mut self) -> KafkaResult<()> {
        let (consumer, setup) = (Arc::clone(&self.consumer), &self.shared.setup);
        std::thread::scope(|scope| {
            let ((_polling, stop), counters) =
                (std::sync::mpsc::channel(), setup.context.counters(&setup.station));
            scope.spawn(move || super::lag::follow(&consumer, &counters, &stop));
            self.poll_until_closed()
        })
    }

    fn poll_until_closed(&mut self) -> KafkaResult<()> {
        while !self.shared.state.lock().closing {
            self.regulate()?;
            self.poll();
            self.shared.store_offsets(&self.consumer);
            if self.health_check.is_some_and(|due| due <= Instant::now()) {
                self.check_health();
            }
            if let Some((code, _)) = self.consumer.client().fatal_error() {
                return Err(KafkaError::Global(code));
            }
        }
        // Dropping the consumer commits these and leaves the group.
        self.shared.store_offsets(&self.consumer);
        Ok(())
    }

    fn regulate(&mut self) -> KafkaResult<()> {
        let mut state = self.shared.state.lock();
        let over_half =
            |state: &mut State| state.buffered_bytes > MAX_BUFFERED / 2 && !state.closing;
        let hold_back = if self.paused || state.buffered_bytes >= MAX_BUFFERED {
            let patience = if self.paused { POLL } else { PAUSE_AFTER };
            self.shared.progress.wait_while_for(&mut state, over_half, patience).timed_out()
        } else {
            false
        };
        drop(state);
        // Paused again each time, in case a rebalance has brought more partitions.
        if hold_back {
            self.consumer.pause(&self.consumer.assignment()?)?;
        } else if self.paused {
            self.consumer.resume(&self.consumer.assignment()?)?;
        }
        self.paused = hold_back;
        Ok(())
    }

    fn poll(&mut self) {
        let now = self.shared.setup.context.clock.now();
        let mut wait = if self.paused { Duration::ZERO } else { POLL };
        for polled in 0..MAX_POLLED {
            match self.consumer.poll(std::mem::take(&mut wait)) {
                Some(Ok(record)) => {
                    let is_full = self.buffer(&record, now);
                    if polled == 0 {
                        self.shared.news.notify_one();
                    }
                    if is_full {
                        break;
                    }
                }
                Some(Err(error)) => {
                    use RDKafkaErrorCode::{AllBrokersDown, BrokerTransportFailure};
                    // One lost connection is routine. The health check decides about those.
                    if !matches!(
                        error.rdkafka_error_code(),
                        Some(BrokerTransportFailure | AllBrokersDown)
                    ) {
                        self.shared.report(Some(
                            self.consumer
                                .context()
                                .complaints
                                .latest()
                                .unwrap_or(error.to_string()),
                        ));
                    }
                    self.health_check.get_or_insert(Instant::now() + POLL);
                }
                None => break,
            }
        }
        self.shared.news.notify_one();
    }

    /// Returns whether the buffer is now full.
    fn buffer(&self, record: &BorrowedMessage<'_>, now: Time) -> bool {
        let (topic, number, offset) =
            (record.topic(), record.partition(), record.offset().cast_unsigned());
        let mut state = self.shared.state.lock();
        let known = state
            .partitions
            .iter()
            .position(|known| known.number == number && known.topic == topic);
        let index = known.unwrap_or_else(|| {
            state.streams += 1;
            let origin = self.shared.setup.origin(format!("{topic}:{number}:")).counting("offset");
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

    fn check_health(&mut self) {
        let complaints = &self.consumer.context().complaints;
        let named = self
            .shared
            .plan
            .topics
            .iter()
            .map(|topic| Some(topic.as_str()).filter(|topic| !topic.starts_with('^')));
        let problem = named.into_iter().find_map(|topic| {
            match self.consumer.fetch_metadata(topic, HEALTH_CHECK) {
                Ok(metadata) => {
                    let error = RDKafkaErrorCode::from(
                        metadata.topics().first().filter(|_| topic.is_some())?.error()?,
                    );
                    Some(format!("the topic {}: {error}", topic?))
                }
                Err(error) => Some(complaints.latest().unwrap_or(error.to_string())),
            }
        });
        self.health_check = problem.is_some().then(|| Instant::now() + HEALTH_CHECK);
        if problem.is_none() {
            complaints.clear();
        }
        self.shared.report(problem);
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
