//! For a source whose caller is waiting for an answer: the store takes each message first, so the
//! answer never waits on a sink.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::FutureExt;

use super::{Batch, Demand, Hold, Next, Node, Placed, Reach};

pub struct Inbox {
    pub hold: Arc<Hold>,
    /// Where the hold releases to.
    pub next: Next,
}

#[async_trait]
impl Node for Inbox {
    /// A `capacity` further on counts what is still in here as well.
    async fn room(&self, demand: Demand) -> usize {
        loop {
            let capacity =
                Some(self.next.room(Demand { reach: Reach::Capacity, ..demand }).await as u64);
            match self.hold.room(demand, capacity).now_or_never() {
                Some(room) => return room,
                None => _ = self.hold.room(demand, capacity).await,
            }
        }
    }

    fn push(&self, batch: Batch) {
        self.hold.put(batch.into_iter().map(Placed::in_turn).collect());
    }
}
