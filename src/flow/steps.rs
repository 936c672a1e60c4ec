//! Stages that decide on each message at once. Neighbours run as one loop and share one scan.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;

use super::trace;
use super::{Batch, Demand, Hold, Next, Node, Outlet, Placed, RetryPolicy};
use crate::message::json::Scanner;
use crate::message::{Envelope, Message};
use crate::script::{Fault, Stop};

pub trait Step: Send + Sync {
    /// On an error the message must be left as it was.
    fn apply(&self, message: &mut Message, scanner: &mut Scanner) -> Result<(), Stop>;

    fn may_retry(&self) -> bool {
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

    fn push(&self, batch: Batch) {
        let mut scanner = Scanner::default();
        let mut passed = vec![0; self.slots.len()];
        let survive = |mut envelope: Envelope| {
            let parent = trace::Parent::of(&envelope.message);
            for (slot, passed) in self.slots.iter().zip(&mut passed) {
                if let Err(stop) = slot.step.apply(&mut envelope.message, &mut scanner) {
                    slot.divert(envelope, stop);
                    return None;
                }
                envelope.message.meta.attempts = 0;
                *passed += 1;
                // A script may have replaced all of the headers.
                parent.iter().for_each(|parent| parent.keep_on(&mut envelope.message));
                slot.outlet.show_passed([&envelope.message]);
            }
            Some(envelope)
        };
        let survivors: Batch = batch.into_iter().filter_map(survive).collect();
        self.slots.iter().zip(passed).for_each(|(slot, count)| slot.outlet.count_passed(count));
        if !survivors.is_empty() {
            self.next.push(survivors);
        }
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
