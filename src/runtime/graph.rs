//! Wires a plan into nodes, from the sinks back to the sources, so that each node's successor is
//! live before anything can be sent to it.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;

use crate::connectors::Input;
use crate::flow::{
    Batch, Branch, Context, Demand, Feed, Inbox, Next, Node, Outlet, Release, Residents, Router,
    Site, StageKind, StepSlot, Steps, Target, Unpacker,
};
use crate::message::Station;
use crate::pipeline::{Destination, Pipeline, Plan, SinkSpec, SourceSpec, StageSpec};
use crate::store::{Kind, QueueId, Role};

/// The step of a dead letter that no sink took.
const ROUTER: &str = "sinks";

/// Returns where each source's messages go, by the source's path.
pub fn wire(
    plan: &Plan,
    context: &Arc<Context>,
    residents: &mut Residents,
) -> BTreeMap<Arc<str>, Feed> {
    let (entrances, links, feeds) = Default::default();
    let mut graph = Graph { context, residents, dead_letter: None, entrances, links, feeds };
    plan.pipelines.iter().for_each(|pipeline| graph.pipeline(pipeline));
    graph.serve_waiting_queues();
    graph.feeds
}

struct Graph<'a> {
    context: &'a Arc<Context>,
    residents: &'a mut Residents,
    /// Of the pipeline being wired.
    dead_letter: Option<Next>,
    entrances: BTreeMap<Station, Entrance>,
    /// By the name of the receiving pipeline.
    links: BTreeMap<String, Next>,
    feeds: BTreeMap<Arc<str>, Feed>,
}

/// The way in for messages that resume at a station.
struct Entrance {
    node: Next,
    outlet: Outlet,
    is_timer: bool,
}

impl Graph<'_> {
    fn pipeline(&mut self, pipeline: &Pipeline) {
        self.dead_letter = None;
        self.dead_letter = pipeline.dead_letter.as_ref().map(|sink| self.sink(sink));
        let branches = pipeline.sinks.iter().map(|sink| self.branch(sink)).collect();
        let outlet = self.outlet(Station::new(Role::Router, &pipeline.name, ROUTER));
        let router = self.entrance(Arc::new(Router { branches, outlet: outlet.clone() }), outlet);
        let first = self.stages(&pipeline.stages, router);
        pipeline.sources.iter().for_each(|source| self.source(source, Arc::clone(&first)));
    }

    fn outlet(&self, station: Station) -> Outlet {
        Outlet::new(self.context, station, self.dead_letter.clone())
    }

    fn entrance(&mut self, node: Next, outlet: Outlet) -> Next {
        self.entrances.insert(
            outlet.station.clone(),
            Entrance { node: Arc::clone(&node), outlet, is_timer: false },
        );
        node
    }

    fn source(&mut self, spec: &SourceSpec, first: Next) {
        let outlet = self.outlet(spec.station.clone());
        let mut next = self.entrance(first, outlet.clone());
        let Input::Source(plan) = &spec.input else {
            self.links.insert(spec.station.pipeline().to_owned(), Arc::new(Link { outlet, next }));
            return;
        };
        // Messages that are tables are stored whole, and their rows read from there.
        let is_unpacked =
            plan.takes_jobs() || (spec.reading.format.is_table() && !plan.reads_streams());
        if is_unpacked {
            next = Unpacker::wire(&spec.reading, outlet.clone(), next, self.residents);
        } else if plan.needs_inbox() {
            next = Inbox::wire(&spec.station.path, next, self.context, self.residents);
        }
        let encoding = spec.reading.encoding.filter(|_| !plan.reads_streams() && !is_unpacked);
        self.feeds.insert(
            Arc::clone(&spec.station.path),
            Feed { next, outlet, max_size: spec.reading.max_size.0, encoding },
        );
    }

    fn branch(&mut self, sink: &SinkSpec) -> Branch {
        let outlet = self.outlet(Station::new(Role::Condition, &sink.station.path, "when"));
        let branch = Branch {
            condition: sink.condition.clone(),
            outlet: outlet.clone(),
            next: self.sink(sink),
        };
        self.entrance(
            Arc::new(Router { branches: vec![branch.clone()], outlet: outlet.clone() }),
            outlet,
        );
        branch
    }

    fn sink(&mut self, spec: &SinkSpec) -> Next {
        let outlet = self.outlet(spec.station.clone());
        let node: Next = match &spec.destination {
            Destination::Sink { sink, policy, fingerprint } => self.residents.delivery(Target {
                sink: Arc::clone(sink),
                policy: Arc::clone(policy),
                outlet: outlet.clone(),
                onward: None,
                fingerprint: *fingerprint,
            }),
            Destination::Terminal(terminal) => {
                Arc::clone(terminal).wire(outlet.clone(), self.residents)
            }
            // The plan's order has put it there.
            Destination::Pipeline(to) => {
                Arc::new(Link { outlet: outlet.clone(), next: Arc::clone(&self.links[to]) })
            }
        };
        let node = self.entrance(node, outlet);
        self.stages(&spec.stages, node)
    }

    fn stages(&mut self, specs: &[StageSpec], mut next: Next) -> Next {
        // The steps wired so far that are neighbours, and the node after them.
        let (mut slots, mut after_steps) = (Vec::new(), Arc::clone(&next));
        for spec in specs.iter().rev() {
            let outlet = self.outlet(spec.station.clone());
            let mut is_timer = false;
            match &spec.kind {
                StageKind::Step(step) => {
                    let waiting_room = || {
                        self.residents
                            .hold(QueueId::new(Kind::Before(Role::Stage), &spec.station.path))
                    };
                    let retry =
                        step.may_retry().then(waiting_room).map(|hold| (spec.retry.clone(), hold));
                    slots.insert(
                        0,
                        StepSlot { step: Arc::clone(step), outlet: outlet.clone(), retry },
                    );
                    next = Arc::new(Steps { slots: slots.clone(), next: Arc::clone(&after_steps) });
                }
                StageKind::Request(sink) => {
                    if let Some((policy, fingerprint)) = spec.delivery.clone() {
                        let target = Target {
                            sink: Arc::clone(sink),
                            policy,
                            outlet: outlet.clone(),
                            onward: Some(Arc::clone(&next)),
                            fingerprint,
                        };
                        next = Arc::new(Requesting {
                            delivery: self.residents.delivery(target),
                            onward: next,
                        });
                    }
                    (slots, after_steps) = (Vec::new(), Arc::clone(&next));
                }
                StageKind::Node(stage) => {
                    is_timer = stage.is_timer();
                    let site = Site { outlet: outlet.clone(), next, residents: self.residents };
                    next = Arc::clone(stage).wire(site);
                    (slots, after_steps) = (Vec::new(), Arc::clone(&next));
                }
            }
            self.entrances.insert(
                spec.station.clone(),
                Entrance { node: Arc::clone(&next), outlet, is_timer },
            );
        }
        next
    }

    /// Sends on what waits to enter a station: an inbox, a retry, a replay or a move.
    fn serve_waiting_queues(&mut self) {
        let stored: Vec<_> = self.context.store.summary().queues.keys().cloned().collect();
        for queue in [stored, self.residents.hold_queues()].concat() {
            let roles = match &queue.kind {
                Kind::Before(role) => std::slice::from_ref(role),
                Kind::Moved => &[Role::Stage, Role::Sink, Role::Source],
                _ => continue,
            };
            let entrance = roles.iter().find_map(|&role| {
                self.entrances.get(&Station { role, path: Arc::clone(&queue.owner) })
            });
            let Some(Entrance { node, outlet, is_timer }) = entrance else { continue };
            let hands_on_due = *is_timer && queue.kind == Kind::Moved;
            let release = Release {
                timed: !hands_on_due,
                hands_on_due,
                ..Release::when_due(Arc::clone(node), outlet.clone())
            };
            self.residents.hold(queue).direct(Some(release));
        }
    }
}

/// A stage that makes a request for each message, and so needs room on both sides.
struct Requesting {
    delivery: Next,
    onward: Next,
}

#[async_trait]
impl Node for Requesting {
    async fn room(&self, demand: Demand) -> usize {
        self.delivery.room(demand).await.min(self.onward.room(demand).await)
    }

    fn push(&self, batch: Batch) {
        self.delivery.push(batch);
    }
}

/// Either end of a link between pipelines.
struct Link {
    outlet: Outlet,
    next: Next,
}

#[async_trait]
impl Node for Link {
    async fn room(&self, demand: Demand) -> usize {
        self.outlet.context.unpaused(&self.outlet.station.path, demand).await;
        self.next.room(demand).await
    }

    fn push(&self, mut batch: Batch) {
        self.outlet.passed(&batch);
        // A dead letter starts a new life there. Its headers still say what happened.
        batch.iter_mut().for_each(|envelope| {
            (envelope.message.meta.death, envelope.message.meta.attempts) = (None, 0);
        });
        self.next.push(batch);
    }
}
