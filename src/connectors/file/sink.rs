//! Appends a line per message. Each batch opens, writes, syncs and closes one file at a time: a sync
//! dwarfs the rest, a rotated file is noticed, and no number of paths can use up the descriptors.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::connectors::{Output, SinkOptions, SinkUse, line};
use crate::flow::Preview;
use crate::flow::{Sent, Sink, SinkDefaults, Verdict};
use crate::message::Message;
use crate::message::json::Scanner;
use crate::script::{Compiler, Escape, Template};
use crate::yaml::{Error, Text};

/// Appends a line per message, in order, and syncs. JSON with line breaks is compacted, other payloads with
/// them are rejected, and a line torn by a crash is ended first.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FileSinkOptions {
    /// Template. Missing folders are made.
    path: Text,
}

impl SinkOptions for FileSinkOptions {
    fn compile(self, compiler: &Compiler<'_>, _: SinkUse) -> Result<Output, Error> {
        let not_empty =
            |path: &str| if path.is_empty() { Err("`path` is empty".into()) } else { Ok(()) };
        Ok(Output::Sink(Arc::new(FileSink {
            path: compiler.parsed_template(&self.path, Escape::Path, not_empty)?,
        })))
    }
}

struct FileSink {
    path: Template,
}

/// What one file gets of a batch.
#[derive(Default)]
struct Share {
    lines: Vec<u8>,
    indices: Vec<usize>,
}

#[async_trait]
impl Sink for FileSink {
    fn preview(&self, message: &Message, scanner: &mut Scanner) -> Result<Preview, Verdict> {
        line::check(message)?;
        Ok(vec![("path", self.path.render(message, scanner)?.into())])
    }

    fn defaults(&self) -> SinkDefaults {
        SinkDefaults { sequential: true, ..SinkDefaults::batches_of(4096) }
    }

    fn endpoint(&self) -> Option<String> {
        self.path.fixed().map(super::endpoint)
    }

    async fn send(&self, batch: &[Message]) -> Sent {
        let (shares, mut verdicts) = self.divide(batch);
        let is_templated = self.path.fixed().is_none();
        let write_all = move || {
            for (path, share) in shares.iter().filter(|(_, share)| !share.lines.is_empty()) {
                if let Err(error) = append(path, &share.lines) {
                    let verdict = classify(path, &error, is_templated);
                    share.indices.iter().for_each(|&index| verdicts[index] = verdict.clone());
                }
            }
            verdicts
        };
        tokio::task::spawn_blocking(write_all)
            .await
            .map_or_else(|error| Sent::All(Verdict::failed(error)), Sent::Each)
    }
}

impl FileSink {
    fn divide(&self, batch: &[Message]) -> (BTreeMap<PathBuf, Share>, Vec<Verdict>) {
        if let Some(path) = self.path.fixed() {
            let (lines, verdicts) = line::encode(batch);
            return (
                [(path.into(), Share { lines, indices: (0..batch.len()).collect() })].into(),
                verdicts,
            );
        }
        let (mut shares, mut scanner) = (BTreeMap::<_, Share>::new(), Scanner::default());
        let assign = |(index, message)| match self.path.render(message, &mut scanner) {
            Ok(path) => {
                let share = shares.entry(path.into_owned().into()).or_default();
                share.indices.push(index);
                line::append(message, &mut share.lines)
            }
            Err(stop) => stop.into(),
        };
        let verdicts = batch.iter().enumerate().map(assign).collect();
        (shares, verdicts)
    }
}

fn append(path: &Path, lines: &[u8]) -> io::Result<()> {
    let mut file = open(path)?;
    if !file.metadata()?.is_file() {
        return file.write_all(lines);
    }
    // Another sink may be in mid-write to the same file.
    _ = file.lock();
    let length = file.metadata()?.len();
    let mut last = *b"\n";
    if length > 0 {
        file.read_exact_at(&mut last, length - 1)?;
    }
    let end_torn_line: &[u8] = if last == *b"\n" { b"" } else { b"\n" };
    let written = file
        .write_all(end_torn_line)
        .and_then(|()| file.write_all(lines))
        .and_then(|()| file.sync_data());
    // The whole batch will come again, so leave none of it.
    written.inspect_err(|_| _ = file.set_len(length))
}

/// A new file is durable only once each new name on the way to it is.
fn open(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    match options.read(true).append(true).open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        opened => return opened,
    }
    let path = std::path::absolute(path)?;
    let new_names = path.ancestors().take_while(|name| !name.exists()).count();
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let file = options.create(true).open(&path)?;
    path.ancestors()
        .skip(1)
        .take(new_names)
        .try_for_each(|folder| File::open(folder)?.sync_all())?;
    Ok(file)
}

fn classify(path: &Path, error: &io::Error, is_templated: bool) -> Verdict {
    use ErrorKind::{AlreadyExists, InvalidFilename, InvalidInput, IsADirectory, NotADirectory};
    let text = format!("{}: {error}", path.display());
    match error.kind() {
        AlreadyExists | InvalidFilename | InvalidInput | IsADirectory | NotADirectory
            if is_templated =>
        {
            Verdict::rejected(text)
        }
        _ => Verdict::unavailable(text),
    }
}
