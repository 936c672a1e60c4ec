//! `split`.

use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;

use super::StageOptions;
use crate::flow::{Batch, Demand, Next, Node, Outlet, Site, Stage, StageKind};
use crate::message::json::{self, Scanner};
use crate::message::{Envelope, Format, Message};
use crate::script::{Compiler, Script, ScriptOptions, Stop};
use crate::yaml::Error;

/// All of one message's children are in memory at once. `decode` streams.
const MAX_ELEMENTS: usize = 500_000;

/// Rhai giving an array. Each element becomes a message, with its position as `meta.index`. An empty
/// array discards the message as `empty`.
#[derive(Deserialize, JsonSchema)]
pub struct SplitOptions(ScriptOptions);

impl StageOptions for SplitOptions {
    fn compile(self, compiler: &Compiler<'_>) -> Result<StageKind, Error> {
        Ok(StageKind::Node(Arc::new(Split(compiler.script(self.0, None)?))))
    }
}

struct Split(Script);

impl Stage for Split {
    fn wire(self: Arc<Self>, Site { outlet, next, .. }: Site<'_>) -> Next {
        Arc::new(SplitNode { stage: self, outlet, next })
    }

    fn keeps_state(&self) -> bool {
        false
    }
}

impl Split {
    fn elements(
        &self,
        message: &Message,
        scanner: &mut Scanner,
    ) -> Result<Vec<bytes::Bytes>, Stop> {
        let array = self.0.json(message, scanner)?;
        let elements =
            json::elements(&array).map_err(|_| self.0.fail("expected an array to split"))?;
        if elements.len() > MAX_ELEMENTS {
            return Err(self.0.fail(format!(
                "the array has over {MAX_ELEMENTS} elements; `decode` has no such limit"
            )));
        } else if elements.is_empty() {
            return Err(Stop::Discard("empty".into()));
        }
        Ok(elements.into_iter().map(|element| array.slice_ref(element)).collect())
    }
}

struct SplitNode {
    stage: Arc<Split>,
    outlet: Outlet,
    next: Next,
}

#[async_trait]
impl Node for SplitNode {
    async fn room(&self, demand: Demand) -> usize {
        self.next.room(demand).await
    }

    fn push(&self, batch: Batch) {
        let mut children = Batch::new();
        for (elements, Envelope { message, mut ack }) in
            self.outlet.sift(batch, |message, scanner| self.stage.elements(message, scanner))
        {
            let (origin, count) =
                (Arc::new(message.meta.offspring("index", Format::Json)), elements.len() as u64);
            children.extend((0..).zip(elements).map(|(index, element)| {
                let mut message = message.child(element, &origin, index);
                message.meta.narrow_share(index, count);
                Envelope { message, ack: ack.fork() }
            }));
            ack.safe();
        }
        self.outlet.passed(&children);
        if !children.is_empty() {
            self.next.push(children);
        }
    }
}
