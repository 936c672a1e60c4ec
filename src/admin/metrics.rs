//! `/metrics`. Nothing is kept for it alone: a scrape reads the same counts as `status`. Labels are the
//! names in the pipeline files, and reasons, of which each station counts a limited number apart.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use super::Shared;
use crate::connectors::http::server::Refusal;
use crate::flow::{Counters, Histogram};
use crate::message::Station;
use crate::runtime::status::{Part, State as Condition, Status};
use crate::store::Role;

type Labels = Vec<(&'static str, String)>;

enum Reading {
    Counter(u64),
    Gauge(u64),
    Histogram(f64, Vec<(f64, u64)>),
}

/// The series of each metric, by its name and its help.
#[derive(Default)]
struct Scrape(BTreeMap<(&'static str, &'static str), Vec<(Labels, Reading)>>);

pub(super) async fn scrape(
    State(shared): State<Arc<Shared>>,
) -> Result<impl IntoResponse, Refusal> {
    let runtime = shared.runtime()?;
    let (status, mut scrape) = (runtime.status().await, Scrape::default());
    scrape.process(&status);
    for pipeline in &status.pipelines {
        let labels = vec![("pipeline", pipeline.name.clone())];
        scrape.add(
            "dead_letters",
            "Dead letters in the store.",
            &labels,
            Reading::Gauge(pipeline.dead_letters),
        );
        for (role, part) in pipeline.parts() {
            let own = [("role", format!("{role:?}").to_lowercase()), ("step", part.name.clone())];
            let counters =
                runtime.context.counters(&Station::new(role, &pipeline.name, &part.name));
            scrape.part(role, part, &counters, &[&labels[..], &own].concat());
        }
    }
    for (station, counters) in
        runtime.context.all_counters().iter().filter(|(station, _)| station.role == Role::Router)
    {
        let labels =
            [("pipeline", station.pipeline()), ("role", "router"), ("step", station.step())];
        let unrouted = counters.dead.load(std::sync::atomic::Ordering::Relaxed);
        scrape.outcome(&labels.map(|(name, value)| (name, value.to_owned())), "dead", unrouted);
    }
    let (mut registry, mut text) = (Registry::with_prefix("humpyard"), String::new());
    registry.register_collector(Box::new(scrape));
    prometheus_text::encode(&mut text, &registry).map_err(Refusal::busy)?;
    Ok(([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text))
}

fn with(labels: &[(&'static str, String)], name: &'static str, value: &str) -> Labels {
    [labels, &[(name, value.to_owned())]].concat()
}

impl Scrape {
    fn add(
        &mut self,
        name: &'static str,
        help: &'static str,
        labels: &[(&'static str, String)],
        reading: Reading,
    ) {
        self.0.entry((name, help)).or_default().push((labels.to_vec(), reading));
    }

    fn process(&mut self, Status { version, store, reloads, stranded, .. }: &Status) {
        self.add("build_info", "The version.", &with(&[], "version", version), Reading::Gauge(1));
        for (result, count) in [("succeeded", reloads.succeeded), ("failed", reloads.failed)] {
            self.add(
                "reloads",
                "Reloads of the pipeline files.",
                &with(&[], "result", result),
                Reading::Counter(count),
            );
        }
        let memory = memory_stats::memory_stats().map_or(0, |usage| usage.physical_mem as u64);
        let gauges = [
            (
                "last_reload_successful",
                "0 while an old version runs because the files are bad.",
                reloads.error.is_none().into(),
            ),
            ("store_bytes", "What the store holds.", store.bytes),
            ("store_limit_bytes", "What the store may hold.", store.limit),
            ("store_full", "1 while the store takes no more from sources.", store.full.into()),
            (
                "stranded_messages",
                "Held under names that no pipeline has.",
                stranded.iter().map(|each| each.messages).sum(),
            ),
            ("resident_memory_bytes", "The memory of the process.", memory),
        ];
        gauges
            .into_iter()
            .for_each(|(name, help, value)| self.add(name, help, &[], Reading::Gauge(value)));
    }

    fn outcome(&mut self, labels: &[(&'static str, String)], outcome: &str, count: u64) {
        let help = "Messages that have left a step, by outcome.";
        self.add("messages", help, &with(labels, "outcome", outcome), Reading::Counter(count));
    }

    fn part(
        &mut self,
        role: Role,
        part: &Part,
        counters: &Counters,
        labels: &[(&'static str, String)],
    ) {
        let passed = match role {
            Role::Source => "read",
            Role::Sink => "delivered",
            _ => "passed",
        };
        for (outcome, count) in [
            (passed, part.passed),
            ("discarded", part.discarded.values().sum()),
            ("dead", part.dead),
        ] {
            self.outcome(labels, outcome, count);
        }
        self.add(
            "retries",
            "Tries that failed and will be made again.",
            labels,
            Reading::Counter(part.retried),
        );
        for (reason, &count) in &part.discarded {
            self.add(
                "discards",
                "Discarded messages, by reason.",
                &with(labels, "reason", reason),
                Reading::Counter(count),
            );
        }
        let is_down = matches!(part.state, Condition::Down | Condition::Failed);
        let gauges = [
            ("held_messages", "Messages in the store.", Some(part.held)),
            (
                "sending_messages",
                "Messages in flight, or in memory and about to be.",
                (role != Role::Source).then_some((part.in_flight + part.waiting) as u64),
            ),
            (
                "open_breakers",
                "Destinations whose breaker is open.",
                (role != Role::Source).then_some(part.open_breakers as u64),
            ),
            ("paused", "1 while paused.", Some((part.state == Condition::Paused).into())),
            (
                "source_up",
                "0 while a source cannot connect.",
                (role == Role::Source).then_some((!is_down).into()),
            ),
            (
                "kafka_lag_messages",
                "Not yet committed, on the partitions of this process.",
                part.lag,
            ),
        ];
        for (name, help, value) in gauges {
            value.into_iter().for_each(|value| self.add(name, help, labels, Reading::Gauge(value)));
        }
        self.histogram(
            "send_duration_seconds",
            "How long each send took.",
            labels,
            &counters.duration,
        );
        self.histogram("latency_seconds", "From meta.time to delivery.", labels, &counters.latency);
        self.histogram(
            "timer_lateness_seconds",
            "From a timer's due time to its release.",
            labels,
            &counters.lateness,
        );
    }

    fn histogram(
        &mut self,
        name: &'static str,
        help: &'static str,
        labels: &[(&'static str, String)],
        histogram: &Histogram,
    ) {
        let (sum, buckets) = histogram.read();
        if buckets.iter().any(|&(_, count)| count > 0) {
            self.add(name, help, labels, Reading::Histogram(sum, buckets));
        }
    }
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for ((name, help), all) in &self.0 {
            let kind = match all.first() {
                Some((_, Reading::Counter(_))) => MetricType::Counter,
                Some((_, Reading::Histogram(..))) => MetricType::Histogram,
                _ => MetricType::Gauge,
            };
            let mut metric = encoder.encode_descriptor(name, help, None, kind)?;
            for (labels, reading) in all {
                let mut series = metric.encode_family(labels)?;
                match reading {
                    Reading::Counter(count) => {
                        series.encode_counter::<NoLabelSet, _, u64>(count, None)?;
                    }
                    Reading::Gauge(value) => series.encode_gauge(&(*value as f64))?,
                    Reading::Histogram(sum, buckets) => {
                        let count = buckets.iter().map(|(_, count)| count).sum();
                        series.encode_histogram::<NoLabelSet>(*sum, count, buckets, None)?;
                    }
                }
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Scrape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.keys()).finish()
    }
}
