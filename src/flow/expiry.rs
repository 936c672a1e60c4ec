//! Dead-letters held messages that are past their time to live. They are ranked by something else,
//! so finding them takes a sweep.

use std::sync::Arc;
use std::time::Duration;

use super::{Batch, Hold, Outlet, Phase};
use crate::clock::Time;
use crate::message::{Custody, Intake, Message};
use crate::script::Fault;
use crate::store::{Error, Rank};

const PAGE: usize = 1024;
/// The rest between sweeps grows with the queue, which keeps them to a few percent of a core.
const REST_PER_MESSAGE: Duration = Duration::from_micros(30);
const SHORTEST_REST: Duration = Duration::from_millis(100);

pub fn bury_expired(mut batch: Batch, outlet: &Outlet) -> Batch {
    let now = outlet.context.clock.now();
    let expired =
        batch.extract_if(.., |envelope| envelope.message.meta.due.is_some_and(|due| due <= now));
    expired.for_each(|envelope| {
        outlet.bury(envelope, &Fault::new("expired", "it waited past its `ttl`"));
    });
    batch
}

pub async fn sweep(hold: Arc<Hold>) {
    let (clock, mut releases) = (hold.context.clock, hold.release.subscribe());
    loop {
        let release = releases.borrow_and_update().clone();
        let mut next_sweep = None;
        if let Some((ttl, outlet)) =
            release.as_ref().and_then(|release| Some((release.ttl?, &release.outlet)))
        {
            let started = clock.now();
            let _working = hold.context.intakes.token();
            let Ok(earliest) = sweep_once(&hold, outlet).await else { return };
            let held = u32::try_from(hold.context.store.len(&hold.queue)).unwrap_or(u32::MAX);
            let rested = clock.now() + SHORTEST_REST.max(REST_PER_MESSAGE * held);
            next_sweep = Some(earliest.min(started + ttl).max(rested));
        }
        let ttl = release.and_then(|release| release.ttl);
        let ttl_changes = releases.wait_for(|now| now.as_ref().and_then(|now| now.ttl) != ttl);
        tokio::select! {
        biased;
        () = async { drop(ttl_changes.await) } => {}
                    () = clock.reach(next_sweep) => {}
                }
    }
}

/// Returns the earliest expiry among the messages that are left.
async fn sweep_once(hold: &Hold, outlet: &Outlet) -> Result<Time, Error> {
    let (context, queue) = (&hold.context, &hold.queue);
    let (mut from, mut earliest) = (Rank::FIRST, Time(i64::MAX));
    let mut intake = Intake::new(Custody::Store);
    while context.signals.borrow().phase == Phase::Running {
        let page = context.store.scan(queue.clone(), from, PAGE).await?;
        let Some(last) = page.last() else { break };
        from = last.rank.successor();
        let (now, mut expired) = (context.clock.now(), Vec::new());
        for entry in page {
            match Message::decode(&entry.value).ok().and_then(|message| message.meta.due) {
                Some(due) if due <= now => expired.push(entry.rank),
                due => earliest = earliest.min(due.unwrap_or(earliest)),
            }
        }
        let leased = context.store.lease(queue.clone(), expired).await?;
        bury_expired(hold.open(leased, &mut intake), outlet);
        while !intake.is_idle() {
            hold.settle(&intake.settled().await);
        }
    }
    Ok(earliest)
}
