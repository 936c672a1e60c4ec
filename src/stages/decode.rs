//! `decode`.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::StageOptions;
use crate::flow::{Next, Site, Stage, StageKind, Unpacker};
use crate::formats::{Format, Reading};
use crate::script::Compiler;
use crate::yaml::{Error, Shorthand};

/// Makes a message of each record in the payload, or in the file just downloaded, streamed. It takes a
/// format, or these options.
#[derive(Deserialize, JsonSchema)]
pub struct DecodeOptions(Shorthand<Format, Reading>);

impl StageOptions for DecodeOptions {
    fn compile(self, _: &Compiler<'_>) -> Result<StageKind, Error> {
        Ok(StageKind::Node(Arc::new(Decode(match self.0 {
            Shorthand::Short(format) => Reading { format, ..Reading::default() },
            Shorthand::Long(reading) => reading,
        }))))
    }
}

struct Decode(Reading);

impl Stage for Decode {
    fn wire(self: Arc<Self>, Site { outlet, next, residents }: Site<'_>) -> Next {
        Unpacker::wire(&self.0, outlet, next, residents)
    }
}
