//! The checks that need all pipelines at once: names, links between them, and loops.

use std::collections::{BTreeMap, BTreeSet};

use super::{Destination, Pipeline, SinkSpec};
use crate::connectors::Input;
use crate::yaml::{Diagnostic, Diagnostics, Error, Span};

/// Links are direct calls, so a chain of them uses stack.
const MAX_CHAIN: usize = 64;

/// Sorts each pipeline after those that it sends to. Unless `is_whole`, some did not compile, so a link
/// that leads nowhere may be right.
pub fn check_and_sort(
    mut pipelines: Vec<Pipeline>,
    is_whole: bool,
    errors: &mut Diagnostics,
) -> Vec<Pipeline> {
    errors.0.extend(repeated_names(&pipelines));
    errors.0.extend(shared_endpoints(&pipelines));
    for pipeline in &pipelines {
        let broken = pipeline
            .all_sinks()
            .filter(|_| is_whole)
            .filter_map(|sink| Some(check_link(sink, &pipelines).err()?.within(sink.span)));
        errors.0.extend(
            broken
                .chain(feeds_itself(pipeline))
                .chain(shared_names(pipeline))
                .map(|error| error.in_file(&pipeline.file)),
        );
    }
    if !errors.0.is_empty() {
        return pipelines;
    }

    let (mut sorted, mut placed) = (Vec::new(), BTreeSet::new());
    for _ in 0..MAX_CHAIN {
        let ready: Vec<_> = pipelines
            .extract_if(.., |each| links(each).all(|(_, to)| placed.contains(to)))
            .collect();
        placed.extend(ready.iter().map(|pipeline| pipeline.name.clone()));
        sorted.extend(ready);
    }
    errors.0.extend(describe_cycle(&pipelines));
    sorted
}

fn links(pipeline: &Pipeline) -> impl Iterator<Item = (Span, &str)> {
    pipeline.all_sinks().filter_map(|sink| match &sink.destination {
        Destination::Pipeline(to) => Some((sink.span, to.as_str())),
        Destination::Sink { .. } | Destination::Terminal(_) => None,
    })
}

fn repeated_names(pipelines: &[Pipeline]) -> impl Iterator<Item = Diagnostic> {
    let mut files = BTreeMap::new();
    pipelines.iter().filter_map(move |Pipeline { name, file, .. }| {
        let message =
            format!("{} is also named `{name}`", files.insert(name, file)?.path.display());
        Some(
            Error::at(Span::default(), message)
                .help("rename a file, or give one a `name:`")
                .in_file(file),
        )
    })
}

fn shared_endpoints(pipelines: &[Pipeline]) -> Vec<Diagnostic> {
    let (mut readers, mut errors) = (BTreeMap::new(), Vec::new());
    for (pipeline, source) in
        pipelines.iter().flat_map(|each| each.sources.iter().map(move |source| (each, source)))
    {
        let endpoints = match &source.input {
            Input::Source(plan) if plan.is_exclusive() => plan.endpoints(),
            Input::Source(_) => continue,
            Input::Link => vec![format!("what is sent to `{}`", pipeline.name)],
        };
        for endpoint in endpoints {
            if let Some(other) = readers.insert(endpoint.clone(), &source.station.path) {
                errors.push(
                    Error::at(source.span, format!("`{other}` already reads {endpoint}"))
                        .in_file(&pipeline.file),
                );
            }
        }
    }
    errors
}

fn check_link(sink: &SinkSpec, pipelines: &[Pipeline]) -> Result<(), Error> {
    let to = match &sink.destination {
        Destination::Sink { .. } => return Ok(()),
        Destination::Terminal(terminal) => return check_signal(terminal.target(), pipelines),
        Destination::Pipeline(to) => to,
    };
    let names = || pipelines.iter().map(|pipeline| &pipeline.name).collect::<Vec<_>>();
    let target = pipelines.iter().find(|pipeline| pipeline.name == *to);
    let target = target.ok_or_else(|| Error::unknown("pipeline", to, &names()))?;
    if target.sources.iter().any(|source| matches!(source.input, Input::Link)) {
        Ok(())
    } else {
        Err(Error::new(format!("`{to}` does not receive from other pipelines"))
            .help("give it a source with `pipeline: {}`"))
    }
}

fn check_signal(to: &str, pipelines: &[Pipeline]) -> Result<(), Error> {
    let waits =
        pipelines.iter().flat_map(Pipeline::all_stages).filter(|stage| stage.kind_name == "wait");
    let paths: Vec<_> = waits.map(|stage| &*stage.station.path).collect();
    if paths.contains(&to) { Ok(()) } else { Err(Error::unknown("`wait` stage", to, &paths)) }
}

/// A stage's requests are parked, and a table is unpacked, under the same names as a sink's and a source's.
fn shared_names(pipeline: &Pipeline) -> impl Iterator<Item = Error> {
    let has_stage = |path: &str, kinds: &[&str]| {
        pipeline
            .stages
            .iter()
            .any(|stage| *stage.station.path == *path && kinds.contains(&stage.kind_name))
    };
    let sinks = pipeline
        .all_sinks()
        .filter(move |sink| has_stage(&sink.station.path, &["call", "lookup"]))
        .map(|sink| sink.span);
    let sources = pipeline
        .sources
        .iter()
        .filter(move |source| has_stage(&source.station.path, &["decode"]))
        .map(|source| source.span);
    sinks.chain(sources).map(|span| {
        Error::at(span, "a stage that keeps state has this name too")
            .help("give the stage a `name:`")
    })
}

fn feeds_itself(pipeline: &Pipeline) -> Option<Error> {
    let dead_letter = pipeline.dead_letter.as_ref()?;
    let Destination::Sink { sink, .. } = &dead_letter.destination else { return None };
    let endpoint = sink.endpoint()?;
    let source = pipeline
        .sources
        .iter()
        .find(|source| matches!(&source.input, Input::Source(plan) if plan.reads(&endpoint)))?;
    let message = format!(
        "dead letters would go round in circles: the source `{}` reads {endpoint}",
        source.station.step()
    );
    Some(Error::at(dead_letter.span, message))
}

/// Each of the `unsorted` sends to another of them, unless the chain was merely too long.
fn describe_cycle(unsorted: &[Pipeline]) -> Option<Diagnostic> {
    let (mut current, mut trail) = (unsorted.first()?, Vec::new());
    loop {
        trail.push(current.name.as_str());
        let onward = links(current)
            .find_map(|(span, to)| Some((span, unsorted.iter().find(|other| other.name == to)?)));
        let Some((span, next)) = onward else {
            return Some(
                Error::at(Span::default(), format!("over {MAX_CHAIN} pipelines in a chain"))
                    .in_file(&current.file),
            );
        };
        if let Some(start) = trail.iter().position(|name| *name == next.name) {
            let message = format!(
                "pipelines send to each other in a cycle: {} -> {}",
                trail[start..].join(" -> "),
                next.name
            );
            return Some(Error::at(span, message).in_file(&current.file));
        }
        current = next;
    }
}
