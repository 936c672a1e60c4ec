//! Each pipeline's totals over the last minutes, so that a chart is full as soon as it is opened.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;

use crate::runtime::{Runtime, Totals};

const EVERY: Duration = Duration::from_secs(2);
/// Ten minutes.
const SAMPLES: usize = 301;

#[derive(Clone, Serialize)]
pub struct Sample {
    /// Unix milliseconds.
    time: i64,
    #[serde(flatten)]
    totals: Totals,
}

#[derive(Default)]
pub struct History(Mutex<BTreeMap<String, VecDeque<Sample>>>);

impl History {
    pub async fn keep(&self, runtime: &Runtime) {
        loop {
            let time = runtime.context.clock.now().millis();
            for (pipeline, totals) in runtime.totals() {
                let mut all = self.0.lock();
                let samples = all.entry(pipeline).or_default();
                samples.drain(..(samples.len() + 1).saturating_sub(SAMPLES));
                samples.push_back(Sample { time, totals });
            }
            tokio::time::sleep(EVERY).await;
        }
    }

    pub fn of(&self, pipeline: &str) -> Vec<Sample> {
        self.0.lock().get(pipeline).cloned().unwrap_or_default().into()
    }
}
