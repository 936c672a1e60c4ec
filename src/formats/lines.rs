//! A record a line. Blank lines are skipped, and a line is a slice of the buffer that it was read into.

use std::io::{self, Read};

use bytes::{Bytes, BytesMut};

use super::{Record, Records, too_large};
use crate::units::KIB;

const CHUNK: usize = 60 * KIB;
/// How much of an oversized line its dead letter shows.
const EXCERPT: usize = KIB;

pub struct Lines<R> {
    input: R,
    max_size: usize,
    /// The unfinished line, then zeroes to read into.
    buffer: BytesMut,
    filled: usize,
    /// Starts small, since each line keeps its buffer alive, and the input may be one short payload.
    chunk: usize,
    line: u64,
    /// The start of an oversized line whose rest is being thrown away.
    oversized: Option<Bytes>,
    ended: bool,
    terminator: u8,
    keeps_blanks: bool,
}

impl<R: Read> Lines<R> {
    pub fn new(input: R, max_size: usize) -> Self {
        Self {
            input,
            max_size,
            buffer: BytesMut::new(),
            filled: 0,
            chunk: KIB / 4,
            line: 0,
            oversized: None,
            ended: false,
            terminator: b'\n',
            keeps_blanks: false,
        }
    }

    /// Blank lines are kept, since a cell may have them, and `terminator` ends a line.
    pub fn for_table(self, terminator: u8) -> Self {
        Self { terminator, keeps_blanks: true, ..self }
    }

    fn record(&mut self, mut payload: Bytes) -> Option<Record> {
        self.line += 1;
        // Python on Windows ends CSV rows with two.
        while payload.ends_with(b"\r") {
            payload.truncate(payload.len() - 1);
        }
        let excerpt = self
            .oversized
            .take()
            .or_else(|| (payload.len() > self.max_size).then(|| excerpt(&payload)));
        if let Some(payload) = excerpt {
            let fault = too_large(&format!("line {} (cut short here)", self.line), self.max_size);
            return Some(Record { payload, line: self.line, fault: Some(fault.into()) });
        }
        (self.keeps_blanks || !payload.trim_ascii_start().is_empty()).then_some(Record {
            payload,
            line: self.line,
            fault: None,
        })
    }
}

fn excerpt(line: &[u8]) -> Bytes {
    Bytes::copy_from_slice(&line[..line.len().min(EXCERPT)])
}

impl<R: Read + Send> Records for Lines<R> {
    fn read(&mut self) -> io::Result<Option<Vec<Record>>> {
        if self.ended {
            return Ok(None);
        }
        if self.buffer.len() - self.filled < self.chunk / 16 {
            self.chunk = CHUNK.min(4 * self.chunk);
            self.buffer.resize(self.filled + self.chunk, 0);
        }
        let searched = self.filled;
        self.filled += self.input.read(&mut self.buffer[searched..])?;
        if self.filled == searched {
            self.ended = true;
            let last = self.buffer.split_to(self.filled).freeze();
            return Ok(Some(self.record(last).into_iter().collect()));
        }
        let Some(last_break) =
            memchr::memrchr(self.terminator, &self.buffer[searched..self.filled])
        else {
            if self.filled > self.max_size + 1 {
                self.oversized.get_or_insert_with(|| excerpt(&self.buffer[..self.filled]));
                self.filled = 0;
            }
            return Ok(Some(Vec::new()));
        };
        let whole = self.buffer.split_to(searched + last_break + 1).freeze();
        self.filled -= whole.len();
        let mut start = 0;
        let lines = memchr::memchr_iter(self.terminator, &whole)
            .map(|end| whole.slice(std::mem::replace(&mut start, end + 1)..end));
        Ok(Some(lines.filter_map(|line| self.record(line)).collect()))
    }
}

#[cfg(test)]
mod tests {
    use crate::formats::Reading;
    use crate::units::Size;

    fn read(input: &[u8], max_size: usize) -> Vec<(u64, usize, bool)> {
        let mut records = Reading { max_size: Size(max_size), ..Reading::default() }
            .records(std::io::Cursor::new(input.to_vec()));
        let all = std::iter::from_fn(|| records.read().unwrap()).flatten();
        all.map(|record| (record.line, record.payload.len(), record.fault.is_some())).collect()
    }

    #[test]
    fn files_as_people_save_them_give_the_same_lines() {
        let expected = [(1, 2, false), (3, 3, false)];
        assert_eq!(read(b"ab\n\ncde\n", 9), expected);
        assert_eq!(read(b"\xEF\xBB\xBFab\r\n \r\ncde", 9), expected);
        assert_eq!(read(b"\xFF\xFEa\0b\0\n\0\n\0c\0d\0e\0", 9), expected);
    }

    #[test]
    fn an_oversized_line_is_one_fault_and_is_not_kept() {
        let input = [b"a\n", &vec![b'x'; 3 << 20][..], b"\nb\n"].concat();
        assert_eq!(read(&input, 1 << 20), [(1, 1, false), (2, 1024, true), (3, 1, false)]);
    }
}
