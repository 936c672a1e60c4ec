//! One validating scan of each line, and a sync for each 4,096 that are written.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};

use jiter::{Jiter, NumberInt};

const BATCH: usize = 4096;
const BATCH_BYTES: usize = 4 << 20;

pub struct Output {
    file: File,
    pub lines: Vec<u8>,
    count: usize,
}

impl Output {
    pub fn new() -> Self {
        Self { file: File::create("out.jsonl").unwrap(), lines: Vec::new(), count: 0 }
    }

    pub fn end_line(&mut self) {
        self.lines.push(b'\n');
        self.count += 1;
        if self.count == BATCH || self.lines.len() >= BATCH_BYTES {
            self.sync();
        }
    }

    pub fn sync(&mut self) {
        self.file.write_all(&self.lines).and_then(|()| self.file.sync_data()).unwrap();
        self.lines.clear();
        self.count = 0;
    }
}

/// Whether it is a draft, and its amount.
pub fn scan(json: &[u8]) -> (bool, i64) {
    simdutf8::basic::from_utf8(json).unwrap();
    let (mut jiter, mut is_draft, mut amount) = (Jiter::new(json), false, 0);
    let mut name = jiter.next_object_bytes().unwrap();
    while let Some(current) = name {
        match current {
            b"status" => is_draft = jiter.next_bytes().unwrap() == b"draft",
            b"amount" => {
                NumberInt::Int(amount) = jiter.next_int().unwrap();
            }
            _ => jiter.next_skip().unwrap(),
        }
        name = jiter.next_key_bytes().unwrap();
    }
    (is_draft, amount)
}

/// Appends what `work` makes of the message, and says whether that is anything.
pub fn apply(work: &str, json: &[u8], out: &mut Vec<u8>) -> bool {
    let (is_draft, amount) = if work == "pass" { (false, i64::MAX) } else { scan(json) };
    if is_draft || amount <= 100 {
        return false;
    }
    out.extend_from_slice(json);
    if work == "edit" {
        out.pop();
        out.extend_from_slice(if amount > 500 {
            br#","tier":"high"}"#
        } else {
            br#","tier":"low"}"#
        });
    }
    true
}

pub fn each_line(mut take: impl FnMut(&[u8])) {
    let (mut input, mut line) =
        (BufReader::with_capacity(64 << 10, File::open("in").unwrap()), Vec::new());
    while input.read_until(b'\n', &mut line).unwrap() > 0 {
        take(line.trim_ascii_end());
        line.clear();
    }
}

pub fn copy(work: &str) {
    let mut out = Output::new();
    each_line(|line| {
        if apply(work, line, &mut out.lines) {
            out.end_line();
        }
    });
    out.sync();
}

pub fn convert_table() {
    let (mut out, mut reader, mut names) = (Output::new(), csv_core::Reader::new(), Vec::new());
    let (mut cells, mut ends) = (vec![0; 1 << 16], [0; 64]);
    each_line(|line| {
        let (_, _, _, open) = reader.read_record(line, &mut cells, &mut ends);
        let (.., last) = reader.read_record(b"\n", &mut [0], &mut ends[open..]);
        let row = (0..open + last).map(|index| {
            &cells[index.checked_sub(1).map_or(0, |before| ends[before])..ends[index]]
        });
        let row = row.map(|cell| str::from_utf8(cell).unwrap());
        if names.is_empty() {
            return names.extend(row.map(|name| format!("{}:", serde_json::json!(name))));
        }
        for (index, (name, cell)) in names.iter().zip(row).enumerate() {
            out.lines.push(if index == 0 { b'{' } else { b',' });
            out.lines.extend_from_slice(name.as_bytes());
            serde_json::to_writer(&mut out.lines, cell).unwrap();
        }
        out.lines.push(b'}');
        out.end_line();
    });
    out.sync();
}
