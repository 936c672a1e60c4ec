//! Notices changes to the pipeline files and plugins.
//!
//! It watches folders, since editors replace files; compares content, since most events mean nothing;
//! waits for writers to finish; and looks on a timer too, for file systems that send no events.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use notify::event::{AccessKind, AccessMode, ModifyKind};
use notify::{EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher as _};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, timeout};

use crate::pipeline::{Files, Roots};
use crate::yaml::Diagnostics;

const RESCAN: Duration = Duration::from_millis(600);
/// Content must stay the same for this long.
const SETTLE: Duration = Duration::from_millis(60);
/// A writer that keeps its file open for longer than this is taken to have finished.
const WRITER_PATIENCE: Duration = Duration::from_secs(10);

pub type Snapshot = Result<Files, Diagnostics>;

#[derive(Default)]
struct Activity {
    happened: Notify,
    /// Files that were written to and not yet closed, and when last.
    being_written: Mutex<HashMap<PathBuf, Instant>>,
}

pub struct Watcher {
    roots: Roots,
    activity: Arc<Activity>,
    events: Option<RecommendedWatcher>,
    folders: BTreeSet<PathBuf>,
    known: Snapshot,
}

impl Watcher {
    /// Yields the files each time that they have changed from `known`, and whenever `forced` is notified.
    pub fn spawn(roots: Roots, known: Files, forced: Arc<Notify>) -> mpsc::Receiver<Snapshot> {
        let activity = Arc::new(Activity::default());
        let observed = Arc::clone(&activity);
        let config = notify::Config::default()
            .with_event_kinds(EventKindMask::CORE | EventKindMask::ACCESS_CLOSE);
        let events = RecommendedWatcher::new(move |event| observed.record(event), config);
        let events = events
            .inspect_err(|error| tracing::warn!(%error, "no file events; checking on a timer only"))
            .ok();
        let mut watcher =
            Self { roots, activity, events, folders: BTreeSet::new(), known: Ok(known) };
        watcher.watch_folders();
        let (sender, snapshots) = mpsc::channel(1);
        tokio::spawn(
            async move { while sender.send(watcher.changed(&forced).await).await.is_ok() {} },
        );
        snapshots
    }

    async fn changed(&mut self, forced: &Notify) -> Snapshot {
        let mut rest = RESCAN;
        loop {
            let is_forced = tokio::select! {
                () = forced.notified() => true,
                _ = timeout(rest, self.activity.happened.notified()) => false,
            };
            let began = Instant::now();
            let mut snapshot = self.read().await;
            // Keeps the scans of a huge tree to a small share of a core.
            rest = RESCAN.max(began.elapsed() * 20);
            if !is_forced && same(&snapshot, &self.known) {
                continue;
            }
            loop {
                sleep(SETTLE).await;
                let again = self.read().await;
                if same(&std::mem::replace(&mut snapshot, again), &snapshot)
                    && !self.activity.has_writers()
                {
                    break;
                }
            }
            if is_forced || !same(&snapshot, &self.known) {
                self.known = snapshot.clone();
                self.watch_folders();
                return snapshot;
            }
        }
    }

    async fn read(&self) -> Snapshot {
        let roots = self.roots.clone();
        tokio::task::spawn_blocking(move || roots.read())
            .await
            .unwrap_or_else(|_| self.known.clone())
    }

    fn watch_folders(&mut self) {
        let (Some(events), Ok(files)) = (&mut self.events, &self.known) else { return };
        let folders = self.roots.folders(files);
        // A folder that cannot be watched is still scanned.
        self.folders.difference(&folders).for_each(|gone| _ = events.unwatch(gone));
        folders.iter().for_each(|folder| _ = events.watch(folder, RecursiveMode::NonRecursive));
        self.folders = folders;
    }
}

fn same(left: &Snapshot, right: &Snapshot) -> bool {
    left.as_ref().map_err(ToString::to_string) == right.as_ref().map_err(ToString::to_string)
}

impl Activity {
    fn record(&self, event: notify::Result<notify::Event>) {
        let Ok(event) = event else { return };
        for path in event.paths.into_iter().filter(|path| Roots::concerns(path)) {
            match event.kind {
                // Only Linux says when a file is closed.
                EventKind::Modify(ModifyKind::Data(_)) if cfg!(target_os = "linux") => {
                    self.being_written.lock().insert(path, Instant::now());
                }
                EventKind::Access(AccessKind::Close(AccessMode::Write))
                | EventKind::Remove(_)
                | EventKind::Modify(ModifyKind::Name(_)) => {
                    self.being_written.lock().remove(&path);
                }
                _ => {}
            }
            self.happened.notify_one();
        }
    }

    fn has_writers(&self) -> bool {
        let mut being_written = self.being_written.lock();
        being_written.retain(|_, last_write| last_write.elapsed() < WRITER_PATIENCE);
        !being_written.is_empty()
    }
}
