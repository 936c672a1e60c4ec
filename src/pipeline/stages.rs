//! Compiles a list of stages, and names them.

use std::collections::HashMap;

use super::StageSpec;
use super::compile::{Name, Session};
use crate::message::Station;
use crate::stages::STAGES;
use crate::store::Role;
use crate::yaml::{Error, Node};

impl Session<'_> {
    /// The `stages` of `owner`, which is a pipeline or a sink with the path `parent`.
    pub fn stages(&mut self, owner: &Node, parent: &str) -> Vec<StageSpec> {
        let items = owner
            .get("stages")
            .and_then(|list| self.note(list.span, list.items()))
            .unwrap_or_default();
        let kinds: Vec<_> = STAGES.iter().map(|stage| stage.name).collect();
        let mut compiled = Vec::new();
        for node in items {
            let Some((index, options)) =
                self.kind("stage", node, node.span, &kinds, &["name", "retry"])
            else {
                continue;
            };
            let name =
                self.optional(node, "name").map_or(kinds[index].to_owned(), |Name(name)| name);
            let retry = self.optional(node, "retry").unwrap_or_default();
            let kind = (STAGES[index].compile)(&options.value, &self.compiler);
            if let Some(kind) = self.note(options.key.span, kind) {
                let station = Station::new(Role::Stage, parent, &name);
                compiled.push((
                    StageSpec { station, kind_name: kinds[index], kind, retry },
                    options.key.span,
                ));
            }
        }

        // A stage that keeps state has its name to itself. Others with that name are numbered.
        let mut uses = HashMap::new();
        for (stage, span) in compiled.iter().filter(|(stage, _)| stage.kind.keeps_state()) {
            if uses.insert(stage.station.path.clone(), 1).is_some() {
                let message =
                    format!("two stages that keep state are both named `{}`", stage.station.step());
                self.errors.push(Error::at(*span, message).help("give one a `name:`"));
            }
        }
        for (stage, _) in compiled.iter_mut().filter(|(stage, _)| !stage.kind.keeps_state()) {
            let count =
                uses.entry(stage.station.path.clone()).and_modify(|count| *count += 1).or_insert(1);
            if *count > 1 {
                stage.station.path = format!("{}#{count}", stage.station.path).into();
            }
        }
        compiled.into_iter().map(|(stage, _)| stage).collect()
    }
}
