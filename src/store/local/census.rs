//! Tells most new unique keys from those in use without asking the disk, which is the costliest step
//! of a `wait` or a `dedupe`.

use foldhash::HashMap;

/// About 18 MiB. A queue with more goes without, as does one that had entries at the start.
const MAX_COUNTED: usize = if cfg!(test) { 64 } else { 1_800_000 };

/// How many of a queue's unique keys have each hash. `None` if that is not known.
pub struct Census(Option<HashMap<u32, u32>>);

impl Census {
    pub fn new(queue_is_empty: bool) -> Self {
        Self(queue_is_empty.then(HashMap::default))
    }

    pub fn rules_out(&self, unique: &[u8]) -> bool {
        self.0.as_ref().is_some_and(|counts| !counts.contains_key(&hash(unique)))
    }

    pub fn add(&mut self, unique: &[u8]) {
        self.0.take_if(|counts| counts.len() >= MAX_COUNTED);
        if let Some(counts) = &mut self.0 {
            *counts.entry(hash(unique)).or_default() += 1;
        }
    }

    pub fn remove(&mut self, unique: &[u8]) {
        let (Some(counts), hash) = (&mut self.0, hash(unique)) else { return };
        if let Some(count @ 2..) = counts.remove(&hash) {
            counts.insert(hash, count - 1);
        }
    }
}

fn hash(unique: &[u8]) -> u32 {
    xxhash_rust::xxh3::xxh3_64(unique) as u32
}
