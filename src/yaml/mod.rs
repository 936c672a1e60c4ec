//! YAML as a tree of located values, and serde on top of it.
//!
//! Scalars stay text until an option asks for a type. That is what lets a setting fill in a number,
//! and keeps Rhai exactly as it was written.

mod de;
mod diagnostic;
mod parse;
mod settings;

use std::borrow::Cow;
use std::hash::{Hash, Hasher};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;

pub use de::{from_node, from_node_or_part};
pub use diagnostic::{Diagnostic, Diagnostics, Error, SourceFile, Span, did_you_mean};
pub use parse::parse;
pub use settings::Settings;

#[derive(Clone, Debug)]
pub struct Node {
    pub span: Span,
    pub value: Value,
}

#[derive(Clone, Debug)]
pub enum Value {
    Scalar { text: String, plain: bool },
    List(Vec<Node>),
    Map(Vec<Entry>),
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub key: Text,
    pub value: Node,
}

/// A scalar exactly as written, settings not filled in: Rhai, a template or a key.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename = "$located")]
pub struct Text {
    pub text: String,
    pub span: Span,
}

/// An option that is either one value, or a list or mapping. Unlike an untagged enum, it keeps its place.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename = "$shorthand")]
pub enum Shorthand<Short, Long> {
    Short(Short),
    Long(Long),
}

impl JsonSchema for Text {
    fn schema_name() -> Cow<'static, str> {
        "Text".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        String::json_schema(generator)
    }
}

impl<Short: JsonSchema, Long: JsonSchema> JsonSchema for Shorthand<Short, Long> {
    fn schema_name() -> Cow<'static, str> {
        format!("{} or {}", Short::schema_id(), Long::schema_id()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({ "anyOf": [generator.subschema_for::<Short>(), generator.subschema_for::<Long>()] })
    }
}

/// Describes the options `T`: `SchemaGenerator::subschema_for::<T>`.
pub type Describe = fn(&mut SchemaGenerator) -> Schema;

impl Node {
    pub fn is_null(&self) -> bool {
        matches!(&self.value, Value::Scalar { text, plain: true } if matches!(text.as_str(), "" | "~" | "null"))
    }

    /// The entries of a mapping. An omitted value is an empty mapping.
    pub fn entries(&self) -> Result<&[Entry], Error> {
        match &self.value {
            Value::Map(entries) => Ok(entries),
            _ if self.is_null() => Ok(&[]),
            _ => Err(self.mismatch("`key: value` lines")),
        }
    }

    /// The items of a list. An omitted value is an empty list.
    pub fn items(&self) -> Result<&[Node], Error> {
        match &self.value {
            Value::List(items) => Ok(items),
            _ if self.is_null() => Ok(&[]),
            _ => Err(self.mismatch("a list, each item starting with `- `")),
        }
    }

    pub fn get(&self, key: &str) -> Option<&Node> {
        let entry = self.entries().ok()?.iter().find(|entry| entry.key.text == key);
        entry.map(|entry| &entry.value)
    }

    /// This mapping with only the keys that `keep` accepts.
    pub fn select(&self, keep: impl Fn(&str) -> bool) -> Node {
        let entries = self.entries().unwrap_or_default().iter();
        let kept = entries.filter(|entry| keep(&entry.key.text)).cloned().collect();
        Node { span: self.span, value: Value::Map(kept) }
    }

    /// Hashes what the node means: its settings count, its place and layout do not.
    pub fn fingerprint(&self, settings: &Settings, state: &mut impl Hasher) {
        std::mem::discriminant(&self.value).hash(state);
        match &self.value {
            Value::Scalar { text, .. } => (text, settings.fill(text).ok()).hash(state),
            Value::List(items) => items.iter().for_each(|item| item.fingerprint(settings, state)),
            Value::Map(entries) => {
                let mut sorted: Vec<_> = entries.iter().collect();
                sorted.sort_by_key(|entry| &entry.key.text);
                sorted.len().hash(state);
                for entry in sorted {
                    entry.key.text.hash(state);
                    entry.value.fingerprint(settings, state);
                }
            }
        }
    }

    /// Removes the entry, at any depth, whose key or value is at `place`. Says whether there was one.
    fn remove_entry_at(&mut self, place: Span) -> bool {
        let is_at = |node: &Node| {
            node.span == place
                || node.items().is_ok_and(|items| items.iter().any(|item| item.span == place))
        };
        match &mut self.value {
            Value::Scalar { .. } => false,
            Value::List(items) => items.iter_mut().any(|item| item.remove_entry_at(place)),
            Value::Map(entries) => {
                entries.iter_mut().any(|entry| entry.value.remove_entry_at(place))
                    || entries
                        .extract_if(.., |entry| entry.key.span == place || is_at(&entry.value))
                        .count()
                        > 0
            }
        }
    }

    fn mismatch(&self, expected: &str) -> Error {
        let found = match self.value {
            _ if self.is_null() => "nothing",
            Value::Scalar { .. } => "a single value",
            Value::List(_) => "a list",
            Value::Map(_) => "a mapping",
        };
        Error::at(self.span, format!("expected {expected}, found {found}"))
    }
}
