//! The blocking side of the `file` source: finds files, and reads or follows them.

use std::collections::{HashSet, VecDeque};
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::source::FileSourceOptions;
use crate::connectors::{SourceSetup, reader_thread};
use crate::flow::{Arrival, Bookmarks};
use crate::flow::{Backlog, Counters};
use crate::formats::{Record, Records};
use crate::message::{Fact, Origin};

const POLL: Duration = Duration::from_millis(100);

pub struct Scan {
    options: Arc<FileSourceOptions>,
    setup: SourceSetup,
    /// `None` until the first search.
    unopened: Option<VecDeque<PathBuf>>,
    open: VecDeque<OpenFile>,
    /// Followed files that had nothing new in this round.
    idle: Vec<OpenFile>,
    round_was_busy: bool,
    streams: i64,
    counters: Arc<Counters>,
    /// The bytes of the files that have been read to their end, and of all. Not kept when following.
    progress: (u64, u64),
}

struct OpenFile {
    path: PathBuf,
    file: Arc<File>,
    inode: (u64, u64),
    records: Box<dyn Records>,
    /// Known once the first record has been read, with the last line that is already safe.
    identity: Option<(Arc<Origin>, u64)>,
    stream: i64,
    /// No longer matches the glob, so the next end is its last.
    gone: bool,
}

pub fn matching(pattern: &str) -> Result<Vec<PathBuf>, String> {
    if Path::new(pattern).is_file() {
        return Ok(vec![pattern.into()]);
    }
    let options =
        glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let paths = glob::glob_with(pattern, options).map_err(|error| error.to_string())?;
    let files = paths.filter(|path| !path.as_ref().is_ok_and(|path| path.is_dir()));
    files.collect::<Result<_, _>>().map_err(|error| error.to_string())
}

pub fn bookmark(setup: &SourceSetup, origin: &Origin) -> String {
    Bookmarks::prefix(&setup.context.store, &setup.station.path) + origin.identity.as_str()
}

impl Scan {
    pub fn new(options: Arc<FileSourceOptions>, setup: SourceSetup) -> Self {
        let (unopened, open, idle) = Default::default();
        let counters = setup.context.counters(&setup.station);
        Self {
            options,
            setup,
            unopened,
            open,
            idle,
            round_was_busy: true,
            streams: 0,
            counters,
            progress: (0, 0),
        }
    }

    pub fn read(&mut self) -> Result<Option<Vec<Arrival>>, String> {
        let Some(mut file) = self.open.pop_front() else { return self.open_next() };
        match file.records.read() {
            Ok(Some(records)) => {
                let arrivals = file.arrivals(records, &self.setup);
                if !self.options.follow {
                    let (finished, total) = self.progress;
                    *self.counters.backlog.lock() =
                        Some(Backlog::Bytes { read: finished + file.position(), total });
                }
                self.open.push_front(file);
                self.round_was_busy = true;
                return Ok(Some(arrivals));
            }
            Ok(None) => self.progress.0 += file.position(),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.idle.extend((!file.gone).then_some(file));
            }
            Err(error) => return Err(format!("{}: {error}", file.path.display())),
        }
        Ok(Some(Vec::new()))
    }

    fn open_next(&mut self) -> Result<Option<Vec<Arrival>>, String> {
        match self.unopened.as_mut().map(VecDeque::pop_front) {
            Some(Some(path)) => match self.open_file(&path) {
                Ok(file) => self.open.push_back(file),
                Err(error) if self.options.follow && error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(format!("{}: {error}", path.display())),
            },
            Some(None) if !self.options.follow => return Ok(None),
            _ => self.start_round()?,
        }
        Ok(Some(Vec::new()))
    }

    /// Files are told apart by inode, so one that is renamed is not read again.
    fn start_round(&mut self) -> Result<(), String> {
        if !std::mem::take(&mut self.round_was_busy) {
            std::thread::sleep(POLL);
        }
        let with_inode =
            |path: PathBuf| Some((path.metadata().map(|m| (m.dev(), m.ino())).ok()?, path));
        let found: Vec<_> =
            matching(&self.options.path)?.into_iter().filter_map(with_inode).collect();
        self.progress = (
            0,
            found.iter().filter_map(|(_, path)| path.metadata().ok()).map(|file| file.len()).sum(),
        );
        let present: HashSet<_> = found.iter().map(|(inode, _)| *inode).collect();
        self.idle.retain(|file| !file.was_truncated());
        let mut known: HashSet<_> = self.idle.iter().map(|file| file.inode).collect();
        self.open.extend(
            self.idle
                .drain(..)
                .map(|file| OpenFile { gone: !present.contains(&file.inode), ..file }),
        );
        self.unopened = Some(
            found
                .into_iter()
                .filter(|(inode, _)| known.insert(*inode))
                .map(|(_, path)| path)
                .collect(),
        );
        Ok(())
    }

    fn open_file(&mut self, path: &Path) -> io::Result<OpenFile> {
        let file = Arc::new(File::open(path)?);
        let (metadata, reading) = (file.metadata()?, &self.setup.reading);
        let records = match self.options.follow {
            true => reading.records(Endless(Arc::clone(&file))),
            false => reading.records(Arc::clone(&file)),
        };
        self.streams += 1;
        let inode = (metadata.dev(), metadata.ino());
        Ok(OpenFile {
            path: path.into(),
            file,
            inode,
            records,
            identity: None,
            stream: self.streams,
            gone: false,
        })
    }
}

impl OpenFile {
    fn arrivals(&mut self, mut records: Vec<Record>, setup: &SourceSetup) -> Vec<Arrival> {
        let Some(first) = records.first() else { return Vec::new() };
        let (origin, safe_up_to) = self.identity.get_or_insert_with(|| {
            // Another file under the same name must not inherit the bookmark, or the ids.
            let mark = xxhash_rust::xxh3::xxh3_64_with_seed(&first.payload, self.inode.1);
            let name = self.path.to_string_lossy();
            let origin = setup.origin(format!("{name}@{:08x}:", mark as u32)).counting("line");
            let safe_up_to = setup.context.bookmarks.get(&bookmark(setup, &origin));
            (Arc::new(origin.with("file", Fact::Text(name.into()))), safe_up_to)
        });
        records.drain(..records.partition_point(|record| record.line <= *safe_up_to));
        reader_thread::arrivals(records, origin, self.stream, setup.context.clock.now())
    }

    fn position(&self) -> u64 {
        io::Seek::stream_position(&mut &*self.file).unwrap_or(0)
    }

    fn was_truncated(&self) -> bool {
        self.file.metadata().is_ok_and(|metadata| metadata.len() < self.position())
    }
}

/// Has no end: a last line that is still being written is not a record yet.
struct Endless(Arc<File>);

impl Read for Endless {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if !buffer.is_empty() => Err(ErrorKind::WouldBlock.into()),
            read => Ok(read),
        }
    }
}
