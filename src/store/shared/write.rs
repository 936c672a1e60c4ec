//! Turns a group's transactions into one of the database's.

use std::collections::BTreeMap;

use bytes::Bytes;
use deadpool_postgres::Object;
use futures_util::future::{try_join, try_join_all};

use super::schema::{self, Wide, address};
use super::sketch::{Known, Sheet, Sketch};
use super::{Effects, Shared, Trouble, affinity, read};
use crate::store::sequence::SLOTS;
use crate::store::transaction::Transaction;
use crate::store::{Kind, QueueId, Rank, Tables};

/// The ranks `$3`, which lie in the runs from `$4` to `$5`. Each run is found by a subquery of its own: left to
/// join, the planner trusts statistics that a queue outgrows in a second. `IS TRUE` keeps it from joining.
const DELETE: &str = "
    WITH gone AS (
        DELETE FROM humpyard_entries WHERE ctid = ANY (ARRAY(
            SELECT unnest(ARRAY(
                SELECT ctid FROM humpyard_entries
                WHERE queue = $1 AND lane = $2 AND rank BETWEEN first AND last
                    AND (rank IN (SELECT unnest($3::uuid[]))) IS TRUE))
            FROM unnest($4::uuid[], $5::uuid[]) AS run (first, last)))
        RETURNING octet_length(value) + coalesce(octet_length(unique_key), 0) AS size)
    SELECT count(*), coalesce(sum(size), 0) FROM gone";
const CLEAR: &str = "
    WITH gone AS (
        DELETE FROM humpyard_entries WHERE queue = $1 AND lane = $2
        RETURNING octet_length(value) + coalesce(octet_length(unique_key), 0) AS size)
    SELECT count(*), coalesce(sum(size), 0) FROM gone";
const INSERT: &str = "
    INSERT INTO humpyard_entries
    SELECT unnest($1::bigint[]), unnest($2::bigint[]), unnest($3::uuid[]), unnest($4::bigint[]),
           unnest($5::uuid[]), unnest($6::bytea[]), unnest($7::bytea[])";
const SET: &str = "
    INSERT INTO humpyard_values VALUES ($1, $2) ON CONFLICT (key) DO UPDATE SET value = excluded.value";
const UNSET: &str = "DELETE FROM humpyard_values WHERE key = $1";
/// Locks the queues' rows, and with them their lanes'.
const TALLY_QUEUES: &str = "
    INSERT INTO humpyard_queues AS old
    SELECT *, 1 FROM unnest($1::bigint[], $2::text[], $3::boolean[], $4::bigint[], $5::bigint[])
    ON CONFLICT (id) DO UPDATE
    SET len = old.len + excluded.len, bytes = old.bytes + excluded.bytes, edition = old.edition + 1
    RETURNING name, len, bytes, edition";
const TALLY_LANES: &str = "
    WITH new AS (
        SELECT change.queue, change.lane, old.ctid AS place, change.len + coalesce(old.len, 0) AS len,
            (SELECT rank FROM humpyard_entries
             WHERE queue = change.queue AND lane = change.lane AND rank >= least(old.first, change.first)
             ORDER BY rank LIMIT 1) AS first,
            CASE WHEN is_surveyed THEN (SELECT edition FROM humpyard_queues WHERE id = change.queue)
                 ELSE 1 END AS edition
        FROM unnest($1::bigint[], $2::bigint[], $3::bigint[], $4::uuid[], $5::boolean[])
            AS change (queue, lane, len, first, is_surveyed)
        LEFT JOIN LATERAL (SELECT ctid, * FROM humpyard_lanes
                           WHERE queue = change.queue AND lane = change.lane LIMIT 1) old ON true
    ), emptied AS (
        DELETE FROM humpyard_lanes WHERE ctid = ANY (ARRAY(SELECT place FROM new WHERE first IS NULL))
    )
    INSERT INTO humpyard_lanes SELECT queue, lane, len, first, edition FROM new WHERE first IS NOT NULL
    ON CONFLICT (queue, lane) DO UPDATE
    SET len = excluded.len, first = excluded.first, edition = excluded.edition";

type Sheets = BTreeMap<QueueId, Sheet>;
type Values = BTreeMap<Bytes, Option<Bytes>>;

/// How much a lane or a queue grows.
#[derive(Clone, Copy, Default)]
struct Growth {
    len: i64,
    bytes: i64,
}

impl Shared {
    /// All but the commit itself. `None` if the transactions needed nothing of the database.
    pub(super) async fn write(
        &self,
        db: &Object,
        transactions: &mut [Box<dyn Transaction>],
    ) -> Result<Option<Effects>, Trouble> {
        let needs_sync = transactions.iter().any(|transaction| transaction.needs_sync());
        let mut begin =
            if needs_sync { "BEGIN;" } else { "BEGIN; SET LOCAL synchronous_commit = off;" };
        let mut known = BTreeMap::new();
        let (mut sheets, values) = loop {
            let (sheets, values) = self.sketch(&known, transactions)?;
            let missed = Vec::from_iter(sheets.iter().filter(|(_, sheet)| sheet.has_missed()));
            if missed.is_empty() {
                break (sheets, values);
            }
            let locks = schema::locks(missed.iter().map(|(queue, _)| *queue));
            db.batch_execute(&[std::mem::take(&mut begin), &locks].concat()).await?;
            self.fetch(db, &missed, &mut known).await?;
        };
        sheets.retain(|_, sheet| sheet.has_changes());
        if !begin.is_empty() {
            if sheets.is_empty() && values.is_empty() {
                return Ok(None);
            }
            db.batch_execute(begin).await?;
        }
        let growth = self.write_entries(db, &sheets).await?;
        write_values(db, &values).await?;

        let (seat, stamp) = (*self.seat.borrow(), fastrand::i64(..));
        let leases = sheets.iter_mut().filter(|(_, sheet)| !sheet.leases.is_empty());
        let leases =
            leases.map(|(queue, sheet)| (queue.clone(), std::mem::take(&mut sheet.leases)));
        let leases = leases.collect();
        seat.fence(db, self.sequence.tick(), stamp).await?;
        let published = self.leases.publish(db, seat.slot, &leases);
        let ((), tallies) = try_join(published, tally(db, &sheets, &growth)).await?;
        Ok(Some(Effects { stamp, leases, tallies }))
    }

    fn sketch(
        &self,
        known: &BTreeMap<QueueId, Known>,
        transactions: &mut [Box<dyn Transaction>],
    ) -> Result<(Sheets, Values), Trouble> {
        let (sheets, values) = Default::default();
        let mut sketch =
            Sketch { known, leases: &self.leases, key_in: self.key_in, sheets, values };
        let mut tables = Tables { draft: &mut sketch, sequence: &self.sequence };
        let outcome =
            transactions.iter_mut().try_for_each(|transaction| transaction.run(&mut tables));
        match outcome {
            Err(error) if !sketch.sheets.values().any(Sheet::has_missed) => Err(error.into()),
            _ => Ok((sketch.sheets, sketch.values)),
        }
    }

    async fn fetch(
        &self,
        db: &Object,
        missed: &[(&QueueId, &Sheet)],
        known: &mut BTreeMap<QueueId, Known>,
    ) -> Result<(), Trouble> {
        let slot = self.seat.borrow().slot;
        let fetches: Vec<_> = missed
            .iter()
            .map(|(queue, sheet)| {
                read::fetch(db, slot, queue, &sheet.missed_ranks, &sheet.missed_keys)
            })
            .collect();
        for ((queue, sheet), found) in missed.iter().zip(try_join_all(fetches).await?) {
            let known = known.entry(QueueId::clone(queue)).or_default();
            known.keys.extend(sheet.missed_keys.iter().map(|key| (key.clone(), None)));
            known.entries.extend(sheet.missed_ranks.iter().map(|&rank| (rank, None)));
            for (entry, is_leased_elsewhere) in found {
                known.leased_elsewhere.extend(is_leased_elsewhere.then_some(entry.rank));
                known.keys.extend(entry.unique.clone().map(|key| (key, Some(entry.rank))));
                known.entries.insert(entry.rank, Some(entry));
            }
        }
        Ok(())
    }

    /// Returns each sheet's growth. What was deleted is counted by the database, since another node may
    /// have replaced an entry that this one had leased.
    async fn write_entries(&self, db: &Object, sheets: &Sheets) -> Result<Vec<Growth>, Trouble> {
        let (delete, clear) = (db.prepare_cached(DELETE).await?, db.prepare_cached(CLEAR).await?);
        let shrink = async |queue, sheet: &Sheet| {
            let (id, lane) = address(queue);
            let (ranks, (firsts, lasts)) =
                (Vec::from_iter(sheet.deleted.iter().copied().map(Wide::from)), runs(sheet));
            let gone = match sheet {
                Sheet { is_cleared: true, .. } => db.query_one(&clear, &[&id, &lane]).await?,
                _ if ranks.is_empty() => return Ok(Growth::default()),
                _ => db.query_one(&delete, &[&id, &lane, &ranks, &firsts, &lasts]).await?,
            };
            let (len, bytes): (i64, i64) = (gone.try_get(0)?, gone.try_get(1)?);
            Ok::<_, Trouble>(Growth { len: -len, bytes: -bytes })
        };
        let deletions: Vec<_> = sheets.iter().map(|(queue, sheet)| shrink(queue, sheet)).collect();
        let mut growth = try_join_all(deletions).await?;

        type Columns<'a> = (
            Vec<i64>,
            Vec<i64>,
            Vec<Wide>,
            Vec<Option<i64>>,
            Vec<Option<Wide>>,
            Vec<Option<&'a [u8]>>,
            Vec<&'a [u8]>,
        );
        let mut columns = Columns::default();
        for ((queue, sheet), growth) in sheets.iter().zip(&mut growth) {
            let (id, lane) = address(queue);
            columns.extend(sheet.inserted.values().map(|entry| {
                *growth = Growth { len: growth.len + 1, bytes: growth.bytes + entry.size() as i64 };
                let (unique, key) = (entry.unique.as_deref(), affinity(self.key_in, queue, entry));
                let digest = unique.map(|unique| schema::digest((id, lane), unique));
                (id, lane, Wide::from(entry.rank), key, digest, unique, &entry.value[..])
            }));
        }
        let (ids, lanes, ranks, keys, digests, uniques, values) = &columns;
        if !ids.is_empty() {
            let insert = db.prepare_cached(INSERT).await?;
            db.execute(&insert, &[ids, lanes, ranks, keys, digests, uniques, values]).await?;
        }
        Ok(growth)
    }
}

/// The ends of each run of deleted ranks that one node gave out in a row. One look in the index finds a whole run.
fn runs(sheet: &Sheet) -> (Vec<Wide>, Vec<Wide>) {
    let mut ranks = Vec::from_iter(sheet.deleted.iter().copied());
    ranks.sort_unstable();
    let runs = ranks.chunk_by(|a, b| a.order == b.order && b.sequence - a.sequence == SLOTS);
    runs.map(|run| (Wide::from(run[0]), Wide::from(run[run.len() - 1]))).unzip()
}

async fn write_values(db: &Object, values: &Values) -> Result<(), Trouble> {
    for (key, value) in values {
        match value {
            Some(value) => {
                db.execute(&db.prepare_cached(SET).await?, &[&&key[..], &&value[..]]).await?
            }
            None => db.execute(&db.prepare_cached(UNSET).await?, &[&&key[..]]).await?,
        };
    }
    Ok(())
}

async fn tally(
    db: &Object,
    sheets: &Sheets,
    growth: &[Growth],
) -> Result<Vec<read::Tally>, Trouble> {
    if sheets.is_empty() {
        return Ok(Vec::new());
    }
    let mut queues = BTreeMap::new();
    let mut lanes: (Vec<_>, Vec<_>, Vec<_>, Vec<_>, Vec<_>) = Default::default();
    for ((queue, sheet), growth) in sheets.iter().zip(growth) {
        let (id, lane) = address(queue);
        let (_, total) = queues.entry(id).or_insert((queue, Growth::default()));
        *total = Growth { len: total.len + growth.len, bytes: total.bytes + growth.bytes };
        let first = Wide::from(sheet.inserted.keys().next().copied().unwrap_or(Rank::LAST));
        // Only these are asked what has changed. The others' rows stay cheap to update.
        let is_surveyed = matches!(queue.kind, Kind::Parked | Kind::Throttled);
        lanes.extend([(id, lane, growth.len, first, is_surveyed)]);
    }
    let queues: (Vec<_>, Vec<_>, Vec<_>, Vec<_>, Vec<_>) = queues
        .into_iter()
        .map(|(id, (queue, Growth { len, bytes }))| {
            (id, schema::name(queue), queue.kind == Kind::Parked, len, bytes)
        })
        .collect();
    let (of_queues, of_lanes) =
        (db.prepare_cached(TALLY_QUEUES).await?, db.prepare_cached(TALLY_LANES).await?);
    // Sent in this order, without waiting in between.
    let (rows, _) = try_join(
        db.query(&of_queues, &[&queues.0, &queues.1, &queues.2, &queues.3, &queues.4]),
        db.execute(&of_lanes, &[&lanes.0, &lanes.1, &lanes.2, &lanes.3, &lanes.4]),
    )
    .await?;
    rows.iter().map(read::Tally::of).collect()
}
