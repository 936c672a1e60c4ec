//! `stdin` and `stdout`.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio_util::sync::CancellationToken;

use super::reader_thread::{self, ReaderThread};
use super::{Input, Output, SinkOptions, SinkUse, SourceOptions, SourcePlan, SourceSetup, line};
use crate::flow::Preview;
use crate::flow::{Arrival, Limit, Sent, Sink, SinkDefaults, Source, SourceError, Verdict};
use crate::formats::Reading;
use crate::message::json::Scanner;
use crate::message::{Message, Settled};
use crate::script::Compiler;
use crate::yaml::Error;

/// Cancelled once nobody reads standard output any more. It will never work again.
pub static STDOUT_CLOSED: LazyLock<CancellationToken> = LazyLock::new(CancellationToken::new);
static STDIN_TAKEN: AtomicBool = AtomicBool::new(false);

/// Reads records from standard input. A pipe cannot repeat itself, so a crash loses what was read and
/// is not yet safe. A clean stop keeps the lines that it had read when it began, except in the first 64 KiB of a
/// table, which are held back to find its header.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StdinOptions {}

impl SourceOptions for StdinOptions {
    fn compile(self, _: &Compiler<'_>, _: &Reading) -> Result<Input, Error> {
        Ok(Input::Source(Arc::new(self)))
    }
}

impl SourcePlan for StdinOptions {
    fn open(self: Arc<Self>, setup: SourceSetup) -> Result<Box<dyn Source>, String> {
        if STDIN_TAKEN.load(Ordering::Relaxed) {
            return Err("a `stdin` source cannot be changed without a restart".into());
        }
        Ok(Box::new(Stdin { setup, thread: None }))
    }

    fn endpoints(&self) -> Vec<String> {
        vec!["standard input".into()]
    }

    fn is_exclusive(&self) -> bool {
        true
    }

    fn is_finite(&self) -> bool {
        true
    }

    fn reads_streams(&self) -> bool {
        true
    }
}

struct Stdin {
    setup: SourceSetup,
    thread: Option<ReaderThread>,
}

#[async_trait]
impl Source for Stdin {
    async fn next(&mut self, limit: Limit) -> Result<Option<Vec<Arrival>>, SourceError> {
        let start = || {
            STDIN_TAKEN.store(true, Ordering::Relaxed);
            let (reading, clock) = (self.setup.reading.clone(), self.setup.context.clock);
            let origin =
                Arc::new(self.setup.origin(format!("{}:", uuid::Uuid::new_v4())).counting("line"));
            ReaderThread::spawn(move || {
                let mut records = reading.records(io::stdin());
                move || {
                    let read = records
                        .read()
                        .map_err(|error| format!("standard input: {error}"))
                        .transpose()?;
                    Some(
                        read.map(|records| {
                            reader_thread::arrivals(records, &origin, 0, clock.now())
                        }),
                    )
                }
            })
        };
        self.thread.get_or_insert_with(start).next(limit).await
    }

    async fn settle(&mut self, _: &[Settled]) {}

    fn leftovers(&mut self) -> Vec<Arrival> {
        self.thread.as_mut().map(ReaderThread::leftovers).unwrap_or_default()
    }
}

/// Writes a line per message, in order, as a `file` sink does.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StdoutOptions {}

impl SinkOptions for StdoutOptions {
    fn compile(self, _: &Compiler<'_>, _: SinkUse) -> Result<Output, Error> {
        Ok(Output::Sink(Arc::new(self)))
    }
}

#[async_trait]
impl Sink for StdoutOptions {
    fn preview(&self, message: &Message, _: &mut Scanner) -> Result<Preview, Verdict> {
        line::check(message).map(|()| Preview::new())
    }

    fn defaults(&self) -> SinkDefaults {
        SinkDefaults { sequential: true, ..SinkDefaults::batches_of(4096) }
    }

    async fn send(&self, batch: &[Message]) -> Sent {
        let (lines, verdicts) = line::encode(batch);
        let write = move || {
            let mut stdout = io::stdout().lock();
            stdout.write_all(&lines).and_then(|()| stdout.flush())
        };
        match tokio::task::spawn_blocking(write).await.unwrap_or_else(|error| Err(error.into())) {
            Ok(()) => Sent::Each(verdicts),
            Err(error) => {
                if error.kind() == io::ErrorKind::BrokenPipe {
                    STDOUT_CLOSED.cancel();
                }
                Sent::All(Verdict::unavailable(error))
            }
        }
    }
}
