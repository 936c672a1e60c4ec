//! A file that a `download` stage has fetched for a message.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;

use compact_str::CompactString;

use crate::clock::Time;

#[derive(Clone, Debug, PartialEq)]
pub struct Download {
    pub path: CompactString,
    pub size: u64,
    pub written: Time,
}

impl Download {
    pub fn new(path: &str, file: &Metadata) -> Self {
        let written = Time(file.mtime().saturating_mul(1_000_000) + file.mtime_nsec() / 1000);
        Self { path: path.into(), size: file.len(), written }
    }

    /// Refuses another message's file that has since taken its name.
    pub fn check(&self, file: &Metadata) -> io::Result<()> {
        const REPLACED: &str = "it has been replaced since this message downloaded it; give each message a `to` of its own";
        if Self::new(&self.path, file) == *self { Ok(()) } else { Err(io::Error::other(REPLACED)) }
    }

    pub fn open(&self) -> io::Result<File> {
        let file = File::open(&self.path)?;
        self.check(&file.metadata()?).map(|()| file)
    }
}
