//! Fan-out: each message goes to every sink whose `when` holds.

use std::sync::Arc;

use async_trait::async_trait;

use super::{Batch, Demand, Next, Node, Outlet};
use crate::message::Envelope;
use crate::message::json::Scanner;
use crate::script::{Fault, Script, Stop};

#[derive(Clone)]
pub enum Condition {
    Always,
    When(Arc<Script>),
    Otherwise,
}

#[derive(Clone)]
pub struct Branch {
    pub condition: Condition,
    /// Takes the messages on which the condition fails with an error.
    pub outlet: Outlet,
    pub next: Next,
}

pub struct Router {
    pub branches: Vec<Branch>,
    /// Takes the messages that no branch takes.
    pub outlet: Outlet,
}

#[async_trait]
impl Node for Router {
    /// The least of the branches, since any message might go to any of them.
    async fn room(&self, demand: Demand) -> usize {
        let mut least = usize::MAX;
        for branch in &self.branches {
            least = least.min(branch.next.room(demand).await);
        }
        least
    }

    fn push(&self, batch: Batch) {
        if let [Branch { condition: Condition::Always | Condition::Otherwise, next, .. }] =
            &self.branches[..]
        {
            return next.push(batch);
        }
        let mut shares: Vec<Batch> = self.branches.iter().map(|_| Batch::new()).collect();
        let (mut scanner, mut takers) = (Scanner::default(), Vec::new());
        for mut envelope in batch {
            self.choose(&envelope, &mut scanner, &mut takers);
            let Some(last) = takers.pop() else {
                self.outlet.bury(envelope, &Fault::new("unrouted", "no sink's `when` holds"));
                continue;
            };
            let mut hand = |(index, stop): (usize, Option<Stop>), envelope| match stop {
                None => shares[index].push(envelope),
                Some(stop) => self.branches[index].outlet.stop(envelope, stop),
            };
            takers.drain(..).for_each(|taker| hand(taker, envelope.fork()));
            hand(last, envelope);
        }
        let shares = self.branches.iter().zip(shares).filter(|(_, share)| !share.is_empty());
        shares.for_each(|(branch, share)| branch.next.push(share));
    }
}

impl Router {
    /// A branch whose condition fails takes the message too, as its own dead letter.
    fn choose(
        &self,
        envelope: &Envelope,
        scanner: &mut Scanner,
        takers: &mut Vec<(usize, Option<Stop>)>,
    ) {
        let branches = || self.branches.iter().map(|branch| &branch.condition).enumerate();
        takers.extend(branches().filter_map(|(index, condition)| match condition {
            Condition::Always => Some((index, None)),
            Condition::When(script) => match script.holds(&envelope.message, scanner) {
                Ok(holds) => holds.then_some((index, None)),
                Err(stop) => Some((index, Some(stop))),
            },
            Condition::Otherwise => None,
        }));
        if takers.is_empty() {
            let fallbacks =
                branches().filter(|(_, condition)| matches!(condition, Condition::Otherwise));
            takers.extend(fallbacks.map(|(index, _)| (index, None)));
        }
    }
}
