//! Finds a table's header, and keys each row's cells by it.

use std::collections::HashSet;

use bytes::Bytes;

use super::Record;
use super::row::{MAX_COLUMNS, Row};
use crate::message::json;
use crate::script::Fault;
use crate::units::MIB;

/// The header must be among this many rows that are not empty.
pub const HEADER_SEARCH: usize = 30;
const NOT_UTF8: &str =
    "it is not UTF-8; save the file as UTF-8, or name its `encoding`, such as gbk or windows-1252";

pub struct Header {
    /// Each column's key as JSON, with its colon, and whether the file names it.
    keys: Vec<(Vec<u8>, bool)>,
}

fn fold(name: &str) -> String {
    name.trim().to_lowercase()
}

impl Header {
    /// Takes the header, and any title above it, off the front of `rows`.
    pub fn find(rows: &mut Vec<Row>, required: &[String]) -> Result<Self, String> {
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
    pub fn records(&self, rows: Vec<Row>) -> Vec<Record> {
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
