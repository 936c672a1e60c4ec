//! What has happened at one station since the process started, and who is looking on.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use compact_str::CompactString;
use parking_lot::{Mutex, RwLock};

use crate::clock::Time;
use crate::message::{Message, Station};

/// Reasons are made up by scripts, so there must be a limit to how many are counted apart.
const MAX_REASONS: usize = 64;

#[derive(Default)]
pub struct Counters {
    /// Read by a source, passed on by a stage or delivered by a sink.
    pub passed: AtomicU64,
    pub retried: AtomicU64,
    pub dead: AtomicU64,
    pub discarded: Mutex<BTreeMap<CompactString, u64>>,
    /// Of each send.
    pub duration: Histogram,
    /// From `meta.time` to delivery.
    pub latency: Histogram,
    /// From a timer's due time to its release.
    pub lateness: Histogram,
    pub backlog: Mutex<Option<Backlog>>,
    pub(super) last_logged_second: AtomicI64,
    /// Spares the lock while there are no observers.
    is_observed: AtomicBool,
    observers: RwLock<Vec<Arc<dyn Observer>>>,
}

/// What a source has yet to read, where it can tell.
#[derive(Clone, Copy)]
pub enum Backlog {
    Messages(u64),
    Bytes { read: u64, total: u64 },
}

/// Is called on the pipeline's own task, so it must be quick and never wait.
pub trait Observer: Send + Sync {
    fn see(&self, station: &Station, exit: Exit<'_>, message: &Message);
}

/// How a message leaves a station.
#[derive(Clone, Copy, PartialEq)]
pub enum Exit<'a> {
    Passed,
    Discarded(&'a str),
    /// `meta.death` says why.
    Dead,
}

/// Ends when it is dropped.
pub struct Observation(Arc<Counters>, Arc<dyn Observer>);

impl Counters {
    pub fn count_discard(&self, reason: &str) {
        let mut reasons = self.discarded.lock();
        match reasons.get_mut(reason) {
            Some(count) => *count += 1,
            None => {
                let reason = if reasons.len() < MAX_REASONS { reason } else { "other" };
                *reasons.entry(reason.into()).or_default() += 1;
            }
        }
    }

    pub fn discards(&self) -> u64 {
        self.discarded.lock().values().sum()
    }

    pub fn observe(self: Arc<Self>, observer: Arc<dyn Observer>) -> Observation {
        self.change_observers(|observers| observers.push(Arc::clone(&observer)));
        Observation(self, observer)
    }

    fn change_observers(&self, change: impl FnOnce(&mut Vec<Arc<dyn Observer>>)) {
        let mut observers = self.observers.write();
        change(&mut observers);
        self.is_observed.store(!observers.is_empty(), Relaxed);
    }

    pub(super) fn is_observed(&self) -> bool {
        self.is_observed.load(Relaxed)
    }

    pub(super) fn show<'a>(
        &self,
        station: &Station,
        exit: Exit<'_>,
        messages: impl IntoIterator<Item = &'a Message>,
    ) {
        if self.is_observed() {
            let observers = self.observers.read();
            for message in messages {
                observers.iter().for_each(|observer| observer.see(station, exit, message));
            }
        }
    }
}

impl Drop for Observation {
    fn drop(&mut self) {
        self.0.change_observers(|observers| observers.retain(|other| !Arc::ptr_eq(other, &self.1)));
    }
}

/// The upper bounds of the buckets, in seconds. Messages can be held for days.
const BOUNDS: [f64; 17] = [
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1.0,
    2.5,
    10.0,
    60.0,
    600.0,
    3600.0,
    86_400.0,
    f64::MAX,
];

/// Unlike a metrics library's, it takes a batch for the price of one value.
#[derive(Default)]
pub struct Histogram(Mutex<(f64, [u64; BOUNDS.len()])>);

impl Histogram {
    pub fn record(&self, duration: Duration, times: u64) {
        let ((sum, counts), seconds) = (&mut *self.0.lock(), duration.as_secs_f64());
        *sum += seconds * times as f64;
        counts[BOUNDS.partition_point(|&bound| bound < seconds)] += times;
    }

    /// Records how long ago each time was. Neighbours in a batch mostly have the same.
    pub fn record_ages(&self, times: impl IntoIterator<Item = Time>, now: Time) {
        let mut times = times.into_iter().peekable();
        while let Some(time) = times.next() {
            let repeats = std::iter::from_fn(|| times.next_if_eq(&time)).count();
            self.record(now.since(time), 1 + repeats as u64);
        }
    }

    /// The sum in seconds, and each bucket's bound and own count.
    pub fn read(&self) -> (f64, Vec<(f64, u64)>) {
        let (sum, counts) = *self.0.lock();
        (sum, BOUNDS.into_iter().zip(counts).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_on_a_bound_is_in_that_bucket_and_a_future_time_counts_as_now() {
        let histogram = Histogram::default();
        histogram.record_ages([Time(0), Time(0), Time(-1), Time(5_000_000)], Time(1_000_000));
        let (sum, mut buckets) = histogram.read();
        buckets.retain(|&(_, count)| count > 0);
        assert_eq!(buckets, [(0.001, 1), (1.0, 2), (2.5, 1)]);
        assert!((sum - 3.000_001).abs() < 1e-9);
    }
}
