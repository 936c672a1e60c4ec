//! The engine's behaviour, on a paused clock with stand-ins at both ends.

mod delivery;
mod holds;
mod operations;
mod reload;
mod routing;
mod stages;

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::Runtime;
use super::simulation::world::{Attempt, START, Topic, World};
use crate::admin::Listing;
use crate::admin::stored::{self, Selector, Shelf};
use crate::clock::Clock;
use crate::flow::Verdict;
use crate::store::memory::MemoryDisk;

const SOURCE: &str = "sources: { in: { file: { path: in } } }\n";

struct Rig {
    world: Arc<World>,
    runtime: Arc<Runtime>,
}

impl Rig {
    /// Runs the pipeline `p`: the source `in`, then `rest`.
    async fn new(rest: &str) -> Self {
        Self::with_store_limit(rest, u64::MAX).await
    }

    async fn with_store_limit(rest: &str, limit: u64) -> Self {
        let world = World::new(MemoryDisk::new(Duration::from_millis(1), false), limit);
        let runtime =
            world.boot(Clock::starting_at(START), &[("p", &format!("{SOURCE}{rest}"))]).await;
        Self { world, runtime }
    }

    fn reload(&self, rest: &str) {
        self.world.reload(&self.runtime, &[("p", &format!("{SOURCE}{rest}"))]);
    }

    async fn restart(&mut self, rest: &str) {
        self.runtime.stop().await;
        self.runtime =
            self.world.boot(self.runtime.context.clock, &[("p", &format!("{SOURCE}{rest}"))]).await;
    }

    fn send(&self, bodies: impl IntoIterator<Item = Value>) {
        bodies.into_iter().for_each(|body| self.world.publish("in", START, body));
    }

    fn attempts(&self, sink: &str) -> Vec<Attempt> {
        self.world.attempts.lock().iter().filter(|attempt| attempt.sink == sink).cloned().collect()
    }

    fn delivered(&self, sink: &str) -> Vec<u64> {
        self.attempts(sink)
            .iter()
            .filter(|attempt| attempt.verdict == Verdict::Delivered)
            .map(Attempt::id)
            .collect()
    }

    /// Whole seconds from the start to each attempt.
    fn seconds(&self, sink: &str) -> Vec<u64> {
        self.attempts(sink).iter().map(|attempt| attempt.time.since(START).as_secs()).collect()
    }

    fn acknowledged(&self) -> usize {
        self.world.topics.lock()["in"].acknowledged.iter().filter(|&&done| done).count()
    }

    async fn list(&self, shelf: Shelf) -> Vec<Value> {
        let listing = Listing { after: None, limit: Some(10_000) };
        let page = stored::list(&self.runtime.context.store, shelf, &Selector::default(), &listing)
            .await
            .unwrap();
        page.messages.iter().map(|message| serde_json::from_str(message.get()).unwrap()).collect()
    }

    /// Each dead letter's `id`, step and reason.
    async fn dead(&self) -> Vec<String> {
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let describe = |letter: &Value| {
            format!(
                "{} {} {}",
                letter["body"]["id"],
                text(&letter["step"]),
                text(&letter["reason"])
            )
        };
        self.list(Shelf::Dead).await.iter().map(describe).collect()
    }
}

fn ids(range: std::ops::Range<u64>) -> impl Iterator<Item = Value> {
    range.map(|id| serde_json::json!({ "id": id }))
}

async fn pass(duration: &str) {
    tokio::time::sleep(crate::units::parse_duration(duration).unwrap()).await;
}

fn sorted(mut ids: Vec<u64>) -> Vec<u64> {
    ids.sort_unstable();
    ids
}
