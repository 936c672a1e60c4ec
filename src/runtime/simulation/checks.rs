//! The promises, checked against what the simulated world saw.

use std::collections::{BTreeMap, HashMap};

use super::Simulation;
use super::scenario::{ATTEMPTS, Path};
use super::world::Attempt;
use crate::flow::Verdict;
use crate::message::Message;

/// What the byte budget of a test build comes to, in these messages, and a batch more.
const MAX_OUTSTANDING: usize = 130;

pub fn ensure(holds: bool, otherwise: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise()) }
}

pub fn all(simulation: &Simulation) -> Result<(), String> {
    let (attempts, topics) = (simulation.world.attempts.lock(), simulation.world.topics.lock());
    let buried = attempts
        .iter()
        .filter(|attempt| attempt.sink == "dead_letter" && attempt.verdict == Verdict::Delivered);
    let dead: Vec<_> =
        buried.map(|attempt| &attempt.message).chain(&simulation.stored_dead).collect();
    let first_read: BTreeMap<_, _> =
        topics.values().flat_map(|topic| topic.first_read.clone()).collect();
    for (name, topic) in &*topics {
        ensure(topic.acknowledged.iter().all(|&done| done), || {
            format!("{name} was not acknowledged to its end")
        })?;
        ensure(topic.most_outstanding <= MAX_OUTSTANDING, || {
            format!("{name} had {} messages out", topic.most_outstanding)
        })?;
    }
    for path in simulation.graph.paths(&Path::default()) {
        let seen: Vec<_> = attempts.iter().filter(|attempt| attempt.sink == path.sink).collect();
        each_once(&path, first_read.keys().copied(), &seen, &dead, simulation.may_repeat)?;
        if path.keeps_order() {
            in_order_by_key(&seen)?;
        }
        for attempt in &seen {
            let earliest = first_read[&attempt.id()]
                + path.shortest_time(attempt.id(), attempt.body["wait"].as_u64().unwrap());
            ensure(attempt.time >= earliest, || {
                format!("early: {} at {}", attempt.id(), path.sink)
            })?;
        }
    }
    Ok(())
}

fn id_of(message: &Message) -> u64 {
    serde_json::from_slice::<serde_json::Value>(message.bytes()).unwrap()["id"].as_u64().unwrap()
}

fn each_once(
    path: &Path,
    ids: impl Iterator<Item = u64>,
    seen: &[&Attempt],
    dead: &[&Message],
    may_repeat: bool,
) -> Result<(), String> {
    let mut deliveries = HashMap::<_, usize>::new();
    let delivered = seen.iter().filter(|attempt| attempt.verdict == Verdict::Delivered);
    delivered.for_each(|attempt| *deliveries.entry(attempt.id()).or_default() += 1);
    let mut deaths = HashMap::<_, usize>::new();
    for message in dead {
        let (id, death) = (id_of(message), message.meta.death.as_ref().unwrap());
        if death.station.step() == path.sink {
            let against = |attempt: &&&Attempt| {
                attempt.id() == id && !matches!(attempt.verdict, Verdict::Unavailable { .. })
            };
            let needed = if death.reason == "rejected" { 1 } else { ATTEMPTS as usize };
            ensure(seen.iter().filter(against).count() >= needed, || {
                format!("{id} died at {} too soon", path.sink)
            })?;
        }
        *deaths.entry(id).or_default() += usize::from(path.passes_through(death.station.step()));
    }
    for id in ids {
        let delivered = deliveries.get(&id).copied().unwrap_or(0);
        let outcomes = delivered + deaths.get(&id).copied().unwrap_or(0);
        ensure(path.takes(id) || delivered == 0, || format!("misrouted: {id} at {}", path.sink))?;
        ensure(!path.takes(id) || outcomes >= 1, || {
            format!("lost: {id} on its way to {}", path.sink)
        })?;
        ensure(may_repeat || outcomes <= 1, || format!("repeated: {id} at {}", path.sink))?;
    }
    Ok(())
}

/// Of first deliveries. A message that had used all its attempts was given up on, and may only come
/// again after a crash, by which time others have rightly gone ahead.
fn in_order_by_key(seen: &[&Attempt]) -> Result<(), String> {
    let (mut latest, mut failures, mut delivered) =
        (HashMap::new(), HashMap::<_, u32>::new(), std::collections::HashSet::new());
    for attempt in seen {
        let (id, Some(key)) = (attempt.id(), attempt.body["key"].as_str()) else { continue };
        let failures = failures.entry(id).or_default();
        *failures += u32::from(matches!(attempt.verdict, Verdict::Failed { .. }));
        if attempt.verdict == Verdict::Delivered && delivered.insert(id) && *failures < ATTEMPTS {
            let before = latest.insert(key, id);
            ensure(before < Some(id), || {
                format!("out of order: {id} after {before:?} at {}", attempt.sink)
            })?;
        }
    }
    Ok(())
}
