//! End-to-end acknowledgement. An [`Ack`] that is dropped without [`Ack::safe`] means "not safe", so
//! no early return, cancelled task or panic can lose a message.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::sync::Notify;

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

pub struct Ack {
    target: Option<Target>,
    custody: Custody,
}

enum Target {
    Intake { ledger: Arc<Ledger>, ticket: Ticket, weight: u32 },
    Joint(Arc<Joint>),
    Callback(Box<dyn FnOnce() + Send + Sync>),
}

impl Ack {
    /// For a message that stays in the store until `on_safe` removes it.
    pub fn stored(on_safe: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self { target: Some(Target::Callback(Box::new(on_safe))), custody: Custody::Store }
    }

    pub fn custody(&self) -> Custody {
        self.custody
    }

    /// The message was discarded on purpose, synced to the store, or confirmed by a sink.
    pub fn safe(mut self) {
        self.settle(true);
    }

    pub fn fork(&mut self) -> Self {
        let custody = self.custody;
        let joint = match self.target.take() {
            Some(Target::Joint(joint)) => joint,
            target => Arc::new(Joint { whole: Self { target, custody }, lost: false.into() }),
        };
        self.target = Some(Target::Joint(Arc::clone(&joint)));
        Self { target: Some(Target::Joint(joint)), custody }
    }

    fn settle(&mut self, safe: bool) {
        match self.target.take() {
            Some(Target::Intake { ledger, ticket, weight }) => {
                ledger.record(Settled { ticket, safe, weight });
            }
            Some(Target::Joint(joint)) if !safe => joint.lost.store(true, Ordering::Relaxed),
            Some(Target::Callback(on_safe)) if safe => on_safe(),
            _ => {}
        }
    }
}

impl Drop for Ack {
    fn drop(&mut self) {
        self.settle(false);
    }
}

/// Settles `whole` when the last of its forks has settled.
struct Joint {
    whole: Ack,
    lost: AtomicBool,
}

impl Drop for Joint {
    fn drop(&mut self) {
        self.whole.settle(!*self.lost.get_mut());
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Settled {
    pub ticket: Ticket,
    pub safe: bool,
    weight: u32,
}

#[derive(Default)]
struct Ledger {
    settled: Mutex<Vec<Settled>>,
    changed: Notify,
}

impl Ledger {
    fn record(&self, outcome: Settled) {
        let mut settled = self.settled.lock();
        settled.push(outcome);
        if settled.len() == 1 {
            self.changed.notify_one();
        }
    }
}

/// Issues acknowledgements, collects their outcomes, and counts the bytes in between.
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
        Ack { target: Some(target), custody: self.custody }
    }

    pub fn budget_left(&self) -> usize {
        BUDGET.saturating_sub(self.outstanding)
    }

    pub fn is_idle(&self) -> bool {
        self.outstanding == 0
    }

    /// Waits for at least one outcome. Cancel safe.
    pub async fn settled(&mut self) -> Vec<Settled> {
        loop {
            let settled = std::mem::take(&mut *self.ledger.settled.lock());
            if !settled.is_empty() {
                self.outstanding -= settled.iter().map(|each| each.weight as usize).sum::<usize>();
                return settled;
            }
            self.ledger.changed.notified().await;
        }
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
                third.safe()
            } else {
                drop(third)
            }
            assert_eq!(outcome(&mut intake), Some(last_is_safe));
            assert!(intake.is_idle());
        }
    }
}
