//! The store of one process: queues laid out on an ordered map of bytes, with leases in memory.

mod census;
mod disk;
mod embedded;
pub mod memory;
mod queue;
mod reclaim;
mod rows;
mod tables;

use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;

pub use disk::Disk;
pub use embedded::Embedded;
use tables::Queues;

use super::worker::{Backend, Group, Setback};
use super::{Error, Sequence, Summary, Tables};

pub struct Local(Arc<Mutex<State>>);

struct State {
    queues: Queues,
    has_unsynced: bool,
}

impl Local {
    pub fn open(disk: Box<dyn Disk>) -> Result<(Self, Arc<Sequence>), Error> {
        let queues = Queues::load(disk)?;
        let sequence = Arc::clone(&queues.sequence);
        Ok((Self(Arc::new(Mutex::new(State { queues, has_unsynced: false }))), sequence))
    }

    /// One short blocking call for each group. A permanent one would stop a paused clock.
    async fn offload<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut State) -> T + Send + 'static,
    ) -> Result<T, Error> {
        let (state, latency) =
            (Arc::clone(&self.0), self.0.lock().queues.disk().simulated_latency());
        let run = move || work(&mut state.lock());
        match latency {
            None => {
                tokio::task::spawn_blocking(run).await.map_err(|e| Error::Stopped(e.to_string()))
            }
            Some(latency) => {
                if latency.is_zero() {
                    tokio::task::yield_now().await;
                } else {
                    tokio::time::sleep(latency).await;
                }
                Ok(run())
            }
        }
    }
}

#[async_trait]
impl Backend for Local {
    async fn serve(&mut self, group: &mut Group) -> Result<(), Setback> {
        let mut taken = std::mem::take(group);
        let outcome;
        (outcome, *group) = self.offload(move |state| (state.serve(&mut taken), taken)).await?;
        outcome
    }

    fn summarise(&self, summary: &mut Summary) -> bool {
        summary.set_queues(self.0.lock().queues.totals())
    }

    async fn close(&mut self) -> Result<(), Error> {
        self.offload(|state| state.queues.disk().close()).await?
    }
}

impl State {
    fn serve(&mut self, group: &mut Group) -> Result<(), Setback> {
        let Self { queues, has_unsynced } = self;
        if !std::mem::replace(&mut group.is_staged, true) {
            let sequence = Arc::clone(&queues.sequence);
            let mut tables = Tables { draft: queues, sequence: &sequence };
            group
                .transactions
                .iter_mut()
                .try_for_each(|transaction| transaction.run(&mut tables))?;
            queues.tally()?;
        }
        // A transaction that only read has nothing to sync, unless what it read is itself unsynced.
        let sync = group.transactions.iter().any(|transaction| transaction.needs_sync());
        if queues.has_staged() || (sync && *has_unsynced) {
            *has_unsynced = true;
            queues.disk().create()?;
            queues.flush(sync).map_err(|error| Setback::Passing(error.to_string()))?;
            *has_unsynced = !sync;
        }
        let answers = group.reads.iter().map(|read| queues.answer(read));
        group.answers = answers.collect::<Result<_, _>>()?;
        Ok(())
    }
}
