//! The life of a process: reloads on changes and on SIGHUP, and stops on a signal or at the end.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, anyhow};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::Notify;
use tokio::time::{Instant, interval_at};

use super::Runtime;
use super::watch::{Snapshot, Watcher};
use crate::connectors::stdio::STDOUT_CLOSED;
use crate::pipeline::{Files, Plan, Roots};
use crate::yaml::Settings;

/// A run that is over before this never saves a bookmark, and so needs no data folder.
const FIRST_SAVE: Duration = Duration::from_secs(1);
const SAVE_EVERY: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    /// Every source has ended and nothing is held.
    Finished,
    Stopped,
}

pub struct Supervisor {
    terminate: Signal,
    interrupt: Signal,
    hangup: Signal,
}

impl Supervisor {
    /// From here on, a signal no longer kills the process outright.
    pub fn new() -> anyhow::Result<Self> {
        let listen = |kind| signal(kind).context("cannot listen for signals");
        Ok(Self {
            terminate: listen(SignalKind::terminate())?,
            interrupt: listen(SignalKind::interrupt())?,
            hangup: listen(SignalKind::hangup())?,
        })
    }

    /// `runtime` is already running the pipelines of `files`.
    pub async fn run(
        mut self,
        runtime: &Runtime,
        roots: Roots,
        files: Files,
        settings: &Settings,
    ) -> anyhow::Result<Ending> {
        let (context, forced) = (&runtime.context, Arc::new(Notify::new()));
        let mut changes = Watcher::spawn(roots, files, Arc::clone(&forced));
        let first_save = if context.store.existed() { SAVE_EVERY } else { FIRST_SAVE };
        let mut saves = interval_at(Instant::now() + first_save, SAVE_EVERY);
        runtime.warn_of_stranded();
        let ending = loop {
            tokio::select! {
                biased;
                _ = self.terminate.recv() => break Ending::Stopped,
                _ = self.interrupt.recv() => break Ending::Stopped,
                error = context.store.failed() => return Err(error.into()),
                () = context.until(|signals| signals.broken) => return Err(anyhow!("an internal error; nothing unfinished was acknowledged")),
                () = STDOUT_CLOSED.cancelled() => return Err(anyhow!("standard output was closed")),
                _ = self.hangup.recv() => forced.notify_one(),
                Some(snapshot) = changes.recv() => reload(runtime, snapshot, settings),
                () = runtime.finished() => break Ending::Finished,
                _ = saves.tick() => context.bookmarks.save(&context.store),
            }
        };
        let failed = runtime.failed_sources();
        match ending {
            Ending::Finished if failed.is_empty() => runtime.forget_bookmarks(),
            Ending::Finished => {}
            Ending::Stopped => tracing::info!("stopping"),
        }
        tokio::select! {
            () = runtime.stop() => {}
            _ = self.interrupt.recv() => return Err(anyhow!("interrupted again; unfinished messages will be repeated")),
        }
        let problem = context.store.summary().failure.clone().or(failed.into_iter().next());
        problem.map_or(Ok(ending), |problem| Err(anyhow!(problem)))
    }
}

fn reload(runtime: &Runtime, snapshot: Snapshot, settings: &Settings) {
    let compile = |files: Files| {
        tokio::task::block_in_place(|| Plan::compile(&files, settings, runtime.context.clock))
    };
    let error = snapshot
        .and_then(compile)
        .and_then(|plan| runtime.apply(plan))
        .err()
        .map(|errors| errors.to_string());
    runtime.state.lock().reloads.record(runtime.context.clock.now(), error.clone());
    match error {
        Some(error) => tracing::error!(error, "reload failed; the old version goes on"),
        None => {
            tracing::info!(pipelines = runtime.plan().pipelines.len(), "reloaded");
            runtime.warn_of_stranded();
        }
    }
}

impl Runtime {
    fn warn_of_stranded(&self) {
        for (queue, messages) in self.stranded() {
            tracing::warn!(name = %queue.owner, messages, "stranded until the name returns; `held move` sends them on");
        }
    }
}
