//! Cuts a stream of bytes into records, in bounded memory.

mod csv;
mod header;
mod lines;
mod row;
mod table;
#[cfg(test)]
mod tests;
mod xlsx;

use std::io::{self, Read};

use bytes::Bytes;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::message::{self, Download};
use crate::script::Fault;
use crate::units::{MIB, Size};

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// One JSON value; in a file, one a line.
    #[default]
    Json,
    /// Text; in a file, a line.
    Text,
    /// A record for each row, keyed by the header. A workbook is recognised and read too.
    Csv,
    /// The same, from an Excel workbook.
    Xlsx,
}

impl Format {
    pub fn is_table(self) -> bool {
        matches!(self, Self::Csv | Self::Xlsx)
    }

    /// How scripts read each record.
    pub fn of_records(self) -> message::Format {
        if self == Self::Text { message::Format::Text } else { message::Format::Json }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct Encoding(&'static encoding_rs::Encoding);

impl TryFrom<String> for Encoding {
    type Error = String;

    fn try_from(label: String) -> Result<Self, String> {
        let known = encoding_rs::Encoding::for_label_no_replacement(label.as_bytes());
        known
            .map(Self)
            .ok_or_else(|| format!("`{label}` is not an encoding: try utf-8, gbk or windows-1252"))
    }
}

impl Encoding {
    /// `None` if the bytes are not valid in this encoding.
    pub fn decode(self, bytes: &[u8]) -> Option<Bytes> {
        let (text, _, had_errors) = self.0.decode(bytes);
        (!had_errors).then(|| text.into_owned().into())
    }
}

/// The options, beside a source's connector, that say how to read its bytes.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Reading {
    /// Default: `json`.
    pub format: Format,
    /// Default: UTF-8, or what a byte order mark says.
    pub encoding: Option<Encoding>,
    /// A larger message is refused. Default: 16MiB.
    pub max_size: Size,
    /// Columns that a table must have. They find its header, and give the keys their spelling whatever
    /// the file's letter case.
    pub columns: Vec<String>,
    /// The sheet of a workbook. Default: the only visible one that has anything in it.
    pub sheet: Option<String>,
    /// Default: whichever of `,` `;` tab and `|` the file uses.
    pub delimiter: Option<char>,
}

impl Default for Reading {
    fn default() -> Self {
        Self {
            format: Format::Json,
            encoding: None,
            max_size: Size(16 * MIB),
            columns: Vec::new(),
            sheet: None,
            delimiter: None,
        }
    }
}

pub struct Record {
    pub payload: Bytes,
    /// Counted from 1, as an editor shows it.
    pub line: u64,
    /// Makes the record a dead letter.
    pub fault: Option<Box<Fault>>,
}

pub trait Records: Send {
    /// The records that one read of the input completes, which may be none; `None` at the end.
    /// Bad content is a record with a fault, never an error.
    fn read(&mut self) -> io::Result<Option<Vec<Record>>>;
}

impl Records for Option<Record> {
    fn read(&mut self) -> std::io::Result<Option<Vec<Record>>> {
        Ok(self.take().map(|record| vec![record]))
    }
}

impl Reading {
    pub const KEYS: &[&str] = &["format", "encoding", "max_size", "columns", "sheet", "delimiter"];

    pub fn records(&self, input: impl Read + Send + 'static) -> Box<dyn Records> {
        if self.format.is_table() {
            Box::new(table::Table::new(self.clone(), Box::new(input)))
        } else {
            Box::new(lines::Lines::new(self.text(input), self.max_size.0))
        }
    }

    /// A file that cannot be opened is one faulty record.
    pub fn records_of_file(&self, download: &Download) -> Box<dyn Records> {
        match download.open() {
            Ok(file) => self.records(file),
            Err(error) => {
                let fault =
                    Some(Fault::new("failed", format!("{}: {error}", download.path)).into());
                Box::new(Some(Record { payload: Bytes::new(), line: 0, fault }))
            }
        }
    }

    fn text<R: Read>(&self, input: R) -> impl Read + use<R> {
        encoding_rs_io::DecodeReaderBytesBuilder::new()
            .encoding(
                self.encoding
                    .map(|encoding| encoding.0)
                    .filter(|&known| known != encoding_rs::UTF_8),
            )
            .utf8_passthru(true)
            .bom_override(true)
            .strip_bom(true)
            .build(input)
    }
}

pub fn too_large(what: &str, max_size: usize) -> Fault {
    let limit = crate::units::display_size(max_size);
    Fault::new("too_large", format!("{what} is over the source's `max_size` of {limit}"))
}
