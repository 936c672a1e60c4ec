//! A queue on fjall and nothing else: a sync for each batch that comes in, and a cursor to read on from.

use fjall::{Database, KeyspaceCreateOptions, PersistMode};

const BATCH: usize = 2048;

/// `order` gives each line its rank. Returns how many came out.
pub fn fill_and_drain(lines: &[&str], order: impl Fn(&[u8]) -> u64) -> usize {
    let folder = tempfile::tempdir().unwrap();
    let database = Database::builder(folder.path()).open().unwrap();
    let queue = database.keyspace("queue", KeyspaceCreateOptions::default).unwrap();
    for (first, lines) in (0_u64..).step_by(BATCH).zip(lines.chunks(BATCH)) {
        let mut batch = database.batch().durability(Some(PersistMode::SyncData));
        for (sequence, line) in (first..).zip(lines) {
            batch.insert(
                &queue,
                [order(line.as_bytes()), sequence].map(u64::to_be_bytes).concat(),
                line.as_bytes(),
            );
        }
        batch.commit().unwrap();
    }
    let (mut cursor, mut drained) = (Vec::new(), 0);
    loop {
        let mut batch = database.batch().durability(Some(PersistMode::Buffer));
        for entry in queue.range(cursor.clone()..).take(BATCH) {
            let (key, value) = entry.into_inner().unwrap();
            drained += usize::from(!value.is_empty());
            cursor = key.to_vec();
            batch.remove(&queue, key);
        }
        if batch.is_empty() {
            return drained;
        }
        batch.commit().unwrap();
    }
}

pub fn priority(line: &[u8]) -> u64 {
    (1000 - super::file::scan(line).1 as u64) / 100
}
