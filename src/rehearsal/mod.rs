//! `humpyard test`: the real engine, with stand-ins for all that is outside, on a clock that moves only
//! when a test says so.
//!
//! | File | Job |
//! |---|---|
//! | `file` | What a test file can say |
//! | `cast` | Puts the stand-ins into a plan, and finds them by name |
//! | `source`, `sink` | The stand-ins |
//! | `steps` | Carries out each step |
//! | `compare` | What was expected against what happened |

mod cast;
mod compare;
mod file;
mod sink;
mod source;
mod steps;

use std::sync::Arc;

use crate::clock::{Clock, Stopwatch, Time};
use crate::pipeline::{Files, Plan};
use crate::yaml::{Diagnostic, Diagnostics, SourceFile};
use file::Test;
pub use file::TestFile;

/// A Monday, at noon UTC: 2030-01-07.
const DEFAULT_START: Time = Time(1_894_017_600_000_000);

pub struct Suite {
    file: Arc<SourceFile>,
    content: TestFile,
    pipelines: Files,
}

pub enum Trouble {
    /// The test did not get what it expected.
    Failed(Diagnostic),
    /// A step of the test has a mistake.
    Mistaken(Diagnostic),
    /// A pipeline has one.
    Invalid(Diagnostics),
}

impl Suite {
    pub fn load(file: Arc<SourceFile>, pipelines: Files) -> Result<Self, Diagnostics> {
        Ok(Self { content: TestFile::read(&file)?, file, pipelines })
    }

    /// Runs each test as it is asked for, on a runtime of its own, so this is not for async code.
    pub fn run(&self, named: &str) -> impl Iterator<Item = (&str, Result<(), Trouble>)> {
        self.content
            .tests
            .iter()
            .filter(move |test| test.name.contains(named))
            .map(|test| (test.name.as_str(), self.run_one(test)))
    }

    fn run_one(&self, test: &Test) -> Result<(), Trouble> {
        let stopwatch = Stopwatch::stopped_at(
            test.start.or(self.content.start).map_or(DEFAULT_START, |start| start.0),
        );
        let settings = self.content.env.clone().into_iter().chain(test.env.clone()).collect();
        let plan = Plan::compile(&self.pipelines, &settings, Clock::Stopwatch(stopwatch))
            .map_err(Trouble::Invalid)?;
        let executor =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        let executor = executor.map_err(|error| {
            Trouble::Invalid(Diagnostic::unreadable(&self.file.path, error).into())
        })?;
        let outcome = executor.block_on(steps::perform(test, plan, stopwatch, &self.file));
        executor.shutdown_background();
        outcome
    }
}
