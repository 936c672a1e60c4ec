//! Drives one [`Source`]: reads while there is room and budget, backs off after errors, and goes on
//! acknowledging while it is paused or pushed back.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::trace;
use super::{
    Arrival, Batch, Context, Demand, Limit, Next, Outlet, Phase, Reach, Source, SourceError,
};
use crate::clock::Time;
use crate::formats::{Encoding, too_large};
use crate::message::{Envelope, Intake, Message};
use crate::script::Fault;
use crate::secret;

const MAX_BATCH: usize = 2048;
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// How long a replaced source's messages may wait at their sinks before they are parked.
const EVICT_AFTER: Duration = Duration::from_millis(500);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

/// Where a pump's messages go.
#[derive(Clone)]
pub struct Feed {
    pub next: Next,
    pub outlet: Outlet,
    pub max_size: usize,
    /// What payloads are converted from, where the source has not done that.
    pub encoding: Option<Encoding>,
}

impl Feed {
    fn inspect(&self, message: &mut Message) -> Result<(), Fault> {
        if message.bytes().len() > self.max_size {
            return Err(too_large("the message", self.max_size));
        }
        if let Some((encoding, payload)) = self.encoding.zip(message.payload()) {
            let text = encoding.decode(payload);
            message.set_payload(
                text.ok_or_else(|| {
                    Fault::new("malformed", "the payload is not in the source's `encoding`")
                })?,
                message.format,
            );
        }
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum SourceState {
    Reading,
    PushedBack {
        since: Time,
    },
    Down {
        since: Time,
        error: String,
    },
    /// All that it had was read and is safe, or it was told to stop.
    Ended,
    Failed {
        error: String,
    },
}

impl SourceState {
    pub fn is_over(&self) -> bool {
        matches!(self, Self::Ended | Self::Failed { .. })
    }
}

/// Dropping this retires the source: it stops reading, and closes once its messages are safe.
pub struct Pump {
    feed: watch::Sender<Feed>,
    pub state: watch::Receiver<SourceState>,
    _retire: tokio_util::sync::DropGuard,
}

impl Pump {
    /// Reads nothing until the `predecessor` of the same name is over, so the two never overlap.
    pub fn spawn(
        mut source: Box<dyn Source>,
        feed: Feed,
        predecessor: Option<watch::Receiver<SourceState>>,
    ) -> Self {
        let context = Arc::clone(&feed.outlet.context);
        let (feed, feeds) = watch::channel(feed);
        let (report, state) = watch::channel(SourceState::Reading);
        let retired = CancellationToken::new();
        source.start();
        let custody = source.custody();
        let task = Task {
            source,
            context: Arc::clone(&context),
            feeds,
            report,
            retired: retired.clone(),
            intake: Intake::new(custody),
            backoff: None,
        };
        context.spawn_intake(async move {
            if let Some(mut predecessor) = predecessor {
                _ = predecessor.wait_for(SourceState::is_over).await;
            }
            task.run().await;
        });
        Self { feed, state, _retire: retired.drop_guard() }
    }

    pub fn direct(&self, feed: Feed) {
        self.feed.send_replace(feed);
    }
}

struct Task {
    source: Box<dyn Source>,
    context: Arc<Context>,
    feeds: watch::Receiver<Feed>,
    report: watch::Sender<SourceState>,
    retired: CancellationToken,
    intake: Intake,
    /// The last wait after an error, and when it ends.
    backoff: Option<(Duration, Time)>,
}

impl Task {
    async fn run(mut self) {
        let outcome = self.read_until_told().await;
        let leftovers = self.source.leftovers();
        self.forward(leftovers);
        self.drain().await;
        _ = tokio::time::timeout(CLOSE_TIMEOUT, self.source.close()).await;
        self.report.send_replace(match outcome {
            Ok(()) => SourceState::Ended,
            Err(error) => {
                tracing::error!(source = %self.feeds.borrow().outlet.station.path, error, "source failed");
                SourceState::Failed { error }
            }
        });
    }

    async fn read_until_told(&mut self) -> Result<(), String> {
        let mut signals = self.context.signals.subscribe();
        let path = Arc::clone(&self.feeds.borrow().outlet.station.path);
        let mut was_paused = None;
        loop {
            let (phase, paused) = {
                let signals = signals.borrow_and_update();
                (signals.phase, signals.is_paused(&path))
            };
            if phase != Phase::Running || self.retired.is_cancelled() {
                return Ok(());
            }
            if was_paused.replace(paused) != Some(paused) {
                self.source.set_paused(paused).await;
            }
            let next = Arc::clone(&self.feeds.borrow_and_update().next);
            let reader = Reader {
                context: &self.context,
                report: &self.report,
                budget: self.intake.budget_left(),
                not_before: self.backoff.map(|(_, until)| until),
            };
            tokio::select! {
                biased;
                settled = self.intake.settled() => self.source.settle(&settled).await,
                () = self.retired.cancelled() => {}
                _ = signals.changed() => {}
                _ = self.feeds.changed() => {}
                read = reader.read(&mut *self.source, &next), if !paused => match read {
                    Ok(Some(arrivals)) => {
                        self.recover(&path);
                        self.forward(arrivals);
                        tokio::task::consume_budget().await;
                    }
                    Ok(None) => return Ok(()),
                    Err(SourceError::Unavailable(error)) => self.back_off(&path, &error),
                    Err(SourceError::Fatal(error)) => return Err(error),
                },
            }
        }
    }

    async fn drain(&mut self) {
        let settle_all = async {
            while !self.intake.is_idle() {
                let settled = self.intake.settled().await;
                self.source.settle(&settled).await;
            }
        };
        let evict_once_retired = async {
            self.retired.cancelled().await;
            loop {
                tokio::time::sleep(EVICT_AFTER).await;
                self.context.evict();
            }
        };
        tokio::select! {
            biased;
            () = settle_all => {}
            () = evict_once_retired => {}
        }
    }

    fn forward(&mut self, arrivals: Vec<Arrival>) {
        let feed = self.feeds.borrow().clone();
        feed.outlet.count_passed(arrivals.len());
        let admit = |Arrival { mut message, ticket, fault }| {
            let fault = fault.or_else(|| feed.inspect(&mut message).err().map(Box::new));
            trace::received(&feed.outlet.station, &mut message);
            feed.outlet.show_passed([&message]);
            let envelope = Envelope { ack: self.intake.issue(ticket, message.weight()), message };
            match fault {
                Some(fault) => feed.outlet.bury(envelope, &fault),
                None => return Some(envelope),
            }
            None
        };
        let batch: Batch = arrivals.into_iter().filter_map(admit).collect();
        if !batch.is_empty() {
            feed.next.push(batch);
        }
    }

    fn recover(&mut self, path: &str) {
        if self.backoff.take().is_some() {
            tracing::info!(source = path, "source is back");
            self.report.send_replace(SourceState::Reading);
        }
    }

    fn back_off(&mut self, path: &str, error: &str) {
        let (now, error) = (self.context.clock.now(), secret::mask(error).into_owned());
        let wait = self.backoff.map_or(FIRST_BACKOFF, |(last, _)| MAX_BACKOFF.min(last * 2));
        self.backoff = Some((wait, now + wait));
        self.report.send_modify(|state| {
            let earlier = if let SourceState::Down { since, error } = state {
                Some((*since, &*error))
            } else {
                None
            };
            if earlier.is_none_or(|(_, known)| *known != error) {
                tracing::warn!(source = path, error, "source is unavailable");
            }
            *state = SourceState::Down { since: earlier.map_or(now, |(since, _)| since), error };
        });
    }
}

struct Reader<'a> {
    context: &'a Context,
    report: &'a watch::Sender<SourceState>,
    budget: usize,
    not_before: Option<Time>,
}

impl Reader<'_> {
    async fn read(
        self,
        source: &mut dyn Source,
        next: &Next,
    ) -> Result<Option<Vec<Arrival>>, SourceError> {
        let clock = self.context.clock;
        self.transition(|state| {
            (*state == SourceState::Reading).then(|| SourceState::PushedBack { since: clock.now() })
        });
        if self.budget == 0 {
            std::future::pending::<()>().await;
        }
        clock.reach(self.not_before.or(Some(Time(0)))).await;
        let count = next.room(Demand { reach: Reach::Ahead, custody: source.custody() }).await;
        self.transition(|state| {
            matches!(state, SourceState::PushedBack { .. }).then_some(SourceState::Reading)
        });
        source.next(Limit { count: count.min(MAX_BATCH), bytes: self.budget }).await
    }

    /// Nobody waits for these changes, so they wake nobody.
    fn transition(&self, change: impl FnOnce(&SourceState) -> Option<SourceState>) {
        self.report.send_if_modified(|state| {
            if let Some(changed) = change(state) {
                *state = changed;
            }
            false
        });
    }
}
