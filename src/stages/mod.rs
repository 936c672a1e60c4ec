//! The stages, a file each. To add one, write its file and name it in [`STAGES`].

mod delay;
mod priority;
mod script;

use serde::de::DeserializeOwned;

use crate::flow::StageKind;
use crate::script::Compiler;
use crate::yaml::{Error, Node};

pub const STAGES: &[StageEntry] = &[
    entry::<script::FilterOptions>("filter"),
    entry::<script::ScriptStageOptions>("script"),
    entry::<priority::PriorityOptions>("priority"),
    entry::<delay::DelayOptions>("delay"),
];

pub struct StageEntry {
    pub name: &'static str,
    pub compile: fn(&Node, &Compiler<'_>) -> Result<StageKind, Error>,
}

trait StageOptions: DeserializeOwned {
    /// Checks all that can be checked without I/O.
    fn compile(self, compiler: &Compiler<'_>) -> Result<StageKind, Error>;
}

const fn entry<T: StageOptions>(name: &'static str) -> StageEntry {
    StageEntry { name, compile: |node, compiler| compiler.options::<T>(node)?.compile(compiler) }
}
