//! The store against a plain sorted map, on every backend.

use std::collections::BTreeMap;

use bytes::Bytes;
use fastrand::Rng;

use super::memory::MemoryDisk;
use super::{Claim, Claimed, Embedded, Entry, Kind, Op, QueueId, Rank, Store, Usage};

#[derive(Default)]
struct Model {
    entries: BTreeMap<Rank, (Entry, bool)>,
}

impl Model {
    fn put(&mut self, entry: &Entry, leased: bool) {
        self.entries.retain(|_, (old, _)| old.unique.is_none() || old.unique != entry.unique);
        self.entries.insert(entry.rank, (entry.clone(), leased));
    }

    fn claim(&mut self, claim: Claim) -> Claimed {
        let (mut claimed, mut bytes) = (Claimed::default(), 0);
        for (entry, leased) in self.entries.values_mut().filter(|(_, leased)| !leased) {
            let done = claimed.entries.len() == claim.count || bytes >= claim.bytes;
            if done || entry.rank.order > claim.up_to {
                claimed.next = Some(entry.rank.order);
                break;
            }
            *leased = true;
            bytes += entry.value.len();
            claimed.entries.push(entry.clone());
        }
        claimed
    }

    fn take(&mut self, unique: &Bytes) -> Option<Entry> {
        let mut taken =
            self.entries.extract_if(.., |_, (entry, _)| entry.unique.as_ref() == Some(unique));
        taken.next().map(|(_, (entry, _))| entry)
    }

    fn take_ranked(&mut self, rank: Rank) -> Option<Entry> {
        self.entries
            .extract_if(rank..=rank, |_, (_, leased)| !*leased)
            .next()
            .map(|(_, (entry, _))| entry)
    }

    fn some(&self, rng: &mut Rng, leased: bool) -> Vec<Rank> {
        let ranks = self.entries.iter().filter(|(_, entry)| entry.1 == leased && rng.bool());
        ranks.map(|(&rank, _)| rank).collect()
    }

    fn set_leased(&mut self, ranks: &[Rank], leased: bool) {
        ranks.iter().for_each(|rank| self.entries.get_mut(rank).unwrap().1 = leased);
    }

    fn from(&self, from: Rank) -> impl Iterator<Item = Entry> {
        self.entries.range(from..).map(|(_, (entry, _))| entry.clone())
    }
}

fn random_entry(rng: &mut Rng, rank: Rank) -> Entry {
    let value = (0..rng.usize(..40)).map(|_| rng.u8(..)).collect();
    Entry {
        rank,
        value,
        unique: (rng.u8(..4) == 0).then(|| Bytes::from(vec![7; 40 * rng.usize(..3)])),
    }
}

async fn agrees_with_the_model(seed: u64, steps: usize, open: impl AsyncFn() -> Store) {
    let mut rng = Rng::with_seed(seed);
    let base = QueueId::new(Kind::Parked, "pipeline/sink");
    let mut models = [Model::default(), Model::default()];
    let (mut store, mut values) = (open().await, BTreeMap::new());
    for step in 0..steps {
        let lane = rng.usize(..models.len());
        let (queue, model) = (base.lane(lane as u64), &mut models[lane]);
        let context = format!("seed {seed}, step {step}");
        match rng.u8(..112) {
            0..30 => {
                let entries: Vec<_> = (0..rng.usize(..12))
                    .map(|_| {
                        let rank = store.rank(rng.i64(-5..5));
                        random_entry(&mut rng, rank)
                    })
                    .collect();
                let leased = rng.u8(..5) == 0;
                entries.iter().for_each(|entry| model.put(entry, leased));
                store.tidy(vec![if leased { Op::PutLeased } else { Op::Put }(queue, entries)]);
            }
            30..55 => {
                let claim = Claim {
                    count: rng.usize(..20),
                    bytes: rng.usize(1..400),
                    up_to: rng.i64(-6..9),
                };
                assert_eq!(
                    store.claim(queue, claim).await.unwrap(),
                    model.claim(claim),
                    "{context}"
                );
            }
            55..75 => {
                let ranks = model.some(&mut rng, true);
                model.entries.retain(|rank, _| !ranks.contains(rank));
                store.tidy(vec![Op::Remove(queue, ranks)]);
            }
            75..82 => {
                let ranks = model.some(&mut rng, true);
                model.set_leased(&ranks, false);
                store.tidy(vec![Op::Release(queue, ranks)]);
            }
            82..87 => {
                let rewritten =
                    model.some(&mut rng, true).first().map(|&r| random_entry(&mut rng, r));
                rewritten.iter().for_each(|entry| model.put(entry, false));
                store.tidy(vec![Op::Put(queue, rewritten.into_iter().collect())]);
            }
            87..92 => {
                let free = model.some(&mut rng, false);
                let asked = [free.clone(), model.some(&mut rng, true)].concat();
                model.set_leased(&free, true);
                let leased = store.lease(queue, asked).await.unwrap();
                assert!(leased.iter().map(|entry| entry.rank).eq(free), "{context}");
            }
            92..98 => {
                let from = [Rank::FIRST, Rank { order: 0, sequence: 0 }][rng.usize(..2)];
                let page = store.scan(queue, from, 10).await.unwrap();
                assert!(page.into_iter().eq(model.from(from).take(10)), "{context}");
                let all: Vec<_> = models.iter().flat_map(|model| model.from(Rank::FIRST)).collect();
                let bytes = all.iter().map(Entry::size).sum();
                store.committed(Vec::new()).await.unwrap();
                let usage = store.summary().queues.get(&base).copied().unwrap_or_default();
                assert_eq!(usage, Usage { len: all.len() as u64, bytes }, "{context}");
            }
            98..104 => {
                let unique = Bytes::from(vec![7; 40 * rng.usize(..3)]);
                let rank = model.entries.keys().nth(rng.usize(..8)).copied().unwrap_or(Rank::FIRST);
                let expected = (model.take(&unique), model.take_ranked(rank));
                let taken = store.transaction(move |tables| {
                    tables
                        .edit(&queue, |table| Ok((table.take(&unique)?, table.take_ranked(rank)?)))
                });
                assert_eq!(taken.await.unwrap(), expected, "{context}");
            }
            104..107 => {
                let waiting =
                    |model: &Model| model.entries.values().filter(|entry| !entry.1).count() as u64;
                let lanes = (0..).zip(&models).filter(|(_, model)| !model.entries.is_empty());
                let expected = Vec::from_iter(lanes.map(|(lane, model)| (lane, waiting(model))));
                assert_eq!(store.lanes(queue, 0).await.unwrap().lanes, expected, "{context}");
            }
            107..109 => {
                let (name, value) =
                    (Bytes::from(vec![b'a'; rng.usize(..3)]), Bytes::from(context.clone()));
                let key = [b"v/", &name[..]].concat().into();
                store.tidy(vec![Op::Set("v0".into(), value.clone())]);
                if rng.bool() {
                    values.insert(name, value.clone());
                    store.tidy(vec![Op::Set(key, value)]);
                } else {
                    values.remove(&name);
                    store.tidy(vec![Op::Delete(key)]);
                }
                let mut stored = store.values("v/".into()).await.unwrap();
                stored.sort();
                assert!(stored.into_iter().eq(values.clone()), "{context}");
            }
            109 => {
                model.entries.clear();
                store.tidy(vec![Op::Clear(queue)]);
            }
            _ => {
                store.close().await;
                store = open().await;
                let entries = models.iter_mut().flat_map(|model| model.entries.values_mut());
                entries.for_each(|(_, leased)| *leased = false);
            }
        }
    }
    store.close().await;
}

#[tokio::test(start_paused = true)]
async fn queues_in_memory_agree_with_the_model() {
    for seed in 0..100 {
        let disk = MemoryDisk::default();
        agrees_with_the_model(seed, 400, async || {
            Store::open(Box::new(disk.clone()), u64::MAX).unwrap()
        })
        .await;
    }
}

#[tokio::test]
async fn queues_on_disk_agree_with_the_model() {
    for seed in 0..3 {
        let folder = tempfile::tempdir().unwrap();
        agrees_with_the_model(seed, 400, async || {
            Store::open(Box::new(Embedded::open(folder.path()).unwrap()), u64::MAX).unwrap()
        })
        .await;
    }
}

#[cfg(feature = "postgres")]
#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn queues_in_postgres_agree_with_the_model() {
    for seed in 0..5 {
        let database = super::shared::TestDatabase::new().await;
        let join = async || Store::join(database.database(), |_| None, u64::MAX).await.unwrap();
        agrees_with_the_model(seed, 400, join).await;
    }
}
