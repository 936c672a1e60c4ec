//! The store of many processes, in PostgreSQL.
//!
//! - Whatever reads an owner's entries in order to change or claim them holds that owner's lock. Plain
//!   inserts, and removals of what is leased, need none.
//! - A commit whose reply is lost is looked up afterwards, so it takes effect once.
//! - Nodes hear of each other's work by polling. There is no other protocol between them.

mod leases;
mod read;
mod schema;
mod seat;
mod sketch;
#[cfg(test)]
mod tests;
mod write;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use deadpool_postgres::Object;
use futures_util::future::try_join;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use leases::{Affinity, Leases};
use read::Tally;
use seat::Seat;
#[cfg(test)]
pub use tests::TestDatabase;

use super::worker::{Backend, Editions, Group, Setback};
use super::{Entry, Error, POLL, QueueId, Sequence, Summary, Usage};
use crate::causes::with_causes;
use crate::database::Database;

/// The planner is held to the indexes: what it knows of a queue's size is always out of date. A node
/// that freezes in a transaction loses its locks after the timeout.
const SETTINGS: &str = "
    SET default_transaction_isolation = 'read committed'; SET statement_timeout = 0;
    SET idle_in_transaction_session_timeout = '5s'; SET plan_cache_mode = force_generic_plan;
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_sort = off; SET jit = off;
    SET max_parallel_workers_per_gather = 0";

/// Finds the key in a held entry's value.
pub type KeyIn = fn(&[u8]) -> Option<&[u8]>;

pub struct Shared {
    database: Arc<Database>,
    connection: Option<Object>,
    key_in: KeyIn,
    sequence: Arc<Sequence>,
    seat: watch::Sender<Seat>,
    _keeping_the_seat: AbortOnDropHandle<()>,
    leases: Leases,
    /// Of a commit that was sent and not answered.
    in_doubt: Option<Effects>,
    totals: BTreeMap<QueueId, Usage>,
    /// How many of each queue's editions were this node's doing.
    own_editions: Editions,
    editions: watch::Sender<Editions>,
    nodes: u64,
    departures: u64,
    next_poll: Instant,
}

/// What this node must remember once a transaction has committed.
struct Effects {
    stamp: i64,
    leases: leases::Changes,
    tallies: Vec<Tally>,
}

enum Trouble {
    Passing(String),
    /// The others took this node for dead.
    Unseated,
    Fatal(Error),
}

impl Shared {
    pub async fn join(database: Database, key_in: KeyIn) -> Result<Self, Error> {
        Self::try_join(Arc::new(database), key_in).await.map_err(Error::from)
    }

    async fn try_join(database: Arc<Database>, key_in: KeyIn) -> Result<Self, Trouble> {
        let db = database.connection().await.map_err(Trouble::Passing)?;
        schema::prepare(&db).await?;
        let seat = watch::Sender::new(Seat::take(&db).await?);
        drop(db);
        let keeping = tokio::spawn(seat::keep(Arc::clone(&database), seat.subscribe()));
        let (leases, totals, own_editions, editions) = Default::default();
        let mut shared = Self {
            database,
            connection: None,
            key_in,
            sequence: Sequence::shared().into(),
            seat,
            _keeping_the_seat: AbortOnDropHandle::new(keeping),
            leases,
            in_doubt: None,
            totals,
            own_editions,
            editions,
            nodes: 1,
            departures: 0,
            next_poll: Instant::now(),
        };
        shared.try_serve(&mut Group::default()).await.map(|()| shared)
    }

    pub fn editions(&self) -> watch::Receiver<Editions> {
        self.editions.subscribe()
    }

    pub fn sequence(&self) -> Arc<Sequence> {
        Arc::clone(&self.sequence)
    }

    /// After any trouble the connection is dropped, which rolls back whatever it had open.
    async fn try_serve(&mut self, group: &mut Group) -> Result<(), Trouble> {
        let (db, is_new) = match self.connection.take() {
            Some(db) => (db, false),
            None => (self.database.connection().await.map_err(Trouble::Passing)?, true),
        };
        let served = self.serve_on(&db, is_new, group).await;
        match served {
            Ok(()) => self.connection = Some(db),
            Err(_) => drop(Object::take(db)),
        }
        served
    }

    async fn serve_on(
        &mut self,
        db: &Object,
        is_new: bool,
        group: &mut Group,
    ) -> Result<(), Trouble> {
        if is_new {
            self.resume(db, group).await?;
        }
        if is_new || Instant::now() >= self.next_poll {
            self.poll(db).await?;
        }
        if !group.is_staged {
            self.in_doubt = self.write(db, &mut group.transactions).await?;
            if self.in_doubt.is_some() {
                db.batch_execute("COMMIT").await?;
            }
            self.confirm(group);
        }
        self.answer_reads(db, group).await
    }

    /// Finds out what became of the last commit and of the seat.
    async fn resume(&mut self, db: &Object, group: &mut Group) -> Result<(), Trouble> {
        db.batch_execute(SETTINGS).await?;
        let mut seat = *self.seat.borrow();
        let (is_seated, stamp) = seat.inspect(db).await?;
        self.in_doubt.take_if(|effects| effects.stamp != stamp);
        if self.in_doubt.is_some() {
            self.confirm(group);
        }
        if !is_seated {
            tracing::warn!(
                "the other nodes took this one for dead; what it had under way may be repeated"
            );

            seat = Seat::take(db).await?;
            self.seat.send_replace(seat);
        }
        self.sequence.move_to(seat.slot.cast_unsigned());
        seat.label(db).await?;
        db.batch_execute("BEGIN").await?;
        seat.fence(db, self.sequence.tick(), stamp).await?;
        self.leases.reconcile(db, seat.slot).await?;
        Ok(db.batch_execute("COMMIT").await?)
    }

    fn confirm(&mut self, group: &mut Group) {
        group.is_staged = true;
        let Some(Effects { leases, tallies, .. }) = self.in_doubt.take() else { return };
        self.leases.apply(leases);
        for tally in tallies {
            self.note_usage(&tally);
            *self.own_editions.entry(tally.queue).or_default() += 1;
        }
    }

    async fn answer_reads(&mut self, db: &Object, group: &mut Group) -> Result<(), Trouble> {
        let locks = schema::locks(group.reads.iter().filter_map(read::leases_in));
        if locks.is_empty() {
            group.answers = self.read(db, &group.reads).await?.0;
            return Ok(());
        }
        db.batch_execute(&format!("BEGIN; SET LOCAL synchronous_commit = off; {locks}")).await?;
        let (answers, taken) = self.read(db, &group.reads).await?;
        let seat = *self.seat.borrow();
        if !taken.is_empty() {
            seat.fence(db, self.sequence.tick(), 0).await?;
            self.leases.publish(db, seat.slot, &taken).await?;
        }
        // A sink hears of the keys that other nodes have parked before it gets their next messages.
        let committed = async { Ok(db.batch_execute("COMMIT").await?) };
        let ((), parked) = try_join(committed, read::tallies(db, true)).await?;
        self.leases.apply(taken);
        self.announce(&parked);
        group.answers = answers;
        Ok(())
    }

    async fn poll(&mut self, db: &Object) -> Result<(), Trouble> {
        let seat = *self.seat.borrow();
        let (roll, tallies) = try_join(seat.roll_call(db), read::tallies(db, false)).await?;
        (self.nodes, self.departures, self.next_poll) =
            (roll.nodes, roll.departures, Instant::now() + POLL);
        self.sequence.reach(roll.tick);
        tallies.iter().for_each(|tally| self.note_usage(tally));
        self.announce(&tallies);
        Ok(())
    }

    fn note_usage(&mut self, Tally { queue, usage, .. }: &Tally) {
        match usage.len {
            0 => self.totals.remove(queue),
            _ => self.totals.insert(queue.clone(), *usage),
        };
    }

    fn announce(&self, tallies: &[Tally]) {
        let freed = self.departures + self.leases.forfeits_ended;
        self.editions.send_if_modified(|editions| {
            tallies.iter().fold(false, |changed, Tally { queue, edition, .. }| {
                let others = (edition + freed)
                    .wrapping_sub(self.own_editions.get(queue).map_or(0, |own| *own));
                changed | (editions.insert(queue.clone(), others) != Some(others))
            })
        });
    }
}

#[async_trait]
impl Backend for Shared {
    async fn serve(&mut self, group: &mut Group) -> Result<(), Setback> {
        // A deadlock, a lost seat or a stale connection is past by the second try, and is no outage.
        let outcome = match self.try_serve(group).await {
            Err(Trouble::Passing(_) | Trouble::Unseated) => self.try_serve(group).await,
            outcome => outcome,
        };
        outcome.map_err(|trouble| match trouble {
            Trouble::Fatal(error) => Setback::Fatal(error),
            passing => Setback::Passing(Error::from(passing).to_string()),
        })
    }

    fn summarise(&self, summary: &mut Summary) -> bool {
        summary.set_queues(&self.totals) | (summary.nodes.replace(self.nodes) != Some(self.nodes))
    }

    async fn tick(&mut self) {
        tokio::time::sleep_until(self.next_poll).await;
    }

    async fn close(&mut self) -> Result<(), Error> {
        let seat = *self.seat.borrow();
        if let Some(db) = &self.connection {
            // If this fails, the seat runs out by itself.
            _ = seat.leave(db).await;
        }
        Ok(())
    }
}

fn affinity(key_in: KeyIn, queue: &QueueId, entry: &Entry) -> Affinity {
    queue.kind.is_held().then(|| key_in(&entry.value))?.map(schema::hash)
}

impl From<Error> for Trouble {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

impl From<tokio_postgres::Error> for Trouble {
    /// By the class of the error's SQLSTATE: bad data, a broken constraint, a missing table or right.
    fn from(error: tokio_postgres::Error) -> Self {
        match error.as_db_error().map(|refusal| (refusal.code().code().get(..2), refusal.message()))
        {
            Some((Some("22" | "23" | "3F" | "42"), text)) => {
                Self::Fatal(Error::Database(text.into()))
            }
            Some((_, text)) => Self::Passing(text.into()),
            None => Self::Passing(with_causes(&error)),
        }
    }
}

impl From<Trouble> for Error {
    fn from(trouble: Trouble) -> Self {
        match trouble {
            Trouble::Passing(error) => Self::Database(error),
            Trouble::Unseated => Self::Database("the other nodes took this one for dead".into()),
            Trouble::Fatal(error) => error,
        }
    }
}
