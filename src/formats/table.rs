//! Rows to records, for CSV and workbooks alike.

use std::io::{self, Read};

use bytes::Bytes;

use super::header::{HEADER_SEARCH, Header};
use super::row::{Row, Rows};
use super::{Format, Reading, Record, Records, csv, xlsx};
use crate::script::Fault;

const ZIP_MAGIC: &[u8] = b"PK\x03\x04";
const OLD_EXCEL_MAGIC: &[u8] = b"\xD0\xCF\x11\xE0";

pub type Input = Box<dyn Read + Send>;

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
        let (mut rows, header, mut read) = match state {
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
