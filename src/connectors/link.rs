//! `pipeline`: a direct call from one pipeline into another. The runtime does the wiring.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Input, Output, SinkOptions, SinkUse, SourceOptions};
use crate::formats::Reading;
use crate::script::Compiler;
use crate::yaml::Error;

/// Receives what other pipelines send to this one.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LinkSourceOptions {}

/// Calls straight into another pipeline of this process. The source is acknowledged once the message is
/// safe there. A cycle is a load error.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LinkSinkOptions {
    /// The other pipeline's name.
    to: String,
}

impl SourceOptions for LinkSourceOptions {
    fn compile(self, _: &Compiler<'_>, _: &Reading) -> Result<Input, Error> {
        Ok(Input::Link)
    }
}

impl SinkOptions for LinkSinkOptions {
    fn compile(self, _: &Compiler<'_>, _: SinkUse) -> Result<Output, Error> {
        if self.to.contains("{{") {
            return Err(Error::new("`to` must be a fixed name, so that cycles can be ruled out")
                .help("give each pipeline a sink of its own, with a `when`"));
        }
        Ok(Output::Link(self.to))
    }
}
