//! Owns the running pipelines: builds the task graph, swaps it at a reload, and drains it at a stop.
//!
//! Sources, holds and deliveries live long, keyed by name, and read their next node from a cell. The
//! steps between them are rebuilt at each reload. All that can fail happens before anything changes.

mod graph;
mod nodes;
mod pauses;
#[cfg(test)]
mod simulation;
pub mod status;
mod supervisor;
#[cfg(test)]
mod tests;
mod totals;
mod watch;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

pub use nodes::edit_notice;
use pauses::Pauses;
pub use pauses::is_within;
pub use supervisor::{Ending, Supervisor};
pub use totals::Totals;

use crate::clock::Time;
use crate::connectors::http::Listeners;
use crate::connectors::{Input, SourceSetup};
use crate::flow::{Bookmarks, Context, Phase, Pump, Residents, Source, SourceState, state, upload};
use crate::pipeline::Plan;
use crate::store::{self, QueueId};
use crate::yaml::{Diagnostics, Error};

/// How long a stop goes on delivering before it parks what is left.
const DRAIN_TIME: Duration = Duration::from_secs(5);
const SETTLE_TIME: Duration = Duration::from_secs(17);
const STOP_TIME: Duration = Duration::from_secs(19);

type SourceWatch = tokio::sync::watch::Receiver<SourceState>;

pub struct Runtime {
    pub context: Arc<Context>,
    listeners: Arc<Listeners>,
    started: Time,
    state: Mutex<State>,
}

struct State {
    plan: Arc<Plan>,
    residents: Residents,
    /// By source path, with the fingerprint that each was opened with.
    pumps: BTreeMap<Arc<str>, (Pump, u64)>,
    /// Sources that have been removed and may still be draining.
    retired: BTreeMap<Arc<str>, SourceWatch>,
    /// The queues that something is releasing. The others are stranded.
    served: BTreeSet<QueueId>,
    pauses: Pauses,
    reloads: status::Reloads,
}

impl Runtime {
    /// Runs nothing until a plan is applied.
    pub async fn new(context: Arc<Context>) -> Result<Arc<Self>, store::Error> {
        context.bookmarks.load(&context.store).await?;
        upload::delete_unfinished(&context.store).await?;
        context.spawn(state::sweep(Arc::clone(&context)));
        let (plan, pumps, retired, served, reloads, listeners) = Default::default();
        let (residents, pauses) = (Residents::new(&context), Pauses::load(&context.store).await?);
        let state = Mutex::new(State { plan, residents, pumps, retired, served, pauses, reloads });
        let runtime = Arc::new(Self { started: context.clock.now(), context, listeners, state });
        if runtime.context.store.is_shared() {
            runtime.context.spawn(Arc::clone(&runtime).follow_other_nodes());
        }
        Ok(runtime)
    }

    pub fn plan(&self) -> Arc<Plan> {
        Arc::clone(&self.state.lock().plan)
    }

    /// Makes `plan` the running one, or fails and changes nothing.
    pub fn apply(&self, plan: Plan) -> Result<(), Diagnostics> {
        let mut state = self.state.lock();
        let opened = self.open_changed_sources(&plan, &state)?;
        state.plan = Arc::new(plan);
        self.publish(&mut state, opened);
        Ok(())
    }

    /// Has every owner look at its queues again, after something else has changed them.
    pub fn notice_store_edit(&self) {
        self.publish(&mut self.state.lock(), BTreeMap::new());
        self.context.signals.send_modify(|signals| signals.store_edits += 1);
    }

    fn open_changed_sources(
        &self,
        plan: &Plan,
        state: &State,
    ) -> Result<BTreeMap<Arc<str>, Box<dyn Source>>, Diagnostics> {
        let (mut opened, mut errors) = (BTreeMap::new(), Diagnostics::default());
        for (pipeline, spec) in
            plan.pipelines.iter().flat_map(|each| each.sources.iter().map(move |spec| (each, spec)))
        {
            let Input::Source(source) = &spec.input else { continue };
            let has_failed =
                |pump: &Pump| matches!(*pump.state.borrow(), SourceState::Failed { .. });
            let running = state.pumps.get(&spec.station.path);
            if running.is_some_and(|(pump, fingerprint)| {
                *fingerprint == spec.fingerprint && !has_failed(pump)
            }) {
                continue;
            }
            let (context, listeners) = (Arc::clone(&self.context), Arc::clone(&self.listeners));
            match Arc::clone(source).open(SourceSetup {
                station: spec.station.clone(),
                reading: spec.reading.clone(),
                context,
                listeners,
            }) {
                Ok(source) => _ = opened.insert(Arc::clone(&spec.station.path), source),
                Err(error) => errors.0.push(Error::at(spec.span, error).in_file(&pipeline.file)),
            }
        }
        errors.or(opened)
    }

    fn publish(&self, state: &mut State, mut opened: BTreeMap<Arc<str>, Box<dyn Source>>) {
        state.pauses.publish(&state.plan, &self.context);
        let mut feeds = graph::wire(&state.plan, &self.context, &mut state.residents);
        let replaced = state
            .pumps
            .extract_if(.., |path, _| opened.contains_key(path) || !feeds.contains_key(path));
        state.retired.extend(replaced.map(|(path, (pump, _))| (path, pump.state.clone())));
        for spec in state.plan.sources() {
            let path = &spec.station.path;
            let Some(feed) = feeds.remove(path) else { continue };
            if let Some(source) = opened.remove(path) {
                let pump = Pump::spawn(source, feed, state.retired.remove(path));
                state.pumps.insert(Arc::clone(path), (pump, spec.fingerprint));
            } else if let Some((pump, _)) = state.pumps.get(path) {
                pump.direct(feed);
            }
        }
        state.retired.retain(|_, source| !source.borrow().is_over());
        state.served = state.residents.retire_the_rest();
    }

    /// Waits until every source has ended and nothing is held. Call it again after applying a plan.
    pub async fn finished(&self) {
        let sources: Vec<_> = {
            let state = self.state.lock();
            state
                .pumps
                .values()
                .map(|(pump, _)| &pump.state)
                .chain(state.retired.values())
                .cloned()
                .collect()
        };
        for mut source in sources {
            _ = source.wait_for(SourceState::is_over).await;
        }
        // With the sources over, whatever is unfinished is in the store.
        loop {
            let queues = self.context.store.summary().queues.clone();
            let served = self.state.lock().served.clone();
            if !queues.keys().any(|queue| served.contains(queue)) {
                return;
            }
            self.context.store.until(|summary| !summary.queues.keys().eq(queues.keys())).await;
        }
    }

    pub fn forget_bookmarks(&self) {
        let Context { bookmarks, store, .. } = &*self.context;
        self.plan()
            .sources()
            .for_each(|source| bookmarks.forget(&Bookmarks::prefix(store, &source.station.path)));
    }

    /// Ends within 20 s. What is unfinished by then is still at its source, or in the store.
    pub async fn stop(&self) {
        let (context, began) = (&self.context, Instant::now());
        context.intakes.close();
        for (phase, deadline) in [(Phase::Draining, DRAIN_TIME), (Phase::Parking, SETTLE_TIME)] {
            context.signals.send_modify(|signals| signals.phase = phase);
            _ = timeout_at(began + deadline, context.intakes.wait()).await;
        }
        if !context.intakes.is_empty() {
            tracing::warn!(
                "some deliveries or acknowledgements got no answer; their messages will be repeated"
            );
        }
        context.bookmarks.save(&context.store);
        _ = timeout_at(began + STOP_TIME, context.store.close()).await;
    }

    pub fn failed_sources(&self) -> Vec<String> {
        let failure = |(path, (pump, _)): (&Arc<str>, &(Pump, u64))| match &*pump.state.borrow() {
            SourceState::Failed { error } => Some(format!("{path}: {error}")),
            _ => None,
        };
        self.state.lock().pumps.iter().filter_map(failure).collect()
    }

    /// The queues that hold messages under a name that no pipeline has.
    pub fn stranded(&self) -> Vec<(QueueId, u64)> {
        // A reload reads the summary while it holds `state`, so the two are never held in this order.
        let queues = self.context.store.summary().queues.clone();
        let state = self.state.lock();
        let stranded = queues
            .into_iter()
            .filter(|(queue, _)| queue.kind.is_held() && !state.served.contains(queue));
        stranded.map(|(queue, usage)| (queue, usage.len)).collect()
    }
}
