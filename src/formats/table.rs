//! Rows to records, for CSV and workbooks alike: finds the header, and keys each row's cells by it.

use std::collections::HashSet;
use std::io::{self, Read};

use bytes::Bytes;

use super::{Format, Reading, Record, Records, csv, xlsx};
use crate::message::json;
use crate::script::Fault;
use crate::units::MIB;

/// The header must be among this many rows that are not empty.
const HEADER_SEARCH: usize = 30;
const MAX_COLUMNS: usize = 16_384;
const ZIP_MAGIC: &[u8] = b"PK\x03\x04";
const OLD_EXCEL_MAGIC: &[u8] = b"\xD0\xCF\x11\xE0";

pub type Input = Box<dyn Read + Send>;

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
    fn cells(&self) -> impl Iterator<Item = &[u8]> {
        self.ends.iter().scan(0, |start, &end| Some(&self.text[std::mem::replace(start, end)..end]))
    }

    fn filled(&self) -> usize {
        self.cells().filter(|cell| !cell.trim_ascii().is_empty()).count()
    }

    /// The number of cells up to the last that has something in it.
    fn extent(&self) -> usize {
        self.cells()
            .enumerate()
            .filter(|(_, cell)| !cell.trim_ascii().is_empty())
            .last()
            .map_or(0, |(index, _)| index + 1)
    }

    /// Years may head columns, but hardly the first.
    fn looks_like_data(&self) -> bool {
        let first = self.cells().map(<[u8]>::trim_ascii).find(|cell| !cell.is_empty());
        first.is_some_and(|cell| cell.iter().all(|byte| b"0123456789+-. ".contains(byte)))
            || self.text.contains(&b'@')
    }

    fn is_empty(&self) -> bool {
        self.fault.is_none() && self.text.trim_ascii().is_empty()
    }

    fn is_utf8(&self) -> bool {
        simdutf8::basic::from_utf8(&self.text)
            .is_ok_and(|text| self.ends.iter().all(|&end| text.is_char_boundary(end)))
    }

    fn into_dead_letter(mut self, mut fault: Box<Fault>) -> Record {
        fault.error = format!("line {}: {}", self.line, fault.error);
        let payload = self.written.take().unwrap_or_else(|| {
            self.cells().filter(|cell| !cell.is_empty()).collect::<Vec<_>>().join(&b'\t').into()
        });
        Record { payload, line: self.line, fault: Some(fault) }
    }
}

/// `Err(String)` inside means that the file as a whole cannot be read.
pub type Rows = Box<dyn FnMut() -> io::Result<Option<Result<Vec<Row>, String>>> + Send>;

pub struct Table {
    reading: Reading,
    state: State,
    last_line: u64,
}

enum State {
    Unopened(Input),
    Searching(Rows, Vec<Row>),
    Reading(Rows, Header),
    Ended,
}

impl Table {
    pub fn new(reading: Reading, input: Input) -> Self {
        Self { reading, state: State::Unopened(input), last_line: 0 }
    }

    fn open(&self, mut input: Input) -> io::Result<Result<Rows, String>> {
        let mut magic = Vec::new();
        input.by_ref().take(4).read_to_end(&mut magic)?;
        let (is_zip, is_old_excel) = (magic == ZIP_MAGIC, magic == OLD_EXCEL_MAGIC);
        let input = Box::new(io::Cursor::new(magic).chain(input));
        Ok(match self.reading.format {
            _ if is_zip => Ok(xlsx::rows(input, self.reading.sheet.clone())?),
            _ if is_old_excel => {
                Err("this is an old .xls workbook, or one with a password; save it as .xlsx or CSV"
                    .into())
            }
            Format::Xlsx => Err("this is not an .xlsx workbook; for CSV, use `format: csv`".into()),
            _ => Ok(csv::rows(self.reading.text(input), &self.reading)?),
        })
    }

    fn advance(&mut self, state: State) -> io::Result<Result<Vec<Record>, String>> {
        let (mut rows, header, read) = match state {
            State::Unopened(input) => {
                return Ok(self
                    .open(input)?
                    .map(|rows| self.state = State::Searching(rows, Vec::new()))
                    .map(|()| Vec::new()));
            }
            State::Searching(rows, first) => (rows, None, first),
            State::Reading(rows, header) => (rows, Some(header), Vec::new()),
            State::Ended => return Ok(Ok(Vec::new())),
        };
        let more = match rows()?.transpose() {
            Ok(more) => more,
            Err(problem) => return Ok(Err(problem)),
        };
        let has_ended = more.is_none();
        let mut read = read;
        read.extend(more.into_iter().flatten().filter(|row| !row.is_empty()));
        let header = match header {
            Some(header) => header,
            None if read.is_empty() && has_ended => return Ok(Ok(Vec::new())),
            None if read.len() < HEADER_SEARCH && !has_ended => {
                self.state = State::Searching(rows, read);
                return Ok(Ok(Vec::new()));
            }
            None => match Header::find(&mut read, &self.reading.columns) {
                Ok(header) => header,
                Err(problem) => return Ok(Err(problem)),
            },
        };
        self.last_line = read.last().map_or(self.last_line, |row| row.line);
        let records = header.records(read);
        if !has_ended {
            self.state = State::Reading(rows, header);
        }
        Ok(Ok(records))
    }
}

impl Records for Table {
    fn read(&mut self) -> io::Result<Option<Vec<Record>>> {
        // It stands after all that was read, so that a bookmark does not take it for done.
        let line = self.last_line + 1;
        let unreadable = |problem| {
            vec![Record {
                payload: Bytes::new(),
                line,
                fault: Some(Fault::new("unreadable", problem).into()),
            }]
        };
        match std::mem::replace(&mut self.state, State::Ended) {
            State::Ended => Ok(None),
            state => Ok(Some(self.advance(state)?.unwrap_or_else(unreadable))),
        }
    }
}

struct Header {
    /// Each column's key as JSON, with its colon, and whether the file names it.
    keys: Vec<(Vec<u8>, bool)>,
}

fn fold(name: &str) -> String {
    name.trim().to_lowercase()
}

impl Header {
    /// Takes the header, and any title above it, off the front of `rows`.
    fn find(rows: &mut Vec<Row>, required: &[String]) -> Result<Self, String> {
        let sample = &rows[..rows.len().min(HEADER_SEARCH)];
        let names = |row: &Row| -> HashSet<String> {
            row.cells().map(|cell| fold(&String::from_utf8_lossy(cell))).collect()
        };
        let has_required = |row: &Row| required.iter().all(|name| names(row).contains(&fold(name)));
        let named = (!required.is_empty()).then(|| sample.iter().position(has_required)).flatten();
        let index = named.unwrap_or_else(|| Self::guess(sample));
        let row = rows.drain(..=index).next_back().unwrap_or_default();
        if index > 0 && named.is_none() && row.looks_like_data() {
            return Err(format!(
                "the header is in doubt: line {} looks like data, and the lines above it have fewer cells; name the `columns`, or the `delimiter`",
                row.line
            ));
        }
        if let Some(fault) = row.fault {
            return Err(format!("the header, on line {}: {}", row.line, fault.error));
        }
        let text = |cell| {
            str::from_utf8(cell)
                .map(str::trim)
                .map_err(|_| format!("the header, on line {}: {NOT_UTF8}", row.line))
        };
        let written: Vec<_> = row.cells().take(row.extent()).map(text).collect::<Result<_, _>>()?;
        if let Some(missing) = required.iter().find(|name| !names(&row).contains(&fold(name))) {
            return Err(format!(
                "there is no column `{missing}`; line {} has: {}",
                row.line,
                written.join(", ")
            ));
        } else if written.len() > MAX_COLUMNS {
            return Err(format!("the header has over {MAX_COLUMNS} columns"));
        }
        let (mut keys, mut seen) = (Vec::new(), HashSet::new());
        for (number, &name) in (1..).zip(&written) {
            let spelling = required
                .iter()
                .find(|required| fold(required) == fold(name))
                .map_or(name, String::as_str);
            let key =
                if name.is_empty() { format!("column_{number}") } else { spelling.to_owned() };
            let mut quoted = Vec::new();
            json::write(&key, &mut quoted);
            quoted.push(b':');
            keys.push((quoted, !name.is_empty()));
            if !seen.insert(key) {
                return Err(format!(
                    "the header, on line {}, has two columns named `{name}`",
                    row.line
                ));
            }
        }
        Ok(Self { keys })
    }

    /// The first row that is as wide as most, if all above it look like a title: each is one cell,
    /// or an empty row comes after them. Otherwise the first row.
    fn guess(rows: &[Row]) -> usize {
        let times = |extent: &usize| rows.iter().filter(|row| row.extent() == *extent).count();
        let usual =
            rows.iter().map(Row::extent).max_by_key(|extent| (times(extent), *extent)).unwrap_or(0);
        let wide = rows
            .iter()
            .position(|row| row.extent() >= usual && (row.filled() > 1 || usual <= 1))
            .unwrap_or(0);
        let follows_gap = |index: usize| index > 0 && rows[index].line > rows[index - 1].line + 1;
        let titles = rows[..wide].iter().take_while(|row| row.filled() <= 1).count();
        if follows_gap(wide) { wide } else { titles }
    }

    /// Their payloads share one buffer.
    fn records(&self, rows: Vec<Row>) -> Vec<Record> {
        let punctuation = self.keys.iter().map(|(key, _)| key.len() + 3).sum::<usize>() + 1;
        let mut objects = Vec::with_capacity(
            rows.iter().map(|row| row.text.len() + punctuation).sum::<usize>().min(MIB),
        );
        let write = |row: &Row| {
            let start = objects.len();
            self.write_object(row, &mut objects).map(|()| start..objects.len())
        };
        let places: Vec<_> = rows.iter().map(write).collect();
        let objects = Bytes::from(objects);
        let record = |(row, place): (Row, Result<_, _>)| match place {
            Ok(place) => Record { payload: objects.slice(place), line: row.line, fault: None },
            Err(fault) => row.into_dead_letter(fault),
        };
        rows.into_iter().zip(places).map(record).collect()
    }

    fn write_object(&self, row: &Row, out: &mut Vec<u8>) -> Result<(), Box<Fault>> {
        let (width, start) = (self.keys.len(), out.len());
        // A workbook leaves out empty cells. A line of text that is short has lost something.
        let is_short = row.written.is_some() && row.ends.len() < width;
        if let Some(fault) = &row.fault {
            return Err(fault.clone());
        } else if is_short || (row.ends.len() > width && row.extent() > width) {
            let count = if is_short { row.ends.len() } else { row.extent() };
            return Err(Fault::new(
                "bad_row",
                format!("the row has {count} cells, and the header {width}"),
            )
            .into());
        }
        let is_verbatim = json::needs_no_escapes(&row.text) && row.is_utf8();
        for ((key, is_named), cell) in
            self.keys.iter().zip(row.cells().chain(std::iter::repeat(&b""[..])))
        {
            if *is_named || !cell.is_empty() {
                out.push(if out.len() == start { b'{' } else { b',' });
                out.extend_from_slice(key);
                if is_verbatim {
                    json::write_verbatim(cell, out);
                } else {
                    json::write(
                        str::from_utf8(cell).map_err(|_| Fault::new("bad_row", NOT_UTF8))?,
                        out,
                    );
                }
            }
        }
        out.push(b'}');
        Ok(())
    }
}

const NOT_UTF8: &str =
    "it is not UTF-8; save the file as UTF-8, or name its `encoding`, such as gbk or windows-1252";
