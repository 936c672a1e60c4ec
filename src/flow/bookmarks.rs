//! How far each file, upload or schedule has got. Kept in memory and saved now and then, so that a short run never
//! needs a data folder.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use parking_lot::Mutex;

use crate::store::{Error, Op, Store};

const PREFIX: &str = "bookmark/";

#[derive(Default)]
pub struct Bookmarks(Mutex<State>);

#[derive(Default)]
struct State {
    positions: BTreeMap<Bytes, u64>,
    unsaved: BTreeSet<Bytes>,
    saved: BTreeSet<Bytes>,
}

impl State {
    fn note_saved(&mut self, name: Bytes, position: &[u8]) {
        self.saved.insert(name.clone());
        let known = self.positions.entry(name).or_default();
        *known = position.try_into().map_or(0, u64::from_be_bytes).max(*known);
    }
}

impl Bookmarks {
    /// What the names of a source's bookmarks begin with. Files are each machine's own.
    pub fn prefix(store: &Store, source: &str) -> String {
        match store.is_shared() {
            true => format!("{source}/{}/", gethostname::gethostname().display()),
            false => format!("{source}/"),
        }
    }

    pub async fn load(&self, store: &Store) -> Result<(), Error> {
        let stored = store.values(PREFIX.into()).await?;
        let mut state = self.0.lock();
        stored.into_iter().for_each(|(name, position)| state.note_saved(name, &position));
        Ok(())
    }

    pub fn get(&self, name: &str) -> u64 {
        self.0.lock().positions.get(name.as_bytes()).copied().unwrap_or(0)
    }

    /// The same as [`Self::get`], for a bookmark that another node may have moved on.
    pub async fn fetch(&self, store: &Store, name: &str) -> Result<u64, Error> {
        if store.is_shared() {
            let stored = store.values(format!("{PREFIX}{name}")).await?;
            if let Some((_, position)) = stored.iter().find(|(rest, _)| rest.is_empty()) {
                self.0.lock().note_saved(name.to_owned().into(), position);
            }
        }
        Ok(self.get(name))
    }

    pub fn set(&self, name: &str, position: u64) {
        let (mut state, name) = (self.0.lock(), Bytes::from(name.to_owned()));
        if state.positions.insert(name.clone(), position) != Some(position) {
            state.unsaved.insert(name);
        }
    }

    pub fn remove(&self, name: &str) {
        let mut state = self.0.lock();
        if let Some((name, _)) = state.positions.remove_entry(name.as_bytes()) {
            state.unsaved.insert(name);
        }
    }

    pub fn forget(&self, prefix: &str) {
        let State { positions, unsaved, .. } = &mut *self.0.lock();
        let forgotten = positions.extract_if(.., |name, _| name.starts_with(prefix.as_bytes()));
        unsaved.extend(forgotten.map(|(name, _)| name));
    }

    /// Before giving up a lease, so that whoever takes over goes on from here.
    pub fn save_for_other_nodes(&self, store: &Store) {
        if store.is_shared() {
            self.save(store);
        }
    }

    /// A bookmark that a crash takes back only costs repeats, so this waits for no sync.
    pub fn save(&self, store: &Store) {
        let State { positions, unsaved, saved } = &mut *self.0.lock();
        let change = |name: Bytes| {
            let key = [PREFIX.as_bytes(), &name].concat().into();
            match positions.get(&name) {
                Some(position) => {
                    saved.insert(name);
                    Some(Op::Set(key, position.to_be_bytes().to_vec().into()))
                }
                None => saved.remove(&name).then_some(Op::Delete(key)),
            }
        };
        let ops: Vec<_> = std::mem::take(unsaved).into_iter().filter_map(change).collect();
        if !ops.is_empty() {
            store.tidy(ops);
        }
    }
}
