//! The data folder: a `fjall` database, and the checks that stand between it and silent loss.
//!
//! | Name | Holds |
//! |---|---|
//! | `format` | The format version |
//! | `lock` | Nothing; locked by the process that has the store open |
//! | `synced` | How many writes were reported durable. The database must have at least as many |
//! | `store/` | The database |

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use fjall::compaction::Leveled;
use fjall::config::{BlockSizePolicy, FilterPolicy, PartitioningPolicy};
use fjall::{AbstractTree, Database, Keyspace, KeyspaceCreateOptions, PersistMode};

use super::disk::{Disk, Pairs, Writes};
use super::reclaim::Reclaimer;
use crate::store::{Error, Usage};

const FORMAT_VERSION: u32 = 1;
const WRITE_COUNT: &[u8] = b"w";
const MEMTABLE_SIZE: u64 = 8 << 20;

pub struct Embedded {
    folder: PathBuf,
    /// `None` until the store exists, and after a failed write: `fjall` must then be reopened.
    engine: Option<Engine>,
    files: Option<Files>,
    write_count: u64,
}

struct Files {
    _lock: File,
    synced: File,
}

struct Engine {
    /// Mostly written and read in order, so its files seldom have to be merged.
    entries: Keyspace,
    /// All the rest, which is small and looked up at random.
    keys: Keyspace,
    reclaimer: Reclaimer,
    database: Database,
}

impl Embedded {
    /// Opens the store in `folder` if there is one, and creates nothing if there is not.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let mut disk = Self { folder: folder.into(), files: None, engine: None, write_count: 0 };
        if disk.exists() {
            let lock = disk.lock()?;
            disk.check_format()?;
            disk.check_database()?;
            disk.attach(lock)?;
        }
        Ok(disk)
    }

    fn lock(&self) -> Result<File, Error> {
        let lock = self.writable("lock")?;
        match lock.try_lock() {
            Ok(()) => Ok(lock),
            Err(fs::TryLockError::WouldBlock) => Err(Error::InUse(self.folder.clone())),
            Err(fs::TryLockError::Error(error)) => Err(self.io(error)),
        }
    }

    fn check_format(&self) -> Result<(), Error> {
        let text = fs::read_to_string(self.folder.join("format")).unwrap_or_default();
        match text.trim().parse() {
            Ok(FORMAT_VERSION) => Ok(()),
            Ok(found) if found > FORMAT_VERSION => {
                Err(Error::Newer { folder: self.folder.clone(), found, supported: FORMAT_VERSION })
            }
            _ => Err(self.damaged("its `format` file is missing or unreadable")),
        }
    }

    /// `fjall` takes damage anywhere in its journal for a torn last write, and cuts the journal off
    /// there. So recovery is tried on a copy first, and the original stays as it was found.
    fn check_database(&self) -> Result<(), Error> {
        let (original, copy) = (self.folder.join("store"), self.folder.join("store.check"));
        if !original.join("version").exists() {
            return Err(self.damaged("its database is missing"));
        }
        _ = fs::remove_dir_all(&copy);
        let checked = match copy_database(&original, &copy) {
            Ok(()) => self.recover(&copy).map(drop),
            // No room for a copy must not keep a sound store shut.
            Err(_) => Ok(()),
        };
        _ = fs::remove_dir_all(&copy);
        checked.or_else(|error| if matches!(error, Error::Io(..)) { Ok(()) } else { Err(error) })
    }

    fn recover(&self, database: &Path) -> Result<(Engine, u64), Error> {
        let count = |bytes: &[u8]| bytes.try_into().map_or(0, u64::from_be_bytes);
        let engine = Engine::open(database).map_err(|error| self.classify(&error))?;
        let found = engine.keys.get(WRITE_COUNT).map_err(|error| self.classify(&error))?;
        let found = count(found.as_deref().unwrap_or_default());
        let promised = count(&fs::read(self.folder.join("synced")).unwrap_or_default());
        if found < promised {
            return Err(self.damaged(format!("it has {found} of its {promised} synced writes")));
        }
        Ok((engine, found))
    }

    fn attach(&mut self, lock: File) -> Result<(), Error> {
        let (engine, write_count) = self.recover(&self.folder.join("store"))?;
        self.files = Some(Files { _lock: lock, synced: self.writable("synced")? });
        (self.engine, self.write_count) = (Some(engine), write_count);
        Ok(())
    }

    /// The database gets its name last, so a crash here leaves no half-made store.
    fn initialize(&self) -> io::Result<()> {
        let new = self.folder.join("store.new");
        _ = fs::remove_dir_all(&new);
        fs::DirBuilder::new().mode(0o700).create(&new)?;
        Engine::open(&new).map_err(io::Error::other)?;
        let mut format = File::create(self.folder.join("format"))?;
        writeln!(format, "{FORMAT_VERSION}")?;
        format.sync_all()?;
        fs::rename(new, self.folder.join("store"))?;
        File::open(&self.folder)?.sync_all()?;
        File::open(self.folder.join("..")).and_then(|parent| parent.sync_all()).or(Ok(()))
    }

    fn writable(&self, name: &str) -> Result<File, Error> {
        let file =
            File::options().write(true).create(true).truncate(false).open(self.folder.join(name));
        file.map_err(|error| self.io(error))
    }

    fn io(&self, error: io::Error) -> Error {
        Error::Io(self.folder.clone(), error)
    }

    fn damaged(&self, cause: impl std::fmt::Display) -> Error {
        Error::Damaged(format!("in {}, {cause}", self.folder.display()))
    }

    fn classify(&self, error: &fjall::Error) -> Error {
        use io::ErrorKind::{InvalidData, NotFound, UnexpectedEof};
        let mut causes =
            std::iter::successors(Some(error as &dyn std::error::Error), |e| e.source());
        match causes.find_map(|cause| cause.downcast_ref::<io::Error>()) {
            Some(cause) if !matches!(cause.kind(), InvalidData | NotFound | UnexpectedEof) => {
                self.io(io::Error::new(cause.kind(), cause.to_string()))
            }
            _ if matches!(error, fjall::Error::Poisoned) => {
                self.io(io::Error::other("a write failed; the disk may be full"))
            }
            _ => self.damaged(format!("the database reports {error:?}")),
        }
    }
}

impl Engine {
    fn open(path: &Path) -> fjall::Result<Self> {
        let database = Database::builder(path)
            .cache_size(24 << 20)
            .max_journaling_size(64 << 20)
            .max_cached_files(Some(256))
            // With more, the first spins while another is merging.
            .worker_threads(1)
            .open()?;
        // A whole file's filter or index can be too large for the cache, and is then read for every lookup.
        let options = || {
            KeyspaceCreateOptions::default()
                .max_memtable_size(MEMTABLE_SIZE)
                .filter_block_partitioning_policy(PartitioningPolicy::new([false, true]))
                .index_block_partitioning_policy(PartitioningPolicy::new([false, true]))
        };
        // Priorities and due times overlap all the same. Writes wait for a long merge, so the files are small.
        let short_merges =
            Leveled::default().with_l0_threshold(10).with_table_target_size(16 << 20);
        let in_order = || {
            options()
                .compaction_strategy(Arc::new(short_merges))
                .filter_policy(FilterPolicy::disabled())
                .data_block_size_policy(BlockSizePolicy::all(16 << 10))
        };
        // Each merge of random keys rewrites the level below, so more files are gathered for it.
        let at_random =
            || options().compaction_strategy(Arc::new(Leveled::default().with_l0_threshold(8)));
        Ok(Self {
            entries: database.keyspace("entries", in_order)?,
            keys: database.keyspace("keys", at_random)?,
            reclaimer: Reclaimer::default(),
            database,
        })
    }

    /// Left to itself, `fjall` queues a request for this with every write until its worker gets to one. During a
    /// long merge the memtable then grows without bound, and if the queue fills, the worker deadlocks on it.
    fn seal_full_memtables(&self) -> fjall::Result<()> {
        let is_full = |keyspace: &&Keyspace| keyspace.tree.active_memtable().size() > MEMTABLE_SIZE;
        let mut full = [&self.entries, &self.keys].into_iter().filter(is_full);
        full.try_for_each(|keyspace| keyspace.rotate_memtable().map(drop))
    }

    fn keyspace(&self, key: &[u8]) -> &Keyspace {
        if key.first() == Some(&super::queue::ENTRY) { &self.entries } else { &self.keys }
    }
}

/// Tables are never written again, so a link will do for them.
fn copy_database(from: &Path, to: &Path) -> io::Result<()> {
    for entry in walkdir::WalkDir::new(from) {
        let entry = entry?;
        let source = entry.path();
        let target = to.join(source.strip_prefix(from).map_err(io::Error::other)?);
        if entry.file_type().is_dir() {
            fs::DirBuilder::new().mode(0o700).create(target)?;
        } else if source.parent().is_some_and(|folder| folder.ends_with("tables")) {
            fs::hard_link(source, target)?;
        } else {
            fs::copy(source, target)?;
        }
    }
    Ok(())
}

impl Disk for Embedded {
    fn exists(&self) -> bool {
        ["store", "synced"].iter().any(|name| self.folder.join(name).exists())
    }

    fn create(&mut self) -> Result<(), Error> {
        if self.files.is_some() {
            return Ok(());
        }
        let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.folder);
        made.map_err(|error| self.io(error))?;
        let lock = self.lock()?;
        if self.exists() {
            // Another process made it after this one had found nothing to load.
            return Err(Error::InUse(self.folder.clone()));
        }
        self.initialize().map_err(|error| self.io(error))?;
        self.attach(lock)
    }

    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, Error> {
        let Some(engine) = &self.engine else { return Ok(None) };
        Ok(engine
            .keyspace(key)
            .get(key)
            .map_err(|error| self.classify(&error))?
            .map(Bytes::from_owner))
    }

    fn range(&self, keys: Range<Bytes>) -> Pairs<'_> {
        let pairs = self.engine.as_ref().map(|engine| engine.keyspace(&keys.start).range(keys));
        Box::new(pairs.into_iter().flatten().map(|pair| {
            let (key, value) = pair.into_inner().map_err(|error| self.classify(&error))?;
            Ok((Bytes::from_owner(key), Bytes::from_owner(value)))
        }))
    }

    fn write(&mut self, writes: &Writes, sync: bool) -> Result<(), Error> {
        let engine = match self.engine.take() {
            Some(engine) => engine,
            None => self.recover(&self.folder.join("store"))?.0,
        };
        let count = (self.write_count + 1).to_be_bytes();
        let durability = if sync { PersistMode::SyncData } else { PersistMode::Buffer };
        let mut batch = engine.database.batch().durability(Some(durability));
        for (key, value) in writes {
            match value {
                Some(value) => batch.insert(engine.keyspace(key), &key[..], &value[..]),
                None => batch.remove(engine.keyspace(key), &key[..]),
            }
        }
        batch.insert(&engine.keys, WRITE_COUNT, count.as_slice());
        batch
            .commit()
            .and_then(|()| engine.seal_full_memtables())
            .map_err(|error| self.classify(&error))?;
        self.engine = Some(engine);
        self.write_count += 1;
        if let Some(files) = self.files.as_ref().filter(|_| sync) {
            // Only a lower bound, so it needs no sync of its own and may fail.
            _ = files.synced.write_all_at(&count, 0);
        }
        Ok(())
    }

    fn reclaim(&mut self, live: Usage) {
        if let Some(Engine { reclaimer, entries, .. }) = &mut self.engine {
            reclaimer.consider(entries, live);
        }
    }

    fn close(&mut self) -> Result<(), Error> {
        let synced = self.engine.take().map(|engine| engine.database.persist(PersistMode::SyncAll));
        self.files = None;
        synced.transpose().map(drop).map_err(|error| self.classify(&error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_write_leaves_a_memtable_over_its_size() {
        let folder = tempfile::tempdir().unwrap();
        let mut disk = Embedded::open(folder.path()).unwrap();
        disk.create().unwrap();
        let mut value = vec![0; 1 << 20];
        fastrand::Rng::with_seed(1).fill(&mut value);
        for number in 0..50 {
            let key = vec![super::super::queue::ENTRY, number];
            disk.write(&[(key.into(), Some(value.clone().into()))].into(), false).unwrap();
            let entries = &disk.engine.as_ref().unwrap().entries;
            assert!(entries.tree.active_memtable().size() <= MEMTABLE_SIZE);
        }
    }
}
