//! The parts of the graph that outlive a reload, by name.
//!
//! A resident whose name goes away is retired, not dropped: messages may still be on their way to it,
//! and if the name comes back there must not be two owners of one queue.

use std::any::{Any, TypeId};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Context, Delivery, Hold, Target};
use crate::message::Station;
use crate::store::{Kind, QueueId};

pub struct Residents {
    context: Arc<Context>,
    holds: BTreeMap<QueueId, Arc<Hold>>,
    deliveries: BTreeMap<Station, Arc<Delivery>>,
    /// Whatever else stages keep, by its type and their path.
    others: BTreeMap<(TypeId, Arc<str>), Other>,
    /// The queues whose owners were asked for since the last [`Self::retire_the_rest`].
    wanted: BTreeSet<QueueId>,
}

/// A long-lived part of a stage.
pub trait Resident: Any + Send + Sync {
    /// Its name has gone from the pipelines. It is directed again if the name returns.
    fn retire(&self) {}
}

struct Other {
    resident: Arc<dyn Resident>,
    is_wanted: bool,
}

impl Residents {
    pub fn new(context: &Arc<Context>) -> Self {
        let (holds, deliveries, others, wanted) = Default::default();
        Self { context: Arc::clone(context), holds, deliveries, others, wanted }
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

    /// The `T` of the station at `path`, made if there is none. It serves the queue of kind `serves`.
    pub fn get<T: Resident>(
        &mut self,
        path: &Arc<str>,
        serves: Option<Kind>,
        make: impl Fn() -> Arc<T>,
    ) -> Arc<T> {
        self.wanted.extend(serves.map(|kind| QueueId::new(kind, path)));
        let other = self
            .others
            .entry((TypeId::of::<T>(), Arc::clone(path)))
            .or_insert_with(|| Other { resident: make(), is_wanted: true });
        other.is_wanted = true;
        let any: Arc<dyn Any + Send + Sync> = other.resident.clone();
        any.downcast().unwrap_or_else(|_| make())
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
        for other in self.others.values_mut() {
            if !std::mem::take(&mut other.is_wanted) {
                other.resident.retire();
            }
        }
        wanted
    }
}
