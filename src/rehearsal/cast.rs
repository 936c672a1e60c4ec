//! Puts a stand-in in the place of everything outside, and finds each by the name that a test gives it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use super::compare::{Fields, fields_of};
use super::sink::StandInSink;
use super::source::StandInSource;
use crate::clock::Clock;
use crate::connectors::Input;
use crate::connectors::http::stand_in::Unlisted;
use crate::flow::{Exit, Observer, Sink, StageKind};
use crate::formats::Format;
use crate::message::{Message, Station};
use crate::pipeline::{Destination, Plan, SourceSpec, StageSpec};
use crate::store::Role;
use crate::yaml::Error;

pub enum Entrance {
    Http(Arc<Unlisted>),
    Other(Arc<StandInSource>),
}

#[derive(Default)]
pub struct Cast {
    /// The pipeline that the test file is named after, whose names come first.
    own: String,
    stations: Vec<Station>,
    pub sources: BTreeMap<Station, (Entrance, Format)>,
    pub sinks: BTreeMap<Station, Arc<StandInSink>>,
    pub witness: Arc<Witness>,
}

/// Sees what stays within the process.
#[derive(Default)]
pub struct Witness {
    pub passed: Mutex<BTreeMap<Station, Vec<Fields>>>,
    pub discarded: Mutex<Vec<Fields>>,
    pub dead: Mutex<Vec<Fields>>,
}

impl Observer for Witness {
    fn see(&self, station: &Station, exit: Exit<'_>, message: &Message) {
        let mut fields = fields_of(message);
        match exit {
            Exit::Passed => self.passed.lock().entry(station.clone()).or_default().push(fields),
            Exit::Dead => self.dead.lock().push(fields),
            Exit::Discarded(reason) => {
                let more = [
                    ("pipeline", station.pipeline()),
                    ("step", station.step()),
                    ("reason", reason),
                ];
                fields.extend(more.map(|(name, value)| (name.to_owned(), value.into())));
                self.discarded.lock().push(fields);
            }
        }
    }
}

impl Cast {
    pub fn take_over(plan: &mut Plan, test_file: &Path, clock: Clock) -> Self {
        let stem =
            |path: &Path| Some(path.file_name()?.to_string_lossy().split('.').next()?.to_owned());
        let own =
            plan.pipelines.iter().find(|pipeline| stem(&pipeline.file.path) == stem(test_file));
        let own = own.map(|pipeline| pipeline.name.clone()).unwrap_or_default();
        let mut cast =
            Self { own, stations: plan.stations().cloned().collect(), ..Self::default() };
        for pipeline in &mut plan.pipelines {
            // A link stays, for the other pipelines, and gets a source of the same name beside it.
            let beside = Vec::from_iter(
                pipeline.sources.iter_mut().filter_map(|source| cast.source(source)),
            );
            pipeline.sources.extend(beside);
            cast.stages(&mut pipeline.stages, clock);
            for spec in pipeline.sinks.iter_mut().chain(&mut pipeline.dead_letter) {
                cast.stages(&mut spec.stages, clock);
                if let Destination::Sink { sink, .. } = &mut spec.destination {
                    cast.sink(&spec.station, sink, clock);
                }
            }
        }
        cast
    }

    fn source(&mut self, spec: &mut SourceSpec) -> Option<SourceSpec> {
        let real = match &spec.input {
            Input::Source(_) if spec.connector == "schedule" => return None,
            Input::Source(real) => Some(Arc::clone(real)),
            Input::Link => None,
        };
        // What a test sends is UTF-8.
        spec.reading.encoding = None;
        let reads_streams = real.as_ref().is_some_and(|real| real.reads_streams());
        let entrance = match real.clone().and_then(|real| real.as_http()) {
            Some(http) => Entrance::Http(Arc::new(Unlisted::new(http))),
            None => Entrance::Other(Arc::new(StandInSource::new(
                spec.station.step(),
                spec.reading.clone(),
                reads_streams,
            ))),
        };
        let input = match &entrance {
            Entrance::Http(source) => Input::Source(source.clone()),
            Entrance::Other(source) => Input::Source(source.clone()),
        };
        self.sources.insert(spec.station.clone(), (entrance, spec.reading.format));
        if real.is_none() {
            return Some(SourceSpec {
                input,
                station: spec.station.clone(),
                reading: spec.reading.clone(),
                ..*spec
            });
        }
        spec.input = input;
        None
    }

    fn stages(&mut self, specs: &mut [StageSpec], clock: Clock) {
        for spec in specs {
            if let StageKind::Request(sink) = &mut spec.kind {
                self.sink(&spec.station, sink, clock);
            }
        }
    }

    fn sink(&mut self, station: &Station, sink: &mut Arc<dyn Sink>, clock: Clock) {
        let stand_in =
            Arc::new(StandInSink::new(Arc::clone(sink), station.role == Role::Stage, clock));
        *sink = stand_in.clone();
        self.sinks.insert(station.clone(), stand_in);
    }

    /// `name` is the end of a path. The test's own pipeline comes first, then a sink before a stage.
    pub fn find(
        &self,
        what: &str,
        name: &str,
        fits: impl Fn(&Station) -> bool,
    ) -> Result<&Station, Error> {
        let candidates = Vec::from_iter(self.stations.iter().filter(|station| fits(station)));
        let is_named =
            |station: &&Station| format!("/{}", station.path).ends_with(&format!("/{name}"));
        let remoteness = |station: &Station| {
            (
                *station.path != *name,
                station.pipeline() != self.own,
                std::cmp::Reverse(station.role),
            )
        };
        let mut named = Vec::from_iter(candidates.iter().copied().filter(is_named));
        let nearest = named.iter().map(|station| remoteness(station)).min();
        named.retain(|station| Some(remoteness(station)) == nearest);
        match named[..] {
            [only] => Ok(only),
            [] => {
                let short = |station: &&'_ Station| {
                    if station.pipeline() == self.own {
                        station.step().to_owned()
                    } else {
                        station.path.to_string()
                    }
                };
                Err(Error::unknown(what, name, &Vec::from_iter(candidates.iter().map(short))))
            }
            _ => {
                let paths = Vec::from_iter(named.iter().map(|station| &*station.path));
                Err(Error::new(format!("more than one {what} is named `{name}`"))
                    .help(format!("write one of: {}", paths.join(", "))))
            }
        }
    }

    pub fn other_end(&self, name: &str) -> Result<&StandInSink, Error> {
        Ok(&self.sinks
            [self.find("sink or request", name, |station| self.sinks.contains_key(station))?])
    }
}
