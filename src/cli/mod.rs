//! Arguments and terminal output, a file per command. Data goes to stdout and logs to stderr.

mod check;
mod client;
mod logging;
mod options;
mod pause;
mod run;
mod status;
mod stored;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::yaml::Diagnostics;

const FAILURE: u8 = 1;
const BAD_USAGE: u8 = 2;
const MADE_DEAD_LETTERS: u8 = 3;

/// A message pipeline runtime with real priority, durable timers and dead-letter tools.
#[derive(Parser)]
#[command(name = "humpyard", version, after_help = EXIT_STATUS)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logging: logging::Options,
}

const EXIT_STATUS: &str = "Exit status: 0 fine; 1 a failure at run time; 2 bad usage or a bad pipeline; \
                           3 a run that ended by itself and made dead letters.";

#[derive(Subcommand)]
enum Command {
    /// Run pipelines, and reload them when their files change
    Run(run::Args),
    /// Report every error that can be known without connecting
    Check(check::Args),
    /// Show what a running process is doing, and what is holding it up
    Status(status::Args),
    /// Pause a pipeline or a part of one, until resumed
    Pause(pause::Args),
    /// Resume a pipeline or a part of one
    Resume(pause::Args),
    /// List, replay or purge the dead letters in the store
    #[command(subcommand)]
    Dead(stored::Dead),
    /// List, release, cancel or move held messages
    #[command(subcommand)]
    Held(stored::Held),
}

/// Why a command did not succeed. Each kind has its exit status.
enum Failure {
    Usage(String),
    Pipelines(Diagnostics),
    Runtime(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        error.into().downcast().map_or_else(Self::Runtime, Self::Pipelines)
    }
}

type Outcome = Result<ExitCode, Failure>;

/// Runs the command line.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    cli.logging.install();
    let outcome = tokio::runtime::Runtime::new().map_err(Failure::from).and_then(|executor| {
        let outcome = executor.block_on(cli.command.execute());
        // A thread that is stuck on a dead disk or a blocked pipe must not keep the process alive.
        executor.shutdown_background();
        outcome
    });
    outcome.unwrap_or_else(|failure| {
        let (status, text) = match failure {
            Failure::Usage(problem) => (BAD_USAGE, format!("error: {problem}")),
            Failure::Pipelines(errors) => {
                (BAD_USAGE, errors.render(std::io::stderr().is_terminal()))
            }
            Failure::Runtime(error) if is_closed_pipe(&error) => return ExitCode::SUCCESS,
            Failure::Runtime(error) => (FAILURE, format!("error: {error:#}")),
        };
        cli.logging.report(&text);
        status.into()
    })
}

/// The reader of a listing, such as `head`, has had enough.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
}

impl Command {
    async fn execute(self) -> Outcome {
        match self {
            Self::Run(args) => args.execute().await,
            Self::Check(args) => args.execute(),
            Self::Status(args) => args.execute().await,
            Self::Pause(args) => args.execute(true).await,
            Self::Resume(args) => args.execute(false).await,
            Self::Dead(command) => command.execute().await,
            Self::Held(command) => command.execute().await,
        }
    }
}
