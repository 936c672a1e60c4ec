//! What every running part shares.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::TaskTracker;

use super::{Bookmarks, Counters};
use crate::clock::Clock;
use crate::message::Station;
use crate::store::Store;

pub struct Context {
    pub clock: Clock,
    pub store: Store,
    pub bookmarks: Bookmarks,
    pub jobs: Arc<super::jobs::Ledger>,
    pub signals: watch::Sender<Signals>,
    /// The pumps and holds. Once these have ended, no message is left in memory alone.
    pub intakes: TaskTracker,
    counters: Mutex<BTreeMap<Station, Arc<Counters>>>,
}

#[derive(Clone, Debug, Default)]
pub struct Signals {
    pub phase: Phase,
    /// Pipelines, and paths within them.
    pub paused: BTreeSet<String>,
    /// Goes up when something other than their owners has changed the store's queues.
    pub store_edits: u64,
    /// Goes up to have sinks park what waits in memory, so that its source can be let go.
    pub evictions: u64,
    /// A task has panicked. The process cannot be trusted to go on.
    pub broken: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    #[default]
    Running,
    /// Nothing new is read or released; what is under way is delivered.
    Draining,
    /// No new delivery starts; what waits goes to the store.
    Parking,
}

impl Signals {
    pub fn is_paused(&self, path: &str) -> bool {
        let ancestors = path.match_indices('/').map(|(slash, _)| &path[..slash]);
        !self.paused.is_empty() && ancestors.chain([path]).any(|name| self.paused.contains(name))
    }
}

impl Context {
    pub fn new(clock: Clock, store: Store) -> Arc<Self> {
        let (bookmarks, jobs, signals, intakes, counters) = Default::default();
        Arc::new(Self { clock, store, bookmarks, jobs, signals, intakes, counters })
    }

    pub fn counters(&self, station: &Station) -> Arc<Counters> {
        Arc::clone(self.counters.lock().entry(station.clone()).or_default())
    }

    pub fn all_counters(&self) -> BTreeMap<Station, Arc<Counters>> {
        self.counters.lock().clone()
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let signals = self.signals.clone();
        tokio::spawn(async move {
            if AssertUnwindSafe(task).catch_unwind().await.is_err() {
                signals.send_modify(|signals| signals.broken = true);
            }
        });
    }

    pub fn spawn_intake(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.spawn(self.intakes.track_future(task));
    }

    /// Has every sink park what waits in memory.
    pub fn evict(&self) {
        self.signals.send_modify(|signals| signals.evictions += 1);
    }

    /// A pause holds back what would be sent now. It takes nothing off the capacity further on.
    pub async fn unpaused(&self, path: &str, demand: super::Demand) {
        if demand.reach != super::Reach::Capacity {
            self.until(|signals| !signals.is_paused(path)).await;
        }
    }

    pub async fn until(&self, condition: impl FnMut(&Signals) -> bool) {
        // `self` holds the sender, so the wait cannot fail.
        _ = self.signals.subscribe().wait_for(condition).await;
    }
}
