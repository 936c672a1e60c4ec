//! `filter` and `script`.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::StageOptions;
use crate::flow::{StageKind, Step};
use crate::message::Message;
use crate::message::json::Scanner;
use crate::script::{Compiler, Script, ScriptOptions, Stop};
use crate::yaml::Error;

/// Rhai, bare or with these options, that keeps a message on `true` and discards it, as `filtered`, on
/// `false`.
#[derive(Deserialize, JsonSchema)]
pub struct FilterOptions(ScriptOptions);

/// Rhai, bare or with these options, that changes a message.
#[derive(Deserialize, JsonSchema)]
pub struct ScriptStageOptions(ScriptOptions);

impl StageOptions for FilterOptions {
    fn compile(self, compiler: &Compiler<'_>) -> Result<StageKind, Error> {
        Ok(StageKind::Step(Arc::new(ScriptStep {
            script: compiler.script(self.0, None)?,
            filters: true,
        })))
    }
}

impl StageOptions for ScriptStageOptions {
    fn compile(self, compiler: &Compiler<'_>) -> Result<StageKind, Error> {
        Ok(StageKind::Step(Arc::new(ScriptStep {
            script: compiler.script(self.0, None)?,
            filters: false,
        })))
    }
}

struct ScriptStep {
    script: Script,
    filters: bool,
}

impl Step for ScriptStep {
    fn apply(&self, message: &mut Message, scanner: &mut Scanner) -> Result<(), Stop> {
        let (value, changes) = self.script.run(message, scanner)?;
        if self.filters && !self.script.truth(&value)? {
            return Err(Stop::Discard("filtered".into()));
        }
        changes.apply(message);
        Ok(())
    }

    fn is_costly(&self) -> bool {
        !self.script.is_lowered()
    }

    fn may_retry(&self) -> bool {
        self.script.may_retry()
    }
}
