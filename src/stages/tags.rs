//! `tags`.

use std::sync::Arc;

use regex::bytes::Regex;
use schemars::JsonSchema;
use serde::Deserialize;

use super::StageOptions;
use crate::flow::{StageKind, Step};
use crate::message::Message;
use crate::message::json::Scanner;
use crate::script::{Compiler, Stop};
use crate::yaml::{Error, Shorthand};

/// Keeps messages whose `tags` header, a list with commas, has one that matches: `"A || B"`, `"*"` for
/// every message, or `{ pattern: "A.*" }`. The rest are discarded as `filtered`.
#[derive(Deserialize, JsonSchema)]
pub struct TagsOptions(Shorthand<String, Pattern>);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Pattern {
    /// A regular expression for a whole tag.
    pattern: String,
}

impl StageOptions for TagsOptions {
    fn compile(self, _: &Compiler<'_>) -> Result<StageKind, Error> {
        let pattern = match self.0 {
            Shorthand::Long(Pattern { pattern }) => pattern,
            Shorthand::Short(expression) => {
                let tags: Vec<_> = expression.split("||").map(str::trim).collect();
                if tags.contains(&"*") {
                    return Ok(StageKind::Step(Arc::new(Tags(None))));
                } else if tags
                    .iter()
                    .any(|tag| tag.is_empty() || tag.contains([',', '|']) || tag.contains("&&"))
                {
                    return Err(Error::new(format!(
                        "`{expression}` is not a list of tags: write \"TagA || TagB\""
                    )));
                }
                tags.into_iter().map(regex::escape).collect::<Vec<_>>().join("|")
            }
        };
        let whole_tag = Regex::new(&pattern)
            .and_then(|_| Regex::new(&format!("^(?:{pattern})$")))
            .map_err(Error::new)?;
        Ok(StageKind::Step(Arc::new(Tags(Some(whole_tag)))))
    }
}

struct Tags(Option<Regex>);

impl Step for Tags {
    fn apply(&self, message: &mut Message, _: &mut Scanner) -> Result<(), Stop> {
        let mut tags = message
            .headers
            .get("tags")
            .into_iter()
            .flat_map(|list| list.split(|&byte| byte == b','));
        let is_kept =
            self.0.as_ref().is_none_or(|wanted| tags.any(|tag| wanted.is_match(tag.trim_ascii())));
        if is_kept { Ok(()) } else { Err(Stop::Discard("filtered".into())) }
    }
}
