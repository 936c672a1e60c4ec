//! The thread that polls Kafka. It never stops polling, which would cost the group membership: when
//! its buffer stays full, it pauses its partitions instead.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::consumer::Consumer as _;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use tokio::sync::oneshot;

use super::buffer::{MAX_BUFFERED, Shared, State};
use super::member::{Consumer, Member};

const POLL: Duration = Duration::from_millis(100);
const MAX_POLLED: usize = 1024;
/// Pausing throws away what the client has fetched, so a short stall is sat out.
const PAUSE_AFTER: Duration = Duration::from_millis(500);
const HEALTH_CHECK: Duration = Duration::from_secs(2);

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
        let member = Member::new(shared);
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
                    let is_full = self.shared.add(&record, now);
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
