//! A snapshot that answers "why is nothing moving?". It is the body of `/api/status`.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::Runtime;
use crate::clock::Time;
use crate::flow::Backlog;
use crate::flow::{Signals, SinkReport, SourceState};
use crate::message::Station;
use crate::pipeline::{Pipeline, SinkSpec, StageSpec};
use crate::store::{Kind, QueueId, Role, Summary};

/// A busy source is pushed back for moments all the time. That is not worth reporting.
const PUSHED_BACK_AFTER: std::time::Duration = std::time::Duration::from_millis(500);

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub started: String,
    pub store: StoreStatus,
    pub reloads: Reloads,
    pub pipelines: Vec<PipelineStatus>,
    /// Messages held under names that no pipeline has.
    pub stranded: Vec<Stranded>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct StoreStatus {
    pub bytes: u64,
    pub limit: u64,
    pub full: bool,
    /// How many processes share it, if it is shared.
    pub nodes: Option<u64>,
    pub error: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reloads {
    pub succeeded: u64,
    pub failed: u64,
    pub last: Option<String>,
    /// Of the last reload.
    pub error: Option<String>,
}

impl Reloads {
    pub(super) fn record(&mut self, now: Time, error: Option<String>) {
        *(if error.is_some() { &mut self.failed } else { &mut self.succeeded }) += 1;
        (self.last, self.error) = (Some(now.to_string()), error);
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Stranded {
    pub name: String,
    pub messages: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PipelineStatus {
    pub name: String,
    pub file: String,
    pub paused: bool,
    /// In the store.
    pub dead_letters: u64,
    pub sources: Vec<Part>,
    pub stages: Vec<Part>,
    pub sinks: Vec<Part>,
}

impl PipelineStatus {
    /// In the order in which a message meets them.
    pub fn parts(&self) -> impl Iterator<Item = (Role, &Part)> {
        fn with(role: Role, parts: &[Part]) -> impl Iterator<Item = (Role, &Part)> {
            parts.iter().map(move |part| (role, part))
        }
        let sinks = self
            .sinks
            .iter()
            .flat_map(|sink| with(Role::Stage, &sink.stages).chain([(Role::Sink, sink)]));
        with(Role::Source, &self.sources).chain(with(Role::Stage, &self.stages)).chain(sinks)
    }
}

/// A source, a stage or a sink. Counts start with the process.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Part {
    pub name: String,
    pub kind: String,
    pub state: State,
    pub since: Option<String>,
    pub error: Option<String>,
    /// Read, passed on or delivered.
    pub passed: u64,
    pub retried: u64,
    pub dead: u64,
    pub discarded: BTreeMap<String, u64>,
    /// In the store.
    pub held: u64,
    /// In memory, about to be sent.
    pub waiting: usize,
    pub in_flight: usize,
    #[serde(default)]
    pub open_breakers: usize,
    /// Of a Kafka source, the messages of its partitions that the group has not committed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lag: Option<u64>,
    /// Of a `pipeline` or a `signal` sink, what it sends to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub to: Option<String>,
    /// Of a sink with many destinations, those that are failing.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub destinations: Vec<FailingDestination>,
    /// Of a sink, its branch.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stages: Vec<Part>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FailingDestination {
    pub name: String,
    pub state: State,
    pub since: String,
    pub error: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    #[default]
    Running,
    Paused,
    PushedBack,
    /// The last deliveries failed, but the breaker is closed.
    Failing,
    /// A source that cannot connect, or a sink whose breaker is open.
    Down,
    Blocked,
    /// Some of a sink's many destinations are failing.
    Degraded,
    Ended,
    Failed,
}

impl Runtime {
    pub async fn status(&self) -> Status {
        let (plan, reloads, sources, deliveries) = {
            let state = self.state.lock();
            let sources = state
                .pumps
                .iter()
                .map(|(path, (pump, _))| (path.to_string(), pump.state.borrow().clone()));
            let deliveries = state
                .residents
                .deliveries()
                .map(|(station, delivery)| (station.clone(), delivery.clone()));
            (
                state.plan.clone(),
                state.reloads.clone(),
                sources.collect(),
                deliveries.collect::<Vec<_>>(),
            )
        };
        let mut sinks = BTreeMap::new();
        for (station, delivery) in deliveries {
            sinks.insert(station, delivery.report().await);
        }
        let (store, signals) = (&self.context.store, self.context.signals.borrow().clone());
        let survey =
            Survey { runtime: self, summary: store.summary().clone(), signals, sources, sinks };
        let stranded = self.stranded().into_iter();
        let mut pipelines: Vec<_> =
            plan.pipelines.iter().map(|pipeline| survey.pipeline(pipeline)).collect();
        pipelines.sort_by(|a, b| a.name.cmp(&b.name));
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            started: self.started.to_string(),
            store: StoreStatus {
                bytes: survey.summary.bytes,
                limit: store.limit(),
                full: store.is_full(&survey.summary),
                nodes: survey.summary.nodes,
                error: survey.summary.write_error.clone(),
            },
            reloads,
            pipelines,
            stranded: stranded
                .map(|(queue, messages)| Stranded { name: queue.owner.to_string(), messages })
                .collect(),
        }
    }
}

struct Survey<'a> {
    runtime: &'a Runtime,
    summary: Summary,
    signals: Signals,
    sources: BTreeMap<String, SourceState>,
    sinks: BTreeMap<Station, SinkReport>,
}

impl Survey<'_> {
    fn pipeline(&self, pipeline: &Pipeline) -> PipelineStatus {
        PipelineStatus {
            name: pipeline.name.clone(),
            file: pipeline.file.path.display().to_string(),
            paused: self.signals.is_paused(&pipeline.name),
            dead_letters: self.summary.len(&QueueId::new(Kind::Dead, &pipeline.name)),
            sources: pipeline
                .sources
                .iter()
                .map(|source| self.source(&source.station, source.connector))
                .collect(),
            stages: self.stages(&pipeline.stages),
            sinks: pipeline.all_sinks().map(|sink| self.sink(sink)).collect(),
        }
    }

    fn source(&self, station: &Station, connector: &str) -> Part {
        let part = self.part(station, connector);
        let now = self.runtime.context.clock.now();
        let (state, since, error) = match self.sources.get(&*station.path).cloned() {
            Some(SourceState::Ended) => (State::Ended, None, None),
            Some(SourceState::Failed { error }) => (State::Failed, None, Some(error)),
            _ if part.state == State::Paused => return part,
            Some(SourceState::Down { since, error }) => (State::Down, Some(since), Some(error)),
            Some(SourceState::PushedBack { since }) if now.since(since) > PUSHED_BACK_AFTER => {
                (State::PushedBack, Some(since), None)
            }
            _ => return part,
        };
        Part { state, since: since.map(|time| time.to_string()), error, ..part }
    }

    fn stages(&self, specs: &[StageSpec]) -> Vec<Part> {
        specs.iter().map(|stage| self.part(&stage.station, stage.kind_name)).collect()
    }

    fn sink(&self, spec: &SinkSpec) -> Part {
        let mut part = Part {
            stages: self.stages(&spec.stages),
            to: spec.destination.inner_target().map(Into::into),
            ..self.part(&spec.station, spec.connector)
        };
        part.dead += self.part(&Station::new(Role::Condition, &spec.station.path, "when"), "").dead;
        part
    }

    fn part(&self, station: &Station, kind: &str) -> Part {
        let counters = self.runtime.context.counters(station);
        let belongs = |queue: &QueueId| match queue.kind {
            _ if queue.owner != station.path => false,
            Kind::Before(role) => role == station.role,
            Kind::Parked => self.sinks.contains_key(station),
            Kind::Priority | Kind::Delay | Kind::Wait | Kind::Throttled => {
                station.role == Role::Stage
            }
            Kind::Unclaimed => station.role == Role::Sink,
            Kind::Unpacking => station.role != Role::Sink,
            Kind::Moved => true,
            Kind::Dead | Kind::Upload | Kind::State => false,
        };
        let queues = self.summary.queues.range(QueueId::new(Kind::Priority, &station.path)..);
        let queues = queues.take_while(|(queue, _)| queue.owner == station.path);
        let mut part = Part {
            name: station.step().to_owned(),
            kind: kind.to_owned(),
            passed: counters.passed.load(Relaxed),
            retried: counters.retried.load(Relaxed),
            dead: counters.dead.load(Relaxed),
            discarded: counters
                .discarded
                .lock()
                .iter()
                .map(|(reason, count)| (reason.to_string(), *count))
                .collect(),
            held: queues.filter(|(queue, _)| belongs(queue)).map(|(_, usage)| usage.len).sum(),
            lag: match *counters.backlog.lock() {
                Some(Backlog::Messages(lag)) => Some(lag),
                _ => None,
            },
            ..Part::default()
        };
        if let Some(report) = self.sinks.get(station) {
            part.describe_delivery(report);
        }
        if self.signals.is_paused(&station.path) {
            part.state = State::Paused;
        }
        part
    }
}

impl Part {
    fn describe_delivery(&mut self, report: &SinkReport) {
        (self.waiting, self.in_flight, self.open_breakers) =
            (report.waiting, report.in_flight, report.open_breakers);
        let failing = report.outages.iter().map(|outage| FailingDestination {
            name: outage.destination.to_string(),
            state: if outage.breaker_open { State::Down } else { State::Failing },
            since: outage.since.to_string(),
            error: outage.error.clone(),
        });
        self.destinations = failing.collect();
        if let Some(only) = self.destinations.pop_if(|destination| destination.name.is_empty()) {
            (self.state, self.since, self.error) = (only.state, Some(only.since), Some(only.error));
        } else if let Some(obstacle) = &report.obstacle {
            (self.state, self.error) = (State::Blocked, Some(obstacle.clone()));
        } else if !self.destinations.is_empty() {
            self.state = State::Degraded;
        }
    }
}
