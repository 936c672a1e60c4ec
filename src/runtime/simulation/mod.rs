//! The real engine on a paused clock, under random graphs, failures, reloads, stops and crashes.
//!
//! Everything follows from one seed. `HUMPYARD_SEEDS=0..10000 cargo test --lib simulation` runs more of
//! them, and a range of one repeats a failure.

mod checks;
mod scenario;
pub mod world;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use scenario::{Graph, Path};
use serde_json::json;
use tokio::time::{sleep, timeout};
use world::{START, World};

use super::Runtime;
use crate::clock::{Clock, Time};
use crate::flow::Verdict;
use crate::message::Message;
use crate::store::memory::MemoryDisk;
use crate::store::{Kind, Rank};

const SEEDS: Range<u64> = 0..300;
const MUST_END_WITHIN: Duration = Duration::from_secs(48 * 3600);
/// Far fewer than a run has, and more than the byte budgets of a test build let into one sink.
const MAX_IN_MEMORY: usize = 600;

struct Simulation {
    rng: Rng,
    world: Arc<World>,
    graph: Graph,
    now: Time,
    crashes: bool,
    /// Something has happened after which a message may come twice.
    may_repeat: bool,
    /// The dead letters in the store at the end.
    stored_dead: Vec<Message>,
}

enum Ending {
    Crash,
    Stop,
    Finish,
}

impl Simulation {
    fn new(seed: u64, syncs_late: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        fastrand::seed(seed);
        let disk = MemoryDisk::new(Duration::from_millis(rng.u64(..8)), syncs_late);
        let world = World::new(disk, rng.choice([u64::MAX, u64::MAX, 20_000]).unwrap());
        let sources: Vec<_> = (0..rng.usize(1..3)).map(|index| format!("topic{index}")).collect();
        let graph = Graph::random(&mut rng, "first", sources);
        let mut simulation = Self {
            crashes: rng.bool(),
            rng,
            world,
            graph,
            now: START,
            may_repeat: false,
            stored_dead: Vec::new(),
        };
        simulation.publish();
        simulation.plan_sink_trouble();
        simulation
    }

    fn publish(&mut self) {
        let (rng, mut time) = (&mut self.rng, START);
        let (keys, gap) = (rng.choice([1, 3, 40]).unwrap(), rng.choice([1, 60]).unwrap());
        for id in 1..=rng.choice([40, 150, 150, 150, 150, 150, 150, 1000]).unwrap() {
            time = time + Duration::from_millis(rng.u64(..gap));
            let (topic, key) = (rng.choice(&self.graph.sources).unwrap(), rng.u64(..keys));
            let key_text = (rng.u8(..4) > 0).then(|| format!("{topic}-{key}"));
            let body = json!({ "id": id, "key": key_text, "priority": key % 3, "tenant": rng.u8(..3), "wait": rng.u64(..3000) });
            self.world.publish(topic, time, body);
        }
        self.world
            .topics
            .lock()
            .values_mut()
            .for_each(|topic| (topic.finite, topic.by_offset) = (true, rng.bool()));
    }

    fn plan_sink_trouble(&mut self) {
        let rng = &mut self.rng;
        let mut sinks: Vec<_> =
            self.graph.paths(&Path::default()).into_iter().map(|path| path.sink).collect();
        sinks.push("dead_letter".into());
        let outage = |_| {
            let from = START + Duration::from_millis(rng.u64(..8000));
            let retry_after = rng.bool().then(|| Duration::from_millis(rng.u64(..3000)));
            let verdict = match rng.u8(..3) {
                0 => Verdict::failed("500"),
                _ => Verdict::Unavailable { error: "503".into(), retry_after },
            };
            (
                rng.choice(&sinks).unwrap().clone(),
                rng.bool().then(|| rng.u64(..3)),
                from..from + Duration::from_millis(rng.u64(..20_000)),
                verdict,
            )
        };
        let outages: Vec<_> = (0..3).map(outage).collect();
        let mut tries = HashMap::<_, u32>::new();
        self.world.behave(move |attempt| {
            let is_hit =
                |(sink, tenant, during, _): &&(String, Option<u64>, Range<Time>, Verdict)| {
                    *sink == attempt.sink
                        && during.contains(&attempt.time)
                        && tenant.is_none_or(|tenant| attempt.body["tenant"] == tenant)
                };
            let tries = tries
                .entry((attempt.sink.clone(), attempt.id()))
                .and_modify(|tries| *tries += 1)
                .or_insert(1);
            match (outages.iter().find(is_hit), attempt.id()) {
                (Some((.., verdict)), _) => verdict.clone(),
                (_, id) if id % 37 == 0 => Verdict::rejected("400"),
                (_, id) if id % 41 == 0 => Verdict::failed("always"),
                (_, id) if id % 17 == 0 && *tries < 3 => Verdict::failed("flaky"),
                (_, id) if id % 43 == 0 && *tries < 8 => Verdict::unavailable("only this one"),
                _ => Verdict::Delivered,
            }
        });
        let (mut latencies, slowest) = (rng.fork(), rng.choice([3, 40, 40, 900]).unwrap());
        *self.world.latency.lock() =
            Box::new(move |_, _| Duration::from_millis(latencies.u64(..slowest)));
    }

    fn run(mut self) -> Result<(), String> {
        for _ in 0..self.rng.usize(..6) {
            let ending = if self.crashes && self.rng.bool() { Ending::Crash } else { Ending::Stop };
            self.live(&ending)?;
            self.now = self.now + Duration::from_millis(self.rng.u64(..500));
        }
        self.live(&Ending::Finish)?;
        checks::all(&self)
    }

    /// One process, from start to end. Dropping its executor drops every task where it stands.
    fn live(&mut self, ending: &Ending) -> Result<(), String> {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        #[cfg(tokio_unstable)]
        builder.rng_seed(tokio::runtime::RngSeed::from_bytes(&self.now.0.to_be_bytes()));
        let executor = builder.enable_time().start_paused(true).build().unwrap();
        let outcome = executor.block_on(async {
            let clock = Clock::starting_at(self.now);
            let files = self.graph.files(&mut self.rng);
            let runtime = self.world.boot(clock, &borrow(&files)).await;
            for _ in 0..self.rng.usize(..8) {
                let longest = self.rng.choice([10, 200, 2000]).unwrap();
                sleep(Duration::from_millis(self.rng.u64(..longest))).await;
                self.disturb(&runtime).await?;
            }
            sleep(Duration::from_millis(self.rng.u64(..100))).await;
            self.end(&runtime, ending).await?;
            self.now = clock.now();
            checks::ensure(!runtime.context.signals.borrow().broken, || "a task panicked".into())
        });
        drop(executor);
        self.world.disk.lose_unsynced();
        outcome
    }

    async fn disturb(&mut self, runtime: &Runtime) -> Result<(), String> {
        let a_while = Duration::from_millis(self.rng.u64(..3000));
        match self.rng.u8(..8) {
            0 => {
                self.world.disk.set_full(true);
                sleep(a_while).await;
                self.world.disk.set_full(false);
            }
            1 => {
                let target =
                    self.rng.choice(runtime.plan().paths().collect::<Vec<_>>()).unwrap().to_owned();
                if runtime.set_paused(&target, true).await.is_ok() {
                    sleep(a_while).await;
                    runtime.set_paused(&target, false).await.unwrap();
                }
            }
            2 => {
                // Every name goes away, and comes back.
                self.world.reload(runtime, &[]);
                sleep(a_while).await;
                self.world.reload(runtime, &borrow(&self.graph.files(&mut self.rng)));
            }
            _ => self.world.reload(runtime, &borrow(&self.graph.files(&mut self.rng))),
        }
        let status = runtime.status().await;
        let fullest = status
            .pipelines
            .iter()
            .flat_map(|pipeline| &pipeline.sinks)
            .map(|sink| sink.waiting + sink.in_flight)
            .max();
        checks::ensure(fullest <= Some(MAX_IN_MEMORY), || {
            format!("a sink has {fullest:?} messages in memory")
        })
    }

    async fn end(&mut self, runtime: &Runtime, ending: &Ending) -> Result<(), String> {
        match ending {
            Ending::Crash => {
                self.may_repeat = true;
                return Ok(());
            }
            Ending::Stop => {}
            Ending::Finish => {
                let finish = async {
                    loop {
                        tokio::select! {
                            biased;
                            () = runtime.finished() => break,
                            // Dead letters take up room until an operator deals with them.
                            () = sleep(Duration::from_secs(600)) => self.collect_dead(runtime).await,
                        }
                    }
                };
                if timeout(MUST_END_WITHIN, finish).await.is_err() {
                    return Err(format!(
                        "the run does not end: {:#?}",
                        runtime.status().await.pipelines
                    ));
                }
                self.collect_dead(runtime).await;
            }
        }
        let began = tokio::time::Instant::now();
        runtime.stop().await;
        // A flight that is split to find its culprit can outlast a stop, and is then unanswered.
        self.may_repeat |= !runtime.context.intakes.is_empty()
            && runtime
                .status()
                .await
                .pipelines
                .iter()
                .flat_map(|p| &p.sinks)
                .any(|sink| sink.in_flight > 0);
        checks::ensure(began.elapsed() <= Duration::from_secs(20), || {
            "a stop took over 20 s".into()
        })
    }

    async fn collect_dead(&mut self, runtime: &Runtime) {
        let store = &runtime.context.store;
        let queues: Vec<_> = store
            .summary()
            .queues
            .keys()
            .filter(|queue| queue.kind == Kind::Dead)
            .cloned()
            .collect();
        for queue in queues {
            let all = store.scan(queue.clone(), Rank::FIRST, usize::MAX).await.unwrap();
            let leased = store
                .lease(queue.clone(), all.iter().map(|entry| entry.rank).collect())
                .await
                .unwrap();
            self.stored_dead
                .extend(leased.iter().map(|entry| Message::decode(&entry.value).unwrap()));
            store.tidy(vec![crate::store::Op::Remove(
                queue,
                leased.iter().map(|entry| entry.rank).collect(),
            )]);
        }
    }
}

fn borrow(files: &[(String, String)]) -> Vec<(&str, &str)> {
    files.iter().map(|(name, text)| (name.as_str(), text.as_str())).collect()
}

#[test]
fn the_promises_hold_for_every_seed() {
    let asked = std::env::var("HUMPYARD_SEEDS").ok().map(|range| {
        let (from, to) = range.split_once("..").expect("HUMPYARD_SEEDS is FROM..TO");
        from.parse().unwrap()..to.parse().unwrap()
    });
    let failure =
        |seed| Some(format!("seed {seed}: {}", Simulation::new(seed, false).run().err()?));
    let failures: Vec<_> = asked.unwrap_or(SEEDS).filter_map(failure).take(5).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn an_acknowledgement_before_the_sync_is_caught() {
    let loses =
        |seed| Simulation::new(seed, true).run().is_err_and(|failure| failure.starts_with("lost"));
    assert!(SEEDS.into_iter().any(loses));
}

#[test]
#[cfg(tokio_unstable)]
fn a_seed_always_gives_the_same_run() {
    let trace = |seed| {
        let simulation = Simulation::new(seed, false);
        let world = Arc::clone(&simulation.world);
        _ = simulation.run();
        world.attempts.lock().iter().map(|attempt| (attempt.time, attempt.id())).collect::<Vec<_>>()
    };
    (0..5).for_each(|seed| assert_eq!(trace(seed), trace(seed), "seed {seed}"));
}
