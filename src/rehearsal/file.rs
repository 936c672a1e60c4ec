//! What a `NAME.test.yaml` can say.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::clock::Time;
use crate::units::Period;
use crate::yaml::{self, Diagnostics, Error, Settings, Shorthand, SourceFile, Span, Text};

/// Fields of a message or a request, as far as they matter.
pub type Pattern = Map<String, Value>;

/// The tests of a folder of humpyard pipelines.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(extend("patternProperties" = { "^x-": { "description": "A place for YAML anchors." } }))]
pub struct TestFile {
    /// The settings of the pipelines. The real environment is not looked at.
    #[serde(default)]
    pub(super) env: BTreeMap<String, String>,
    /// The time at which each test starts. Default: 2030-01-07T12:00:00Z, a Monday.
    pub(super) start: Option<Start>,
    /// Each starts afresh, with an empty store.
    pub(super) tests: Vec<Test>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Test {
    /// What it shows.
    pub name: String,
    /// Settings on top of the file's.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// In place of the file's.
    pub start: Option<Start>,
    /// After each, the pipelines do all that they can without time passing.
    pub steps: Vec<Step>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct Start(pub Time);

impl TryFrom<String> for Start {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Time::parse(&text).map(Self)
    }
}

/// By the name of a source, a stage or a sink.
pub type Named<T> = BTreeMap<String, T>;

/// Has exactly one of these.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(extend("minProperties" = 1, "maxProperties" = 1))]
pub struct Step {
    /// Gives a source a message.
    pub send: Option<Box<Sending>>,
    /// Lets this much time pass.
    pub advance: Option<Period>,
    /// All that each of these sinks or stages got since it was last named, in order. `dead_letter` and
    /// `discarded` are those of all pipelines; `PIPELINE/dead_letter` is that sink.
    pub expect: Option<Named<Vec<Pattern>>>,
    /// Makes a sink, a `call`, a `lookup` or a `download` fail, until `recover`.
    pub fail: Option<Shorthand<Text, Failure>>,
    /// Ends the failures of this sink or stage.
    pub recover: Option<Text>,
    /// Says what the other end answers from now on. The latest that matches counts.
    pub reply: Option<Reply>,
    /// How many tries each of these has seen since the test began, failed ones included.
    pub tried: Option<Named<u64>>,
    /// Fields of what `status --json` says of each of these.
    pub status: Option<Named<Pattern>>,
    /// Fields of the progress of the latest job.
    pub job: Option<Pattern>,
    /// As the command.
    pub pause: Option<Text>,
    /// As the command.
    pub resume: Option<Text>,
    /// Where the step is in its file.
    #[serde(skip)]
    pub place: Span,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Sending {
    /// The source.
    pub to: Text,
    /// The payload, as JSON. For a source of text or tables, text stays as it is.
    pub body: Option<Value>,
    /// The payload, byte for byte.
    pub raw: Option<Text>,
    /// A file that holds the payload.
    pub file: Option<PathBuf>,
    /// Not for an `http` source.
    pub key: Option<String>,
    /// An `http` source's `token` is added unless there is an `authorization`.
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    /// The query of a request to an `http` source.
    #[serde(default)]
    pub params: BTreeMap<String, String>,
    /// Fields of `meta`, such as `id`, `priority` or `topic`. Not for an `http` source.
    #[serde(default)]
    pub meta: Pattern,
    /// What an `http` source must answer. Default: any 2xx.
    pub status: Option<u16>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Failure {
    /// The sink or stage.
    #[serde(alias = "sink")]
    pub to: Text,
    /// Default: `unavailable`.
    #[serde(rename = "as")]
    pub kind: Option<FailureKind>,
    /// An HTTP status to answer with instead.
    pub status: Option<u16>,
    /// Only this many tries.
    pub times: Option<u64>,
    /// Only tries with these fields, as in `expect`.
    #[serde(default)]
    pub matching: Pattern,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum FailureKind {
    /// The message waits, and spends no attempt.
    Unavailable,
    /// The message spends an attempt.
    Failed,
    /// The message is a dead letter at once.
    Rejected,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Reply {
    /// The sink or stage.
    pub to: Text,
    /// The reply's body, the record that a `lookup` finds, or the content of a `download`. Default: none.
    pub body: Option<Value>,
    /// Over HTTP. Default: 200.
    pub status: Option<u16>,
    /// Over HTTP.
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    /// Only this many times.
    pub times: Option<u64>,
    /// Only to tries with these fields, as in `expect`.
    #[serde(default)]
    pub matching: Pattern,
}

impl TestFile {
    pub(super) fn read(file: &Arc<SourceFile>) -> Result<Self, Diagnostics> {
        let mut mistakes = Vec::new();
        let read = Self::parse(&file.text, &mut mistakes).map_err(|last| mistakes.push(last));
        mistakes.sort_by_key(|error| error.span.map(|span| span.start));
        let errors = Diagnostics(mistakes.into_iter().map(|error| error.in_file(file)).collect());
        read.ok().filter(|_| errors.0.is_empty()).ok_or(errors)
    }

    fn parse(text: &str, mistakes: &mut Vec<Error>) -> Result<Self, Error> {
        let root = yaml::parse(text)?;
        root.entries()?;
        let root = root.select(|key| !key.starts_with("x-"));
        let env = root
            .get("env")
            .and_then(|env| yaml::from_node::<BTreeMap<_, _>>(env, &Settings::default()).ok());
        let mut read: Self =
            yaml::from_node_or_part(&root, &env.into_iter().flatten().collect(), mistakes)?;
        if read.tests.is_empty() {
            return Err(Error::at(root.span, "there are no `tests`"));
        }
        for (test, node) in read.tests.iter_mut().zip(items(&root, "tests")) {
            mistakes.extend(
                test.steps.is_empty().then(|| Error::at(node.span, "this test has no `steps`")),
            );
            for (step, node) in test.steps.iter_mut().zip(items(node, "steps")) {
                match node.entries()? {
                    [only] if !only.value.is_null() => step.place = only.key.span,
                    [_, second, ..] => mistakes.push(
                        Error::at(second.key.span, "a step does one thing")
                            .help("start another with `- `"),
                    ),
                    _ => mistakes.push(Error::at(node.span, "this step is empty")),
                }
            }
        }
        Ok(read)
    }
}

/// A single value stands for a list of one.
fn items<'a>(parent: &'a yaml::Node, key: &str) -> &'a [yaml::Node] {
    parent.get(key).map_or(&[], |list| list.items().unwrap_or(std::slice::from_ref(list)))
}
