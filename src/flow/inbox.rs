//! For a source whose caller is waiting for an answer, which must not depend on a slow sink.
//!
//! While nothing is queued and there is room, a message goes straight on, and a copy stays here. If it is
//! safe further on within [`PATIENCE`], the store never sees it. Otherwise the copy is stored, leased,
//! which answers the caller, and is removed once the message is safe. All other messages queue in a hold.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{Batch, Context, Demand, Hold, Next, Node, Placed, Reach, Resident, Residents};
use crate::message::{Ack, Custody, Envelope, Ledger, Message, Settled, Ticket};
use crate::store::{Entry, Kind, Op, QueueId, Rank, Role};
use crate::units::MIB;

const PATIENCE: Duration = Duration::from_millis(25);
const RECHECK: Duration = Duration::from_millis(250);
/// Steps run on the task that answers callers. If they were slow, all queue for this many times as long.
const DETOUR: u32 = 100;
const MAX_DETOUR: Duration = Duration::from_secs(60);
/// A message whose copy has been stored is in no pump's budget, so this is what bounds them.
const MAX_BYTES_AHEAD: usize = 2 * MIB;

pub struct Inbox {
    hold: Arc<Hold>,
    shortcut: Arc<Shortcut>,
    /// Where the hold releases to.
    next: Next,
}

impl Inbox {
    pub fn wire(
        path: &Arc<str>,
        next: Next,
        context: &Arc<Context>,
        residents: &mut Residents,
    ) -> Next {
        let queue = QueueId::new(Kind::Before(Role::Source), path);
        let shortcut = residents.get(path, None, || Shortcut::spawn(context, &queue));
        Arc::new(Self { hold: residents.hold(queue), shortcut, next })
    }
}

#[async_trait]
impl Node for Inbox {
    /// A `capacity` further on counts what is still in here as well.
    async fn room(&self, demand: Demand) -> usize {
        loop {
            let capacity =
                Some(self.next.room(Demand { reach: Reach::Capacity, ..demand }).await as u64);
            match self.hold.room(demand, capacity).now_or_never() {
                Some(room) => return room,
                // The capacity can grow, too.
                None => _ = tokio::time::timeout(RECHECK, self.hold.room(demand, capacity)).await,
            }
        }
    }

    fn push(&self, mut batch: Batch) {
        let room = || {
            self.next.room(Demand { reach: Reach::Ahead, custody: Custody::Source }).now_or_never()
        };
        // Of a shared hold, another node may have earlier messages of the same key.
        let may_skip = self.hold.is_open_and_empty() && !self.shortcut.context.store.is_shared();
        let direct = self.shortcut.take(&mut batch, may_skip.then(room).flatten().unwrap_or(0));
        if !direct.is_empty() {
            let began = Instant::now();
            self.next.push(direct);
            if began.elapsed() > PATIENCE {
                self.shortcut.state.lock().closed_until =
                    Some(began + MAX_DETOUR.min(began.elapsed() * DETOUR));
            }
        }
        self.hold.put(batch.into_iter().map(Placed::in_turn).collect());
    }
}

struct Shortcut {
    context: Arc<Context>,
    queue: QueueId,
    ledger: Arc<Ledger>,
    state: Mutex<State>,
    /// The earliest deadline has changed.
    hurried: Notify,
}

impl Resident for Shortcut {}

#[derive(Default)]
struct State {
    /// By the sequence number that each copy is, or would be, stored under.
    ahead: BTreeMap<u64, Ahead>,
    bytes: usize,
    /// The last message took longer than the patience, so the next is unlikely to be worth waiting for.
    is_slow: bool,
    alarm: Option<Instant>,
    closed_until: Option<Instant>,
}

struct Ahead {
    /// With the caller's acknowledgement. `None` once it has been stored.
    copy: Option<(Message, Ack)>,
    left: Instant,
    weight: usize,
    /// A stop must not close the store before the removal.
    _unfinished: TaskTrackerToken,
}

impl Shortcut {
    fn spawn(context: &Arc<Context>, queue: &QueueId) -> Arc<Self> {
        let (ledger, state, hurried) = Default::default();
        let shortcut = Arc::new(Self {
            context: Arc::clone(context),
            queue: queue.clone(),
            ledger,
            state,
            hurried,
        });
        context.spawn(Arc::clone(&shortcut).run());
        shortcut
    }

    /// Takes up to `room` messages from the front of the batch, to go straight on.
    fn take(&self, batch: &mut Batch, room: usize) -> Batch {
        let (mut state, left) = (self.state.lock(), Instant::now());
        let (mut bytes, room) =
            (state.bytes, if state.closed_until > Some(left) { 0 } else { room });
        let fits = |envelope: &&Envelope| {
            bytes += envelope.message.weight();
            bytes <= MAX_BYTES_AHEAD
        };
        let count = batch.iter().take(room).take_while(fits).count();
        let send_ahead = |(sequence, Envelope { message, ack }): (u64, Envelope)| {
            let (copy, weight) = (Some((message.clone(), ack)), message.weight());
            state.bytes += weight;
            state.ahead.insert(
                sequence,
                Ahead { copy, left, weight, _unfinished: self.context.intakes.token() },
            );
            Envelope {
                message,
                ack: self.ledger.issue(Ticket { stream: 0, position: sequence }, Custody::Store),
            }
        };
        let direct = Batch::from_iter(
            self.context.store.sequence(count).zip(batch.drain(..count)).map(send_ahead),
        );
        if state.is_slow {
            self.store_copies(&mut state, left);
        } else if state.alarm.is_none() && count > 0 {
            state.alarm = Some(left + PATIENCE);
            self.hurried.notify_one();
        }
        direct
    }

    async fn run(self: Arc<Self>) {
        loop {
            let alarm = self.state.lock().alarm;
            tokio::select! {
                biased;
                outcomes = self.ledger.next() => self.settle(&outcomes),
                () = self.hurried.notified() => {}
                () = tokio::time::sleep_until(alarm.unwrap_or_else(Instant::now)), if alarm.is_some() => {
                    let mut state = self.state.lock();
                    self.store_copies(&mut state, Instant::now() - PATIENCE);
                    state.alarm = state.ahead.values().find(|ahead| ahead.copy.is_some()).map(|ahead| ahead.left + PATIENCE);
                }
            }
        }
    }

    /// Of the messages that left at `time` or before.
    fn store_copies(&self, state: &mut State, time: Instant) {
        let overdue = state.ahead.iter_mut().take_while(|(_, ahead)| ahead.left <= time);
        let copies = overdue.filter_map(|(&sequence, ahead)| Some((sequence, ahead.copy.take()?)));
        let enter = |(sequence, (message, ack)): (u64, (Message, Ack))| {
            (
                Entry { rank: Rank { order: 0, sequence }, value: message.encode(), unique: None },
                ack,
            )
        };
        let (entries, acks): (Vec<_>, Vec<_>) = copies.map(enter).unzip();
        if !entries.is_empty() {
            super::state::keep(
                &self.context.store,
                vec![Op::PutLeased(self.queue.clone(), entries)],
                acks,
            );
        }
    }

    /// A stored copy of a message that is not safe stays leased until a restart, as in any hold.
    fn settle(&self, outcomes: &[Settled]) {
        let (mut state, mut stored, mut ended) = (self.state.lock(), Vec::new(), Vec::new());
        for Settled { ticket, safe, .. } in outcomes {
            let Some(mut ahead) = state.ahead.remove(&ticket.position) else { continue };
            (state.bytes, state.is_slow) =
                (state.bytes - ahead.weight, ahead.left.elapsed() > PATIENCE);
            match ahead.copy.take() {
                Some((_, caller)) if *safe => caller.safe(),
                None if *safe => stored.push(Rank { order: 0, sequence: ticket.position }),
                _ => {}
            }
            ended.push(ahead);
        }
        if !stored.is_empty() {
            self.context.store.tidy(vec![Op::Remove(self.queue.clone(), stored)]);
        }
    }
}
