//! The task that releases a throttle's lanes, each in its turn.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::{Bill, CATCH_UP, Pace};
use crate::clock::Time;
use crate::flow::trace;
use crate::flow::{Batch, Context, Demand, Next, Outlet, Phase, Reach, Resident, decode};
use crate::message::{Custody, Envelope, Intake, Settled, Ticket};
use crate::store::{self, Claim, Claimed, Entry, Kind, Op, POLL, QueueId, Rank, Table};

const MAX_RELEASE: usize = 1024;
const STALL: Duration = Duration::from_millis(500);

pub struct Setting {
    pub(super) pace: Pace,
    pub next: Next,
    pub outlet: Outlet,
}

#[derive(Default)]
pub struct Backlog {
    pub messages: usize,
    pub lanes: usize,
}

pub struct Valve {
    pub queue: QueueId,
    pub setting: watch::Sender<Option<Arc<Setting>>>,
    pub backlog: watch::Sender<Backlog>,
    /// The lane of each message put since the task last looked.
    pub arrivals: Mutex<Vec<u64>>,
    pub arrived: Notify,
}

impl Resident for Valve {
    fn retire(&self) {
        self.setting.send_replace(None);
    }
}

impl Valve {
    pub fn spawn(context: &Arc<Context>, path: &str) -> Arc<Self> {
        let (setting, backlog, arrivals, arrived) = Default::default();
        let valve = Arc::new(Self {
            queue: QueueId::new(Kind::Throttled, path),
            setting,
            backlog,
            arrivals,
            arrived,
        });
        let (waiting, turns, leased) = Default::default();
        let task = Task {
            valve: Arc::clone(&valve),
            context: Arc::clone(context),
            intake: Intake::new(Custody::Store),
            waiting,
            turns,
            leased,
            edition: 0,
        };
        context.spawn_intake(async { _ = task.run().await });
        valve
    }
}

struct Task {
    valve: Arc<Valve>,
    context: Arc<Context>,
    intake: Intake,
    /// The lanes with a backlog: how long it is, and how far the lane is known to be paid for.
    waiting: HashMap<u64, (usize, Time)>,
    turns: BTreeSet<(Time, u64)>,
    /// The order of each message on its way, by sequence number.
    leased: HashMap<u64, i64>,
    /// Of the last survey.
    edition: u64,
}

impl Task {
    async fn run(mut self) -> Result<(), store::Error> {
        let (valve, clock) = (Arc::clone(&self.valve), self.context.clock);
        let (mut signals, mut settings) =
            (self.context.signals.subscribe(), valve.setting.subscribe());
        let (mut surveyed_at, mut others) = (None, self.context.store.others(&valve.queue));
        loop {
            let current = signals.borrow_and_update().clone();
            if current.phase != Phase::Running && self.intake.is_idle() {
                return Ok(());
            } else if surveyed_at.replace(current.store_edits) != Some(current.store_edits) {
                self.survey(0).await?;
            }
            let is_open = current.phase == Phase::Running
                && !current.is_paused(&valve.queue.owner)
                && self.intake.budget_left() > 0;
            let setting = settings.borrow_and_update().clone().filter(|_| is_open);
            let next_turn = self.turns.first().map(|&(time, _)| time).filter(|_| setting.is_some());
            let demand = async {
                clock.reach(next_turn).await;
                let setting = setting?;
                Some((
                    setting
                        .next
                        .room(Demand { reach: Reach::Exact, custody: Custody::Store })
                        .await,
                    setting,
                ))
            };
            tokio::select! {
                biased;
                settled = self.intake.settled() => self.remove(&settled),
                _ = signals.changed() => {}
                _ = settings.changed() => self.turns = self.waiting.keys().map(|&lane| (Time(0), lane)).collect(),
                () = others.changed() => self.survey(self.edition).await?,
                Some((room, setting)) = demand => self.release(&setting, room.min(MAX_RELEASE)).await?,
                () = valve.arrived.notified() => {}
            }
            let arrivals = std::mem::take(&mut *valve.arrivals.lock());
            arrivals.into_iter().for_each(|lane| self.note_waiting(lane, 1));
        }
    }

    fn note_waiting(&mut self, lane: u64, count: usize) {
        let enter = || {
            self.turns.insert((self.context.clock.now(), lane));
            (0, self.context.clock.now())
        };
        self.waiting.entry(lane).or_insert_with(enter).0 += count;
    }

    /// Finds what is in the store that did not come through `push`, and counts anew what did.
    async fn survey(&mut self, since: u64) -> Result<(), store::Error> {
        let found = self.context.store.lanes(self.valve.queue.clone(), since).await?;
        let (mut before, mut after) = (0, 0);
        for (lane, count) in found.lanes.into_iter().filter(|&(_, count)| count > 0) {
            before += self.waiting.get_mut(&lane).map_or(0, |(known, _)| std::mem::take(known));
            after += count as usize;
            self.note_waiting(lane, count as usize);
        }
        self.edition = found.edition;
        self.count_backlog(after, before);
        Ok(())
    }

    fn count_backlog(&self, come: usize, gone: usize) {
        self.valve.backlog.send_modify(|backlog| {
            *backlog =
                Backlog { messages: backlog.messages + come - gone, lanes: self.waiting.len() };
        });
    }

    async fn release(
        &mut self,
        Setting { pace, next, outlet }: &Setting,
        mut room: usize,
    ) -> Result<(), store::Error> {
        let (now, most_lanes) = (self.context.clock.now(), room.min(self.lanes_within_budget()));
        let due = std::iter::from_fn(|| {
            self.turns
                .first()
                .filter(|(time, _)| *time <= now)
                .copied()
                .inspect(|turn| _ = self.turns.remove(turn))
        });
        let lanes: Vec<_> = due.take(most_lanes).map(|(_, lane)| lane).collect();

        let (mut claims, mut lanes_left) = (Vec::new(), lanes.len());
        for lane in lanes {
            let Some((count, paid_until)) = self.waiting.get_mut(&lane) else { continue };
            *paid_until = (*paid_until).max(Time(now.0 - CATCH_UP.as_micros() as i64));
            if pace.next_turn(*paid_until) > now {
                self.turns.insert((pace.next_turn(*paid_until), lane));
            } else {
                let count = pace.allowed(*paid_until, now).min(*count).min(room / lanes_left);
                room -= count;
                let claim = Claim {
                    count,
                    bytes: self.intake.budget_left() / lanes_left + 1,
                    up_to: i64::MAX,
                };
                let claiming = self.context.store.claim(self.valve.queue.lane(lane), claim);
                claims.push(async move { claiming.await.map(|claimed| (lane, claimed)) });
            }
            lanes_left -= 1;
        }

        let claims: Vec<_> = join_all(claims).await.into_iter().collect::<Result<_, _>>()?;
        let grants = self.pay(*pace, &claims, now).await?;

        let (mut batch, mut unpaid, mut gone) = (Batch::new(), Vec::new(), 0);
        for ((lane, mut claimed), (granted, paid_until)) in claims.into_iter().zip(grants) {
            let Some((count, _)) = self.waiting.remove(&lane) else { continue };
            let refused = Vec::from_iter(claimed.entries.drain(granted..).map(|entry| entry.rank));
            let has_more = claimed.next.is_some() || !refused.is_empty();
            let left = if has_more { count.saturating_sub(granted) } else { 0 };
            // What another node has leased comes back if that node dies.
            let (left, not_before) = match left {
                0 if claimed.is_contested => (1, now + POLL),
                _ => (left, now),
            };
            if left > 0 {
                self.waiting.insert(lane, (left, paid_until));
                self.turns.insert((pace.next_turn(paid_until).max(not_before), lane));
            }
            gone += count - left;
            unpaid.extend(
                (!refused.is_empty()).then(|| Op::Release(self.valve.queue.lane(lane), refused)),
            );
            batch.extend(claimed.entries.into_iter().filter_map(|entry| self.open(lane, &entry)));
        }
        if !unpaid.is_empty() {
            self.context.store.tidy(unpaid);
        }
        self.count_backlog(0, gone);
        trace::held(&outlet.station, &batch, now);
        outlet.passed(&batch);
        // A reload during the claims must not send these down the old graph.
        let current = self.valve.setting.borrow().clone();
        if !batch.is_empty() {
            current.as_ref().map_or(next, |setting| &setting.next).push(batch);
        }
        Ok(())
    }

    /// Each claim gives one message at least, whatever its size.
    fn lanes_within_budget(&self) -> usize {
        let summary = self.context.store.summary();
        let mean = summary
            .queues
            .get(&self.valve.queue)
            .and_then(|usage| usage.bytes.checked_div(usage.len));
        self.intake.budget_left() / mean.unwrap_or(1).max(1) as usize + 1
    }

    /// The store has the last word: an earlier run, or another node, may have spent the turn.
    async fn pay(
        &self,
        pace: Pace,
        claims: &[(u64, Claimed)],
        now: Time,
    ) -> Result<Vec<(usize, Time)>, store::Error> {
        let bill = |&(lane, ref claimed): &(u64, Claimed)| Bill {
            lane,
            wanted: claimed.entries.len(),
            paid_until: self.waiting.get(&lane).map_or(now, |&(_, paid_until)| paid_until),
        };
        let (bills, queue) =
            (Vec::from_iter(claims.iter().map(bill)), QueueId::state(&self.valve.queue.owner));
        if bills.is_empty() {
            return Ok(Vec::new());
        }
        let clock = self.context.clock;
        let paying = self.context.store.consult(move |tables| {
            // Time in which the store was out of reach earns no turns.
            let stall =
                Some(clock.now().since(now)).filter(|&stall| stall > STALL).unwrap_or_default();
            let pay = |payments: &mut Table<'_>, bill: &Bill| {
                pace.pay(
                    payments,
                    &Bill { paid_until: bill.paid_until + stall, ..*bill },
                    now + stall,
                )
            };
            tables.edit(&queue, |payments| bills.iter().map(|bill| pay(payments, bill)).collect())
        });
        paying.await
    }

    fn open(&mut self, lane: u64, entry: &Entry) -> Option<Envelope> {
        let message = decode(&self.valve.queue, &entry.value)?;
        self.leased.insert(entry.rank.sequence, entry.rank.order);
        let ack = self.intake.issue(
            Ticket { stream: lane.cast_signed(), position: entry.rank.sequence },
            message.weight(),
        );
        Some(Envelope { message, ack })
    }

    fn remove(&mut self, settled: &[Settled]) {
        let remove = |Settled { ticket, safe, .. }: &Settled| {
            let rank =
                Rank { order: self.leased.remove(&ticket.position)?, sequence: ticket.position };
            safe.then(|| {
                Op::Remove(self.valve.queue.lane(ticket.stream.cast_unsigned()), vec![rank])
            })
        };
        self.context.store.tidy(settled.iter().filter_map(remove).collect());
    }
}
