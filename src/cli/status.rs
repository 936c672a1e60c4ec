//! `status`.

use std::io::{self, Write};
use std::process::ExitCode;

use reqwest::Method;
use tabwriter::TabWriter;

use super::Outcome;
use super::client::Client;
use crate::runtime::status::{Part, PipelineStatus, State, Status};
use crate::units::display_size;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  humpyard status --admin 127.0.0.1:4870")]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    client: Client,
}

impl Args {
    pub async fn execute(self) -> Outcome {
        let status: Status = self.client.fetch(self.client.request(Method::GET, "status")?).await?;
        let mut out = io::stdout();
        if self.json {
            writeln!(out, "{}", serde_json::to_string(&status)?)?;
        } else {
            write_status(&status, &mut out)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// What needs attention comes first, then a table of everything.
fn write_status(status: &Status, out: &mut impl Write) -> io::Result<()> {
    let problems = problems(status);
    problems
        .iter()
        .try_for_each(|problem| writeln!(out, "! {}", problem.replace(char::is_control, " ")))?;
    let mut table = TabWriter::new(&mut *out);
    writeln!(
        table,
        "{}NAME\tKIND\tSTATE\tPASSED\tDISCARDED\tDEAD\tHELD\tSENDING",
        if problems.is_empty() { "" } else { "\n" }
    )?;
    for pipeline in &status.pipelines {
        for part in parts(pipeline) {
            let Part { name, kind, passed, dead, held, .. } = part;
            let (discarded, sending) =
                (part.discarded.values().sum::<u64>(), part.in_flight + part.waiting);
            let state = word(part.state);
            writeln!(
                table,
                "{}/{name}\t{kind}\t{state}\t{passed}\t{discarded}\t{dead}\t{held}\t{sending}",
                pipeline.name
            )?;
        }
    }
    table.flush()?;
    let [used, limit] =
        [status.store.bytes, status.store.limit].map(|bytes| display_size(bytes as usize));
    let shared =
        status.store.nodes.map(|nodes| format!(", shared by {nodes} nodes")).unwrap_or_default();
    writeln!(
        out,
        "\nUp since {}. Store: {used} of {limit}{shared}. Reloads: {}.",
        status.started, status.reloads.succeeded
    )
}

fn parts(pipeline: &PipelineStatus) -> impl Iterator<Item = &Part> {
    let sinks = pipeline.sinks.iter().flat_map(|sink| sink.stages.iter().chain([sink]));
    pipeline.sources.iter().chain(&pipeline.stages).chain(sinks)
}

fn problems(status: &Status) -> Vec<String> {
    let mut problems = Vec::new();
    if let Some((error, time)) = status.reloads.error.as_ref().zip(status.reloads.last.as_ref()) {
        problems.push(format!("the reload at {time} failed, and the old version goes on: {error}"));
    }
    if status.store.full {
        let cause = status.store.error.as_deref().unwrap_or("it is at `--store-limit`");
        problems.push(format!(
            "the store takes no more, so sources that need it are pushed back: {cause}"
        ));
    }
    for pipeline in &status.pipelines {
        let name = &pipeline.name;
        problems.extend(pipeline.paused.then(|| format!("{name} is paused")));
        for part in parts(pipeline) {
            let path = format!("{name}/{}", part.name);
            let is_ordinary = matches!(part.state, State::Running | State::Ended | State::Degraded);
            if !(is_ordinary || pipeline.paused) {
                problems.push(sentence(
                    &path,
                    part.state,
                    part.since.as_deref(),
                    part.error.as_deref(),
                ));
            }
            problems.extend(part.destinations.iter().map(|failing| {
                sentence(
                    &format!("{path}, for {},", failing.name),
                    failing.state,
                    Some(&failing.since),
                    Some(&failing.error),
                )
            }));
        }
        problems.extend(
            (pipeline.dead_letters > 0).then(|| {
                format!("{name} has dead letters in the store: {}", pipeline.dead_letters)
            }),
        );
    }
    let stranded = status
        .stranded
        .iter()
        .map(|each| format!("{} no longer exists; stranded there: {}", each.name, each.messages));
    problems.extend(stranded);
    problems
}

fn sentence(subject: &str, state: State, since: Option<&str>, error: Option<&str>) -> String {
    let since = since.map(|time| format!(" since {time}")).unwrap_or_default();
    format!(
        "{subject} is {}{since}{}",
        word(state),
        error.map(|error| format!(": {error}")).unwrap_or_default()
    )
}

fn word(state: State) -> String {
    serde_json::json!(state).as_str().unwrap_or_default().replace('_', " ")
}
