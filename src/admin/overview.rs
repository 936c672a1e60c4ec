//! Held messages, counted by priority and by due time. It reads only the front of each queue, so it
//! takes no longer with a million than with twenty thousand.

use std::collections::BTreeMap;

use serde::Serialize;

use super::stored::{Selector, Shelf, reason_held};
use super::walk::Walk;
use crate::flow::Context;
use crate::message::Message;
use crate::store::{Error, Kind, QueueId};

const MAX_READ: usize = 20_000;
const MAX_BYTES_READ: usize = 32 << 20;
const PAGE: usize = 1024;
const MAX_PRIORITIES: usize = 12;
/// Each with the seconds that it reaches to.
const HORIZONS: [(&str, u64); 7] = [
    ("due", 0),
    ("within 1m", 60),
    ("within 10m", 600),
    ("within 1h", 3600),
    ("within 1d", 86_400),
    ("within 7d", 7 * 86_400),
    ("later", u64::MAX),
];

type Counts = Vec<(String, u64)>;

#[derive(Serialize)]
pub struct Overview {
    /// Of all.
    by_reason: BTreeMap<&'static str, u64>,
    by_priority: Counts,
    by_due: Counts,
    /// Those that were not read: they leave their queues after the ones that were.
    uncounted: u64,
}

pub async fn of_held(context: &Context, selector: &Selector) -> Result<Overview, Error> {
    let (store, now) = (&context.store, context.clock.now());
    let queues = store.summary().queues.clone();
    let queues =
        Vec::from_iter(queues.into_iter().filter(|(queue, _)| selector.covers(Shelf::Held, queue)));
    let (mut by_reason, mut priorities, mut due, mut uncounted) =
        (BTreeMap::new(), Vec::new(), [0; HORIZONS.len()], 0);
    for (owner, usage) in &queues {
        *by_reason.entry(reason_held(owner.kind)).or_default() += usage.len;
        let (mut walk, mut read, mut bytes) =
            (Walk::new(store, |queue: &QueueId| queue == owner), 0, 0);
        let mut effort = 0;
        while let Some((_, entries)) = walk.page(PAGE).await? {
            // A lane of one message costs as much to fetch as many messages of one lane.
            effort += entries.len().max(PAGE / 16);
            read += entries.len() as u64;
            bytes += entries.iter().map(|entry| entry.value.len()).sum::<usize>();
            for message in entries.iter().filter_map(|entry| Message::decode(&entry.value).ok()) {
                priorities.extend(message.meta.priority);
                // At a `priority` stage, the due time is when the message expires.
                if let Some(time) = message.meta.due.filter(|_| owner.kind != Kind::Priority) {
                    let left = time.since(now).as_secs_f64().ceil() as u64;
                    due[HORIZONS.partition_point(|&(_, reach)| reach < left)] += 1;
                }
            }
            if effort >= MAX_READ / queues.len() || bytes >= MAX_BYTES_READ / queues.len() {
                uncounted += usage.len.saturating_sub(read);
                break;
            }
        }
    }
    let by_due =
        HORIZONS.iter().zip(due).map(|((name, _), count)| ((*name).to_owned(), count)).collect();
    Ok(Overview { by_reason, by_priority: group(priorities), by_due, uncounted })
}

/// Highest first. Many different numbers are put into ranges.
fn group(mut priorities: Vec<f64>) -> Counts {
    priorities.sort_by(|a, b| b.total_cmp(a));
    let runs = Vec::from_iter(priorities.chunk_by(|a, b| a == b));
    let count = |runs: &[&[f64]]| {
        let (highest, lowest) = (runs[0][0], runs[runs.len() - 1][0]);
        let name =
            if runs.len() == 1 { highest.to_string() } else { format!("{lowest} to {highest}") };
        (name, runs.iter().map(|run| run.len() as u64).sum())
    };
    runs.chunks(runs.len().div_ceil(MAX_PRIORITIES).max(1)).map(count).collect()
}
