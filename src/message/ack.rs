//! End-to-end acknowledgement. An [`Ack`] that is dropped without [`Ack::safe`] means "not safe", so
//! no early return, cancelled task or panic can lose a message.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::store::{Entry, QueueId};
use crate::units::MIB;

/// The bytes that one source or hold may have on their way. Each has its own budget, so a blocked
/// source cannot starve the hold that would unblock it.
const BUDGET: usize = if cfg!(test) { MIB / 32 } else { 8 * MIB };

/// Names a message to whoever issued it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Ticket {
    pub stream: i64,
    pub position: u64,
}

/// Who still has a message that is not yet safe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Custody {
    Source,
    Store,
}

/// How a message ended. Of forks, the worst counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fate {
    /// Safe in a hold, whose commit also carried the acknowledgement's riders.
    HeldWithRiders,
    Safe,
    /// Safe as a dead letter.
    Dead,
    Lost,
}

pub struct Ack {
    target: Option<Target>,
    custody: Custody,
    /// What it will be if all goes well from here.
    fate: Fate,
    riders: Option<Box<Rider>>,
}

/// An entry for the next hold to put in the commit that stores the message.
pub struct Rider {
    pub queue: QueueId,
    pub entry: Entry,
    pub next: Option<Box<Rider>>,
}

enum Target {
    Intake { ledger: Arc<Ledger>, ticket: Ticket, weight: u32 },
    Joint(Arc<Joint>),
    Callback(Box<dyn FnOnce() + Send + Sync>),
}

impl Ack {
    fn new(target: Target, custody: Custody) -> Self {
        Self { target: Some(target), custody, fate: Fate::Safe, riders: None }
    }

    /// For a message that stays in the store until `on_safe` removes it.
    pub fn stored(on_safe: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self::new(Target::Callback(Box::new(on_safe)), Custody::Store)
    }

    pub fn custody(&self) -> Custody {
        self.custody
    }

    /// The message was discarded on purpose, synced to the store, or confirmed by a sink.
    pub fn safe(self) {
        self.end(Fate::HeldWithRiders);
    }

    /// Passes on the fate of an acknowledgement that stood in for this one.
    pub fn end(mut self, fate: Fate) {
        self.settle(fate.max(self.fate));
    }

    /// Makes `self` stand in for `upstream`, with one more rider.
    pub fn standing_in_for(mut self, upstream: &mut Self, queue: QueueId, entry: Entry) -> Self {
        self.riders = Some(Box::new(Rider { queue, entry, next: upstream.take_riders() }));
        self
    }

    /// The caller must commit them together with the message.
    pub fn take_riders(&mut self) -> Option<Box<Rider>> {
        self.riders.take().inspect(|_| self.fate = Fate::HeldWithRiders)
    }

    pub fn mark_dead(&mut self) {
        (self.fate, self.riders) = (Fate::Dead, None);
    }

    /// Riders stay behind: one fork being held says nothing of the others.
    pub fn fork(&mut self) -> Self {
        let custody = self.custody;
        self.riders = None;
        let joint = match self.target.take() {
            Some(Target::Joint(joint)) => joint,
            target => {
                let whole = Self { target, custody, fate: self.fate, riders: None };
                Arc::new(Joint { whole, worst: Mutex::new(Fate::Safe) })
            }
        };
        self.target = Some(Target::Joint(Arc::clone(&joint)));
        Self::new(Target::Joint(joint), custody)
    }

    fn settle(&mut self, fate: Fate) {
        match self.target.take() {
            Some(Target::Intake { ledger, ticket, weight }) => {
                ledger.record(Settled { ticket, safe: fate != Fate::Lost, fate, weight });
            }
            Some(Target::Joint(joint)) if fate > Fate::Safe => {
                let mut worst = joint.worst.lock();
                *worst = fate.max(*worst);
            }
            Some(Target::Callback(on_safe)) if fate != Fate::Lost => on_safe(),
            _ => {}
        }
    }
}

impl Drop for Ack {
    fn drop(&mut self) {
        self.settle(Fate::Lost);
    }
}

/// Settles `whole` when the last of its forks has settled.
struct Joint {
    whole: Ack,
    worst: Mutex<Fate>,
}

impl Drop for Joint {
    fn drop(&mut self) {
        self.whole.settle(self.whole.fate.max(*self.worst.get_mut()));
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Settled {
    pub ticket: Ticket,
    pub safe: bool,
    pub fate: Fate,
    weight: u32,
}

/// Collects the outcomes of the acknowledgements that it issues.
#[derive(Default)]
pub struct Ledger {
    settled: Mutex<Vec<Settled>>,
    changed: Notify,
}

impl Ledger {
    pub fn issue(self: &Arc<Self>, ticket: Ticket, custody: Custody) -> Ack {
        Ack::new(Target::Intake { ledger: Arc::clone(self), ticket, weight: 0 }, custody)
    }

    /// Waits for at least one outcome. Cancel safe.
    pub async fn next(&self) -> Vec<Settled> {
        loop {
            let settled = std::mem::take(&mut *self.settled.lock());
            if !settled.is_empty() {
                return settled;
            }
            self.changed.notified().await;
        }
    }

    fn record(&self, outcome: Settled) {
        let mut settled = self.settled.lock();
        settled.push(outcome);
        if settled.len() == 1 {
            self.changed.notify_one();
        }
    }
}

/// A [`Ledger`] that also counts the bytes on their way.
pub struct Intake {
    ledger: Arc<Ledger>,
    custody: Custody,
    outstanding: usize,
}

impl Intake {
    pub fn new(custody: Custody) -> Self {
        Self { ledger: Arc::default(), custody, outstanding: 0 }
    }

    pub fn issue(&mut self, ticket: Ticket, weight: usize) -> Ack {
        let weight = u32::try_from(weight.max(1)).unwrap_or(u32::MAX);
        self.outstanding += weight as usize;
        let target = Target::Intake { ledger: Arc::clone(&self.ledger), ticket, weight };
        Ack::new(target, self.custody)
    }

    pub fn budget_left(&self) -> usize {
        BUDGET.saturating_sub(self.outstanding)
    }

    pub fn is_idle(&self) -> bool {
        self.outstanding == 0
    }

    /// Waits for at least one outcome. Cancel safe.
    pub async fn settled(&mut self) -> Vec<Settled> {
        let settled = self.ledger.next().await;
        self.outstanding -= settled.iter().map(|each| each.weight as usize).sum::<usize>();
        settled
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn outcome(intake: &mut Intake) -> Option<bool> {
        intake.settled().now_or_never().map(|settled| settled[0].safe)
    }

    #[test]
    fn a_message_is_safe_only_when_every_fork_is() {
        for last_is_safe in [true, false] {
            let mut intake = Intake::new(Custody::Source);
            let mut first = intake.issue(Ticket::default(), 10);
            let (second, third) = (first.fork(), first.fork());
            first.safe();
            second.safe();
            assert_eq!(outcome(&mut intake), None);
            if last_is_safe {
                third.safe();
            } else {
                drop(third);
            }
            assert_eq!(outcome(&mut intake), Some(last_is_safe));
            assert!(intake.is_idle());
        }
    }
}
