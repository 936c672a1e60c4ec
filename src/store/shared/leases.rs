//! What this node has claimed. The copy in memory is the true one; the database's is for the others.

use std::collections::BTreeMap;

use deadpool_postgres::Object;
use foldhash::{HashMap, HashSet};
use futures_util::future::try_join_all;

use super::Trouble;
use super::schema::{Wide, address};
use crate::store::{Holder, QueueId, Rank};

/// A hash of the entry's key, if it has one.
pub type Affinity = Option<i64>;
/// What a transaction does to the leases, if it commits.
pub type Changes = BTreeMap<QueueId, HashMap<Rank, Change>>;

#[derive(Clone, Copy)]
pub enum Change {
    Taken(Affinity),
    Ended,
}

#[derive(Default)]
pub struct Leases {
    held: HashMap<QueueId, HashMap<Rank, Affinity>>,
    /// Lost with an earlier seat or in a crash, by sequence number. The message is still on its way in this process,
    /// so until it is done with, this node neither changes the entry nor claims it again.
    forfeited: HashMap<u64, (QueueId, Rank)>,
    /// Goes up when that has made entries claimable again.
    pub forfeits_ended: u64,
}

impl Leases {
    /// Never [`Holder::AnotherNode`], which only the database knows.
    pub fn holder(&self, queue: &QueueId, rank: Rank) -> Holder {
        if self.forfeited.contains_key(&rank.sequence) {
            Holder::Forfeited
        } else if self.held.get(queue).is_some_and(|held| held.contains_key(&rank)) {
            Holder::ThisNode
        } else {
            Holder::Nobody
        }
    }

    pub fn count(&self, queue: &QueueId) -> u64 {
        self.held.get(queue).map_or(0, |held| held.len() as u64)
    }

    pub fn of<'a>(
        &'a self,
        queue: &QueueId,
        changes: Option<&'a HashMap<Rank, Change>>,
    ) -> impl Iterator<Item = (Rank, Affinity)> + use<'a> {
        let held = self.held.get(queue).into_iter().flatten().map(|(&rank, &key)| (rank, key));
        let taken = changes.into_iter().flatten().filter_map(|(&rank, change)| match change {
            Change::Taken(affinity) => Some((rank, *affinity)),
            Change::Ended => None,
        });
        held.filter(move |(rank, _)| changes.is_none_or(|all| !all.contains_key(rank))).chain(taken)
    }

    /// What a claim by this node must pass over.
    pub fn unclaimable(&self, queue: &QueueId, changes: &Changes) -> Vec<Wide> {
        let forfeited = self.forfeited.values().filter(|(from, _)| from == queue);
        let held = self.of(queue, changes.get(queue)).map(|(rank, _)| rank);
        held.chain(forfeited.map(|&(_, rank)| rank)).map(Wide::from).collect()
    }

    pub fn apply(&mut self, changes: Changes) {
        for (queue, changes) in changes {
            let held = self.held.entry(queue.clone()).or_default();
            for (rank, change) in changes {
                if self.forfeited.remove(&rank.sequence).is_some() {
                    self.forfeits_ended += 1;
                }
                match change {
                    Change::Taken(affinity) => held.insert(rank, affinity),
                    Change::Ended => held.remove(&rank),
                };
            }
            if held.is_empty() {
                self.held.remove(&queue);
            }
        }
    }

    fn forfeit(&mut self, is_lost: impl Fn(&Rank) -> bool) {
        for (queue, held) in &mut self.held {
            let lost = held.extract_if(|rank, _| is_lost(rank));
            self.forfeited.extend(lost.map(|(rank, _)| (rank.sequence, (queue.clone(), rank))));
        }
        self.held.retain(|_, held| !held.is_empty());
    }

    /// Writes the lanes that `changes` touches, as they will be.
    pub async fn publish(&self, db: &Object, slot: i64, changes: &Changes) -> Result<(), Trouble> {
        let write = "INSERT INTO humpyard_leases VALUES ($1, $2, $3, $4, $5) ON CONFLICT (queue, lane, slot)
                     DO UPDATE SET ranks = excluded.ranks, affinities = excluded.affinities";
        let erase = "DELETE FROM humpyard_leases WHERE queue = $1 AND lane = $2 AND slot = $3";
        let (write, erase) = (db.prepare_cached(write).await?, db.prepare_cached(erase).await?);
        let publish = async |(queue, changes)| {
            let (id, lane) = address(queue);
            let (ranks, keys): (Vec<_>, HashSet<_>) =
                self.of(queue, Some(changes)).map(|(rank, key)| (Wide::from(rank), key)).unzip();
            if ranks.is_empty() {
                return db.execute(&erase, &[&id, &lane, &slot]).await;
            }
            let keys = Vec::from_iter(keys.into_iter().flatten());
            db.execute(&write, &[&id, &lane, &slot, &ranks, &keys]).await
        };
        let writes: Vec<_> = changes.iter().map(publish).collect();
        Ok(try_join_all(writes).await.map(drop)?)
    }

    /// A claim is committed without a sync, so after a broken connection the database may be ahead of
    /// this node, or behind it. What it has forgotten, another node may have claimed since.
    pub async fn reconcile(&mut self, db: &Object, slot: i64) -> Result<(), Trouble> {
        let erase = "DELETE FROM humpyard_leases WHERE slot = $1 RETURNING ranks";
        let mut stored = HashSet::default();
        for row in db.query(erase, &[&slot]).await? {
            stored.extend(row.try_get::<_, Vec<Wide>>(0)?.into_iter().map(Rank::from));
        }
        self.forfeit(|rank| !stored.contains(rank));
        let unchanged = self.held.keys().map(|queue| (queue.clone(), HashMap::default())).collect();
        self.publish(db, slot, &unchanged).await
    }
}
