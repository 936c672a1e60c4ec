//! `cargo bench` runs every benchmark on the release binary; `cargo bench -- NAME...` runs some, and a
//! name such as `files/csv` only the cases that begin so. Each checks its results before it reports.
//! `docs/performance.md` has the current figures.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "a failed benchmark should stop"
)]

mod bare;
mod brokers;
mod cloud;
mod data;
mod ends;
mod files;
mod holds;
mod isolation;
mod jobs;
mod latency;
mod lifecycle;
mod measure;
mod race;
mod shared;
mod state;
#[allow(dead_code, unused_imports, reason = "shared with the tests, which use the rest")]
#[path = "../tests/it/support/mod.rs"]
mod support;
mod survey;
mod watching;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

type Group = (&'static str, fn() -> LocalBoxFuture<'static, ()>);

const GROUPS: [Group; 13] = [
    ("files", || files::run().boxed_local()),
    ("brokers", || brokers::run().boxed_local()),
    ("cloud", || cloud::run().boxed_local()),
    ("holds", || holds::fill_and_drain().boxed_local()),
    ("millions", || holds::ten_million().boxed_local()),
    ("latency", || latency::run().boxed_local()),
    ("lifecycle", || lifecycle::run().boxed_local()),
    ("watching", || watching::run().boxed_local()),
    ("survey", || survey::run().boxed_local()),
    ("state", || state::run().boxed_local()),
    ("shared", || shared::run().boxed_local()),
    ("jobs", || jobs::run().boxed_local()),
    ("isolation", || isolation::run().boxed_local()),
];

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn asked() -> Vec<String> {
    std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect()
}

/// `name` is `group` or `group/case`.
fn is_wanted(name: &str) -> bool {
    asked().is_empty()
        || asked()
            .iter()
            .any(|asked| name.starts_with(asked) || asked.starts_with(&format!("{name}/")))
}

#[tokio::main]
async fn main() {
    if let Some((first, arguments)) = asked().split_first()
        && first == bare::COMMAND
    {
        return bare::run(&Vec::from_iter(arguments.iter().map(String::as_str))).await;
    }
    for (_, run) in GROUPS.into_iter().filter(|(name, _)| is_wanted(name)) {
        run().await;
    }
}
