//! Gives disk back after a backlog has drained. Removals are small, so by themselves they would take a long
//! time to cause the merges that drop what they removed.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;

use fjall::Keyspace;

use super::queue::ENTRY;
use crate::store::Usage;

/// Garbage that is not worth a merge.
const SLACK: u64 = 64 << 20;
/// A merge rewrites all that is live, so it waits until that is this small a part. A whole drain then
/// rewrites less than half of the backlog.
const DISK_PER_LIVE_BYTE: u64 = 4;
/// Writes can have to wait for a merge. With more than this to rewrite, the work is left to `fjall`'s own pace.
const MAX_LIVE: u64 = 256 << 20;
const REST_AFTER_FAILURE: Duration = Duration::from_secs(60);
/// An entry's key and framing, generously.
const ENTRY_OVERHEAD: u64 = 48;

#[derive(Default)]
pub struct Reclaimer {
    allowance: Arc<AtomicU64>,
    merging: Option<JoinHandle<()>>,
}

impl Reclaimer {
    pub fn consider(&mut self, entries: &Keyspace, live: Usage) {
        let live = live.bytes + ENTRY_OVERHEAD * live.len;
        let allowed = if live > MAX_LIVE { u64::MAX } else { SLACK + DISK_PER_LIVE_BYTE * live };
        self.allowance.store(allowed, Relaxed);
        if self.merging.as_ref().is_none_or(JoinHandle::is_finished)
            && entries.disk_space() > allowed
        {
            let (entries, allowance) = (entries.clone(), Arc::clone(&self.allowance));
            let merge = move || {
                let outcome = merge_until_within(&entries, &allowance);
                // It would keep the database locked.
                drop(entries);
                if !matches!(outcome, Ok(true)) {
                    tracing::warn!(?outcome, "cannot give unused space of the store back");
                    std::thread::sleep(REST_AFTER_FAILURE);
                }
            };
            self.merging = std::thread::Builder::new().name("reclaim".into()).spawn(merge).ok();
        }
    }
}

/// `false` if a merge gains nothing. The backlog may drain further during one, and no write need follow.
fn merge_until_within(entries: &Keyspace, allowance: &AtomicU64) -> fjall::Result<bool> {
    turn_over(entries)?;
    while let before = entries.disk_space()
        && before > allowance.load(Relaxed)
    {
        entries.major_compact()?;
        turn_over(entries)?;
        if entries.disk_space() >= before {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Writes out recent removals, and deletes the files that merges have replaced. `fjall` does the latter only
/// when it seals a memtable that has something in it.
fn turn_over(entries: &Keyspace) -> fjall::Result<()> {
    entries.remove([ENTRY])?;
    entries.rotate_memtable()?;
    entries.flush(false)
}

#[cfg(test)]
mod tests {
    use fjall::{Database, KeyspaceCreateOptions};

    use super::*;

    #[test]
    fn what_was_removed_leaves_the_disk_and_the_rest_stays() {
        const VALUE: u64 = 1 << 20;
        let folder = tempfile::tempdir().unwrap();
        let database = Database::builder(folder.path()).open().unwrap();
        let entries = database.keyspace("entries", KeyspaceCreateOptions::default).unwrap();
        let mut value = vec![0; VALUE as usize];
        fastrand::Rng::with_seed(1).fill(&mut value);
        (0..100_u8).for_each(|key| entries.insert([key], &value[..]).unwrap());
        entries.rotate_memtable_and_wait().unwrap();

        let mut reclaimer = Reclaimer::default();
        reclaimer.consider(&entries, Usage { len: 100, bytes: 100 * VALUE });
        assert!(reclaimer.merging.is_none());

        (1..100_u8).for_each(|key| entries.remove([key]).unwrap());
        reclaimer.consider(&entries, Usage { len: 1, bytes: VALUE });
        reclaimer.merging.unwrap().join().unwrap();
        let files = walkdir::WalkDir::new(entries.path()).into_iter();
        let used: u64 = files.map(|file| file.unwrap().metadata().unwrap().len()).sum();
        assert!(used < 2 * VALUE, "{used}");
        assert_eq!(*entries.get([0]).unwrap().unwrap(), *value);
    }
}
