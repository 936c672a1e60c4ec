//! A serde deserializer over [`Node`] that fills in settings and locates every error.

use std::borrow::Cow;
use std::fmt::Display;
use std::str::FromStr;

use serde::de::value::{MapAccessDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor};

use super::{Entry, Error, Node, Settings, Value};

pub fn from_node<T: DeserializeOwned>(node: &Node, settings: &Settings) -> Result<T, Error> {
    Reader { node, settings }.read(std::marker::PhantomData)
}

/// The same, but it sets aside each entry that has a mistake, and reads the rest. An error is the last
/// of the mistakes: the one that nothing could be read without.
pub fn from_node_or_part<T: DeserializeOwned>(
    node: &Node,
    settings: &Settings,
    mistakes: &mut Vec<Error>,
) -> Result<T, Error> {
    const MAX_MISTAKES: usize = 20;
    let (mut rest, mut found) = (Cow::Borrowed(node), Vec::new());
    let outcome = loop {
        match from_node(&rest, settings) {
            Ok(value) => break Ok(value),
            // What is missing now has most likely just been set aside, misspelt.
            Err(error) if error.message.ends_with(MISSING) => {
                break Err(found.pop().unwrap_or(error));
            }
            Err(error)
                if found.len() < MAX_MISTAKES
                    && error.span.is_some_and(|at| rest.to_mut().remove_entry_at(at)) =>
            {
                found.push(error);
            }
            Err(error) => break Err(error),
        }
    };
    mistakes.extend(found);
    outcome
}

const MISSING: &str = "` is missing";

impl de::Error for Error {
    fn custom<T: Display>(message: T) -> Self {
        Self::new(message)
    }

    fn unknown_field(field: &str, expected: &'static [&'static str]) -> Self {
        Self::unknown("key", field, expected)
    }

    fn unknown_variant(variant: &str, expected: &'static [&'static str]) -> Self {
        Self::unknown("value", variant, expected)
    }

    fn missing_field(field: &'static str) -> Self {
        Self::new(format!("`{field}{MISSING}"))
    }
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    node: &'a Node,
    settings: &'a Settings,
}

impl<'a> Reader<'a> {
    fn read<'de, S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self).map_err(|mut error| {
            // What a setting holds may be a secret: quote the file instead.
            if let (Value::Scalar { text, .. }, Ok(filled)) = (&self.node.value, self.text("")) {
                error.message = error.message.replace(&format!("`{filled}`"), &format!("`{text}`"));
            }
            error.within(self.node.span)
        })
    }

    fn text(self, expected: &str) -> Result<Cow<'a, str>, Error> {
        match &self.node.value {
            Value::Scalar { text, .. } if !self.node.is_null() => {
                self.settings.fill(text).map_err(Error::new)
            }
            _ => Err(self.node.mismatch(expected)),
        }
    }

    fn parse<T: FromStr>(self, expected: &str) -> Result<T, Error> {
        let text = self.text(expected)?;
        text.parse().map_err(|_| Error::new(format!("expected {expected}, found `{text}`")))
    }

    fn as_written(self) -> Result<&'a str, Error> {
        match &self.node.value {
            Value::Scalar { text, .. } if !self.node.is_null() => Ok(text),
            _ => Err(self.node.mismatch("text").help("quote a value that starts with `[` or `{`")),
        }
    }

    fn entries(self) -> Result<Entries<'a>, Error> {
        Ok(Entries { rest: self.node.entries()?.iter(), value: self })
    }
}

/// Only a number that would be written back the same is a number: `007` and `+49` are text.
fn exact_number<T: FromStr + ToString>(text: &str) -> Option<T> {
    text.parse().ok().filter(|number: &T| number.to_string() == text)
}

macro_rules! parsed {
    ($visit:ident, $expected:literal: $($method:ident)+) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            visitor.$visit(self.parse($expected)?)
        }
    )+};
}

impl<'de> de::Deserializer<'de> for Reader<'_> {
    type Error = Error;

    parsed!(visit_bool, "`true` or `false`": deserialize_bool);
    parsed!(visit_u64, "a whole number": deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64);
    parsed!(visit_i64, "a whole number": deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64);
    parsed!(visit_f64, "a number": deserialize_f32 deserialize_f64);

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.node.value {
            Value::List(_) => self.deserialize_seq(visitor),
            Value::Map(_) => self.deserialize_map(visitor),
            Value::Scalar { plain: false, .. } => self.deserialize_str(visitor),
            Value::Scalar { .. } if self.node.is_null() => visitor.visit_unit(),
            Value::Scalar { .. } => {
                let text = self.text("a value")?;
                let decimal = text.split_once('.').filter(|(whole, fraction)| {
                    (*whole == "-0" || exact_number::<i64>(whole).is_some()) && !fraction.is_empty()
                });
                if matches!(&*text, "true" | "True" | "TRUE" | "false" | "False" | "FALSE") {
                    visitor.visit_bool(text.starts_with(['t', 'T']))
                } else if let Some(whole) = exact_number(&text) {
                    visitor.visit_i64(whole)
                } else if let Some(float) = decimal.and_then(|_| text.parse().ok()) {
                    visitor.visit_f64(float)
                } else {
                    visitor.visit_str(&text)
                }
            }
        }
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_str(&self.text("text")?)
    }

    fn deserialize_char<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_char(self.parse("one character")?)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.node.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    /// A single value stands for a list of one.
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let items = self.node.items().unwrap_or(std::slice::from_ref(self.node));
        visitor.visit_seq(SeqDeserializer::new(items.iter().map(|node| Reader { node, ..self })))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(self.entries()?)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        _fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        if name != "$located" {
            return self.deserialize_map(visitor);
        }
        let fields =
            [("text", self.as_written()?.into()), ("span", serde_json::json!(self.node.span))];
        visitor.visit_map(MapDeserializer::new(fields.into_iter())).map_err(Error::new)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        if name == "$shorthand" {
            let variant =
                if matches!(self.node.value, Value::Scalar { .. }) { "Short" } else { "Long" };
            let tagged =
                MapAccessDeserializer::new(MapDeserializer::new([(variant, self)].into_iter()));
            return tagged.deserialize_enum(name, variants, visitor);
        }
        let text = self.text("text")?;
        let variant = variants.iter().find(|variant| variant.eq_ignore_ascii_case(&text));
        visitor.visit_enum(variant.map_or(&*text, |variant| variant).into_deserializer())
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        bytes byte_buf unit unit_struct tuple tuple_struct identifier
    }
}

impl IntoDeserializer<'_, Error> for Reader<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

struct Entries<'a> {
    rest: std::slice::Iter<'a, Entry>,
    value: Reader<'a>,
}

impl<'de> de::MapAccess<'de> for Entries<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        let Some(Entry { key, value }) = self.rest.next() else { return Ok(None) };
        self.value.node = value;
        let read = seed.deserialize(key.text.as_str().into_deserializer());
        read.map(Some).map_err(|error: Error| error.within(key.span))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.value.read(seed)
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::json;

    use super::*;
    use crate::yaml::{Text, parse};

    #[derive(Debug, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Options {
        count: u32,
        code: Option<Text>,
    }

    fn read<T: DeserializeOwned>(source: &str) -> Result<T, Error> {
        let settings = [("N".into(), "7".into()), ("KEY".into(), "a: [hunter2".into())];
        from_node(&parse(source)?, &settings.into_iter().collect())
    }

    #[test]
    fn settings_fill_numbers_but_never_code() {
        let options: Options = read("count: ${N}\ncode: x + `${N}`").unwrap();
        assert_eq!((options.count, options.code.unwrap().text.as_str()), (7, "x + `${N}`"));
    }

    #[test]
    fn a_setting_cannot_change_the_shape_or_show_in_an_error() {
        assert_eq!(read::<serde_json::Value>("x: ${KEY}").unwrap(), json!({ "x": "a: [hunter2" }));
        let error = read::<Options>("count: ${KEY}").unwrap_err();
        assert_eq!(error.message, "expected a whole number, found `${KEY}`");
    }

    #[test]
    fn an_unknown_key_is_located_and_corrected() {
        let error = read::<Options>("count: 1\ncoed: x").unwrap_err();
        assert_eq!(error.span.unwrap().start, 9);
        assert_eq!(error.help.unwrap(), "did you mean `code`?");
    }

    #[test]
    fn free_values_keep_what_was_written() {
        let value: serde_json::Value = read("[007, 12, 1.5, no, TRUE, '3', +49, ~]").unwrap();
        assert_eq!(value, json!(["007", 12, 1.5, "no", true, "3", "+49", null]));
    }
}
