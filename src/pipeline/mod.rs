//! From YAML files to a checked, compiled [`Plan`], with every error located. Nothing here connects
//! to anything, and this is all that `check` runs.

mod compile;
mod files;
mod links;
#[cfg(test)]
mod reference;
pub mod schema;
mod stages;

use std::sync::Arc;

pub use files::{Files, Roots};

use crate::clock::Clock;
use crate::connectors::Input;
use crate::flow::{Condition, Policy, RetryPolicy, Sink, StageKind, Terminal};
use crate::formats::Reading;
use crate::message::Station;
use crate::script::Plugins;
use crate::yaml::{Diagnostics, Settings, SourceFile, Span};

/// The name under which a pipeline's `dead_letter` sink appears among the others.
pub const DEAD_LETTER: &str = "dead_letter";

#[derive(Default)]
pub struct Plan {
    /// Each comes after those that it sends to.
    pub pipelines: Vec<Pipeline>,
    /// For Rhai that is compiled later: the condition of a tap.
    pub plugins: Option<Plugins>,
}

pub struct Pipeline {
    pub name: String,
    pub file: Arc<SourceFile>,
    pub sources: Vec<SourceSpec>,
    pub stages: Vec<StageSpec>,
    pub sinks: Vec<SinkSpec>,
    pub dead_letter: Option<SinkSpec>,
}

pub struct SourceSpec {
    pub station: Station,
    pub span: Span,
    pub connector: &'static str,
    pub input: Input,
    pub reading: Reading,
    pub paused: bool,
    pub fingerprint: u64,
}

pub struct StageSpec {
    pub station: Station,
    pub kind_name: &'static str,
    pub kind: StageKind,
    pub retry: RetryPolicy,
    /// For a stage that makes requests, with its fingerprint.
    pub delivery: Option<(Arc<Policy>, u64)>,
}

pub struct SinkSpec {
    pub station: Station,
    pub span: Span,
    pub connector: &'static str,
    pub condition: Condition,
    /// The condition as it was written.
    pub when: Option<String>,
    pub stages: Vec<StageSpec>,
    pub destination: Destination,
}

pub enum Destination {
    Sink { sink: Arc<dyn Sink>, policy: Arc<Policy>, fingerprint: u64 },
    Terminal(Arc<dyn Terminal>),
    Pipeline(String),
}

impl Destination {
    /// The pipeline, or the path of the stage, that it sends to.
    pub fn inner_target(&self) -> Option<&str> {
        match self {
            Self::Sink { .. } => None,
            Self::Terminal(terminal) => Some(terminal.target()),
            Self::Pipeline(name) => Some(name),
        }
    }
}

impl Plan {
    pub fn compile(files: &Files, settings: &Settings, clock: Clock) -> Result<Self, Diagnostics> {
        let (mut pipelines, mut errors) = (Vec::new(), Diagnostics::default());
        let plugins = Plugins::compile(&files.plugins, clock, &mut errors);
        for file in &files.pipelines {
            match compile::pipeline(file, settings, &plugins) {
                Ok(pipeline) => pipelines.push(pipeline),
                Err(found) => errors.0.extend(found.into_iter().map(|error| error.in_file(file))),
            }
        }
        let is_whole = pipelines.len() == files.pipelines.len();
        let pipelines = links::check_and_sort(pipelines, is_whole, &mut errors);
        errors.or(Self { pipelines, plugins: Some(plugins) })
    }

    pub fn sources(&self) -> impl Iterator<Item = &SourceSpec> {
        self.pipelines.iter().flat_map(|pipeline| &pipeline.sources)
    }

    /// Whether the store is certain to be needed.
    pub fn holds_messages(&self) -> bool {
        self.pipelines
            .iter()
            .flat_map(Pipeline::all_stages)
            .any(|stage| stage.kind.keeps_state() && stage.delivery.is_none())
            || self
                .sources()
                .any(|source| matches!(&source.input, Input::Source(plan) if plan.needs_inbox()))
    }

    /// Whether a run ends by itself.
    pub fn is_finite(&self) -> bool {
        self.sources()
            .all(|source| !matches!(&source.input, Input::Source(plan) if !plan.is_finite()))
    }

    /// Every source, stage and sink.
    pub fn stations(&self) -> impl Iterator<Item = &Station> {
        self.pipelines.iter().flat_map(|pipeline| {
            let sources = pipeline.sources.iter().map(|source| &source.station);
            let stages = pipeline.all_stages().map(|stage| &stage.station);
            sources.chain(stages).chain(pipeline.all_sinks().map(|sink| &sink.station))
        })
    }

    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.stations().map(|station| &*station.path)
    }

    /// What `pause` and `tap` can name.
    pub fn targets(&self) -> Vec<&str> {
        self.pipelines.iter().map(|pipeline| pipeline.name.as_str()).chain(self.paths()).collect()
    }
}

impl Pipeline {
    pub fn all_sinks(&self) -> impl Iterator<Item = &SinkSpec> {
        self.sinks.iter().chain(&self.dead_letter)
    }

    pub fn all_stages(&self) -> impl Iterator<Item = &StageSpec> {
        self.stages.iter().chain(self.all_sinks().flat_map(|sink| &sink.stages))
    }
}
