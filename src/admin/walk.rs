//! Goes through stored queues a page at a time, at a cost that does not grow with their size.

use std::collections::VecDeque;

use anyhow::Context as _;

use crate::store::{Entry, Error, QueueId, Rank, Store};

const LANES_AT_ONCE: usize = 256;

pub struct Walk<'a> {
    store: &'a Store,
    /// Each from its first lane that has not been listed yet.
    owners: VecDeque<QueueId>,
    lanes: VecDeque<QueueId>,
    /// Where in this lane to go on.
    place: Option<(QueueId, Rank)>,
}

impl<'a> Walk<'a> {
    pub fn new(store: &'a Store, is_chosen: impl Fn(&QueueId) -> bool) -> Self {
        let owners =
            store.summary().queues.keys().filter(|queue| is_chosen(queue)).cloned().collect();
        Self { store, owners, lanes: VecDeque::new(), place: None }
    }

    /// Names a place for [`Self::resume`].
    pub fn cursor(queue: &QueueId, rank: Rank) -> anyhow::Result<String> {
        Ok(hex::encode(postcard::to_vec(&(queue, rank))?))
    }

    pub fn resume(&mut self, cursor: &str) -> anyhow::Result<()> {
        let decoded = hex::decode(cursor)
            .ok()
            .and_then(|bytes| postcard::from_bytes::<(QueueId, Rank)>(&bytes).ok());
        let (queue, from) = decoded.context("`after` is not the `next` of a page")?;
        self.owners.retain(|owner| *owner >= queue.lane(0));
        if let Some(owner) = self.owners.front_mut().filter(|owner| **owner == queue.lane(0)) {
            owner.lane = queue.lane;
        }
        self.place = Some((queue, from));
        Ok(())
    }

    pub async fn page(&mut self, count: usize) -> Result<Option<(QueueId, Vec<Entry>)>, Error> {
        while let Some(queue) = self.lane().await? {
            let place = self.place.take().filter(|(lane, _)| *lane == queue);
            let from = place.map_or(Rank::FIRST, |(_, from)| from);
            let entries = self.store.scan(queue.clone(), from, count).await?;
            if let Some(last) = entries.last() {
                self.place = Some((queue.clone(), last.rank.successor()));
                return Ok(Some((queue, entries)));
            }
            self.lanes.pop_front();
        }
        Ok(None)
    }

    async fn lane(&mut self) -> Result<Option<QueueId>, Error> {
        while self.lanes.is_empty()
            && let Some(owner) = self.owners.pop_front()
        {
            self.lanes = self.store.next_lanes(owner.clone(), LANES_AT_ONCE).await?.into();
            if let Some(next) =
                self.lanes.get(LANES_AT_ONCE - 1).and_then(|last| last.lane.checked_add(1))
            {
                self.owners.push_front(owner.lane(next));
            }
        }
        Ok(self.lanes.front().cloned())
    }
}
