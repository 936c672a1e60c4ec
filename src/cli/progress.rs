//! The progress bar of a run that will end by itself.

use std::io::{self, IsTerminal, Write};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use indicatif::{HumanCount, ProgressBar, ProgressDrawTarget, ProgressStyle};
use tokio_util::task::AbortOnDropHandle;

use crate::runtime::{Runtime, Totals};

const EVERY: Duration = Duration::from_millis(100);

/// There is one terminal, which the log shares.
static BAR: LazyLock<ProgressBar> = LazyLock::new(ProgressBar::hidden);

/// Standard error, without tearing the bar.
pub struct AboveTheBar;

impl Write for AboveTheBar {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        BAR.suspend(|| io::stderr().write_all(bytes)).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Goes when it is dropped.
pub struct Bar {
    _updates: AbortOnDropHandle<()>,
}

impl Bar {
    pub fn show(runtime: &Arc<Runtime>, is_watched: bool) -> Option<Self> {
        let plan = runtime.plan();
        let mut sinks = plan.pipelines.iter().flat_map(|pipeline| pipeline.all_sinks());
        let prints_here =
            io::stdout().is_terminal() && sinks.any(|sink| sink.connector == "stdout");
        let is_typed_at =
            io::stdin().is_terminal() && plan.sources().any(|source| source.connector == "stdin");
        if !is_watched || !plan.is_finite() || prints_here || is_typed_at {
            return None;
        }
        let has_files = plan.sources().any(|source| source.connector == "file");
        let template =
            if has_files { "{bar:24} {percent:>3}% {wide_msg}" } else { "{spinner} {wide_msg}" };
        BAR.set_style(ProgressStyle::with_template(template).ok()?);
        BAR.set_draw_target(ProgressDrawTarget::stderr());
        let runtime = Arc::clone(runtime);
        let updates = tokio::spawn(async move {
            loop {
                let (read, total) = runtime.bytes_read();
                BAR.set_length(total.max(1));
                BAR.set_position(read);
                BAR.set_message(counts(runtime.grand_totals()));
                BAR.tick();
                tokio::time::sleep(EVERY).await;
            }
        });
        Some(Self { _updates: AbortOnDropHandle::new(updates) })
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        BAR.finish_and_clear();
        BAR.set_draw_target(ProgressDrawTarget::hidden());
    }
}

pub fn counts(Totals { read, delivered, discarded, dead, held }: Totals) -> String {
    let counts =
        [(read, "read"), (delivered, "delivered"), (discarded, "discarded"), (dead, "dead")];
    let counts = counts.into_iter().chain((held > 0).then_some((held, "held")));
    Vec::from_iter(counts.map(|(count, word)| format!("{} {word}", HumanCount(count)))).join(", ")
}
