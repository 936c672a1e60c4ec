//! Logs, as text or JSON, on stderr.

use std::io::{IsTerminal, Write};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(clap::Args)]
#[command(next_help_heading = "Logging")]
pub struct Options {
    /// How logs are written
    #[arg(long, global = true, env = "HUMPYARD_LOG_FORMAT", default_value = "text")]
    log_format: Format,
    /// off, error, warn, info or debug
    #[arg(
        long,
        global = true,
        env = "HUMPYARD_LOG_LEVEL",
        default_value = "info",
        value_name = "LEVEL"
    )]
    log_level: LevelFilter,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Options {
    /// With `scripts_only`, the engine keeps quiet unless `debug` is asked for: tests make it fail on purpose.
    pub fn install(&self, scripts_only: bool) {
        let engine = if scripts_only && self.log_level < LevelFilter::DEBUG {
            LevelFilter::OFF
        } else {
            self.log_level
        };
        // Libraries' own logs stay off: they repeat what is reported here, and may show credentials.
        let own =
            Targets::new().with_target("humpyard", engine).with_target("script", self.log_level);
        let layer = tracing_subscriber::fmt::layer()
            .with_writer(|| super::progress::AboveTheBar)
            .with_target(false)
            .log_internal_errors(false);
        let layer = match self.log_format {
            Format::Text => layer.with_ansi(std::io::stderr().is_terminal()).boxed(),
            Format::Json => layer.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(layer).with(own).init();
    }

    pub fn is_for_a_person(&self) -> bool {
        self.log_format == Format::Text && std::io::stderr().is_terminal()
    }

    /// The error that ends the process.
    pub fn report(&self, text: &str) {
        match self.log_format {
            Format::Text => _ = writeln!(std::io::stderr(), "{text}"),
            Format::Json => tracing::error!("{text}"),
        }
    }
}
