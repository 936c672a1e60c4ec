//! What is paused. An operator's word overrides the files', and lasts through reloads and restarts.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::Runtime;
use crate::flow::Context;
use crate::pipeline::Plan;
use crate::store::{self, Op, Store};
use crate::yaml;

const PREFIX: &str = "pause/";

/// By target: `true` is paused, `false` is resumed in spite of `paused: true`.
#[derive(Clone, PartialEq)]
pub struct Pauses(BTreeMap<String, bool>);

#[derive(Debug, thiserror::Error)]
pub enum PauseError {
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Store(#[from] store::Error),
}

impl Pauses {
    pub async fn load(store: &Store) -> Result<Self, store::Error> {
        let stored = store.values(PREFIX.into()).await?;
        Ok(Self(
            stored
                .iter()
                .map(|(target, value)| (String::from_utf8_lossy(target).into(), value[..] == [1]))
                .collect(),
        ))
    }

    pub fn publish(&self, plan: &Plan, context: &Context) {
        let by_operator =
            self.0.iter().filter(|(_, paused)| **paused).map(|(target, _)| target.as_str());
        let by_file = paused_in_files(plan).filter(|path| !self.0.contains_key(*path));
        let paused = by_operator.chain(by_file).map(str::to_owned).collect();
        context.signals.send_if_modified(|signals| {
            std::mem::replace(&mut signals.paused, paused) != signals.paused
        });
    }

    /// Resuming a target resumes all within it.
    fn set(&mut self, plan: &Plan, target: &str, paused: bool) -> Result<Vec<Op>, PauseError> {
        let known = plan.targets();
        if !known.contains(&target) && (paused || !self.0.contains_key(target)) {
            return Err(PauseError::Refused(
                yaml::Error::unknown("target", target, &known).in_one_line(),
            ));
        }
        let is_step = |stage: &crate::pipeline::StageSpec| {
            *stage.station.path == *target && !stage.kind.keeps_state()
        };
        let named = known.iter().filter(|path| **path == target).count();
        if paused
            && named == 1
            && plan.pipelines.iter().any(|pipeline| pipeline.all_stages().any(is_step))
        {
            return Err(PauseError::Refused(format!(
                "`{target}` holds nothing, so it cannot be paused; pause a source or a sink"
            )));
        }
        let outer = self
            .0
            .iter()
            .find(|&(outer, &paused)| paused && outer != target && is_within(target, outer));
        if let Some((outer, _)) = outer.filter(|_| !paused) {
            return Err(PauseError::Refused(format!("all of `{outer}` is paused; resume that")));
        }
        let key = |target: &str| Bytes::from(format!("{PREFIX}{target}"));
        let lifted: Vec<_> = self
            .0
            .extract_if(.., |other, _| !paused && is_within(other, target))
            .map(|(other, _)| other)
            .collect();
        let overridden = paused_in_files(plan).filter(|path| is_within(path, target));
        let set: Vec<_> = if paused { vec![target] } else { overridden.collect() };
        self.0.extend(set.iter().map(|&target| (target.to_owned(), paused)));
        let deletes = lifted.iter().map(|target| Op::Delete(key(target)));
        Ok(deletes
            .chain(set.iter().map(|target| Op::Set(key(target), vec![u8::from(paused)].into())))
            .collect())
    }
}

fn paused_in_files(plan: &Plan) -> impl Iterator<Item = &str> {
    plan.sources().filter(|source| source.paused).map(|source| &*source.station.path)
}

/// Whether `path` is `outer` or a part of it.
pub fn is_within(path: &str, outer: &str) -> bool {
    path.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

impl Runtime {
    /// Takes effect at once, and returns when it is durable.
    pub async fn set_paused(&self, target: &str, paused: bool) -> Result<(), PauseError> {
        let ops = {
            let state = &mut *self.state.lock();
            let ops = state.pauses.set(&state.plan, target, paused)?;
            state.pauses.publish(&state.plan, &self.context);
            ops
        };
        tracing::info!(name = target, "{}", if paused { "paused" } else { "resumed" });
        Ok(self.context.store.committed(ops).await?)
    }
}
