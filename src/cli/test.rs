//! `test`.

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Instant;

use super::options::Paths;
use super::{FAILURE, Failure, Outcome};
use crate::rehearsal::{Suite, Trouble};
use crate::yaml::Diagnostics;

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  humpyard test pipelines/\n  humpyard test pipelines/orders.test.yaml --only unpaid"
)]
pub struct Args {
    #[command(flatten)]
    paths: Paths,
    /// Only the tests with this text in their names
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    only: String,
}

impl Args {
    pub fn execute(self) -> Outcome {
        let (roots, began, mut out) = (self.paths.roots()?, Instant::now(), io::stdout());
        let (mut passed, mut failures, mut mistakes) =
            (0, Diagnostics::default(), Diagnostics::default());
        for file in roots.tests()? {
            let path = file.path.clone();
            let suite = roots.beside(&path).and_then(|pipelines| Suite::load(file, pipelines));
            let Ok(suite) = suite.map_err(|errors| mistakes.0.extend(errors.0)) else { continue };
            writeln!(out, "{}", path.display())?;
            for (name, outcome) in suite.run(&self.only) {
                writeln!(out, "  {}  {name}", if outcome.is_ok() { "ok    " } else { "FAILED" })?;
                match outcome {
                    Ok(()) => passed += 1,
                    Err(Trouble::Failed(failure)) => failures.0.push(failure),
                    Err(Trouble::Mistaken(mistake)) => mistakes.0.push(mistake),
                    Err(Trouble::Invalid(errors)) => {
                        // The other tests of the file would most likely only repeat these.
                        mistakes.0.extend(errors.0);
                        break;
                    }
                }
            }
        }
        if !failures.0.is_empty() {
            writeln!(out, "\n{}", failures.render(out.is_terminal()))?;
        }
        mistakes.or(())?;
        if passed + failures.0.len() == 0 {
            return Err(Failure::Usage(
                "there is no such test; tests are in NAME.test.yaml, beside NAME.yaml".into(),
            ));
        }
        writeln!(
            out,
            "\n{passed} passed, {} failed, in {:.0?}",
            failures.0.len(),
            began.elapsed()
        )?;
        Ok(if failures.0.is_empty() { ExitCode::SUCCESS } else { FAILURE.into() })
    }
}
