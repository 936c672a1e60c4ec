//! Compiles one file. It goes on after a mistake, so that all of them are reported at once.

use std::sync::Arc;

use serde::Deserialize;

use super::{DEAD_LETTER, Destination, Pipeline, SinkSpec, SourceSpec};
use crate::connectors::{self, Output, SinkUse};
use crate::flow::{Condition, DeliveryOptions};
use crate::formats::Reading;
use crate::message::Station;
use crate::script::{Compiler, Plugins, ScriptOptions};
use crate::store::Role;
use crate::yaml::{self, Entry, Error, Node, Settings, Shorthand, SourceFile, Span, Text};

const TOP_KEYS: &[&str] = &["name", "sources", "stages", "sinks", DEAD_LETTER];

pub fn pipeline(
    file: &Arc<SourceFile>,
    settings: &Settings,
    plugins: &Plugins,
) -> Result<Pipeline, Vec<Error>> {
    let root = yaml::parse(&file.text).map_err(|error| vec![error])?;
    let mut session =
        Session { compiler: Compiler::new(file, settings, plugins), errors: Vec::new() };
    let pipeline = session.pipeline(file, &root);
    session.errors.sort_by_key(|error| error.span.map(|span| span.start));
    session
        .errors
        .dedup_by(|later, earlier| later.span == earlier.span && later.message == earlier.message);
    pipeline.filter(|_| session.errors.is_empty()).ok_or(session.errors)
}

pub struct Session<'a> {
    pub compiler: Compiler<'a>,
    pub errors: Vec<Error>,
}

/// The name of a pipeline or of a part of one.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Name(pub String);

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        if (1..=200).contains(&name.len())
            && !name.contains(|c: char| c.is_control() || matches!(c, '/' | '#'))
        {
            Ok(Self(name))
        } else {
            Err(format!("`{name}` cannot be a name: it needs 1 to 200 bytes, and no `/` or `#`"))
        }
    }
}

impl Session<'_> {
    /// Keeps the error, giving it the place `span` if it has none.
    pub fn note<T>(&mut self, span: Span, result: Result<T, Error>) -> Option<T> {
        let earlier = self.compiler.take_mistakes();
        // A complaint about the options as a whole may only follow from one that was left out.
        let last = result
            .as_ref()
            .err()
            .filter(|error| earlier.is_empty() || error.span.is_some())
            .cloned();
        self.errors.extend(earlier.into_iter().chain(last).map(|error| error.within(span)));
        result.ok()
    }

    pub fn optional<T: serde::de::DeserializeOwned>(
        &mut self,
        parent: &Node,
        key: &str,
    ) -> Option<T> {
        let node = parent.get(key)?;
        self.note(node.span, self.compiler.options(node))
    }

    /// Finds the one key of `node` that is among `kinds`. Any other must be among `beside`.
    pub fn kind<'n>(
        &mut self,
        what: &str,
        node: &'n Node,
        place: Span,
        kinds: &[&str],
        beside: &[&str],
    ) -> Option<(usize, &'n Entry)> {
        if let yaml::Value::Scalar { text, .. } = &node.value
            && kinds.contains(&text.as_str())
        {
            return self.note(
                node.span,
                Err(Error::new(format!("write `{text}: {{}}`, with any options inside"))),
            );
        }
        let (mut found, mut confused) = (None::<(usize, &Entry)>, false);
        for entry in self.note(place, node.entries())? {
            let Text { text: key, span } = &entry.key;
            let error = match (kinds.iter().position(|kind| kind == key), found) {
                (Some(index), None) => {
                    found = Some((index, entry));
                    continue;
                }
                (Some(_), Some((first, _))) => {
                    Error::new(format!("this {what} is already a `{}`", kinds[first]))
                        .help(format!("make `{key}` a {what} of its own"))
                }
                (None, _) if beside.contains(&key.as_str()) => continue,
                (None, _)
                    if connectors::OPTIONAL.contains(&key.as_str())
                        && connectors::all().all(|c| c.name != key) =>
                {
                    connectors::missing_feature(key)
                }
                (None, Some((first, _))) => {
                    let indent =
                        format!("if it is an option of `{}`, indent it under that", kinds[first]);
                    Error::new(format!("unknown key `{key}`"))
                        .help(yaml::did_you_mean(key, beside).unwrap_or(indent))
                }
                (None, None) => {
                    Error::unknown(&format!("{what} or key"), key, &[kinds, beside].concat())
                }
            };
            confused = true;
            self.errors.push(error.within(*span));
        }
        if found.is_none() && !confused {
            self.errors.push(
                Error::at(place, format!("this {what} has no kind"))
                    .help(format!("give it one of: {}", kinds.join(", "))),
            );
        }
        found
    }

    /// The [`kind`](Self::kind) of a source or a sink, whose name is often forgotten.
    fn connector<'n>(
        &mut self,
        what: &str,
        Entry { key, value: node }: &'n Entry,
        names: &[&str],
        beside: &[&str],
    ) -> Option<(usize, &'n Entry)> {
        let Text { text: name, span } = key;
        if names.contains(&name.as_str()) && names.iter().all(|other| node.get(other).is_none()) {
            let error =
                Error::new(format!("`{name}` is the name of this {what}, which has no connector"));
            return self.note(*span, Err(error.help(format!("write `NAME: {{ {name}: ... }}`"))));
        }
        self.kind(what, node, *span, names, beside)
    }

    fn pipeline(&mut self, file: &Arc<SourceFile>, root: &Node) -> Option<Pipeline> {
        if root.is_null() {
            return self.note(Span::default(), Err(Error::new("the file is empty")));
        }
        let entries = self.note(root.span, root.entries())?;
        // Keys that start with `x-` are a place for anchors.
        let unknown = entries
            .iter()
            .map(|entry| &entry.key)
            .filter(|key| !TOP_KEYS.contains(&key.text.as_str()) && !key.text.starts_with("x-"));
        self.errors
            .extend(unknown.map(|key| Error::unknown("key", &key.text, TOP_KEYS).within(key.span)));
        let stem = || {
            Name::try_from(file.path.file_stem().unwrap_or_default().to_string_lossy().into_owned())
        };
        let name = self
            .optional(root, "name")
            .or_else(|| self.note(Span::default(), stem().map_err(Error::new)));
        let name = name.map(|Name(name)| name).unwrap_or_default();
        let sources = self.section(root, "sources", |session, station, entry| {
            session.source(station(Role::Source, &name), entry)
        });
        let stages = self.stages(root, &name);
        let sinks =
            self.section(root, "sinks", |session, station, entry| match entry.key.text.as_str() {
                DEAD_LETTER => session.note(
                    entry.key.span,
                    Err(Error::new("`dead_letter` belongs at the top level, beside `sinks`")),
                ),
                _ => session.sink(station(Role::Sink, &name), entry),
            });
        let dead_letter = entries.iter().find(|entry| entry.key.text == DEAD_LETTER);
        let dead_letter = dead_letter
            .and_then(|entry| self.sink(Station::new(Role::Sink, &name, DEAD_LETTER), entry));
        Some(Pipeline { name, file: Arc::clone(file), sources, stages, sinks, dead_letter })
    }

    fn section<T>(
        &mut self,
        root: &Node,
        key: &str,
        compile: impl Fn(&mut Self, &dyn Fn(Role, &str) -> Station, &Entry) -> Option<T>,
    ) -> Vec<T> {
        let node = root.get(key);
        let place = node.map_or(Span::default(), |node| node.span);
        let named = |error: Error| {
            error.help(format!("each of the `{key}` has a name, with its connector under that"))
        };
        let Some(entries) =
            self.note(place, node.map_or(Ok(&[][..]), Node::entries).map_err(named))
        else {
            return Vec::new();
        };
        let is_misspelt = root.entries().unwrap_or_default().iter().any(|entry| {
            !TOP_KEYS.contains(&entry.key.text.as_str())
                && yaml::did_you_mean(&entry.key.text, &[key]).is_some()
        });
        if entries.is_empty() && !is_misspelt {
            self.errors
                .push(Error::at(place, format!("a pipeline needs `{key}`, with at least one")));
        }
        let compile_entry = |entry: &Entry| {
            let Name(name) = self
                .note(entry.key.span, Name::try_from(entry.key.text.clone()).map_err(Error::new))?;
            compile(self, &|role, pipeline| Station::new(role, pipeline, &name), entry)
        };
        entries.iter().filter_map(compile_entry).collect()
    }

    fn source(
        &mut self,
        station: Station,
        entry @ Entry { key, value: node }: &Entry,
    ) -> Option<SourceSpec> {
        let (names, compilers): (Vec<_>, Vec<_>) =
            connectors::all().filter_map(|c| Some((c.name, c.source?.0))).unzip();
        let (index, options) =
            self.connector("source", entry, &names, &[Reading::KEYS, &["paused"]].concat())?;
        let reading =
            self.compiler.options::<Reading>(&node.select(|key| Reading::KEYS.contains(&key)));
        let reading = self.note(key.span, reading).unwrap_or_default();
        let paused = self.optional(node, "paused").unwrap_or(false);
        self.compiler.forget_plugins_used();
        let input = compilers[index](&options.value, &self.compiler, &reading);
        let fingerprint = self.compiler.fingerprint(&node.select(|key| key != "paused"));
        let input = self.note(options.key.span, input)?;
        Some(SourceSpec {
            station,
            span: key.span,
            connector: names[index],
            input,
            reading,
            paused,
            fingerprint,
        })
    }

    fn sink(
        &mut self,
        station: Station,
        entry @ Entry { key, value: node }: &Entry,
    ) -> Option<SinkSpec> {
        let (names, compilers): (Vec<_>, Vec<_>) =
            connectors::all().filter_map(|c| Some((c.name, c.sink?.0))).unzip();
        let takes_dead_letters = station.step() == DEAD_LETTER;
        let routing: &[&str] = if takes_dead_letters { &["stages"] } else { &["when", "stages"] };
        let (index, options) =
            self.connector("sink", entry, &names, &[routing, DeliveryOptions::KEYS].concat())?;
        let condition = self.condition(node);
        let when =
            node.get("when").map(|when| when.get("file").or(when.get("source")).unwrap_or(when));
        let when =
            when.and_then(|when| self.compiler.options::<Text>(when).ok()).map(|when| when.text);
        let stages = self.stages(node, &station.path);
        let delivery_keys = node.select(|key| DeliveryOptions::KEYS.contains(&key));
        let delivery = self
            .note(key.span, self.compiler.options::<DeliveryOptions>(&delivery_keys))
            .unwrap_or_default();
        self.compiler.forget_plugins_used();
        let output = compilers[index](
            &options.value,
            &self.compiler,
            SinkUse { batched: delivery.is_batched() },
        );
        let destination = match self.note(options.key.span, output)? {
            Output::Sink(sink) => {
                let policy = match takes_dead_letters {
                    true => delivery.compile_for_dead_letters(sink.defaults(), &self.compiler),
                    false => delivery.compile(sink.defaults(), &self.compiler),
                };
                let fingerprint =
                    self.compiler.fingerprint(&node.select(|key| !routing.contains(&key)));
                Destination::Sink {
                    sink,
                    policy: Arc::new(self.note(key.span, policy)?),
                    fingerprint,
                }
            }
            Output::Terminal(terminal) => Destination::Terminal(terminal),
            Output::Link(pipeline) => Destination::Pipeline(pipeline),
        };
        if !matches!(destination, Destination::Sink { .. }) {
            let useless =
                delivery_keys.entries().unwrap_or_default().iter().map(|entry| &entry.key);
            let explain = |Text { text, span }: &Text| {
                Error::at(
                    *span,
                    format!("a `{}` sink is a direct call, and has no `{text}`", names[index]),
                )
            };
            self.errors.extend(useless.map(explain));
        }
        Some(SinkSpec {
            station,
            span: key.span,
            connector: names[index],
            condition,
            when,
            stages,
            destination,
        })
    }

    fn condition(&mut self, sink: &Node) -> Condition {
        match self.optional::<ScriptOptions>(sink, "when") {
            None => Condition::Always,
            Some(Shorthand::Short(text)) if text.text.trim() == "otherwise" => Condition::Otherwise,
            Some(options) => {
                let script = self.note(sink.span, self.compiler.script(options, None));
                script.map_or(Condition::Always, |script| Condition::When(Arc::new(script)))
            }
        }
    }
}
