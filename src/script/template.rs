//! Text with `{{ rhai }}` parts, each escaped for the place where the text is used.

use std::borrow::Cow;
use std::path::{Component, Path};

use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{Compiler, Script, Stop, convert};
use crate::message::Message;
use crate::message::json::Scanner;
use crate::yaml::{Error, Text};

const URL_PART: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const URL_HOST: &AsciiSet = &URL_PART.remove(b':');
const FILE_NAME: &AsciiSet = &CONTROLS.add(b'/').add(b'\\').add(b'%');

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Escape {
    None,
    Url,
    /// A value is one name in a file path.
    Path,
    /// The same, for names that must stay as they are: one that is not a single name is an error.
    Name,
    /// A value has no line break.
    Header,
}

pub struct Template {
    parts: Vec<Part>,
    escape: Escape,
}

enum Part {
    Fixed(String),
    Value(Box<Script>),
}

impl Compiler<'_> {
    pub fn template(&self, text: &Text, escape: Escape) -> Result<Template, Error> {
        let (source, mut parts, mut done) = (text.text.as_str(), Vec::new(), 0);
        while done < source.len() {
            let open = source[done..].find("{{").map_or(source.len(), |found| done + found);
            if open > done {
                parts.push(Part::Fixed(self.fill(&source[done..open], text.span)?));
            }
            done = open;
            if open < source.len() {
                let unclosed = || Error::at(self.locate(text, open), "`{{` is not closed");
                let end = open + 2 + expression_length(&source[open + 2..]).ok_or_else(unclosed)?;
                parts.push(Part::Value(Box::new(self.part(text, open + 2..end)?)));
                done = end + 2;
            }
        }
        Ok(Template { parts, escape })
    }

    /// A template whose text is then parsed. If it has no `{{ }}`, that is checked now.
    pub fn parsed_template<T>(
        &self,
        text: &Text,
        escape: Escape,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<Template, Error> {
        let template = self.template(text, escape)?;
        match template.fixed().map(parse) {
            Some(Err(problem)) => Err(Error::at(text.span, problem)),
            _ => Ok(template),
        }
    }
}

/// Finds the closing `}}`, passing over those in strings and those that close the Rhai's own braces.
fn expression_length(source: &str) -> Option<usize> {
    let (mut depth, mut quote, mut escaped) = (0_usize, None, false);
    for (index, byte) in source.bytes().enumerate() {
        match (quote, byte) {
            (Some(open), _) if byte == open && !escaped => quote = None,
            (Some(_), _) => {}
            (None, b'"' | b'\'' | b'`') => quote = Some(byte),
            (None, b'{') => depth += 1,
            (None, b'}') if depth == 0 && source[index..].starts_with("}}") => return Some(index),
            (None, b'}') => depth = depth.saturating_sub(1),
            (None, _) => {}
        }
        escaped = byte == b'\\' && !escaped;
    }
    None
}

impl Template {
    pub fn of(fixed: &str) -> Self {
        Self { parts: vec![Part::Fixed(fixed.into())], escape: Escape::None }
    }

    /// The text, if it is the same for every message.
    pub fn fixed(&self) -> Option<&str> {
        match &self.parts[..] {
            [] => Some(""),
            [Part::Fixed(text)] => Some(text),
            _ => None,
        }
    }

    /// The text before the first `{{`.
    pub fn prefix(&self) -> &str {
        if let Some(Part::Fixed(text)) = self.parts.first() { text } else { "" }
    }

    pub fn render(&self, message: &Message, scanner: &mut Scanner) -> Result<Cow<'_, str>, Stop> {
        if let Some(text) = self.fixed() {
            return Ok(text.into());
        }
        let mut out = String::new();
        for part in &self.parts {
            match part {
                Part::Fixed(text) => out.push_str(text),
                Part::Value(script) => {
                    script.get(message, scanner, |value| {
                        self.append(&convert::to_text(value)?, &mut out)
                    })?;
                }
            }
        }
        Ok(out.into())
    }

    /// Renders, then parses. Text that does not parse is the fault of the template's script.
    pub fn parse<T>(
        &self,
        message: &Message,
        scanner: &mut Scanner,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<T, Stop> {
        parse(&self.render(message, scanner)?).map_err(|problem| {
            let script = self.parts.iter().find_map(|part| match part {
                Part::Value(script) => Some(script),
                Part::Fixed(_) => None,
            });
            script
                .map_or_else(|| super::Fault::new("script", &problem).into(), |s| s.fail(&problem))
        })
    }

    fn append(&self, value: &str, out: &mut String) -> Result<(), String> {
        let whole = self.parts.len() == 1;
        let only_dots = matches!(value, "." | "..");
        match self.escape {
            Escape::Header if value.contains(['\r', '\n', '\0']) => {
                return Err("a header cannot hold a line break".into());
            }
            Escape::Url if !whole => {
                let after_scheme = out.split_once("://").map(|(_, rest)| rest);
                let in_host = after_scheme.is_some_and(|rest| !rest.contains(['/', '?', '#']));
                // A URL parser takes these for steps up the path, however they are encoded.
                if only_dots && !out.contains(['?', '#']) {
                    return Err(format!("`{value}` cannot be part of a URL's path"));
                }
                out.extend(utf8_percent_encode(value, if in_host { URL_HOST } else { URL_PART }));
            }
            Escape::Path | Escape::Name if value.is_empty() => {
                return Err("a name in a path cannot be empty".into());
            }
            Escape::Path | Escape::Name if whole => {
                let inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
                if !Path::new(value).components().all(inside) {
                    return Err("a path from a message cannot leave the working directory".into());
                }
                out.push_str(value);
            }
            Escape::Name if only_dots || value.contains(['/', '\0']) => {
                return Err(format!("`{value}` cannot be one name in a path"));
            }
            Escape::Path if only_dots => out.push_str(&"%2E".repeat(value.len())),
            Escape::Path => {
                for character in value.chars() {
                    match u8::try_from(character).ok().filter(u8::is_ascii) {
                        Some(byte) => {
                            out.extend(percent_encoding::percent_encode(&[byte], FILE_NAME));
                        }
                        None => out.push(character),
                    }
                }
            }
            _ => out.push_str(value),
        }
        Ok(())
    }
}
