//! Numbers that are never given out twice, and that grow.

use std::iter::StepBy;
use std::ops::RangeFrom;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::clock::{Clock, Time};

/// How many nodes can share a store.
pub const SLOTS: u64 = 1024;
/// 2025. Counted from here, microseconds times [`SLOTS`] fit in 63 bits for 285 years.
const EPOCH: Time = Time(1_735_689_600_000_000);

pub type Numbers = StepBy<RangeFrom<u64>>;

pub struct Sequence {
    tick: AtomicU64,
    /// On a shared store the low bits are the node's slot, and the tick keeps up with the time and
    /// with the other nodes' ticks, so that what comes later on any node sorts later.
    slot: Option<AtomicU64>,
}

impl Sequence {
    pub fn starting_at(tick: u64) -> Self {
        Self { tick: tick.into(), slot: None }
    }

    pub fn shared() -> Self {
        Self { tick: 1.into(), slot: Some(0.into()) }
    }

    /// The first `count` of these are the caller's.
    pub fn take(&self, count: usize) -> Numbers {
        let Some(slot) = &self.slot else {
            return (self.tick.fetch_add(count as u64, Relaxed)..).step_by(1);
        };
        self.reach(Clock::System.now().since(EPOCH).as_micros() as u64);
        let tick = self.tick.fetch_add(count as u64, Relaxed);
        (tick * SLOTS + slot.load(Relaxed)..).step_by(SLOTS as usize)
    }

    pub fn next(&self) -> u64 {
        self.take(1).next().unwrap_or_default()
    }

    pub fn tick(&self) -> u64 {
        self.tick.load(Relaxed)
    }

    pub fn reach(&self, tick: u64) {
        self.tick.fetch_max(tick, Relaxed);
    }

    pub fn move_to(&self, slot: u64) {
        self.slot.iter().for_each(|own| own.store(slot, Relaxed));
    }
}
