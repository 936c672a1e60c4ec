//! Gives disk back after a backlog has drained. Removals are small, so by themselves they would take a long
//! time to cause the merges that drop what they removed.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;

use fjall::Keyspace;

use crate::store::Usage;

/// Garbage that is not worth a merge.
const SLACK: u64 = 64 << 20;
/// A merge rewrites all that is live, so it waits until that is this small a part. A whole drain then
/// rewrites less than half of the backlog.
const DISK_PER_LIVE_BYTE: u64 = 4;
/// An entry's key and framing, generously.
const ENTRY_OVERHEAD: u64 = 48;

#[derive(Default)]
pub struct Reclaimer {
    allowance: Arc<AtomicU64>,
    merging: Option<JoinHandle<()>>,
}

impl Reclaimer {
    pub fn consider(&mut self, entries: &Keyspace, live: Usage) {
        let allowed = SLACK + DISK_PER_LIVE_BYTE * (live.bytes + ENTRY_OVERHEAD * live.len);
        self.allowance.store(allowed, Relaxed);
        if self.merging.as_ref().is_none_or(JoinHandle::is_finished)
            && entries.disk_space() > allowed
        {
            let (entries, allowance) = (entries.clone(), Arc::clone(&self.allowance));
            let merge = move || {
                if let Err(error) = merge_until_within(&entries, &allowance) {
                    tracing::warn!(?error, "cannot give unused space of the store back");
                }
            };
            self.merging = std::thread::Builder::new().name("reclaim".into()).spawn(merge).ok();
        }
    }
}

/// The backlog may drain further during a merge, and no write need follow.
fn merge_until_within(entries: &Keyspace, allowance: &AtomicU64) -> fjall::Result<()> {
    while let before = entries.disk_space()
        && before > allowance.load(Relaxed)
    {
        entries.rotate_memtable_and_wait()?;
        entries.major_compact()?;
        if entries.disk_space() >= before {
            break;
        }
    }
    Ok(())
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
        assert!(entries.disk_space() < 2 * VALUE);
        assert_eq!(*entries.get([0]).unwrap().unwrap(), *value);
    }
}
