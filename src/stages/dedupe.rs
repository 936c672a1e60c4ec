//! `dedupe`.
//!
//! A key is *claimed* in memory while its first copy is on its way, and *marked* in the store only
//! once that copy is safe. So a crash or a dead letter in between leaves the key free for another
//! copy. A hold further on writes the mark in the commit that stores the message.
//!
//! Among nodes the claim is also a leased mark that has already expired: it stands while its node lives.

use std::collections::VecDeque;
use std::collections::hash_map::Entry::{Occupied, Vacant};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;

use super::StageOptions;
use crate::clock::Time;
use crate::flow::{
    Batch, Conveyor, Demand, Next, Node, Outlet, Phase, Resident, Site, Stage, StageKind,
};
use crate::message::{Ack, Envelope, Fate, Ledger, Settled, Ticket};
use crate::script::{self, Compiler, Script};
use crate::store::{self, Entry, Holder, Op, POLL, QueueId, Rank, Table};
use crate::units::Period;
use crate::yaml::{Error, Text};

/// Discards repeats of a key as `duplicate`. The first copy claims the key and later ones wait for its
/// outcome: a crash or a dead letter frees the key.
///
/// A hold further on marks the key in the commit that stores the message, so even a crash cannot put two
/// copies there. That does not reach past a fan-out or a `split`, where the key is marked once every copy
/// is safe.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DedupeOptions {
    /// Rhai giving what makes two messages the same.
    key: Text,
    /// How long after the first copy a key is remembered.
    within: Period,
}

impl StageOptions for DedupeOptions {
    fn compile(self, compiler: &Compiler<'_>) -> Result<StageKind, Error> {
        Ok(StageKind::Node(Arc::new(Dedupe {
            key: compiler.expression(&self.key)?,
            within: self.within.0,
        })))
    }
}

struct Dedupe {
    key: Script,
    within: Duration,
}

impl Stage for Dedupe {
    fn wire(self: Arc<Self>, mut site: Site<'_>) -> Next {
        let conveyor = Conveyor::at(&mut site);
        let setting = || (site.outlet.clone(), self.within);
        let claims = site.residents.get(&site.outlet.station.path, None, || {
            Claims::spawn(Arc::clone(&conveyor), setting())
        });
        *claims.setting.lock() = setting();
        Arc::new(DedupeNode { stage: self, claims, outlet: site.outlet })
    }
}

struct DedupeNode {
    stage: Arc<Dedupe>,
    claims: Arc<Claims>,
    outlet: Outlet,
}

#[async_trait]
impl Node for DedupeNode {
    async fn room(&self, demand: Demand) -> usize {
        self.claims.conveyor.room(demand).await
    }

    fn push(&self, batch: Batch) {
        self.claims.admit(self.outlet.sift(batch, |message, scanner| {
            self.stage.key.get(message, scanner, script::to_bytes)
        }));
    }
}

struct Claims {
    conveyor: Arc<Conveyor>,
    setting: Mutex<(Outlet, Duration)>,
    ledger: Arc<Ledger>,
    state: Mutex<State>,
}

impl Resident for Claims {}

#[derive(Default)]
struct State {
    /// The claimed keys, each with the later copies that wait for the outcome.
    claimed: HashMap<Bytes, VecDeque<Envelope>>,
    /// The first copies on their way, by the sequence number of their marks.
    firsts: HashMap<u64, First>,
}

struct First {
    upstream: Ack,
    mark: Entry,
    claim: Option<Rank>,
}

enum Standing {
    /// With the entry that now claims it, among nodes.
    Free(Option<Rank>),
    Marked(Entry),
    ClaimedElsewhere,
}

fn look_up(
    marks: &mut Table<'_>,
    key: &Bytes,
    now: Time,
    is_shared: bool,
) -> Result<Standing, store::Error> {
    Ok(match marks.find(key)? {
        Some(mark) if mark.rank.order > now.0 => Standing::Marked(mark),
        Some(claim) if marks.holder(claim.rank) == Holder::AnotherNode => {
            Standing::ClaimedElsewhere
        }
        _ if is_shared => {
            let claim =
                Entry { rank: marks.rank(0), value: Bytes::new(), unique: Some(key.clone()) };
            marks.put_leased(&claim)?;
            Standing::Free(Some(claim.rank))
        }
        _ => Standing::Free(None),
    })
}

impl Claims {
    fn spawn(conveyor: Arc<Conveyor>, setting: (Outlet, Duration)) -> Arc<Self> {
        let context = Arc::clone(&setting.0.context);
        let claims = Arc::new(Self {
            conveyor,
            setting: Mutex::new(setting),
            ledger: Arc::default(),
            state: Mutex::default(),
        });
        let own = Arc::clone(&claims);
        context.spawn(async move {
            loop {
                own.conclude(&own.ledger.next().await);
            }
        });
        claims
    }

    fn admit(self: &Arc<Self>, copies: Vec<(Bytes, Envelope)>) {
        let (mut state, outlet) = (self.state.lock(), self.setting.lock().0.clone());
        let claim = |(key, envelope)| match state.claimed.entry(Bytes::clone(&key)) {
            Occupied(mut waiting) => {
                waiting.get_mut().push_back(envelope);
                None
            }
            Vacant(free) => {
                free.insert(VecDeque::new());
                Some((key, envelope))
            }
        };
        let (keys, batch): (Vec<_>, Batch) = copies.into_iter().filter_map(claim).unzip();
        if batch.is_empty() {
            return;
        }
        let (store, now) = (&outlet.context.store, outlet.context.clock.now());
        let (marks, is_shared) = (QueueId::state(&outlet.station.path), store.is_shared());
        let looked_up = store.transaction(move |tables| {
            tables.edit(&marks, |marks| {
                keys.iter()
                    .map(|key| Ok((look_up(marks, key, now, is_shared)?, key.clone())))
                    .collect()
            })
        });
        let own = Arc::clone(self);
        self.conveyor.carry(batch.len(), async move {
            own.pass_unmarked(batch, looked_up.await.unwrap_or_default())
        });
    }

    fn pass_unmarked(self: &Arc<Self>, batch: Batch, keys: Vec<(Standing, Bytes)>) -> Batch {
        let (mut state, (outlet, within)) = (self.state.lock(), self.setting.lock().clone());
        let (marks, expiry) =
            (QueueId::state(&outlet.station.path), outlet.context.clock.now() + within);
        let (mut firsts, mut undecided) = (Batch::with_capacity(batch.len()), Vec::new());
        for ((sequence, mut envelope), (standing, key)) in
            outlet.context.store.sequence(batch.len()).zip(batch).zip(keys)
        {
            let claim = match standing {
                Standing::Free(claim) => claim,
                Standing::Marked(mark) => {
                    let copies = [envelope]
                        .into_iter()
                        .chain(state.claimed.remove(&key).unwrap_or_default());
                    copies.for_each(|copy| discard(copy, &mark, &outlet));
                    continue;
                }
                Standing::ClaimedElsewhere => {
                    undecided.push((key, envelope));
                    continue;
                }
            };
            envelope.message.meta.rare_mut().claims.push((Arc::clone(&marks.owner), key.clone()));
            let mark = Entry {
                rank: Rank { order: expiry.0, sequence },
                value: share_of(&envelope),
                unique: Some(key),
            };
            let stand_in =
                self.ledger.issue(Ticket { stream: 0, position: sequence }, envelope.ack.custody());
            let stand_in = stand_in.standing_in_for(&mut envelope.ack, marks.clone(), mark.clone());
            let upstream = std::mem::replace(&mut envelope.ack, stand_in);
            state.firsts.insert(sequence, First { upstream, mark, claim });
            firsts.push(envelope);
        }
        if !undecided.is_empty() {
            outlet.context.spawn(Arc::clone(self).ask_again(undecided));
        }
        firsts
    }

    /// A stop does not wait for another node's outcome: the copies stay where they came from.
    async fn ask_again(self: Arc<Self>, copies: Vec<(Bytes, Envelope)>) {
        tokio::time::sleep(POLL).await;
        let mut all = Vec::new();
        for (key, first) in copies {
            let later = self.state.lock().claimed.remove(&key).unwrap_or_default();
            all.extend([first].into_iter().chain(later).map(|copy| (key.clone(), copy)));
        }
        let phase = self.setting.lock().0.context.signals.borrow().phase;
        if phase == Phase::Running {
            self.admit(all);
        }
    }

    fn conclude(self: &Arc<Self>, outcomes: &[Settled]) {
        let (mut state, outlet) = (self.state.lock(), self.setting.lock().0.clone());
        let (mut marks, mut to_acknowledge, mut next_copies) = (Vec::new(), Vec::new(), Vec::new());
        let (queue, mut ended) = (QueueId::state(&outlet.station.path), Vec::new());
        for outcome in outcomes {
            let Some(First { upstream, mark, claim }) =
                state.firsts.remove(&outcome.ticket.position)
            else {
                continue;
            };
            let key = mark.unique.clone().unwrap_or_default();
            ended.extend(claim);
            // They start again, and find the key marked or free.
            next_copies.extend(
                state.claimed.remove(&key).into_iter().flatten().map(|copy| (key.clone(), copy)),
            );
            if outcome.fate == Fate::Safe {
                marks.push(mark);
                to_acknowledge.push(upstream);
            } else {
                upstream.end(outcome.fate);
            }
        }
        if !(marks.is_empty() && ended.is_empty()) {
            let ops = vec![Op::Remove(queue.clone(), ended), Op::Put(queue, marks)];
            outlet
                .context
                .store
                .commit(ops, || to_acknowledge.into_iter().for_each(|ack| ack.end(Fate::Safe)));
        }
        drop(state);
        self.admit(next_copies);
    }
}

/// A mark's value: which part of a job the first copy was, if any.
fn share_of(envelope: &Envelope) -> Bytes {
    envelope
        .message
        .meta
        .share()
        .and_then(|share| postcard::to_vec(&share).ok())
        .unwrap_or_default()
        .into()
}

fn discard(mut copy: Envelope, mark: &Entry, outlet: &Outlet) {
    // If this is the first copy itself, again after a crash, the job is still waiting for that one.
    if share_of(&copy) == mark.value {
        copy.message.meta.take_share();
    }
    outlet.discard(copy, "duplicate");
}
