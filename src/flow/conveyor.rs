//! For a stage that asks the store about each batch: many can be under way, and they go on in the
//! order in which they came, through reloads too.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::sync::{mpsc, watch};

use super::{Batch, Demand, Next, Outlet, Resident, Site};
use crate::message::Custody;

pub struct Conveyor {
    work: mpsc::UnboundedSender<(usize, BoxFuture<'static, Batch>)>,
    exit: watch::Sender<(Outlet, Next)>,
    /// Messages that have been put on and have not come off.
    load: watch::Sender<usize>,
}

impl Resident for Conveyor {}

impl Conveyor {
    pub fn at(site: &mut Site<'_>) -> Arc<Self> {
        let exit = (site.outlet.clone(), Arc::clone(&site.next));
        let conveyor =
            site.residents.get(&site.outlet.station.path, None, || Self::spawn(exit.clone()));
        conveyor.exit.send_replace(exit);
        conveyor
    }

    fn spawn(exit: (Outlet, Next)) -> Arc<Self> {
        let (context, (work, mut queue)) = (Arc::clone(&exit.0.context), mpsc::unbounded_channel());
        let conveyor =
            Arc::new(Self { work, exit: watch::Sender::new(exit), load: watch::Sender::default() });
        let (exit, load) = (conveyor.exit.subscribe(), conveyor.load.clone());
        context.spawn(async move {
            while let Some((count, work)) = queue.recv().await {
                let batch = work.await;
                let (outlet, next) = exit.borrow().clone();
                outlet.passed(&batch);
                if !batch.is_empty() {
                    next.push(batch);
                }
                load.send_modify(|load| *load -= count);
            }
        });
        conveyor
    }

    /// `work` takes `count` messages, and gives those that go on.
    pub fn carry(&self, count: usize, work: impl Future<Output = Batch> + Send + 'static) {
        self.load.send_if_modified(|load| {
            *load += count;
            false
        });
        _ = self.work.send((count, Box::pin(work)));
    }

    /// The next node's room, less what is already on its way there.
    pub async fn room(&self, demand: Demand) -> usize {
        let ((outlet, next), mut load) = (self.exit.borrow().clone(), self.load.subscribe());
        outlet.context.unpaused(&outlet.station.path, demand).await;
        if demand.custody == Custody::Source {
            outlet.context.store.space().await;
        }
        loop {
            let room = next.room(demand).await;
            if let Some(left @ 1..) = room.checked_sub(*load.borrow_and_update()) {
                return left;
            }
            _ = load.changed().await;
        }
    }
}
