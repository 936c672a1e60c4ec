//! CSV to rows. It goes a line at a time, so that a quote left open spoils one row and not the rest of
//! the file.

use std::collections::VecDeque;
use std::io::{self, Read};

use csv_core::{ReadRecordResult, Reader, ReaderBuilder, Terminator};

use super::lines::Lines;
use super::row::{self, Row, Rows};
use super::{Reading, Record, Records};
use crate::script::Fault;
use crate::units::KIB;

const DELIMITERS: [u8; 4] = *b",;\t|";
const SAMPLE: usize = 64 * KIB;
/// A quoted cell can go on for this many lines.
const MAX_LINES: usize = 200;

pub fn rows(mut text: impl Read + Send + 'static, reading: &Reading) -> io::Result<Rows> {
    let mut sample = Vec::new();
    text.by_ref().take(SAMPLE as u64).read_to_end(&mut sample)?;
    // Excel for Mac still offers lines that end in CR alone.
    let terminator =
        if sample.contains(&b'\r') && !sample.contains(&b'\n') { b'\r' } else { b'\n' };
    let announced = match sample
        .split(|&byte| byte == terminator)
        .next()
        .unwrap_or_default()
        .trim_ascii_end()
    {
        [b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', delimiter] => Some(*delimiter),
        _ => None,
    };
    let chosen = reading.delimiter.and_then(|delimiter| u8::try_from(delimiter).ok());
    let delimiter = chosen.or(announced).unwrap_or_else(|| likeliest_delimiter(&sample));
    let mut lines =
        Lines::new(io::Cursor::new(sample).chain(text), reading.max_size.0).for_table(terminator);
    let mut splitter = Splitter::new(delimiter);
    let mut has_ended = false;
    Ok(Box::new(move || {
        if has_ended {
            return Ok(None);
        }
        let read = lines.read()?;
        has_ended = read.is_none();
        splitter.lines.extend(
            read.into_iter().flatten().filter(|record| record.line > 1 || announced.is_none()),
        );
        Ok(Some(Ok(std::iter::from_fn(|| splitter.next_row(has_ended)).collect())))
    }))
}

/// The one that gives the most rows of one width over 1; of equals, the one that gives wider rows.
fn likeliest_delimiter(sample: &[u8]) -> u8 {
    let score = |&delimiter: &u8| {
        let mut splitter = Splitter::new(delimiter);
        let lines = sample
            .split(|byte| matches!(byte, b'\n' | b'\r'))
            .filter(|line| !line.is_empty())
            .take(50);
        let widths: Vec<_> =
            lines.filter_map(|line| splitter.split(line)).map(|(_, ends)| ends.len()).collect();
        let times = |width: &usize| widths.iter().filter(|other| *other == width).count();
        let best =
            widths.iter().filter(|&&width| width > 1).map(|width| (times(width), *width)).max();
        // A delimiter in a few lines only is part of their text.
        best.filter(|(count, _)| count * 4 > widths.len())
    };
    DELIMITERS.into_iter().rev().max_by_key(score).unwrap_or(b',')
}

struct Splitter {
    parser: Reader,
    delimiter: u8,
    lines: VecDeque<Record>,
}

impl Splitter {
    fn new(delimiter: u8) -> Self {
        Self {
            parser: ReaderBuilder::new()
                .delimiter(delimiter)
                .terminator(Terminator::Any(b'\n'))
                .build(),
            delimiter,
            lines: VecDeque::new(),
        }
    }

    /// `None` if more lines are needed.
    fn next_row(&mut self, is_last: bool) -> Option<Row> {
        let first = self.lines.front()?;
        let (line, mut written, mut used) = (first.line, first.payload.clone(), 1);
        let mut cells = first.fault.is_none().then(|| self.split(&written)).flatten();
        if cells.is_none() && self.lines[0].fault.is_none() {
            if self.lines.len() < MAX_LINES && !is_last {
                return None;
            }
            if let Some((count, joined, split)) = self.join_lines() {
                (used, written, cells) = (count, joined.into(), Some(split));
            }
        }
        let own_fault = self.lines.drain(..used).next().and_then(|record| record.fault);
        let fault = own_fault.or_else(|| {
            cells.is_none().then(|| Fault::new("bad_row", "a quote is not closed").into())
        });
        let (text, ends) = cells.unwrap_or_default();
        Some(Row { line, text, ends, fault, written: Some(written) })
    }

    /// The lines that make one row because of line breaks in quoted cells.
    fn join_lines(&mut self) -> Option<(usize, Vec<u8>, Cells)> {
        let mut joined = self.lines.front()?.payload.to_vec();
        for count in 2..=self.lines.len().min(MAX_LINES) {
            let next = self.lines[count - 1].payload.clone();
            joined.push(b'\n');
            joined.extend_from_slice(&next);
            if let Some(cells) = next.contains(&b'"').then(|| self.split(&joined)).flatten() {
                return is_strictly_quoted(&joined, &cells).then_some((count, joined, cells));
            }
        }
        None
    }

    /// `None` if the text ends inside quotes.
    fn split(&mut self, row: &[u8]) -> Option<Cells> {
        let most_cells = memchr::memchr_iter(self.delimiter, row).count() + 1;
        let (mut text, mut ends) = (vec![0; row.len() + 1], vec![0; most_cells + 1]);
        let (mut written, mut cells) = (0, 0);
        for input in [row, b"\n"].into_iter().filter(|input| !input.is_empty()) {
            let (result, _, bytes, ended) =
                self.parser.read_record(input, &mut text[written..], &mut ends[cells..]);
            (written, cells) = (written + bytes, cells + ended);
            if result == ReadRecordResult::Record {
                text.truncate(written);
                ends.truncate(cells);
                return Some((text, ends));
            }
        }
        self.parser.reset();
        row.is_empty().then(Cells::default)
    }
}

type Cells = (Vec<u8>, Vec<usize>);

/// The parser forgives anything, and would take a later row's opening quote for this one's closing one.
fn is_strictly_quoted(written: &[u8], (text, ends): &Cells) -> bool {
    row::cells(text, ends).filter(|cell| cell.contains(&b'\n')).all(|cell| {
        let escaped = cell.split(|&byte| byte == b'"').collect::<Vec<_>>().join(&b"\"\""[..]);
        memchr::memmem::find(written, &[b"\"", &escaped[..], b"\""].concat()).is_some()
    })
}
