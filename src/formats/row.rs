//! A row of a table, before it is keyed by the header.

use std::io;

use bytes::Bytes;

use super::Record;
use crate::script::Fault;

pub const MAX_COLUMNS: usize = 16_384;

/// A row's cells, end to end in one buffer.
#[derive(Default)]
pub struct Row {
    pub line: u64,
    pub text: Vec<u8>,
    pub ends: Vec<usize>,
    /// Makes it a dead letter, with `text` as the payload.
    pub fault: Option<Box<Fault>>,
    /// The row as the file has it, where that is text.
    pub written: Option<Bytes>,
}

impl Row {
    pub fn cells(&self) -> impl Iterator<Item = &[u8]> {
        cells(&self.text, &self.ends)
    }

    pub fn filled(&self) -> usize {
        self.cells().filter(|cell| !cell.trim_ascii().is_empty()).count()
    }

    /// The number of cells up to the last that has something in it.
    pub fn extent(&self) -> usize {
        self.cells()
            .enumerate()
            .filter(|(_, cell)| !cell.trim_ascii().is_empty())
            .last()
            .map_or(0, |(index, _)| index + 1)
    }

    /// Years may head columns, but hardly the first.
    pub fn looks_like_data(&self) -> bool {
        let first = self.cells().map(<[u8]>::trim_ascii).find(|cell| !cell.is_empty());
        first.is_some_and(|cell| cell.iter().all(|byte| b"0123456789+-. ".contains(byte)))
            || self.text.contains(&b'@')
    }

    pub fn is_empty(&self) -> bool {
        self.fault.is_none() && self.text.trim_ascii().is_empty()
    }

    pub fn is_utf8(&self) -> bool {
        simdutf8::basic::from_utf8(&self.text)
            .is_ok_and(|text| self.ends.iter().all(|&end| text.is_char_boundary(end)))
    }

    pub fn into_dead_letter(mut self, mut fault: Box<Fault>) -> Record {
        fault.error = format!("line {}: {}", self.line, fault.error);
        let payload = self.written.take().unwrap_or_else(|| {
            self.cells().filter(|cell| !cell.is_empty()).collect::<Vec<_>>().join(&b'\t').into()
        });
        Record { payload, line: self.line, fault: Some(fault) }
    }
}

pub fn cells<'a>(text: &'a [u8], ends: &'a [usize]) -> impl Iterator<Item = &'a [u8]> {
    ends.iter().scan(0, |start, &end| Some(&text[std::mem::replace(start, end)..end]))
}

/// `Err(String)` inside means that the file as a whole cannot be read.
pub type Rows = Box<dyn FnMut() -> io::Result<Option<Result<Vec<Row>, String>>> + Send>;
