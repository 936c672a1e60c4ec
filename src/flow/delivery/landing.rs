//! Acts on the verdicts of a flight.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::breaker::Trouble;
use super::dispatcher::{Dispatcher, Flight};
use super::waiting::{Backing, Item, LaneId};
use crate::clock::Time;
use crate::flow::{Batch, Verdict};
use crate::message::Envelope;
use crate::script::Fault;

impl Dispatcher {
    pub fn land(&mut self, number: u64, mut verdicts: Vec<Verdict>) {
        let Some(flight) = self.flights.remove(&number) else { return };
        self.measure(&flight, &verdicts);
        if flight.fingerprint == self.target.fingerprint {
            self.inform_breaker(&flight, &verdicts);
        } else {
            // What went wrong at a sink that has since been corrected counts for nothing.
            verdicts
                .iter_mut()
                .filter(|verdict| !verdict.is_final())
                .for_each(|v| *v = Verdict::Unsent);
        }
        let mut lanes: Vec<_> = flight.slips.iter().filter_map(|slip| slip.lane).collect();
        lanes.dedup();
        // One draw for the flight, so that what failed together is retried together.
        let jitter = self.context.clock.jitter();
        let (mut returning, mut retries) = (Vec::new(), BTreeMap::<LaneId, Vec<Item>>::new());
        let mut answered = Batch::new();
        let mut messages = Arc::unwrap_or_clone(flight.messages);
        flight.spans.end(&mut messages, &verdicts);
        for ((message, slip), verdict) in messages.into_iter().zip(flight.slips).zip(verdicts) {
            let Some(item) = self.judge(Item { message, slip }, verdict, jitter, &mut answered)
            else {
                continue;
            };
            match (item.slip.lane, item.message.meta.due.filter(|&due| due > self.now)) {
                (Some(lane), _) => retries.entry(lane).or_default().push(item),
                (None, Some(due)) => self.park_alone(item, due),
                (None, None) if item.slip.is_upstream() => returning.push(item),
                (None, None) => self.park_alone(item, self.now),
            }
        }
        for lane in lanes {
            let emptied = self.waiting.vacate(lane);
            match retries.remove(&lane) {
                Some(items) => returning.extend(self.hold_up_lane(lane, items)),
                None if emptied => self.parking.chunk_done(lane),
                None => {}
            }
        }
        if let Some(onward) = self.target.onward.as_ref().filter(|_| !answered.is_empty()) {
            self.target.outlet.passed(&answered);
            onward.push(answered);
        }
        self.waiting.restore(returning);
        self.parking.commit();
    }

    fn measure(&self, flight: &Flight, verdicts: &[Verdict]) {
        let outlet = &self.target.outlet;
        let delivered = || {
            let fates = flight.messages.iter().zip(verdicts);
            fates
                .filter(|(_, verdict)| matches!(verdict, Verdict::Delivered))
                .map(|(message, _)| message)
        };
        outlet.counters.duration.record(self.now.since(flight.took_off), 1);
        outlet.counters.latency.record_ages(delivered().map(|message| message.meta.time), self.now);
        outlet.count_passed(delivered().count());
        outlet.show_passed(delivered());
    }

    /// Settles the message, or returns it to be sent again, at its due time if it has one.
    fn judge(
        &mut self,
        mut item: Item,
        verdict: Verdict,
        jitter: f64,
        answered: &mut Batch,
    ) -> Option<Item> {
        match verdict {
            Verdict::Delivered => match item.slip.backing {
                Backing::Parked(lane, rank) if item.message.meta.share().is_none() => {
                    self.parking.remove(lane, rank);
                }
                _ => {
                    let envelope = self.envelope(item);
                    self.target.outlet.conclude_delivered(envelope);
                }
            },
            Verdict::Answered(answer) => {
                item.message.remember(&answer.0, &answer.1);
                answered.push(self.send_on(item));
            }
            Verdict::Downloaded(file) => {
                item.message.meta.set_download(*file);
                answered.push(self.send_on(item));
            }
            Verdict::Discarded(reason) => {
                let envelope = self.envelope(item);
                self.target.outlet.discard(envelope, &reason);
            }
            Verdict::Rejected(fault) => {
                item.message.meta.attempts += 1;
                self.bury(item, &fault);
            }
            Verdict::Failed { error, retry_after } => {
                let step = self.target.policy.retry.wait(item.message.meta.attempts + 1, jitter);
                return self.spend_attempt(item, step.max(retry_after.unwrap_or_default()), &error);
            }
            Verdict::Postponed(wait) => {
                let step = || self.target.policy.retry.wait(item.message.meta.attempts + 1, jitter);
                let wait = wait.unwrap_or_else(step);
                return self.spend_attempt(item, wait, "`retry_after` has used every attempt");
            }
            Verdict::Unavailable { error, .. } if !self.target.policy.patient => {
                self.bury(item, &Fault::new("failed", error));
            }
            Verdict::Unavailable { .. } => return Some(self.note_refusal(item, jitter)),
            Verdict::Unsent => return Some(item),
        }
        None
    }

    fn spend_attempt(&mut self, mut item: Item, wait: Duration, error: &str) -> Option<Item> {
        item.message.meta.attempts += 1;
        if item.message.meta.attempts >= self.target.policy.retry.attempts {
            self.bury(item, &Fault::new("failed", error));
            return None;
        }
        self.target.outlet.counters.retried.fetch_add(1, Relaxed);
        item.message.meta.due = Some(self.retry_time(&item, wait));
        Some(item)
    }

    /// A message that is refused again after others got through is itself what is being refused. It
    /// backs off alone, instead of pausing its destination over and over.
    fn note_refusal(&self, mut item: Item, jitter: f64) -> Item {
        let episode = self.breakers.episode(&item.slip.route.destination);
        let was_refused_before = item.slip.refusals > 0 || item.message.meta.due.is_some();
        item.slip.refusals += 1;
        if was_refused_before && episode != item.slip.refused_in {
            let retry = &self.target.policy.retry;
            // The count is not stored, but how long the message has waited is.
            let wait = self.now.since(item.message.meta.since) / 4;
            let wait = wait.clamp(
                retry.wait(1, jitter).min(retry.wait(u32::MAX, jitter)),
                retry.wait(u32::MAX, jitter),
            );
            item.message.meta.due = Some(self.retry_time(&item, wait));
        }
        item.slip.refused_in = episode;
        item
    }

    fn retry_time(&self, item: &Item, wait: Duration) -> Time {
        let due = self.now + wait;
        self.deadline(item)
            .map_or(due, |deadline| deadline.min(due))
            .max(self.now + Duration::from_micros(1))
    }

    /// The lane's first messages did not get through. Returns all of its messages if they can wait
    /// in memory; otherwise parks them.
    fn hold_up_lane(&mut self, lane: LaneId, mut items: Vec<Item>) -> Vec<Item> {
        let due = items.iter().find_map(|item| item.message.meta.due.filter(|&due| due > self.now));
        if due.is_none()
            && !self.parking.has(lane)
            && items.iter().all(|item| item.slip.is_upstream())
        {
            items.extend(self.waiting.take_lane(lane));
            return items;
        }
        let until = due.unwrap_or(self.now);
        items.into_iter().for_each(|item| self.parking.put(lane, item, true, self.now));
        self.park_lane(lane, until);
        Vec::new()
    }

    fn inform_breaker(&mut self, flight: &Flight, verdicts: &[Verdict]) {
        let Some(destination) = flight.slips.first().map(|slip| slip.route.destination.as_str())
        else {
            return;
        };
        let mut trouble = None;
        for (verdict, message) in verdicts.iter().zip(flight.messages.iter()) {
            let (error, refused) = match verdict {
                Verdict::Unavailable { error, retry_after } => {
                    if let Some(wait) = *retry_after {
                        self.breakers.honour_retry_after(destination, wait, self.now);
                    }
                    (error, true)
                }
                Verdict::Failed { error, .. } => (error, false),
                _ => continue,
            };
            let trouble = trouble.get_or_insert(Trouble {
                error,
                failures: 0,
                refused,
                was_probe: flight.is_probe,
            });
            trouble.refused |= refused;
            trouble.failures = match refused {
                true => trouble.failures.max(1),
                false => trouble.failures + u32::from(message.meta.attempts == 0),
            };
        }
        let succeeded = verdicts.iter().any(Verdict::is_success);
        if succeeded {
            self.breakers.succeeded(destination, self.now);
        }
        match trouble.filter(|trouble| trouble.refused || !succeeded) {
            Some(trouble) => {
                self.breakers.failed(destination, &trouble, self.target.policy.breaker, self.now);
            }
            None if flight.is_probe => self.breakers.void_probe(destination),
            None => {}
        }
    }

    pub fn bury(&mut self, item: Item, fault: &Fault) {
        let envelope = self.envelope(item);
        self.target.outlet.bury(envelope, fault);
    }

    fn send_on(&mut self, mut item: Item) -> Envelope {
        (item.message.meta.attempts, item.message.meta.due) = (0, None);
        self.envelope(item)
    }

    fn envelope(&mut self, item: Item) -> Envelope {
        Envelope { message: item.message, ack: self.parking.ack(item.slip.backing) }
    }
}
