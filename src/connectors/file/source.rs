//! Reads the files that match a glob, and remembers how far each is safe.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;

use super::scan::{self, Scan};
use crate::connectors::reader_thread::ReaderThread;
use crate::connectors::{Input, SourceOptions, SourcePlan, SourceSetup};
use crate::flow::{Arrival, Limit, Source, SourceError, Watermark};
use crate::formats::Reading;
use crate::message::Settled;
use crate::script::Compiler;
use crate::yaml::Error;

/// Reads files in order of name. It resumes after an interruption; a run that ends by itself forgets
/// its positions.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FileSourceOptions {
    /// A file, or a glob such as `logs/**/*.jsonl`.
    pub(super) path: String,
    /// Goes on as lines and files are added, rotated or truncated. Default: `false`.
    #[serde(default)]
    pub(super) follow: bool,
}

impl SourceOptions for FileSourceOptions {
    fn compile(self, _: &Compiler<'_>, reading: &Reading) -> Result<Input, Error> {
        if self.follow && reading.format.is_table() {
            return Err(Error::new(
                "`follow` is for files that grow a line at a time: `json` or `text`",
            ));
        }
        glob::Pattern::new(&self.path)
            .map_err(|error| Error::new(format!("`path` is not a glob: {}", error.msg)))?;
        Ok(Input::Source(Arc::new(self)))
    }
}

impl SourcePlan for FileSourceOptions {
    fn open(self: Arc<Self>, setup: SourceSetup) -> Result<Box<dyn Source>, String> {
        if !self.follow && scan::matching(&self.path)?.is_empty() {
            return Err(format!("no file matches `{}`", self.path));
        }
        Ok(Box::new(FileSource { options: self, setup, thread: None, files: HashMap::new() }))
    }

    fn reads(&self, endpoint: &str) -> bool {
        let options =
            glob::MatchOptions { require_literal_separator: true, ..glob::MatchOptions::new() };
        glob::Pattern::new(&super::endpoint(&self.path))
            .is_ok_and(|glob| glob.matches_with(endpoint, options))
    }

    fn is_finite(&self) -> bool {
        !self.follow
    }

    fn reads_streams(&self) -> bool {
        true
    }
}

struct FileSource {
    options: Arc<FileSourceOptions>,
    setup: SourceSetup,
    thread: Option<ReaderThread>,
    /// The files with messages on their way, by stream.
    files: HashMap<i64, (String, Watermark)>,
}

#[async_trait]
impl Source for FileSource {
    async fn next(&mut self, limit: Limit) -> Result<Option<Vec<Arrival>>, SourceError> {
        let start = || {
            let (options, setup) = (Arc::clone(&self.options), self.setup.clone());
            ReaderThread::spawn(move || {
                let mut scan = Scan::new(options, setup);
                move || scan.read().transpose()
            })
        };
        let arrivals = self.thread.get_or_insert_with(start).next(limit).await?;
        let batch = arrivals.as_deref().unwrap_or_default();
        for run in batch.chunk_by(|a, b| a.ticket.stream == b.ticket.stream) {
            let bookmark =
                || (scan::bookmark(&self.setup, &run[0].message.meta.origin), Watermark::default());
            let (_, watermark) = self.files.entry(run[0].ticket.stream).or_insert_with(bookmark);
            run.iter().for_each(|arrival| watermark.track(arrival.ticket.position));
        }
        Ok(arrivals)
    }

    async fn settle(&mut self, outcomes: &[Settled]) {
        for run in outcomes.chunk_by(|a, b| a.ticket.stream == b.ticket.stream) {
            let stream = run[0].ticket.stream;
            let Some((bookmark, watermark)) = self.files.get_mut(&stream) else { continue };
            watermark.settle_safe(run);
            if let Some(line) = watermark.reached() {
                self.setup.context.bookmarks.set(bookmark, line);
            }
            if watermark.is_settled() {
                self.files.remove(&stream);
            }
        }
    }
}
