//! `check`.

use std::io::Write;
use std::process::ExitCode;

use super::Outcome;
use super::options::Paths;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  humpyard check pipelines/")]
pub struct Args {
    #[command(flatten)]
    paths: Paths,
}

impl Args {
    pub fn execute(self) -> Outcome {
        let plan = self.paths.compile()?;
        for pipeline in &plan.pipelines {
            writeln!(std::io::stdout(), "ok  {}", pipeline.file.path.display())?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
