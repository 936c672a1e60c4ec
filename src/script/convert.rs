//! Between JSON and Rhai's values.

use std::borrow::Cow;

use bytes::Bytes;
use jiter::{Jiter, Peek};
use rhai::{Array, Dynamic, Map};

use super::usage::{Usage, Use};
use crate::clock::Time;
use crate::message::json::{self, Document, Edit, MAX_DEPTH, Malformed, Scalar};

pub fn from_scalar(scalar: Scalar<'_>) -> Dynamic {
    match scalar {
        Scalar::Null => Dynamic::UNIT,
        Scalar::Bool(value) => value.into(),
        Scalar::Int(value) => value.into(),
        Scalar::Float(value) => value.into(),
        Scalar::Text(text) => rhai::ImmutableString::from(&*text).into(),
    }
}

pub fn to_scalar(value: &Dynamic) -> Option<Scalar<'static>> {
    None.or_else(|| value.as_unit().ok().map(|()| Scalar::Null))
        .or_else(|| value.as_bool().ok().map(Scalar::Bool))
        .or_else(|| value.as_int().ok().map(Scalar::Int))
        .or_else(|| value.as_float().ok().map(Scalar::Float))
        .or_else(|| Some(Scalar::Text(value.as_immutable_string_ref().ok()?.to_string().into())))
}

/// Text where the bytes are UTF-8, else a blob.
pub fn from_bytes(bytes: &[u8]) -> Dynamic {
    match str::from_utf8(bytes) {
        Ok(text) => rhai::ImmutableString::from(text).into(),
        Err(_) => Dynamic::from_blob(bytes.to_vec()),
    }
}

/// Of an object, converts only the members that `wanted` includes.
pub fn from_document(document: Document<'_>, wanted: &Use) -> Result<Dynamic, Malformed> {
    match wanted {
        Use::Fields(names) if document.is_object() => {
            let present = names.iter().filter_map(|name| Some((name, document.get(name)?)));
            let members = present.map(|(name, json)| Ok((name.into(), from_valid(json)?)));
            members.collect::<Result<Map, _>>().map(Dynamic::from_map)
        }
        _ => from_valid(document.json),
    }
}

pub fn from_json(json: &[u8]) -> Result<Dynamic, Malformed> {
    from_document(Document::scan(json::without_bom(json), &mut Vec::new())?, &Use::Whole)
}

/// Validation has bounded the depth of this recursion.
fn from_valid(json: &[u8]) -> Result<Dynamic, Malformed> {
    fn read(jiter: &mut Jiter<'_>, peek: Peek) -> jiter::JiterResult<Dynamic> {
        match peek {
            Peek::Object => {
                let mut map = Map::new();
                let mut name = jiter.known_object()?.map(Into::into);
                while let Some(current) = name {
                    let peek = jiter.peek()?;
                    map.insert(current, read(jiter, peek)?);
                    name = jiter.next_key()?.map(Into::into);
                }
                Ok(map.into())
            }
            Peek::Array => {
                let mut array = Array::new();
                let mut next = jiter.known_array()?;
                while let Some(peek) = next {
                    array.push(read(jiter, peek)?);
                    next = jiter.array_step()?;
                }
                Ok(array.into())
            }
            Peek::String => Ok(rhai::ImmutableString::from(jiter.known_str()?).into()),
            _ => {
                let start = jiter.current_index();
                jiter.known_skip(peek)?;
                Ok(Scalar::read(jiter.slice_to_current(start)).map_or(Dynamic::UNIT, from_scalar))
            }
        }
    }
    let mut jiter = Jiter::new(json);
    let peek = jiter.peek()?;
    Ok(read(&mut jiter, peek)?)
}

pub fn write_scalar(scalar: &Scalar<'_>, out: &mut Vec<u8>) -> Result<(), String> {
    match scalar {
        Scalar::Null => out.extend_from_slice(b"null"),
        Scalar::Bool(value) => json::write(value, out),
        Scalar::Int(value) => json::write(value, out),
        Scalar::Float(value) if value.is_finite() => json::write(value, out),
        Scalar::Float(value) => return Err(format!("JSON has no way to write the number {value}")),
        Scalar::Text(text) => json::write(&**text, out),
    }
    Ok(())
}

pub fn to_json(value: &Dynamic) -> Result<Vec<u8>, String> {
    Writer(&Usage::default()).fresh(value)
}

/// Whether two values are equal in type and content.
pub fn same(left: &Dynamic, right: &Dynamic) -> bool {
    if let (Ok(left), Ok(right)) = (left.as_map_ref(), right.as_map_ref()) {
        let mut pairs = left.iter().zip(right.iter());
        left.len() == right.len() && pairs.all(|(l, r)| l.0 == r.0 && same(l.1, r.1))
    } else if let (Ok(left), Ok(right)) = (left.as_array_ref(), right.as_array_ref()) {
        left.len() == right.len() && left.iter().zip(right.iter()).all(|(l, r)| same(l, r))
    } else if let (Ok(l), Ok(r)) = (left.as_immutable_string_ref(), right.as_immutable_string_ref())
    {
        *l == *r
    } else if let (Ok(left), Ok(right)) = (left.as_blob_ref(), right.as_blob_ref()) {
        *left == *right
    } else {
        to_scalar(left).is_some_and(|left| Some(left) == to_scalar(right))
    }
}

/// Writes JSON, with new fields in the order in which the script mentions them.
pub struct Writer<'a>(pub &'a Usage);

impl Writer<'_> {
    pub fn fresh(&self, value: &Dynamic) -> Result<Vec<u8>, String> {
        let mut out = Vec::new();
        self.write(value, &mut out, 0).map(|()| out)
    }

    /// Writes `after`, reusing the bytes of `json` for all that is as it was in `before`.
    pub fn merged(
        &self,
        json: Document<'_>,
        before: &Dynamic,
        after: &Dynamic,
    ) -> Result<Vec<u8>, String> {
        let mut out = Vec::with_capacity(json.json.len() + 64);
        self.merge(json, before, after, &mut out, 0).map(|()| out)
    }

    fn merge(
        &self,
        document: Document<'_>,
        before: &Dynamic,
        after: &Dynamic,
        out: &mut Vec<u8>,
        depth: usize,
    ) -> Result<(), String> {
        if let (Ok(before), Ok(after), true) =
            (before.as_map_ref(), after.as_map_ref(), document.is_object())
        {
            let mut added = Vec::new();
            for (name, value) in
                self.in_order(&after).filter(|(name, _)| !before.contains_key(*name))
            {
                let mut json = Vec::new();
                self.write(value, &mut json, depth + 1)?;
                added.push((name, json));
            }
            let edit = |name: &[u8], json: &[u8]| {
                let name = str::from_utf8(name).unwrap_or_default();
                Ok(match (before.get(name), after.get(name)) {
                    (Some(_), None) => Edit::Remove,
                    (Some(old), Some(new)) if !same(old, new) => {
                        // Of a repeated name, only the last was read; its bytes are what `old` means.
                        let json = document
                            .get(name)
                            .filter(|_| old.is_map() || old.is_array())
                            .unwrap_or(json);
                        let mut merged = Vec::new();
                        self.merge_part(json, old, new, &mut merged, depth + 1)?;
                        Edit::Replace(merged)
                    }
                    _ => Edit::Keep,
                })
            };
            document.splice(edit, added.iter().map(|(name, json)| (*name, &json[..])), out)
        } else if let (Ok(before), Ok(after)) = (before.as_array_ref(), after.as_array_ref()) {
            let elements = json::elements(document.json).map_err(|error| error.to_string())?;
            write_joined(*b"[]", after.iter().enumerate(), out, |(index, new), out| match elements
                .get(index)
                .zip(before.get(index))
            {
                Some((json, old)) => self.merge_part(json, old, new, out, depth + 1),
                None => self.write(new, out, depth + 1),
            })
        } else {
            self.write(after, out, depth)
        }
    }

    fn merge_part(
        &self,
        json: &[u8],
        before: &Dynamic,
        after: &Dynamic,
        out: &mut Vec<u8>,
        depth: usize,
    ) -> Result<(), String> {
        if same(before, after) {
            out.extend_from_slice(json);
            return Ok(());
        }
        let mut members = Vec::new();
        let document = Document::scan(json, &mut members).map_err(|error| error.to_string())?;
        self.merge(document, before, after, out, depth)
    }

    fn write(&self, value: &Dynamic, out: &mut Vec<u8>, depth: usize) -> Result<(), String> {
        if depth > MAX_DEPTH {
            Err(format!("the value is nested more than {MAX_DEPTH} levels deep"))
        } else if let Ok(map) = value.as_map_ref() {
            write_joined(*b"{}", self.in_order(&map), out, |(name, value), out| {
                json::write(name, out);
                out.push(b':');
                self.write(value, out, depth + 1)
            })
        } else if let Ok(array) = value.as_array_ref() {
            write_joined(*b"[]", array.iter(), out, |value, out| self.write(value, out, depth + 1))
        } else if let Ok(character) = value.as_char() {
            json::write(&character, out);
            Ok(())
        } else {
            let unwritable = || format!("JSON has no way to write {}", describe(value));
            write_scalar(&to_scalar(value).ok_or_else(unwritable)?, out)
        }
    }

    fn in_order<'m>(&self, map: &'m Map) -> impl Iterator<Item = (&'m str, &'m Dynamic)> + use<'m> {
        let mut fields: Vec<_> = map.iter().map(|(name, value)| (name.as_str(), value)).collect();
        fields.sort_by_cached_key(|(name, _)| self.0.field_position(name));
        fields.into_iter()
    }
}

fn write_joined<T>(
    [open, close]: [u8; 2],
    items: impl Iterator<Item = T>,
    out: &mut Vec<u8>,
    mut write: impl FnMut(T, &mut Vec<u8>) -> Result<(), String>,
) -> Result<(), String> {
    out.push(open);
    for (index, item) in items.enumerate() {
        if index > 0 {
            out.push(b',');
        }
        write(item, out)?;
    }
    out.push(close);
    Ok(())
}

/// A value's type, for errors. The value itself may be private.
pub fn describe(value: &Dynamic) -> &'static str {
    match value {
        _ if value.is_unit() => "nothing, as from a missing field",
        _ if value.is_int() || value.is_float() => "a number",
        _ if value.is_string() || value.is_char() => "text",
        _ if value.is_bool() => "a boolean",
        _ if value.is_array() => "an array",
        _ if value.is_map() => "a map",
        _ if value.is_blob() => "binary data",
        _ => "a value of another kind",
    }
}

/// A key, a header or a part of a template. Numbers and booleans become text.
pub fn to_bytes(value: &Dynamic) -> Result<Bytes, String> {
    match value.as_blob_ref() {
        Ok(blob) => Ok(Bytes::copy_from_slice(&blob)),
        Err(_) => to_text(value).map(Bytes::from),
    }
}

pub fn to_text(value: &Dynamic) -> Result<String, String> {
    match to_scalar(value) {
        Some(Scalar::Text(text)) => Ok(Cow::into_owned(text)),
        Some(Scalar::Null) | None if !value.is_char() => {
            Err(format!("expected text or a number, got {}", describe(value)))
        }
        _ => Ok(value.to_string()),
    }
}

pub fn to_number(value: &Dynamic) -> Result<f64, String> {
    match to_scalar(value) {
        Some(Scalar::Int(number)) => Ok(number as f64),
        Some(Scalar::Float(number)) if number.is_finite() => Ok(number),
        _ => Err(format!("expected a number, got {}", describe(value))),
    }
}

pub fn to_time(value: &Dynamic) -> Result<Time, String> {
    match value.as_immutable_string_ref() {
        Ok(text) => Time::parse(&text),
        Err(_) => to_number(value)
            .map(Time::from_unix)
            .map_err(|_| format!("expected a time, got {}", describe(value))),
    }
}
