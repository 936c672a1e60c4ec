//! `status`.

use std::io::IsTerminal;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use reqwest::Method;
use tabwriter::TabWriter;

use super::Failure;
use super::Outcome;
use super::client::Client;
use crate::runtime::status::{Part, State, Status};
use crate::store::Role;
use crate::units::display_size;

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  humpyard status --watch\n  humpyard status --json --admin 127.0.0.1:4870"
)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Refresh every second, with rates, until interrupted
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    client: Client,
}

impl Args {
    pub async fn execute(self) -> Outcome {
        let mut earlier = None::<(Instant, Status)>;
        loop {
            let fetched =
                self.client.fetch::<Status>(self.client.request(Method::GET, "status")?).await;
            let mut screen = Vec::new();
            match (&fetched, &earlier) {
                (Ok(status), _) if self.json => {
                    writeln!(screen, "{}", serde_json::to_string(status)?)?;
                }
                (Ok(status), earlier) => write_status(status, earlier.as_ref(), &mut screen)?,
                // It may be restarting.
                (Err(Failure::Runtime(error)), Some(_)) if !self.json => {
                    writeln!(screen, "! {error}")?;
                }
                (Err(_), _) => return fetched.map(|_| ExitCode::SUCCESS),
            }
            if self.watch && !self.json && io::stdout().is_terminal() {
                screen = in_place(&String::from_utf8_lossy(&screen)).into();
            }
            io::stdout().write_all(&screen)?;
            io::stdout().flush()?;
            if !self.watch {
                return Ok(ExitCode::SUCCESS);
            }
            earlier = fetched.ok().map(|status| (Instant::now(), status)).or(earlier);
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}

/// Writes over the last screen and erases what is left of it, which does not flicker.
fn in_place(screen: &str) -> String {
    format!("\x1b[H{}\x1b[J", screen.replace('\n', "\x1b[K\n"))
}

/// How many have passed each second since `earlier`.
fn rate(
    pipeline: &str,
    (role, part): (Role, &Part),
    (then, earlier): &(Instant, Status),
) -> Option<f64> {
    let mut parts = earlier.pipelines.iter().find(|other| other.name == pipeline)?.parts();
    let (_, before) =
        parts.find(|(other_role, other)| *other_role == role && other.name == part.name)?;
    Some(part.passed.checked_sub(before.passed)? as f64 / then.elapsed().as_secs_f64())
}

/// What needs attention comes first, then a table of everything.
fn write_status(
    status: &Status,
    earlier: Option<&(Instant, Status)>,
    out: &mut impl Write,
) -> io::Result<()> {
    let problems = problems(status);
    problems
        .iter()
        .try_for_each(|problem| writeln!(out, "! {}", problem.replace(char::is_control, " ")))?;
    let mut table = TabWriter::new(&mut *out);
    writeln!(
        table,
        "{}NAME\tKIND\tSTATE\tPASSED\tDISCARDED\tDEAD\tHELD\tSENDING{}",
        if problems.is_empty() { "" } else { "\n" },
        if earlier.is_some() { "\tA SECOND" } else { "" }
    )?;
    for pipeline in &status.pipelines {
        for (role, part) in pipeline.parts() {
            let rate =
                earlier.map(|earlier| rate(&pipeline.name, (role, part), earlier).unwrap_or(0.0));
            let rate = rate.map(|rate| format!("\t{rate:.0}")).unwrap_or_default();
            let Part { name, kind, passed, dead, held, .. } = part;
            let (discarded, sending) =
                (part.discarded.values().sum::<u64>(), part.in_flight + part.waiting);
            let state = word(part.state);
            writeln!(
                table,
                "{}/{name}\t{kind}\t{state}\t{passed}\t{discarded}\t{dead}\t{held}\t{sending}{rate}",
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
        for (_, part) in pipeline.parts() {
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
