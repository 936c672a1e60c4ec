//! Stages that decide on each message at once. Neighbours run as one loop and share one scan. A batch
//! for a costly one is shared among the cores, and goes on in its old order.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use rayon::prelude::*;

use super::trace;
use super::{Batch, Demand, Hold, Next, Node, Outlet, Placed, RetryPolicy};
use crate::clock::Clock;
use crate::message::json::Scanner;
use crate::message::{Envelope, Message};
use crate::script::{Fault, Stop};

/// The smallest that is worth waking another core for.
const MIN_SHARED_BATCH: usize = 64;

/// An error says which step stopped the message.
type Outcome = Result<(), (usize, Stop)>;

pub trait Step: Send + Sync {
    /// On an error the message must be left as it was.
    fn apply(&self, message: &mut Message, scanner: &mut Scanner) -> Result<(), Stop>;

    fn may_retry(&self) -> bool {
        false
    }

    /// Whether it takes long enough to be worth sharing a batch among the cores. For a lowered script, moving
    /// the messages between the cores' caches costs more than it saves.
    fn is_costly(&self) -> bool {
        false
    }
}

#[derive(Clone)]
pub struct StepSlot {
    pub step: Arc<dyn Step>,
    pub outlet: Outlet,
    /// Where messages wait to run this step again.
    pub retry: Option<(RetryPolicy, Arc<Hold>)>,
}

pub struct Steps {
    pub slots: Vec<StepSlot>,
    pub next: Next,
}

#[async_trait]
impl Node for Steps {
    async fn room(&self, demand: Demand) -> usize {
        let mut room = self.next.room(demand).await;
        for (_, hold) in self.slots.iter().filter_map(|slot| slot.retry.as_ref()) {
            room = room.min(hold.room(demand, None).await);
        }
        room
    }

    fn push(&self, mut batch: Batch) {
        let mut scanner = Scanner::default();
        let mut shared = self
            .is_worth_sharing(&batch)
            .then(|| self.run_on_all_cores(&mut batch))
            .flatten()
            .map(Vec::into_iter);
        let (mut passed, mut stopped) = (batch.len(), vec![0; self.slots.len()]);
        let survive = |mut envelope: Envelope| {
            let outcome = shared
                .as_mut()
                .and_then(Iterator::next)
                .unwrap_or_else(|| self.run(&mut envelope.message, &mut scanner));
            let Err((index, stop)) = outcome else { return Some(envelope) };
            stopped[index] += 1;
            self.slots[index].divert(envelope, stop);
            None
        };
        let survivors: Batch = batch.into_iter().filter_map(survive).collect();
        for (slot, stopped) in self.slots.iter().zip(stopped) {
            passed -= stopped;
            slot.outlet.count_passed(passed);
        }
        if !survivors.is_empty() {
            self.next.push(survivors);
        }
    }
}

impl Steps {
    fn run(&self, message: &mut Message, scanner: &mut Scanner) -> Outcome {
        let parent = trace::Parent::of(message);
        for (index, slot) in self.slots.iter().enumerate() {
            slot.step.apply(message, scanner).map_err(|stop| (index, stop))?;
            message.meta.attempts = 0;
            // A script may have replaced all of the headers.
            parent.iter().for_each(|parent| parent.keep_on(message));
            slot.outlet.show_passed([&*message]);
        }
        Ok(())
    }

    /// Other threads would not see a paused clock, and would show observers the messages out of order.
    fn is_worth_sharing(&self, batch: &Batch) -> bool {
        let is_plain = |slot: &StepSlot| {
            matches!(slot.outlet.context.clock, Clock::System)
                && !slot.outlet.counters.is_observed()
        };
        batch.len() >= MIN_SHARED_BATCH
            && self.slots.iter().any(|slot| slot.step.is_costly())
            && self.slots.iter().all(is_plain)
            && rayon::current_num_threads() > 1
    }

    /// `None` if another pipeline has them: one slow script must not hold up the others.
    fn run_on_all_cores(&self, batch: &mut Batch) -> Option<Vec<Outcome>> {
        static CORES: Mutex<()> = Mutex::new(());
        let (_turn, least) = (CORES.try_lock()?, batch.len() / 32);
        let messages = batch.par_iter_mut().with_min_len(least);
        Some(
            messages
                .map_init(Scanner::default, |scanner, envelope| {
                    self.run(&mut envelope.message, scanner)
                })
                .collect(),
        )
    }
}

impl StepSlot {
    fn divert(&self, mut envelope: Envelope, stop: Stop) {
        match (stop, &self.retry) {
            (Stop::Retry(wait), Some((policy, hold))) => {
                self.postpone(envelope, wait, policy, hold);
            }
            (stop, _) => {
                envelope.message.meta.attempts += 1;
                self.outlet.stop(envelope, stop);
            }
        }
    }

    fn postpone(
        &self,
        mut envelope: Envelope,
        wait: Option<Duration>,
        policy: &RetryPolicy,
        hold: &Hold,
    ) {
        let (now, meta) = (self.outlet.context.clock.now(), &mut envelope.message.meta);
        if meta.attempts == 0 {
            meta.since = now;
        }
        meta.attempts += 1;
        if meta.attempts >= policy.attempts {
            return self
                .outlet
                .bury(envelope, &Fault::new("failed", "`retry_after` has used every attempt"));
        }
        let due = now
            + wait
                .unwrap_or_else(|| policy.wait(meta.attempts, self.outlet.context.clock.jitter()));
        if policy.max_age.is_some_and(|age| due > meta.since + age) {
            return self
                .outlet
                .bury(envelope, &Fault::new("expired", "the next try would be past `max_age`"));
        }
        self.outlet.counters.retried.fetch_add(1, Relaxed);
        hold.put(vec![Placed::until(due, envelope)]);
    }
}
