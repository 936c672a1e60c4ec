//! What only several nodes can show. The rest is in the conformance suite.

use bytes::Bytes;

use crate::database::Database;
use crate::store::{Claim, Entry, Holder, Kind, Op, QueueId, Rank, Store};

const ALL: Claim = Claim { count: 100, bytes: 1000, up_to: i64::MAX };

/// A schema of its own, on the server of `tests/services`.
pub struct TestDatabase(String);

impl TestDatabase {
    pub async fn new() -> Self {
        let database = Self(format!("store_{:016x}", fastrand::u64(..)));
        database.execute(&format!("CREATE SCHEMA {}", database.0)).await;
        database
    }

    pub fn database(&self) -> Database {
        let server = std::env::var("POSTGRES_URL").expect("`tests/services up` sets POSTGRES_URL");
        let url = format!("{server}?options=-csearch_path%3D{}", self.0);
        Database::compile(&url.try_into().unwrap(), None).unwrap()
    }

    async fn join(&self) -> Store {
        Store::join(self.database(), |value| value.get(..1), u64::MAX).await.unwrap()
    }

    async fn execute(&self, sql: &str) {
        self.database().connection().await.unwrap().batch_execute(sql).await.unwrap();
    }

    async fn cut_connections(&self) {
        self.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
             WHERE application_name IN (SELECT 'humpyard node ' || session FROM humpyard_nodes)",
        )
        .await;
    }
}

fn queue() -> QueueId {
    QueueId::new(Kind::Delay, "p/delay")
}

/// The first letter of each value is its key.
async fn put(store: &Store, values: &[&'static str]) {
    let entry =
        |value: &&'static str| Entry { rank: store.rank(0), value: (*value).into(), unique: None };
    store.committed(vec![Op::Put(queue(), values.iter().map(entry).collect())]).await.unwrap();
}

async fn claim(store: &Store, count: usize) -> (Vec<Bytes>, Vec<Rank>) {
    let claimed = store.claim(queue(), Claim { count, ..ALL }).await.unwrap();
    claimed.entries.into_iter().map(|entry| (entry.value, entry.rank)).unzip()
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_key_is_with_one_node_at_a_time() {
    let database = TestDatabase::new().await;
    let (first, second) = (database.join().await, database.join().await);
    put(&first, &["a1", "a2"]).await;
    put(&second, &["b1", "a3"]).await;
    let (values, ranks) = claim(&first, 1).await;
    assert_eq!(values, ["a1"]);
    assert_eq!(claim(&second, 9).await.0, ["b1"]);

    let mut others = second.others(&queue());
    first.committed(vec![Op::Remove(queue(), ranks)]).await.unwrap();
    others.changed().await;
    assert_eq!(claim(&second, 9).await.0, ["a2", "a3"]);
    second.close().await;
    assert_eq!(claim(&first, 9).await.0, ["a2", "b1", "a3"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_node_that_was_taken_for_dead_cannot_touch_what_it_had_claimed() {
    let database = TestDatabase::new().await;
    let frozen = database.join().await;
    put(&frozen, &["a", "b", "c"]).await;
    let (_, ranks) = claim(&frozen, 3).await;
    database.execute("UPDATE humpyard_nodes SET session = NULL; DELETE FROM humpyard_leases").await;
    let successor = database.join().await;
    assert_eq!(claim(&successor, 2).await.0, ["a", "b"]);

    let moved = Entry { rank: Rank { order: 5, ..ranks[1] }, value: "stale".into(), unique: None };
    let late = vec![Op::Remove(queue(), ranks[..2].into()), Op::Put(queue(), vec![moved])];
    frozen.committed(late).await.unwrap();
    let stored = frozen.scan(queue(), Rank::FIRST, 9).await.unwrap();
    assert!(stored.iter().map(|entry| &entry.value).eq(["a", "b", "c"]));

    let last = ranks[2];
    let holder =
        frozen.consult(move |tables| tables.edit(&queue(), |table| Ok(table.holder(last))));
    assert_eq!(holder.await.unwrap(), Holder::Forfeited);
    assert!(claim(&frozen, 9).await.0.is_empty(), "its old copy is still on its way");
    frozen.tidy(vec![Op::Release(queue(), vec![last])]);
    assert_eq!(claim(&frozen, 9).await.0, ["c"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn transactions_count_exactly_across_nodes_and_cut_connections() {
    const EACH: u64 = 150;
    let database = TestDatabase::new().await;
    let count = async |store: &Store| {
        let counting = store.transaction(|tables| {
            tables.edit(&QueueId::state("counter"), |table| {
                let before = table.take(b"n")?.map_or(0, |entry| entry.rank.order);
                let rank = table.rank(before + 1);
                table.insert(&Entry { rank, value: Bytes::new(), unique: Some("n".into()) });
                Ok(before)
            })
        });
        counting.await.unwrap()
    };
    let node = async |(store, cuts): (Store, bool)| {
        let mut seen = Vec::new();
        for round in 0..EACH {
            seen.push(count(&store).await);
            if cuts && round % 10 == 0 {
                database.cut_connections().await;
            }
        }
        seen
    };
    // All join first, since a node that is cut off while it starts gives up.
    let nodes = [
        (database.join().await, true),
        (database.join().await, false),
        (database.join().await, false),
    ];
    let mut seen = futures_util::future::join_all(nodes.map(node)).await.concat();
    seen.sort_unstable();
    assert!(seen.into_iter().eq(0..3 * EACH as i64));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn tables_of_a_newer_format_are_refused() {
    let database = TestDatabase::new().await;
    database.join().await.close().await;
    database.execute("UPDATE humpyard_format SET version = 2").await;
    let error = Store::join(database.database(), |_| None, 1).await.err().unwrap();
    assert!(error.to_string().contains("format version 2"), "{error}");
}
