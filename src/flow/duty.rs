//! Work that one node does for all that share a store, such as firing a schedule. The duty is a lease
//! on an entry, so it passes on when its node stops or dies.

use bytes::Bytes;

use crate::store::{Entry, Error, Holder, Op, POLL, QueueId, Rank, Store, Table};

/// No pipeline can have this name.
const OWNER: &str = "#duties";

pub struct Duty {
    store: Store,
    name: Bytes,
    /// Of the entry that this one last tried to lease. Kept here, so that waiting can be cancelled.
    rank: Rank,
}

impl Duty {
    pub fn new(store: &Store, name: &str) -> Self {
        Self { store: store.clone(), name: name.to_owned().into(), rank: Rank::FIRST }
    }

    /// Waits until this node is on duty. Call it right before each piece of the work. The result
    /// names the term of duty: if it has changed, another node may have done the work meanwhile.
    pub async fn assume(&mut self) -> Result<Rank, Error> {
        let queue = QueueId::state(OWNER);
        while self.store.is_shared() && !self.is_held().await? {
            if self.rank != Rank::FIRST {
                tokio::time::sleep(POLL).await;
            }
            self.resign();
            self.rank = self.store.rank(i64::MAX - 1);
            let own =
                Entry { rank: self.rank, value: Bytes::new(), unique: Some(self.name.clone()) };
            let (queue, name) = (queue.clone(), self.name.clone());
            let take = move |table: &mut Table<'_>| match table.find(&name)? {
                Some(entry) if table.is_leased(entry.rank) => Ok(()),
                _ => table.put_leased(&own),
            };
            self.store.transact(move |tables| tables.edit(&queue, &take), drop);
        }
        Ok(self.rank)
    }

    async fn is_held(&self) -> Result<bool, Error> {
        let (name, rank) = (self.name.clone(), self.rank);
        let is_held = move |table: &mut Table<'_>| {
            Ok(table.find(&name)?.is_some() && table.holder(rank) == Holder::ThisNode)
        };
        self.store.consult(move |tables| tables.edit(&QueueId::state(OWNER), &is_held)).await
    }

    pub fn resign(&mut self) {
        if self.rank != Rank::FIRST {
            let rank = std::mem::replace(&mut self.rank, Rank::FIRST);
            self.store.tidy(vec![Op::Remove(QueueId::state(OWNER), vec![rank])]);
        }
    }
}

impl Drop for Duty {
    fn drop(&mut self) {
        self.resign();
    }
}
