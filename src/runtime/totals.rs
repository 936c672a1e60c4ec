//! Each pipeline's counts in sum, cheap enough to take all the time.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;

use super::Runtime;
use crate::flow::Backlog;
use crate::pipeline::{DEAD_LETTER, Destination};
use crate::store::Role;

#[derive(Clone, Copy, Default, Serialize)]
pub struct Totals {
    pub read: u64,
    /// Once for each sink, but not by a `dead_letter` sink.
    pub delivered: u64,
    pub discarded: u64,
    pub dead: u64,
    pub held: u64,
}

impl Runtime {
    /// By pipeline.
    pub fn totals(&self) -> BTreeMap<String, Totals> {
        let mut all = BTreeMap::from_iter(
            self.plan().pipelines.iter().map(|pipeline| (pipeline.name.clone(), Totals::default())),
        );
        for (station, counters) in self.context.all_counters() {
            let totals = all.entry(station.pipeline().to_owned()).or_default();
            match station.role {
                Role::Source => totals.read += counters.passed.load(Relaxed),
                _ if station.step() == DEAD_LETTER => continue,
                Role::Sink => totals.delivered += counters.passed.load(Relaxed),
                _ => {}
            }
            totals.discarded += counters.discards();
            totals.dead += counters.dead.load(Relaxed);
        }
        for (queue, usage) in
            self.context.store.summary().queues.iter().filter(|(queue, _)| queue.kind.is_held())
        {
            let pipeline = queue.owner.split('/').next().unwrap_or_default();
            all.get_mut(pipeline).into_iter().for_each(|totals| totals.held += usage.len);
        }
        all
    }

    /// Of the whole process. What one pipeline hands to another is neither delivered nor read again.
    pub fn grand_totals(&self) -> Totals {
        let add = |sum: Totals, own: Totals| Totals {
            read: sum.read + own.read,
            delivered: sum.delivered + own.delivered,
            discarded: sum.discarded + own.discarded,
            dead: sum.dead + own.dead,
            held: sum.held + own.held,
        };
        let (mut totals, plan) =
            (self.totals().into_values().fold(Totals::default(), add), self.plan());
        let sinks = plan.pipelines.iter().flat_map(|pipeline| pipeline.all_sinks());
        for link in sinks.filter(|sink| matches!(sink.destination, Destination::Pipeline(_))) {
            let handed_on = self.context.counters(&link.station).passed.load(Relaxed);
            totals.read = totals.read.saturating_sub(handed_on);
            if link.station.step() != DEAD_LETTER {
                totals.delivered = totals.delivered.saturating_sub(handed_on);
            }
        }
        totals
    }

    /// How many of the sources' bytes have been read, and how many there are.
    pub fn bytes_read(&self) -> (u64, u64) {
        self.context.all_counters().values().fold((0, 0), |sums, counters| {
            match *counters.backlog.lock() {
                Some(Backlog::Bytes { read, total }) => (sums.0 + read, sums.1 + total),
                _ => sums,
            }
        })
    }
}
