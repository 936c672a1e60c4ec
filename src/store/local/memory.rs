//! A disk in memory, for the tests of pipelines and of the engine. It can lose what was not synced.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

use super::disk::{Disk, Pairs, Writes};
use crate::store::Error;

/// Clones share their content, so a test can keep one across "restarts".
#[derive(Clone, Default)]
pub struct MemoryDisk {
    state: Arc<Mutex<State>>,
    latency: Duration,
    /// Reports each sync before doing it, as a store that acknowledged too early would.
    syncs_late: bool,
}

#[derive(Clone, Default)]
struct State {
    content: BTreeMap<Bytes, Bytes>,
    /// How to take back each write since the last sync, oldest first.
    undo: Vec<Writes>,
    full: bool,
}

impl State {
    fn apply(&mut self, writes: &Writes) -> Writes {
        let mut apply = |key: &Bytes, value: &Option<Bytes>| match value {
            Some(value) => self.content.insert(key.clone(), value.clone()),
            None => self.content.remove(key),
        };
        writes.iter().map(|(key, value)| (key.clone(), apply(key, value))).collect()
    }
}

#[cfg(test)]
impl MemoryDisk {
    pub fn new(latency: Duration, syncs_late: bool) -> Self {
        Self { state: Arc::default(), latency, syncs_late }
    }

    pub fn lose_unsynced(&self) {
        let mut state = self.state.lock();
        while let Some(undo) = state.undo.pop() {
            state.apply(&undo);
        }
    }

    /// A separate disk with what this one would have after a crash.
    pub fn snapshot(&self) -> Self {
        let copy = Self { state: Arc::new(Mutex::new(self.state.lock().clone())), ..self.clone() };
        copy.lose_unsynced();
        copy
    }

    pub fn set_full(&self, full: bool) {
        self.state.lock().full = full;
    }
}

impl Disk for MemoryDisk {
    fn create(&mut self) -> Result<(), Error> {
        Ok(())
    }

    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, Error> {
        Ok(self.state.lock().content.get(key).cloned())
    }

    fn range(&self, mut keys: Range<Bytes>) -> Pairs<'_> {
        Box::new(std::iter::from_fn(move || {
            let state = self.state.lock();
            let (key, value) = state.content.range(keys.clone()).next()?;
            keys.start = [key, &[0][..]].concat().into();
            Some(Ok((key.clone(), value.clone())))
        }))
    }

    fn write(&mut self, writes: &Writes, sync: bool) -> Result<(), Error> {
        let mut state = self.state.lock();
        if state.full {
            return Err(Error::Io("memory".into(), std::io::ErrorKind::StorageFull.into()));
        }
        let undo = state.apply(writes);
        if sync {
            state.undo.clear();
        }
        if !sync || self.syncs_late {
            state.undo.push(undo);
        }
        Ok(())
    }

    fn close(&mut self) -> Result<(), Error> {
        self.state.lock().undo.clear();
        Ok(())
    }

    fn simulated_latency(&self) -> Option<Duration> {
        Some(self.latency)
    }
}
