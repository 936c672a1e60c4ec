//! A node's membership: one lease, on the database's clock, that covers all that the node has claimed.
//!
//! Every node renews its own and ends those that have run out. Each transaction checks the seat before
//! it commits, so a node that was taken for dead changes nothing on the strength of its old claims.

use std::sync::Arc;
use std::time::Duration;

use deadpool_postgres::Object;
use tokio::sync::watch;
use tokio::time::Instant;

use super::Trouble;
use crate::database::Database;
use crate::store::Error;

const EXPIRY: &str = "clock_timestamp() + interval '10 seconds'";
const RENEW_EVERY: Duration = Duration::from_secs(1);
/// After an outage of the database every lease has run out. The others get this long to come back.
const GRACE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug)]
pub struct Seat {
    pub slot: i64,
    session: i64,
}

impl Seat {
    /// Takes the one that has been free the longest.
    pub async fn take(db: &Object) -> Result<Self, Trouble> {
        let session = uuid::Uuid::new_v4().as_u64_pair().1.cast_signed();
        let take = format!(
            "UPDATE humpyard_nodes SET session = $1, expires = {EXPIRY}
             WHERE slot = (SELECT slot FROM humpyard_nodes WHERE session IS NULL
                           ORDER BY expires LIMIT 1 FOR UPDATE SKIP LOCKED)
             RETURNING slot"
        );
        let full = || Error::Database("it already has 1,024 nodes".into());
        Ok(Self {
            slot: db.query_opt(&take, &[&session]).await?.ok_or_else(full)?.try_get(0)?,
            session,
        })
    }

    /// Lets the others find this connection, to end it if this node freezes while it has locks.
    pub async fn label(self, db: &Object) -> Result<(), Trouble> {
        Ok(db
            .batch_execute(&format!("SET application_name = 'humpyard node {}'", self.session))
            .await?)
    }

    /// Whether the seat is still this node's, and the stamp of its last commit. It waits for a
    /// transaction that an earlier connection left open.
    pub async fn inspect(self, db: &Object) -> Result<(bool, i64), Trouble> {
        let inspect = "SELECT session IS NOT DISTINCT FROM $2, stamp FROM humpyard_nodes
                       WHERE slot = $1 FOR UPDATE";
        let row = db.query_one(inspect, &[&self.slot, &self.session]).await?;
        Ok((row.try_get(0)?, row.try_get(1)?))
    }

    /// Keeps the seat from being ended until this transaction is over.
    pub async fn fence(self, db: &Object, tick: u64, stamp: i64) -> Result<(), Trouble> {
        let fence =
            "UPDATE humpyard_nodes SET tick = $3, stamp = $4 WHERE slot = $1 AND session = $2";
        let fence = db.prepare_cached(fence).await?;
        match db.execute(&fence, &[&self.slot, &self.session, &tick.cast_signed(), &stamp]).await? {
            0 => Err(Trouble::Unseated),
            _ => Ok(()),
        }
    }

    pub async fn roll_call(self, db: &Object) -> Result<RollCall, Trouble> {
        let count =
            "SELECT count(session), sum(departures)::bigint, max(tick), bool_or(session = $1)
                     FROM humpyard_nodes";
        let row = db.query_one(&db.prepare_cached(count).await?, &[&self.session]).await?;
        if row.try_get::<_, Option<bool>>(3)? != Some(true) {
            return Err(Trouble::Unseated);
        }
        let number = |column| row.try_get(column).map(i64::cast_unsigned);
        Ok(RollCall { nodes: number(0)?, departures: number(1)?, tick: number(2)? })
    }

    pub async fn leave(self, db: &Object) -> Result<(), Trouble> {
        Ok(db.batch_execute(&vacate(&format!("session = {} FOR UPDATE", self.session))).await?)
    }
}

pub struct RollCall {
    pub nodes: u64,
    pub departures: u64,
    /// The highest of any node.
    pub tick: u64,
}

/// Frees the chosen seats and their leases, in one transaction.
fn vacate(chosen: &str) -> String {
    format!(
        "UPDATE humpyard_nodes SET session = NULL, expires = now(), departures = departures + 1
         WHERE slot IN (SELECT slot FROM humpyard_nodes WHERE {chosen});
         DELETE FROM humpyard_leases
         WHERE slot <> ALL (ARRAY(SELECT slot FROM humpyard_nodes WHERE session IS NOT NULL))"
    )
}

/// On a connection of its own, since the store's can wait long for a frozen node's lock.
pub async fn keep(database: Arc<Database>, seat: watch::Receiver<Seat>) {
    loop {
        if let Ok(db) = database.connection().await {
            // The store's own connection meets the same trouble, and reports it.
            _ = renew_and_reap(&db, &seat).await;
            drop(Object::take(db));
        }
        tokio::time::sleep(RENEW_EVERY).await;
    }
}

async fn renew_and_reap(db: &Object, seat: &watch::Receiver<Seat>) -> Result<(), Trouble> {
    let expired = "session IS NOT NULL AND expires < now()";
    let renew =
        format!("UPDATE humpyard_nodes SET expires = {EXPIRY} WHERE slot = $1 AND session = $2");
    let count = format!("SELECT count(*) FROM humpyard_nodes WHERE {expired}");
    let disconnect = format!(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
         WHERE usename = current_user AND application_name IN
             (SELECT 'humpyard node ' || session FROM humpyard_nodes WHERE {expired})"
    );
    let (mut steady_since, mut renewed) = (Instant::now(), Instant::now());
    loop {
        let Seat { slot, session } = *seat.borrow();
        db.execute(&db.prepare_cached(&renew).await?, &[&slot, &session]).await?;
        if std::mem::replace(&mut renewed, Instant::now()).elapsed() > GRACE {
            steady_since = renewed;
        }
        let dead: i64 = db.query_one(&db.prepare_cached(&count).await?, &[]).await?.try_get(0)?;
        if dead > 0 && steady_since.elapsed() > GRACE {
            tracing::warn!(nodes = dead, "taking over from nodes that have stopped answering");
            db.batch_execute(&disconnect).await?;
            db.batch_execute(&vacate(&format!("{expired} FOR UPDATE SKIP LOCKED"))).await?;
        }
        tokio::time::sleep(RENEW_EVERY).await;
    }
}
