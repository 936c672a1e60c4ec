//! `schema`.

use std::io::Write;
use std::process::ExitCode;

use super::Outcome;
use crate::pipeline::schema;
use crate::rehearsal::TestFile;

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  humpyard schema > pipeline.schema.json\n\nThen begin each pipeline with\n  \
                        # yaml-language-server: $schema=../pipeline.schema.json"
)]
pub struct Args {
    /// The schema of `*.test.yaml` files instead
    #[arg(long)]
    tests: bool,
}

impl Args {
    pub fn execute(self) -> Outcome {
        let schema = if self.tests { schema::of_file::<TestFile>() } else { schema::of_pipeline() };
        writeln!(std::io::stdout(), "{:#}", schema.as_value())?;
        Ok(ExitCode::SUCCESS)
    }
}
