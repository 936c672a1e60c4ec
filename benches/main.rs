//! `cargo bench` runs every benchmark on the release binary; `cargo bench -- NAME...` runs some.
//! Each checks its results before it reports. `docs/performance.md` has the current figures.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "a failed benchmark should stop"
)]

mod data;
mod files;
mod isolation;
mod jobs;
mod measure;
mod shared;
mod state;
#[allow(dead_code, unused_imports, reason = "shared with the tests, which use the rest")]
#[path = "../tests/it/support/mod.rs"]
mod support;

#[tokio::main]
async fn main() {
    let asked: Vec<_> =
        std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let wanted = |name: &str| asked.is_empty() || asked.iter().any(|asked| asked == name);
    if wanted("files") {
        files::run().await;
    }
    if wanted("state") {
        state::run().await;
    }
    if wanted("shared") {
        shared::run().await;
    }
    if wanted("jobs") {
        jobs::run().await;
    }
    if wanted("isolation") {
        isolation::run().await;
    }
}
