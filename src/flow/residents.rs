//! The parts of the graph that outlive a reload, by name.
//!
//! A resident whose name goes away is retired, not dropped: messages may still be on their way to it,
//! and if the name comes back there must not be two owners of one queue.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Context, Delivery, Hold, Target};
use crate::message::Station;
use crate::store::{Kind, QueueId};

pub struct Residents {
    context: Arc<Context>,
    holds: BTreeMap<QueueId, Arc<Hold>>,
    deliveries: BTreeMap<Station, Arc<Delivery>>,
    /// The queues whose owners were asked for since the last [`Self::retire_the_rest`].
    wanted: BTreeSet<QueueId>,
}

impl Residents {
    pub fn new(context: &Arc<Context>) -> Self {
        let (holds, deliveries, wanted) = Default::default();
        Self { context: Arc::clone(context), holds, deliveries, wanted }
    }

    pub fn hold(&mut self, queue: QueueId) -> Arc<Hold> {
        self.wanted.insert(queue.clone());
        Arc::clone(
            self.holds.entry(queue.clone()).or_insert_with(|| Hold::spawn(&self.context, queue)),
        )
    }

    pub fn delivery(&mut self, target: Target) -> Arc<Delivery> {
        let station = target.outlet.station.clone();
        self.wanted.insert(QueueId::new(Kind::Parked, &station.path));
        if let Some(delivery) = self.deliveries.get(&station) {
            delivery.direct(Some(target));
            return Arc::clone(delivery);
        }
        Arc::clone(self.deliveries.entry(station).or_insert(Delivery::spawn(target)))
    }

    pub fn deliveries(&self) -> impl Iterator<Item = (&Station, &Arc<Delivery>)> {
        self.deliveries.iter()
    }

    pub fn hold_queues(&self) -> Vec<QueueId> {
        self.holds.keys().cloned().collect()
    }

    /// Ends a round of wiring. Returns the queues that are being served; any other is stranded.
    pub fn retire_the_rest(&mut self) -> BTreeSet<QueueId> {
        let wanted = std::mem::take(&mut self.wanted);
        let holds = self.holds.iter().filter(|(queue, _)| !wanted.contains(queue));
        holds.for_each(|(_, hold)| hold.direct(None));
        let is_wanted =
            |station: &Station| wanted.contains(&QueueId::new(Kind::Parked, &station.path));
        let deliveries = self.deliveries.iter().filter(|(station, _)| !is_wanted(station));
        deliveries.for_each(|(_, delivery)| delivery.direct(None));
        wanted
    }
}
