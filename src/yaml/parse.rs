//! Builds the located tree from the parser's events.

use std::collections::{HashMap, HashSet};

use granit_parser::{Event, Parser, StrInput};

use super::{Entry, Error, Node, Span, Text, Value};

const MAX_DEPTH: usize = 64;
/// Counts every copy that an alias makes, so a small file cannot expand without bound.
const MAX_EXPANDED_BYTES: usize = 32 << 20;
const QUOTE_IT: &str = "quote the value, or write it on the next line after `|`";

/// Parses a file of one document. An empty file gives a null node.
pub fn parse(source: &str) -> Result<Node, Error> {
    let events = Parser::new_from_str(source);
    let mut builder = Builder { source, events, anchors: HashMap::new(), size: 0, deepest: 0 };
    let mut root = None;
    loop {
        match builder.next()? {
            (Event::StreamEnd { .. }, _) => break,
            (Event::DocumentStart { .. }, span) if root.is_some() => {
                return Err(Error::at(span.place, "a file holds one YAML document")
                    .help("put each pipeline in a file of its own"));
            }
            (Event::DocumentStart { .. }, _) => {
                let event = builder.next()?;
                root = Some(builder.node(event, 0)?);
            }
            _ => {}
        }
    }
    let null = Value::Scalar { text: String::new(), plain: true };
    Ok(root.unwrap_or(Node { span: Span::default(), value: null }))
}

fn too_deep(span: Span) -> Error {
    Error::at(span, format!("nested more than {MAX_DEPTH} levels deep"))
}

struct Builder<'a> {
    source: &'a str,
    events: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Anchored>,
    size: usize,
    deepest: usize,
}

struct Anchored {
    node: Node,
    size: usize,
    height: usize,
}

struct Marks {
    place: Span,
    tag: Option<usize>,
}

impl<'a> Builder<'a> {
    fn next(&mut self) -> Result<(Event<'a>, Marks), Error> {
        let end = self.source.len();
        let offset = |marker: &granit_parser::Marker| marker.byte_offset().unwrap_or(end);
        match self.events.next() {
            Some(Ok((event, span))) => {
                let place = Span { start: offset(&span.start), end: offset(&span.end) };
                Ok((event, Marks { place, tag: span.tag_start().as_ref().map(offset) }))
            }
            Some(Err(error)) => Err(self.syntax_error(offset(error.marker()), &error.info())),
            None => Err(Error::at(Span::point(end), "the file ends too early")),
        }
    }

    fn syntax_error(&self, offset: usize, cause: &str) -> Error {
        if cause.contains("recursion limit") {
            return too_deep(Span::point(offset));
        }
        let error = Error::at(Span::point(offset), format!("invalid YAML: {cause}"));
        let before = self.source.get(..offset).unwrap_or_default();
        let within_a_value = before.rsplit('\n').next().is_some_and(|line| line.contains(": "));
        if within_a_value { error.help(QUOTE_IT) } else { error }
    }

    fn node(&mut self, (event, marks): (Event<'a>, Marks), depth: usize) -> Result<Node, Error> {
        let mut span = marks.place;
        if let Some(tag) = marks.tag {
            let message = "YAML reads a leading `!` as a tag and drops it";
            return Err(Error::at(Span::point(tag), message).help(QUOTE_IT));
        }
        let (size_before, deepest_before) = (self.size, std::mem::take(&mut self.deepest));
        self.grow(size_of::<Node>(), depth, span)?;
        let (value, anchor) = match event {
            Event::Scalar { value, style, anchor_id, .. } => {
                self.grow(value.len(), depth, span)?;
                if style.is_plain() {
                    self.refuse_map_literal_as_comment(span.end)?;
                }
                if !style.is_literal() {
                    self.refuse_folded_comment(&value, span)?;
                }
                (Value::Scalar { text: value.into_owned(), plain: style.is_plain() }, anchor_id)
            }
            Event::SequenceStart { anchor_id, .. } => (self.list(depth + 1)?, anchor_id),
            Event::MappingStart { anchor_id, .. } => (self.map(depth + 1)?, anchor_id),
            Event::Alias { anchor_id, .. } => {
                let anchored = self.anchors.get(&anchor_id);
                let anchored = anchored.ok_or_else(|| Error::at(span, "an alias of itself"))?;
                let (node, size, height) = (anchored.node.clone(), anchored.size, anchored.height);
                self.grow(size, depth + height, span)?;
                span = node.span;
                (node.value, 0)
            }
            _ => return Err(Error::at(span, "expected a value")),
        };
        let node = Node { span, value };
        if anchor != 0 {
            let (size, height) = (self.size - size_before, self.deepest - depth);
            self.grow(size, depth, span)?;
            self.anchors.insert(anchor, Anchored { node: node.clone(), size, height });
        }
        self.deepest = self.deepest.max(deepest_before);
        Ok(node)
    }

    fn grow(&mut self, bytes: usize, depth: usize, span: Span) -> Result<(), Error> {
        self.size += bytes;
        self.deepest = self.deepest.max(depth);
        if depth > MAX_DEPTH {
            Err(too_deep(span))
        } else if self.size > MAX_EXPANDED_BYTES {
            Err(Error::at(span, "larger than 32 MiB once parsed and its aliases expanded"))
        } else {
            Ok(())
        }
    }

    fn list(&mut self, depth: usize) -> Result<Value, Error> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd { .. }, _) => return Ok(Value::List(items)),
                event => items.push(self.node(event, depth)?),
            }
        }
    }

    fn map(&mut self, depth: usize) -> Result<Value, Error> {
        let (mut entries, mut merged, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        loop {
            let key = match self.next()? {
                (Event::MappingEnd { .. }, _) => break,
                event => self.node(event, depth)?,
            };
            let Value::Scalar { text, plain } = key.value else {
                let message = "YAML reads a leading `{` as a mapping";
                return Err(Error::at(key.span, message).help(QUOTE_IT));
            };
            if !seen.insert(text.clone()) {
                return Err(Error::at(key.span, format!("the key `{text}` is repeated")));
            }
            let event = self.next()?;
            let mut value = self.node(event, depth)?;
            if value.is_null() {
                value.span = key.span;
            }
            if plain && text == "<<" {
                for base in value.items().unwrap_or(std::slice::from_ref(&value)) {
                    merged.extend_from_slice(base.entries()?);
                }
            } else {
                entries.push(Entry { key: Text { text, span: key.span }, value });
            }
        }
        entries.extend(merged.into_iter().filter(|entry| seen.insert(entry.key.text.clone())));
        Ok(Value::Map(entries))
    }

    fn refuse_map_literal_as_comment(&self, end: usize) -> Result<(), Error> {
        let rest = self.source.get(end..).unwrap_or_default().trim_start_matches([':', ' ', '\t']);
        if !rest.starts_with("#{") {
            return Ok(());
        }
        let start = Span::point(self.source.len() - rest.len());
        Err(Error::at(start, "YAML reads ` #{` as a comment and drops it").help(QUOTE_IT))
    }

    fn refuse_folded_comment(&self, value: &str, span: Span) -> Result<(), Error> {
        let written = self.source.get(span.start..span.end).unwrap_or_default();
        let comments = written.lines().filter_map(|line| Some(&line[line.find("// ")?..]));
        let mut swallows = comments.map(|comment| format!("{} ", comment.trim_end()));
        if swallows.any(|comment| value.trim_end().contains(&comment)) {
            return Err(Error::at(span, "YAML joins these lines, so `//` would hide the next one")
                .help("write the script after `|`"));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(source: &str) -> String {
        parse(source).unwrap_err().message
    }

    #[test]
    fn rhai_that_yaml_would_change_is_refused() {
        assert!(error("filter: ! body.x").contains("as a tag"));
        assert!(error("filter: !body.x").contains("as a tag"));
        assert!(error("script: body = #{ a: 1 }").contains("as a comment"));
        assert!(error("body: #{ a: 1 }").contains("as a comment"));
        assert!(error("script: >\n  a(); // why\n  b();\n").contains("joins these lines"));
        assert!(error("url: {{ body.url }}").contains("as a mapping"));
        parse("script: |\n  body = #{ a: 1 }; // why\n  b();\nx: y # a comment").unwrap();
    }

    #[test]
    fn own_keys_win_over_merged_ones() {
        let root = parse("a: &base { x: 1, y: 2 }\nb: { <<: *base, y: 3 }").unwrap();
        let merged: serde_json::Value =
            super::super::from_node(root.get("b").unwrap(), &Default::default()).unwrap();
        assert_eq!(merged, serde_json::json!({ "x": 1, "y": 3 }));
    }

    #[test]
    fn repeated_keys_and_second_documents_are_refused() {
        assert!(error("a: 1\na: 2").contains("repeated"));
        assert!(error("a: 1\n---\nb: 2").contains("one YAML document"));
    }

    #[test]
    fn depth_and_alias_expansion_are_limited() {
        assert!(error(&format!("{}{}", "[".repeat(100), "]".repeat(100))).contains("levels deep"));
        let chain = |item: fn(usize) -> String| {
            (1..100).fold("a0: &a0 x\n".to_owned(), |text, n| {
                format!("{text}a{n}: &a{n} [{}]\n", item(n - 1))
            })
        };
        assert!(error(&chain(|n| format!("*a{n}, *a{n}"))).contains("aliases expanded"));
        assert!(error(&chain(|n| format!("*a{n}"))).contains("levels deep"));
    }
}
