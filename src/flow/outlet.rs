//! The ways out of a station other than onward: delivered, discarded or dead.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Batch, Context, Counters, Exit, Next, Phase, jobs, trace};
use crate::message::json::Scanner;
use crate::message::{Custody, Death, Envelope, Message, Station};
use crate::script::{Fault, Stop};
use crate::secret;
use crate::store::{Entry, Kind, Op, QueueId};

/// A message that has died this often is going round in circles, and is kept in the store.
const MAX_HOPS: u32 = 8;
const MAX_REASON_LENGTH: usize = 120;
const MAX_ERROR_LENGTH: usize = 1000;

#[derive(Clone)]
pub struct Outlet {
    pub station: Station,
    pub context: Arc<Context>,
    pub counters: Arc<Counters>,
    dead_letter: Option<Next>,
}

impl Outlet {
    /// Without a `dead_letter` sink, the store keeps the dead.
    pub fn new(context: &Arc<Context>, station: Station, dead_letter: Option<Next>) -> Self {
        Self {
            counters: context.counters(&station),
            station,
            context: Arc::clone(context),
            dead_letter,
        }
    }

    pub fn passed(&self, batch: &[Envelope]) {
        self.count_passed(batch.len());
        self.show_passed(batch.iter().map(|envelope| &envelope.message));
    }

    /// With [`Self::show_passed`], for a loop that counts once, at its end.
    pub(super) fn count_passed(&self, count: usize) {
        self.counters.passed.fetch_add(count as u64, Relaxed);
    }

    pub(super) fn show_passed<'a>(&self, messages: impl IntoIterator<Item = &'a Message>) {
        self.counters.show(&self.station, Exit::Passed, messages);
    }

    pub fn deliver(&self, envelope: Envelope) {
        self.passed(std::slice::from_ref(&envelope));
        self.conclude_delivered(envelope);
    }

    /// For a message that has been counted.
    pub(super) fn conclude_delivered(&self, envelope: Envelope) {
        self.conclude(envelope, jobs::Ending::Delivered, "");
    }

    pub fn discard(&self, envelope: Envelope, reason: &str) {
        let reason = &reason[..reason.floor_char_boundary(MAX_REASON_LENGTH)];
        self.counters.count_discard(reason);
        self.report(Exit::Discarded(reason), &envelope.message);
        self.conclude(envelope, jobs::Ending::Discarded, reason);
    }

    fn report(&self, exit: Exit<'_>, message: &Message) {
        self.counters.show(&self.station, exit, [message]);
        trace::ended(&self.station, exit, message);
    }

    fn conclude(&self, Envelope { message, ack }: Envelope, ending: jobs::Ending, reason: &str) {
        match message.meta.share() {
            Some(share) => {
                jobs::report(&self.context, jobs::Outcome::new(share, ending, reason, ""), ack);
            }
            None => ack.safe(),
        }
    }

    /// Pairs each message with what `inspect` makes of it. Those that it stops at leave here.
    pub fn sift<T>(
        &self,
        batch: Batch,
        mut inspect: impl FnMut(&Message, &mut Scanner) -> Result<T, Stop>,
    ) -> Vec<(T, Envelope)> {
        let (mut scanner, mut sifted) = (Scanner::default(), Vec::with_capacity(batch.len()));
        for envelope in batch {
            match inspect(&envelope.message, &mut scanner) {
                Ok(found) => sifted.push((found, envelope)),
                Err(stop) => self.stop(envelope, stop),
            }
        }
        sifted
    }

    /// For a script that ended early at a station that does not retry.
    pub fn stop(&self, envelope: Envelope, stop: Stop) {
        match stop {
            Stop::Discard(reason) => self.discard(envelope, &reason),
            other => self.bury(envelope, &other.into_fault()),
        }
    }

    /// Makes a dead letter. One that already is one has failed at the dead-letter sink itself.
    pub fn bury(&self, mut envelope: Envelope, fault: &Fault) {
        let message = &mut envelope.message;
        message.detach();
        self.log(message, fault);
        if message.meta.death.is_some() {
            return self.keep(envelope);
        }
        self.counters.dead.fetch_add(1, Relaxed);
        let death = Death {
            station: self.station.clone(),
            reason: one_line(&fault.reason, MAX_REASON_LENGTH).into(),
            error: one_line(&fault.error, MAX_ERROR_LENGTH),
            attempts: message.meta.attempts.max(1),
            time: self.context.clock.now(),
        };
        envelope.ack.mark_dead();
        if let Some(share) = message.meta.take_share() {
            let outcome =
                jobs::Outcome::new(share, jobs::Ending::Dead, &death.reason, &death.error);
            jobs::report(&self.context, outcome, envelope.ack.fork());
        }
        for (stage, key) in message.meta.rare.iter_mut().flat_map(|rare| rare.claims.drain(..)) {
            self.context.store.transact(
                move |tables| tables.edit(&QueueId::state(&stage), |marks| marks.take(&key)),
                drop,
            );
        }
        let hops = mark(message, death);
        self.report(Exit::Dead, message);
        match &self.dead_letter {
            Some(sink) if hops <= MAX_HOPS => sink.push(vec![envelope]),
            _ => self.keep(envelope),
        }
    }

    fn keep(&self, Envelope { message, ack }: Envelope) {
        let store = self.context.store.clone();
        let rank = store.rank(self.context.clock.now().0);
        let entry = Entry { rank, value: message.encode(), unique: None };
        let put = vec![Op::Put(QueueId::new(Kind::Dead, self.station.pipeline()), vec![entry])];
        let must_wait = ack.custody() == Custody::Source && store.is_full(&store.summary());
        if must_wait {
            let context = Arc::clone(&self.context);
            self.context.spawn(async move {
                // The limit is soft, and a stop that left this unacknowledged would repeat its neighbours.
                tokio::select! {
                    biased;
                    () = store.space() => {}
                    () = context.until(|signals| signals.phase != Phase::Running) => {}
                }
                store.commit(put, || ack.safe());
            });
        } else {
            store.commit(put, || ack.safe());
        }
    }

    /// At most once a second, so that a flood of bad messages does not become a flood of logs.
    fn log(&self, message: &Message, fault: &Fault) {
        let second = self.context.clock.now().millis() / 1000;
        if self.counters.last_logged_second.swap(second, Relaxed) != second {
            tracing::warn!(
                step = %self.station.path,
                id = message.meta.id(),
                reason = one_line(&fault.reason, MAX_REASON_LENGTH),
                error = one_line(&fault.error, MAX_ERROR_LENGTH),
                "dead letter",
            );
        }
    }
}

/// Records the death, in place of any earlier one, and returns how many there have been.
fn mark(message: &mut Message, death: Death) -> u32 {
    let headers = &mut message.headers;
    let earlier =
        headers.get(Death::HOPS_HEADER).and_then(|hops| str::from_utf8(hops).ok()?.parse().ok());
    let hops = earlier.unwrap_or(0_u32).saturating_add(1);
    headers.retain(|name| !name.starts_with(Death::HEADER_PREFIX));
    headers.push("humpyard-pipeline", death.station.pipeline().to_owned());
    headers.push("humpyard-step", death.station.step().to_owned());
    headers.push("humpyard-reason", death.reason.to_string());
    headers.push("humpyard-error", death.error.clone());
    headers.push("humpyard-attempts", death.attempts.to_string());
    headers.push("humpyard-time", death.time.to_string());
    headers.push(Death::HOPS_HEADER, hops.to_string());
    (message.meta.death, message.meta.due) = (Some(death.into()), None);
    hops
}

/// Fit for a header and for a terminal.
fn one_line(text: &str, max_length: usize) -> String {
    let text = secret::mask(&text[..text.floor_char_boundary(max_length)]);
    text.replace(char::is_control, " ")
}
