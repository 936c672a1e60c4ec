//! Looks keys up in a file, which is read again when it has changed.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use arc_swap::ArcSwap;
use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;

use crate::flow::Step;
use crate::formats::{Encoding, Format, Reading};
use crate::message::Message;
use crate::message::json::{self, Document, Scalar, Scanner};
use crate::script::{self, Script, Stop};
use crate::units::MIB;
use crate::yaml::{self, Error};

const MAX_FILE_SIZE: u64 = 256 * MIB as u64;
const CHECK_EVERY: Duration = Duration::from_millis(100);
/// A file that was changed more recently than this may be half written.
const SETTLE: Duration = Duration::from_millis(200);

type Records = HashMap<Box<[u8]>, Bytes>;
/// When a file was last changed, and its length.
type Version = Option<(SystemTime, u64)>;

pub struct FileLookup {
    key: Script,
    into: String,
    file: TableFile,
    records: ArcSwap<Records>,
    checked: Mutex<(coarsetime::Instant, Version)>,
}

impl FileLookup {
    pub fn open(
        key: Script,
        into: String,
        path: PathBuf,
        column: Option<String>,
        encoding: Option<Encoding>,
    ) -> Result<Self, Error> {
        let file = TableFile { path, column, encoding };
        let checked = Mutex::new((coarsetime::Instant::now(), file.version()));
        Ok(Self {
            key,
            into,
            records: ArcSwap::from_pointee(file.load().map_err(Error::new)?),
            file,
            checked,
        })
    }

    fn refresh(&self) {
        let Some(mut checked) = self
            .checked
            .try_lock()
            .filter(|checked| Duration::from(checked.0.elapsed()) >= CHECK_EVERY)
        else {
            return;
        };
        let version = self.file.version();
        checked.0 = coarsetime::Instant::now();
        if version != checked.1
            && !version.is_some_and(|(changed, _)| changed.elapsed().is_ok_and(|age| age < SETTLE))
        {
            checked.1 = version;
            match self.file.load() {
                Ok(records) => self.records.store(Arc::new(records)),
                Err(error) => tracing::error!(
                    error,
                    "a lookup's file cannot be read; its old records stay in use"
                ),
            }
        }
    }
}

impl Step for FileLookup {
    fn apply(&self, message: &mut Message, scanner: &mut Scanner) -> Result<(), Stop> {
        let key = self.key.get(message, scanner, script::to_bytes)?;
        self.refresh();
        message.remember(
            &self.into,
            self.records.load().get(&key[..]).map_or(b"null", |record| record),
        );
        Ok(())
    }
}

struct TableFile {
    path: PathBuf,
    column: Option<String>,
    encoding: Option<Encoding>,
}

impl TableFile {
    fn version(&self) -> Version {
        let metadata = self.path.metadata().ok()?;
        Some((metadata.modified().ok()?, metadata.len()))
    }

    fn load(&self) -> Result<Records, String> {
        let read = || {
            if self.version().is_some_and(|(_, length)| length > MAX_FILE_SIZE) {
                return Err(
                    "it is over 256 MiB; keep that many records in Redis or PostgreSQL".into()
                );
            }
            let content =
                Bytes::from(std::fs::read(&self.path).map_err(|error| error.to_string())?);
            if content.trim_ascii().is_empty() {
                return Err("it is empty".into());
            }
            match self
                .path
                .extension()
                .unwrap_or_default()
                .to_string_lossy()
                .to_lowercase()
                .as_str()
            {
                "csv" | "tsv" | "txt" | "xlsx" => self.rows(Format::Csv, content),
                "jsonl" | "ndjson" => self.rows(Format::Json, content),
                "json" => self.document(
                    &json::compact(&content)
                        .map_err(|error| error.to_string().replace("the payload", "it"))?
                        .into(),
                ),
                "yaml" | "yml" => self.document(&yaml_as_json(&content)?),
                _ => Err("its name must end in .csv, .xlsx, .json, .jsonl or .yaml".into()),
            }
        };
        read().map_err(|problem: String| format!("{}: {problem}", self.path.display()))
    }

    fn rows(&self, format: Format, content: Bytes) -> Result<Records, String> {
        let reading = Reading {
            format,
            encoding: self.encoding,
            columns: self.column.iter().cloned().collect(),
            ..Reading::default()
        };
        let (mut rows, mut records) =
            (reading.records(std::io::Cursor::new(content)), Records::default());
        while let Some(some) = rows.read().map_err(|error| error.to_string())? {
            for row in some {
                row.fault.map_or(Ok(()), |fault| Err(fault.error))?;
                self.add(&mut records, &row.payload)
                    .map_err(|problem| format!("line {}: {problem}", row.line))?;
            }
        }
        Ok(records)
    }

    /// A list of records, or a mapping of keys to them.
    fn document(&self, json: &Bytes) -> Result<Records, String> {
        let (mut members, mut records) = (Vec::new(), Records::default());
        let document = Document::scan(json, &mut members).map_err(|error| error.to_string())?;
        if document.is_object() {
            for member in document.members {
                let (key, record) = (member.name(json), json.slice(member.value.clone()));
                if records
                    .insert(key.into(), record.clone())
                    .is_some_and(|earlier| earlier != record)
                {
                    return Err(format!(
                        "the key `{}` is there twice",
                        String::from_utf8_lossy(key)
                    ));
                }
            }
            return Ok(records);
        }
        for (number, record) in (1..).zip(
            json::elements(json)
                .map_err(|_| "expected a list of records, or a mapping of keys to records")?,
        ) {
            self.add(&mut records, &json.slice_ref(record))
                .map_err(|problem| format!("record {number}: {problem}"))?;
        }
        Ok(records)
    }

    fn add(&self, records: &mut Records, record: &Bytes) -> Result<(), String> {
        let column = self.column.as_deref().ok_or("`column` must say which column has the keys")?;
        let mut members = Vec::new();
        let document = Document::scan(record, &mut members).map_err(|error| error.to_string())?;
        let key: Box<[u8]> =
            match document.get(column).and_then(|json| Some((Scalar::read(json)?, json))) {
                Some((Scalar::Text(text), _)) => text.trim().as_bytes().into(),
                Some((Scalar::Null, _)) | None => return Err(format!("there is no `{column}`")),
                Some((_, written)) => written.into(),
            };
        let shown = String::from_utf8_lossy(&key).into_owned();
        match records.insert(key, record.clone()) {
            Some(earlier) if earlier != *record && !shown.is_empty() => {
                Err(format!("an earlier record also has the {column} `{shown}`"))
            }
            _ => Ok(()),
        }
    }
}

fn yaml_as_json(content: &[u8]) -> Result<Bytes, String> {
    let (text, _, had_errors) = encoding_rs::UTF_8.decode(content);
    let file = yaml::SourceFile { path: PathBuf::new(), text: text.into_owned() };
    let value = yaml::parse(&file.text).and_then(|root| {
        yaml::from_node::<serde_json::Value>(&root, &yaml::Settings::from_environment())
    });
    let line = |error: Error| {
        format!("line {}: {error}", file.position(error.span.unwrap_or_default().start).0)
    };
    if had_errors {
        Err("it is not UTF-8".into())
    } else {
        value.map(|value| value.to_string().into()).map_err(line)
    }
}
