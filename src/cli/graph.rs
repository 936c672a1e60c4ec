//! `graph`.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::ExitCode;

use super::Outcome;
use super::options::Paths;
use crate::connectors::Input;
use crate::message::Station;
use crate::pipeline::{Destination, Pipeline, Plan, StageSpec};
use crate::secret;
use crate::store::Role;

const MAX_LABEL: usize = 48;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  humpyard graph pipelines/ > pipelines.mmd")]
pub struct Args {
    #[command(flatten)]
    paths: Paths,
}

impl Args {
    pub fn execute(self) -> Outcome {
        writeln!(std::io::stdout(), "{}", draw(&self.paths.compile()?))?;
        Ok(ExitCode::SUCCESS)
    }
}

struct Drawing<'a> {
    /// Names may hold anything, so Mermaid knows the stations by number.
    numbers: BTreeMap<&'a Station, usize>,
    lines: Vec<String>,
}

fn draw(plan: &Plan) -> String {
    let mut drawing =
        Drawing { numbers: plan.stations().zip(0..).collect(), lines: vec!["flowchart LR".into()] };
    for (number, pipeline) in plan.pipelines.iter().enumerate() {
        drawing.lines.push(format!("  subgraph p{number}[\"{}\"]", label(&pipeline.name)));
        drawing.pipeline(pipeline);
        drawing.lines.push("  end".into());
    }
    for sink in plan.pipelines.iter().flat_map(Pipeline::all_sinks) {
        let (target, word) = match &sink.destination {
            Destination::Sink { .. } => continue,
            Destination::Terminal(signal) => (
                plan.stations()
                    .find(|other| other.role == Role::Stage && *other.path == *signal.target()),
                "|signal|",
            ),
            Destination::Pipeline(name) => {
                let mut links = plan
                    .sources()
                    .filter(|source| matches!(source.input, Input::Link))
                    .map(|source| &source.station);
                (links.find(|link| link.pipeline() == name), "")
            }
        };
        let arrow = |target| {
            format!("  n{} -.->{word} n{}", drawing.numbers[&sink.station], drawing.numbers[target])
        };
        drawing.lines.extend(target.map(arrow));
    }
    drawing.lines.join("\n")
}

impl Drawing<'_> {
    fn pipeline(&mut self, pipeline: &Pipeline) {
        let sources = pipeline
            .sources
            .iter()
            .map(|source| self.node(&source.station, source.connector, ["([", "])"]));
        let sources = sources.collect();
        let trunk = self.stages(sources, &mut None, &pipeline.stages);
        for (index, sink) in pipeline.all_sinks().enumerate() {
            let from = if index < pipeline.sinks.len() { trunk.clone() } else { Vec::new() };
            let mut when = sink.when.as_deref();
            let branch = self.stages(from, &mut when, &sink.stages);
            let end = self.node(&sink.station, sink.connector, ["[/", "/]"]);
            self.arrows(&branch, when, end);
        }
    }

    /// Returns the nodes that lead on. The first arrow takes `when`.
    fn stages(
        &mut self,
        mut from: Vec<usize>,
        when: &mut Option<&str>,
        stages: &[StageSpec],
    ) -> Vec<usize> {
        for stage in stages {
            let node = self.node(
                &stage.station,
                stage.kind_name,
                if stage.kind.keeps_state() { ["[(", ")]"] } else { ["[", "]"] },
            );
            self.arrows(&from, when.take(), node);
            from = vec![node];
        }
        from
    }

    fn node(&mut self, station: &Station, kind: &str, [open, close]: [&str; 2]) -> usize {
        let (number, name) =
            (self.numbers[station], station.path.rsplit('/').next().unwrap_or_default());
        let kind = if name.starts_with(kind) { String::new() } else { format!("<br/>{kind}") };
        self.lines.push(format!("    n{number}{open}\"{}{kind}\"{close}", label(name)));
        number
    }

    fn arrows(&mut self, from: &[usize], when: Option<&str>, to: usize) {
        let when =
            when.map(|when| format!("|\"{}\"|", label(&secret::mask(when)))).unwrap_or_default();
        self.lines.extend(from.iter().map(|from| format!("    n{from} -->{when} n{to}")));
    }
}

/// On one line, and with all that Mermaid or HTML would act on as an entity.
fn label(text: &str) -> String {
    let text = Vec::from_iter(text.split_whitespace()).join(" ");
    let escape =
        |c: char| if "\"#&<>`%\\$".contains(c) { format!("#{};", u32::from(c)) } else { c.into() };
    text.chars()
        .take(MAX_LABEL)
        .chain(text.chars().nth(MAX_LABEL).map(|_| '…'))
        .map(escape)
        .collect()
}
