//! JSON that is scanned, not parsed: one validating pass finds each member of an object, and an edit
//! is spliced into the original bytes. What is not edited keeps its exact spelling and order.

use std::borrow::Cow;
use std::ops::Range;

use bytes::Bytes;
use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType, Peek};

/// `jiter` refuses deeper input, so nothing deeper may be written.
pub const MAX_DEPTH: usize = 200;

#[derive(Debug, thiserror::Error)]
#[error("the payload is not valid JSON: {0}")]
pub struct Malformed(String);

impl From<JiterError> for Malformed {
    fn from(error: JiterError) -> Self {
        Self(match error.error_type {
            JiterErrorType::JsonError(JsonErrorType::RecursionLimitExceeded) => {
                format!("nested more than {MAX_DEPTH} levels deep")
            }
            cause => format!("{cause} at byte {}", error.index + 1),
        })
    }
}

/// Where one `"name": value` is in its object's bytes.
#[derive(Clone, Debug)]
pub struct Member {
    name: Name,
    pub value: Range<usize>,
}

#[derive(Clone, Debug)]
enum Name {
    Verbatim(Range<usize>),
    Unescaped(Box<[u8]>),
}

impl Member {
    pub fn name<'a>(&'a self, json: &'a [u8]) -> &'a [u8] {
        match &self.name {
            Name::Verbatim(range) => &json[range.clone()],
            Name::Unescaped(name) => name,
        }
    }
}

/// A JSON value that is known to be valid. It has members only if it is an object.
#[derive(Clone, Copy)]
pub struct Document<'a> {
    pub json: &'a [u8],
    pub members: &'a [Member],
}

/// What to do with a member.
pub enum Edit {
    Keep,
    Remove,
    Replace(Vec<u8>),
}

impl<'a> Document<'a> {
    pub fn scan(json: &'a [u8], members: &'a mut Vec<Member>) -> Result<Self, Malformed> {
        members.clear();
        // `jiter` does not check the encoding of what it skips.
        if simdutf8::basic::from_utf8(json).is_err() {
            return Err(Malformed("it is not UTF-8".into()));
        }
        let mut jiter = Jiter::new(json);
        match jiter.peek()? {
            Peek::Object => {
                let mut name = jiter.next_object_bytes()?.map(|name| locate(json, name));
                while let Some(current) = name {
                    members.push(Member { name: current, value: skip_value(&mut jiter)? });
                    name = jiter.next_key_bytes()?.map(|name| locate(json, name));
                }
                if memchr::memchr(b'\\', json).is_some() {
                    unescape_names(json, members)?;
                }
            }
            other => jiter.known_skip(other)?,
        }
        jiter.finish()?;
        Ok(Self { json, members })
    }

    pub fn is_object(&self) -> bool {
        self.json.trim_ascii_start().starts_with(b"{")
    }

    /// Of a repeated name, the last.
    pub fn get(&self, name: &str) -> Option<&'a [u8]> {
        let member = self.members.iter().rfind(|member| member.name(self.json) == name.as_bytes());
        member.map(|member| &self.json[member.value.clone()])
    }

    /// Writes this object with `edit` applied to each member's name and value, then `added`.
    pub fn splice<'n, E>(
        &self,
        mut edit: impl FnMut(&[u8], &[u8]) -> Result<Edit, E>,
        added: impl IntoIterator<Item = (&'n str, &'n [u8])>,
        out: &mut Vec<u8>,
    ) -> Result<(), E> {
        let json = self.json;
        let mut previous_end = memchr::memchr(b'{', json).map_or(0, |brace| brace + 1);
        let (mut copied, mut wrote_member, mut first) = (0, false, true);
        for member in self.members {
            let edit = edit(member.name(json), &json[member.value.clone()])?;
            if matches!(edit, Edit::Remove) {
                out.extend_from_slice(&json[copied..previous_end]);
                copied = member.value.end;
            } else {
                if !wrote_member && !first {
                    copied += memchr::memchr(b',', &json[copied..]).map_or(0, |comma| comma + 1);
                }
                wrote_member = true;
            }
            if let Edit::Replace(value) = edit {
                out.extend_from_slice(&json[copied..member.value.start]);
                out.extend_from_slice(&value);
                copied = member.value.end;
            }
            (previous_end, first) = (member.value.end, false);
        }
        out.extend_from_slice(&json[copied..previous_end]);
        for (name, value) in added {
            if std::mem::replace(&mut wrote_member, true) {
                out.push(b',');
            }
            write(name, out);
            out.push(b':');
            out.extend_from_slice(value);
        }
        out.extend_from_slice(&json[previous_end..]);
        Ok(())
    }
}

fn locate(json: &[u8], name: &[u8]) -> Name {
    let start = name.as_ptr().addr() - json.as_ptr().addr();
    Name::Verbatim(start..start + name.len())
}

fn unescape_names(json: &[u8], members: &mut [Member]) -> Result<(), Malformed> {
    for member in members {
        if let Name::Verbatim(range) = &member.name
            && json[range.clone()].contains(&b'\\')
        {
            let mut quoted = Jiter::new(&json[range.start - 1..=range.end]);
            member.name = Name::Unescaped(quoted.next_str()?.as_bytes().into());
        }
    }
    Ok(())
}

fn skip_value(jiter: &mut Jiter<'_>) -> Result<Range<usize>, JiterError> {
    let peek = jiter.peek()?;
    let start = jiter.current_index();
    jiter.known_skip(peek)?;
    Ok(start..jiter.current_index())
}

/// The elements of an array.
pub fn elements(json: &[u8]) -> Result<Vec<&[u8]>, Malformed> {
    let (mut jiter, mut elements) = (Jiter::new(json), Vec::new());
    let mut next = jiter.next_array()?;
    while next.is_some() {
        elements.push(&json[skip_value(&mut jiter)?]);
        next = jiter.array_step()?;
    }
    Ok(elements)
}

/// Drops the white space between tokens and changes nothing else.
pub fn compact(json: &[u8]) -> Result<Vec<u8>, Malformed> {
    let json = without_bom(json);
    Document::scan(json, &mut Vec::new())?;
    let (mut in_string, mut escaped) = (false, false);
    let significant = |&byte: &u8| {
        in_string ^= byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
        in_string || !byte.is_ascii_whitespace()
    };
    Ok(json.iter().copied().filter(significant).collect())
}

/// `bytes` themselves if they may be JSON and are; otherwise a string of them.
pub fn value_or_string(bytes: &[u8], may_be_json: bool) -> Vec<u8> {
    may_be_json.then(|| compact(bytes).ok()).flatten().unwrap_or_else(|| {
        let mut quoted = Vec::new();
        write(&String::from_utf8_lossy(bytes), &mut quoted);
        quoted
    })
}

pub fn without_bom(json: &[u8]) -> &[u8] {
    json.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(json)
}

/// Appends plain data.
pub fn write<T: serde::Serialize + ?Sized>(value: &T, out: &mut Vec<u8>) {
    // Neither these types nor a vector can fail.
    _ = serde_json::to_writer(out, value);
}

/// Whether a string of these bytes is written as it stands. It has no early exit, so that it is vectorised.
pub fn needs_no_escapes(text: &[u8]) -> bool {
    !text
        .iter()
        .fold(false, |found, &byte| found | (byte < b' ') | (byte == b'"') | (byte == b'\\'))
}

/// Appends as a string what is known to be UTF-8 that [`needs_no_escapes`].
pub fn write_verbatim(text: &[u8], out: &mut Vec<u8>) {
    out.push(b'"');
    out.extend_from_slice(text);
    out.push(b'"');
}

#[derive(Clone, Debug, PartialEq)]
pub enum Scalar<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(Cow<'a, str>),
}

impl<'a> Scalar<'a> {
    /// Reads one valid value with no space around it; `None` for an array or an object.
    pub fn read(json: &'a [u8]) -> Option<Self> {
        let text = || str::from_utf8(json).ok();
        Some(match json {
            [b'{' | b'[', ..] => return None,
            [b'n', ..] => Self::Null,
            [first @ (b't' | b'f'), ..] => Self::Bool(*first == b't'),
            [b'"', inner @ .., b'"'] if !inner.contains(&b'\\') => {
                Self::Text(str::from_utf8(inner).ok()?.into())
            }
            [b'"', ..] => Self::Text(Jiter::new(json).next_str().ok()?.to_owned().into()),
            _ if json.iter().any(|byte| matches!(byte, b'.' | b'e' | b'E')) => {
                Self::Float(text()?.parse().ok()?)
            }
            // A whole number that does not fit keeps its digits.
            _ => {
                text().map(|digits| digits.parse().map_or(Self::Text(digits.into()), Self::Int))?
            }
        })
    }
}

/// Remembers its last scan, so that neighbouring scripts share one pass over a payload.
#[derive(Default)]
pub struct Scanner {
    /// Held so that its address cannot come to mean other bytes.
    scanned: Option<Bytes>,
    members: Vec<Member>,
}

impl Scanner {
    pub fn scan<'a>(&'a mut self, payload: &'a Bytes) -> Result<Document<'a>, Malformed> {
        let json = without_bom(payload);
        if !self.scanned.as_deref().is_some_and(|last| std::ptr::eq(last, &**payload)) {
            self.scanned = None;
            Document::scan(json, &mut self.members)?;
            self.scanned = Some(payload.clone());
        }
        Ok(Document { json, members: &self.members })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn without(json: &str, removed: &str) -> String {
        let (mut members, mut out) = (Vec::new(), Vec::new());
        let edit = |name: &[u8], _: &[u8]| {
            Ok::<_, ()>(if removed.as_bytes().contains(&name[0]) {
                Edit::Remove
            } else {
                Edit::Keep
            })
        };
        let document = Document::scan(json.as_bytes(), &mut members).unwrap();
        document.splice(edit, [("z", b"0".as_slice())], &mut out).unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn removing_any_members_leaves_the_commas_right() {
        let json = r#"{"a":1, "\u0062":[2,2] ,"c":3.0 }"#;
        assert_eq!(without(json, "a"), r#"{ "\u0062":[2,2] ,"c":3.0,"z":0 }"#);
        assert_eq!(without(json, "b"), r#"{"a":1 ,"c":3.0,"z":0 }"#);
        assert_eq!(without(json, "ab"), r#"{"c":3.0,"z":0 }"#);
        assert_eq!(without(json, "bc"), r#"{"a":1,"z":0 }"#);
        assert_eq!(without(json, "abc"), r#"{"z":0 }"#);
        assert_eq!(without(" {} ", ""), r#" {"z":0} "#);
    }

    #[test]
    fn compacting_spares_strings() {
        let compacted = compact(b"{\r\n \"a b\": \"\\\" \\\\\",\n \"n\": 1.50 }").unwrap();
        assert_eq!(compacted, br#"{"a b":"\" \\","n":1.50}"#);
    }

    #[test]
    fn bad_input_names_its_cause() {
        let error = |json: &[u8]| Document::scan(json, &mut Vec::new()).err().unwrap().to_string();
        assert!(error(b"{\"a\": }").contains("expected value at byte 7"));
        assert!(error(b"{\"a\": \"\xFF\"}").contains("not UTF-8"));
        assert!(error("[".repeat(100_000).as_bytes()).contains("levels deep"));
    }
}
