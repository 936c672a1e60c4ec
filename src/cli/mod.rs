//! Arguments and terminal output, a file per command. Data goes to stdout and logs to stderr.

mod check;
mod client;
mod graph;
mod init;
mod logging;
mod options;
mod otlp;
mod pause;
mod progress;
mod run;
mod schema;
mod status;
mod stored;
mod tap;
mod test;

use std::io::IsTerminal;
use std::io::Write;
use std::process::ExitCode;

use clap::CommandFactory;
use clap::{Parser, Subcommand};

use crate::yaml::Diagnostics;

const FAILURE: u8 = 1;
const BAD_USAGE: u8 = 2;
const MADE_DEAD_LETTERS: u8 = 3;

/// A message pipeline runtime with real priority, durable timers and dead-letter tools.
#[derive(Parser)]
#[command(name = "humpyard", version, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logging: logging::Options,
}

const AFTER_HELP: &str = "Examples:\n  humpyard init\n  humpyard test\n  humpyard run pipelines/\n\n\
Exit status: 0 fine; 1 a failure at run time or a failed test; 2 bad usage or a bad pipeline; \
                           3 a run that ended by itself and made dead letters.";

#[derive(Subcommand)]
enum Command {
    /// Run pipelines, and reload them when their files change
    Run(run::Args),
    /// Report every error that can be known without connecting
    Check(check::Args),
    /// Run the pipelines' tests, with stand-ins and on a virtual clock
    Test(test::Args),
    /// Make a starter `pipelines/` and `plugins/` here, with a test
    #[command(after_help = "Example:\n  humpyard init && humpyard test && humpyard run")]
    Init,
    /// Print the JSON Schema with which editors complete and check pipeline files
    Schema(schema::Args),
    /// Draw pipelines as a Mermaid flowchart
    Graph(graph::Args),
    /// Show what a running process is doing, and what is holding it up
    Status(status::Args),
    /// Stream a sample of the messages at a source, a stage or a sink
    Tap(tap::Args),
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
    /// Print a script that completes commands in a shell
    #[command(after_help = "Example:\n  source <(humpyard completions bash)")]
    Completions {
        /// The shell to write it for
        shell: clap_complete::Shell,
    },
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
    cli.logging.install(matches!(cli.command, Command::Test(_)));
    let outcome = tokio::runtime::Runtime::new().map_err(Failure::from).and_then(|executor| {
        let outcome = executor.block_on(cli.command.execute(&cli.logging));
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
    async fn execute(self, logging: &logging::Options) -> Outcome {
        match self {
            Self::Run(args) => args.execute(logging.is_for_a_person()).await,
            Self::Check(args) => args.execute(),
            Self::Test(args) => tokio::task::spawn_blocking(|| args.execute()).await?,
            Self::Init => init::execute(),
            Self::Schema(args) => args.execute(),
            Self::Graph(args) => args.execute(),
            Self::Tap(args) => args.execute().await,
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "humpyard", &mut script);
                std::io::stdout().write_all(&script)?;
                Ok(ExitCode::SUCCESS)
            }
            Self::Status(args) => args.execute().await,
            Self::Pause(args) => args.execute(true).await,
            Self::Resume(args) => args.execute(false).await,
            Self::Dead(command) => command.execute().await,
            Self::Held(command) => command.execute().await,
        }
    }
}
