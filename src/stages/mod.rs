//! The stages, a file each. To add one, write its file and name it in [`STAGES`].

mod call;
mod decode;
mod dedupe;
mod delay;
mod download;
mod lookup;
mod priority;
mod quota;
mod script;
mod split;
mod tags;
mod throttle;
mod wait;

use schemars::{JsonSchema, SchemaGenerator};
use serde::de::DeserializeOwned;

use crate::flow::StageKind;
use crate::script::Compiler;
use crate::yaml::Describe;
use crate::yaml::{Error, Node};

pub const STAGES: &[StageEntry] = &[
    entry::<script::FilterOptions>("filter"),
    entry::<script::ScriptStageOptions>("script"),
    entry::<tags::TagsOptions>("tags"),
    entry::<priority::PriorityOptions>("priority"),
    entry::<delay::DelayOptions>("delay"),
    entry::<wait::WaitOptions>("wait"),
    entry::<dedupe::DedupeOptions>("dedupe"),
    entry::<throttle::ThrottleOptions>("throttle"),
    entry::<quota::QuotaOptions>("quota"),
    StageEntry { makes_requests: true, ..entry::<lookup::LookupOptions>("lookup") },
    StageEntry { makes_requests: true, ..entry::<call::CallOptions>("call") },
    StageEntry { makes_requests: true, ..entry::<download::DownloadOptions>("download") },
    entry::<decode::DecodeOptions>("decode"),
    entry::<split::SplitOptions>("split"),
];

pub struct StageEntry {
    pub name: &'static str,
    /// It takes a sink's delivery options, among its own or beside them.
    pub makes_requests: bool,
    pub compile: fn(&Node, &Compiler<'_>) -> Result<StageKind, Error>,
    pub describe: Describe,
}

/// The doc comments of the options are what editors and `docs/stages.md` show.
trait StageOptions: DeserializeOwned + JsonSchema {
    /// Checks all that can be checked without connecting.
    fn compile(self, compiler: &Compiler<'_>) -> Result<StageKind, Error>;
}

const fn entry<T: StageOptions>(name: &'static str) -> StageEntry {
    StageEntry {
        name,
        makes_requests: false,
        describe: SchemaGenerator::subschema_for::<T>,
        compile: |node, compiler| compiler.options::<T>(node)?.compile(compiler),
    }
}
