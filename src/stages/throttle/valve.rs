//! The task that releases a throttle's lanes, each in its turn.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::{CATCH_UP, Pace};
use crate::clock::Time;
use crate::flow::{Batch, Context, Demand, Next, Outlet, Phase, Reach, Resident, decode};
use crate::message::{Custody, Envelope, Intake, Settled, Ticket};
use crate::store::{self, Claim, Entry, Kind, Op, QueueId, Rank};

const MAX_RELEASE: usize = 1024;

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
        };
        context.spawn_intake(async { _ = task.run().await });
        valve
    }
}

struct Task {
    valve: Arc<Valve>,
    context: Arc<Context>,
    intake: Intake,
    /// The lanes with a backlog: how long it is, and how far the lane is paid for, if that is known.
    waiting: HashMap<u64, (usize, Option<Time>)>,
    turns: BTreeSet<(Time, u64)>,
    /// The order of each message on its way, by sequence number.
    leased: HashMap<u64, i64>,
}

impl Task {
    async fn run(mut self) -> Result<(), store::Error> {
        let (valve, clock) = (Arc::clone(&self.valve), self.context.clock);
        let (mut signals, mut settings) =
            (self.context.signals.subscribe(), valve.setting.subscribe());
        let mut surveyed_at = None;
        loop {
            let current = signals.borrow_and_update().clone();
            if current.phase != Phase::Running && self.intake.is_idle() {
                return Ok(());
            } else if surveyed_at.replace(current.store_edits) != Some(current.store_edits) {
                self.survey().await?;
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
            (0, None)
        };
        self.waiting.entry(lane).or_insert_with(enter).0 += count;
    }

    /// Finds what is in the store that did not come through `push`, or has gone from it.
    async fn survey(&mut self) -> Result<(), store::Error> {
        let lanes = self.context.store.lanes(self.valve.queue.clone()).await?;
        let known: usize = self.waiting.drain().map(|(_, (count, _))| count).sum();
        self.turns.clear();
        lanes
            .iter()
            .filter(|(_, count)| *count > 0)
            .for_each(|&(lane, count)| self.note_waiting(lane, count as usize));
        let found: usize = self.waiting.values().map(|(count, _)| count).sum();
        self.valve.backlog.send_modify(|backlog| {
            *backlog =
                Backlog { messages: backlog.messages + found - known, lanes: self.waiting.len() }
        });
        Ok(())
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
        self.load_payments(&lanes, now).await?;

        let (mut claims, mut lanes_left) = (Vec::new(), lanes.len());
        for lane in lanes {
            let Some((count, Some(paid_until))) = self.waiting.get_mut(&lane) else { continue };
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

        let (mut batch, mut payments, mut gone) = (Batch::new(), Vec::new(), 0);
        for claimed in join_all(claims).await {
            let (lane, claimed) = claimed?;
            let Some((count, Some(paid_until))) = self.waiting.remove(&lane) else { continue };
            let paid_until = paid_until + pace.gap.saturating_mul(claimed.entries.len() as u32);
            let left = claimed.next.map_or(0, |_| count.saturating_sub(claimed.entries.len()));
            if left > 0 {
                self.waiting.insert(lane, (left, Some(paid_until)));
                self.turns.insert((pace.next_turn(paid_until).max(now), lane));
            }
            gone += count - left;
            payments.push((lane, paid_until));
            batch.extend(claimed.entries.into_iter().filter_map(|entry| self.open(lane, &entry)));
        }
        self.save_payments(payments);
        self.valve.backlog.send_modify(|backlog| {
            *backlog = Backlog { messages: backlog.messages - gone, lanes: self.waiting.len() }
        });
        outlet.passed(batch.len());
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

    /// A lane's payment is an entry of the stage's state that expires when the lane is paid up.
    async fn load_payments(&mut self, lanes: &[u64], now: Time) -> Result<(), store::Error> {
        let unknown: Vec<_> = lanes
            .iter()
            .copied()
            .filter(|lane| matches!(self.waiting.get(lane), Some((_, None))))
            .collect();
        if unknown.is_empty() {
            return Ok(());
        }
        let queue = QueueId::state(&self.valve.queue.owner);
        let find = |table: &mut store::Table<'_>| {
            unknown.into_iter().map(|lane| Ok((lane, table.find(&lane.to_be_bytes())?))).collect()
        };
        let found: Vec<_> =
            self.context.store.transaction(move |tables| tables.edit(&queue, find)).await?;
        for (lane, payment) in found {
            let paid_until = payment.map_or(now, |entry| now.max(Time(entry.rank.order)));
            self.waiting.entry(lane).and_modify(|(_, known)| *known = Some(paid_until));
        }
        Ok(())
    }

    fn save_payments(&self, payments: Vec<(u64, Time)>) {
        let store = &self.context.store;
        let entry = |(sequence, (lane, paid_until)): (u64, (u64, Time))| Entry {
            rank: Rank { order: paid_until.0, sequence },
            value: bytes::Bytes::new(),
            unique: Some(lane.to_be_bytes().to_vec().into()),
        };
        let entries = (store.sequence(payments.len())..).zip(payments).map(entry).collect();
        store.tidy(vec![Op::Put(QueueId::state(&self.valve.queue.owner), entries)]);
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
