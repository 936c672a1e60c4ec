//! Claims and other reads.

use bytes::Bytes;
use deadpool_postgres::Object;
use foldhash::HashSet;
use futures_util::future::{try_join_all, try_join3};
use tokio_postgres::Row;

use super::leases::{Change, Changes};
use super::schema::{self, Wide, address};
use super::{Shared, Trouble, affinity};
use crate::store::worker::{Answer, Read};
use crate::store::{Claim, Claimed, Entry, Holder, Lanes, MAX_PAGE_BYTES, QueueId, Rank, Usage};

/// Up to `$5` entries from `$3` to `$4`, with values until `$6` bytes are reached. If `$7` is a slot,
/// it passes over the ranks `$8`, the other nodes' leases, and the keys of those leases; it gives up on
/// a long run of such keys, which the node that has them will work through.
const RANGE: &str = "
    WITH others AS (SELECT * FROM humpyard_leases WHERE queue = $1 AND lane = $2 AND slot <> $7)
    SELECT rank, unique_key,
        CASE WHEN sum(octet_length(value)) OVER so_far - octet_length(value) < $6::bigint THEN value END
    FROM (
        SELECT * FROM (
            SELECT rank, affinity, unique_key, value FROM humpyard_entries
            WHERE queue = $1 AND lane = $2 AND rank <= $4
                AND rank >= (SELECT greatest(first, $3) FROM humpyard_lanes WHERE queue = $1 AND lane = $2)
                AND rank NOT IN (SELECT unnest(ranks) FROM others UNION ALL SELECT unnest($8::uuid[]))
            ORDER BY rank LIMIT $5::bigint + 4096
        ) unleased
        WHERE affinity IS NULL OR affinity NOT IN (SELECT unnest(affinities) FROM others)
        ORDER BY rank LIMIT $5::bigint
    ) chosen
    WINDOW so_far AS (ORDER BY rank ROWS UNBOUNDED PRECEDING)";
const IS_CONTESTED: &str =
    "SELECT EXISTS (SELECT FROM humpyard_leases WHERE queue = $1 AND lane = $2 AND slot <> $3)";
const FETCH: &str = "
    SELECT rank, unique_key, value,
        rank IN (SELECT unnest(ranks) FROM humpyard_leases WHERE queue = $1 AND lane = $2 AND slot <> $3)
    FROM humpyard_entries WHERE ctid = ANY (ARRAY(
        SELECT (SELECT ctid FROM humpyard_entries WHERE queue = $1 AND lane = $2 AND rank = wanted)
        FROM unnest($4::uuid[]) wanted
        UNION ALL
        SELECT (SELECT ctid FROM humpyard_entries WHERE digest = wanted) FROM unnest($5::uuid[]) wanted))";
const LANES: &str =
    "SELECT lane, len, edition FROM humpyard_lanes WHERE queue = $1 AND edition > $2";
const NEXT_LANES: &str = "SELECT lane, len, edition FROM humpyard_lanes WHERE queue = $1 AND lane >= $2 ORDER BY lane LIMIT $3";

const VALUES: &str =
    "SELECT key, value FROM humpyard_values WHERE key >= $1 AND key < $1 || '\\xff'::bytea";
const TALLIES: &str =
    "SELECT name, len, bytes, edition FROM humpyard_queues WHERE is_parked OR NOT $1";

/// A row of `humpyard_queues`.
pub struct Tally {
    pub queue: QueueId,
    pub usage: Usage,
    pub edition: u64,
}

impl Tally {
    pub fn of(row: &Row) -> Result<Self, Trouble> {
        let number = |column| row.try_get(column).map(i64::cast_unsigned);
        let usage = Usage { len: number(1)?, bytes: number(2)? };
        Ok(Self { queue: schema::parse_name(row.try_get(0)?)?, usage, edition: number(3)? })
    }
}

pub async fn tallies(db: &Object, only_parked: bool) -> Result<Vec<Tally>, Trouble> {
    db.query(&db.prepare_cached(TALLIES).await?, &[&only_parked])
        .await?
        .iter()
        .map(Tally::of)
        .collect()
}

/// The entries of these ranks and unique keys, and whether another node has leased each.
pub async fn fetch(
    db: &Object,
    slot: i64,
    queue: &QueueId,
    ranks: &[Rank],
    uniques: &[Bytes],
) -> Result<Vec<(Entry, bool)>, Trouble> {
    let (id, lane) = address(queue);
    let ranks = Vec::from_iter(ranks.iter().copied().map(Wide::from));
    let digests = Vec::from_iter(uniques.iter().map(|unique| schema::digest((id, lane), unique)));
    let rows =
        db.query(&db.prepare_cached(FETCH).await?, &[&id, &lane, &slot, &ranks, &digests]).await?;
    let mut found = Vec::with_capacity(rows.len());
    for row in &rows {
        found.extend(schema::entry(row)?.zip(Some(row.try_get(3)?)));
    }
    Ok(found)
}

/// The queue in which it takes leases, if it does.
pub fn leases_in(read: &Read) -> Option<&QueueId> {
    match read {
        Read::Claim(queue, _) | Read::Lease(queue, _) => Some(queue),
        Read::Scan(..) | Read::Lanes(..) | Read::NextLanes(..) | Read::Values(_) => None,
    }
}

struct Range<'a> {
    queue: &'a QueueId,
    ranks: [Rank; 2],
    count: usize,
    bytes: usize,
    /// For a claim: this node's slot, and what it has leased.
    claimant: Option<(i64, &'a [Wide])>,
}

impl Range<'_> {
    /// The entries that fit, and the rank of the first that did not.
    async fn read(self, db: &Object) -> Result<(Vec<Entry>, Option<Rank>), Trouble> {
        let bigint = |number: usize| number.min(i32::MAX as usize) as i64;
        let ((id, lane), [from, to]) = (address(self.queue), self.ranks.map(Wide::from));
        let (count, bytes) = (bigint(self.count) + 1, bigint(self.bytes));
        let (slot, own) = (self.claimant.map(|(slot, _)| slot), self.claimant.map(|(_, own)| own));
        let range = db.prepare_cached(RANGE).await?;
        let rows = db.query(&range, &[&id, &lane, &from, &to, &count, &bytes, &slot, &own]).await?;
        let mut entries = Vec::with_capacity(rows.len());
        for row in &rows {
            match schema::entry(row)?.filter(|_| entries.len() < self.count) {
                Some(entry) => entries.push(entry),
                None => return Ok((entries, Some(row.try_get::<_, Wide>(0)?.into()))),
            }
        }
        Ok((entries, None))
    }
}

impl Shared {
    /// The caller has the locks of the queues in which leases are taken.
    pub(super) async fn read(
        &self,
        db: &Object,
        mut reads: &[Read],
    ) -> Result<(Vec<Answer>, Changes), Trouble> {
        let (mut answers, mut taken) = (Vec::new(), Changes::new());
        // Reads go out together, but a claim must see what an earlier one in its lane has taken.
        while !reads.is_empty() {
            let mut lanes = HashSet::default();
            let is_new =
                |read: &&Read| leases_in(read).is_none_or(|queue| lanes.insert(queue.clone()));
            let wave;
            (wave, reads) = reads.split_at(reads.iter().take_while(is_new).count());
            let asking: Vec<_> = wave.iter().map(|read| self.answer(db, read, &taken)).collect();
            for (read, answer) in wave.iter().zip(try_join_all(asking).await?) {
                if let Answer::Claimed(Claimed { entries, .. }) | Answer::Entries(entries) = &answer
                    && let Some(queue) = leases_in(read).filter(|_| !entries.is_empty())
                {
                    let lease = |entry: &Entry| {
                        (entry.rank, Change::Taken(affinity(self.key_in, queue, entry)))
                    };
                    taken.entry(queue.clone()).or_default().extend(entries.iter().map(lease));
                }
                answers.push(answer);
            }
        }
        Ok((answers, taken))
    }

    async fn answer(&self, db: &Object, read: &Read, taken: &Changes) -> Result<Answer, Trouble> {
        Ok(match read {
            Read::Claim(queue, claim) => {
                Answer::Claimed(self.claim(db, queue, *claim, taken).await?)
            }
            Read::Lease(queue, ranks) => {
                Answer::Entries(self.lease(db, queue, ranks, taken).await?)
            }
            &Read::Scan(ref queue, from, count) => {
                let ranks = [from, Rank::LAST];
                let range = Range { queue, ranks, count, bytes: MAX_PAGE_BYTES, claimant: None };
                Answer::Entries(range.read(db).await?.0)
            }
            Read::Lanes(queue, since) => {
                let (id, lanes) = (address(queue).0, db.prepare_cached(LANES).await?);
                let rows = db.query(&lanes, &[&id, &since.cast_signed()]).await?;
                Answer::Lanes(self.lanes(queue, &rows, *since)?)
            }
            Read::NextLanes(queue, count) => {
                let ((id, lane), lanes) = (address(queue), db.prepare_cached(NEXT_LANES).await?);
                let rows = db.query(&lanes, &[&id, &lane, &(*count as i64)]).await?;
                Answer::Lanes(self.lanes(queue, &rows, 0)?)
            }
            Read::Values(prefix) => {
                let rows =
                    db.query(&db.prepare_cached(VALUES).await?, &[&prefix.as_bytes()]).await?;
                let pair = |row: &Row| {
                    let bytes = |column| row.try_get(column).map(Bytes::copy_from_slice);
                    Ok::<_, Trouble>((bytes(0)?.slice(prefix.len()..), bytes(1)?))
                };
                Answer::Values(rows.iter().map(pair).collect::<Result<_, _>>()?)
            }
        })
    }

    async fn claim(
        &self,
        db: &Object,
        queue: &QueueId,
        claim: Claim,
        taken: &Changes,
    ) -> Result<Claimed, Trouble> {
        let (slot, own) = (self.seat.borrow().slot, self.leases.unclaimable(queue, taken));
        let (Claim { count, bytes, up_to }, claimant) = (claim, Some((slot, &own[..])));
        let ranks = [Rank::FIRST, Rank { order: up_to, ..Rank::LAST }];
        let due = Range { queue, ranks, count, bytes, claimant }.read(db);
        let later = async {
            let Some(order) = up_to.checked_add(1) else { return Ok(None) };
            let ranks = [Rank { order, ..Rank::FIRST }, Rank::LAST];
            Ok(Range { queue, ranks, count: 0, bytes: 0, claimant }.read(db).await?.1)
        };
        // Asked first: if nobody had leases then, the entries are read as their last holder left them.
        let ((id, lane), contested) = (address(queue), db.prepare_cached(IS_CONTESTED).await?);
        let is_contested =
            async { Ok(db.query_one(&contested, &[&id, &lane, &slot]).await?.try_get(0)?) };
        let (is_contested, (entries, left), later) = try_join3(is_contested, due, later).await?;
        Ok(Claimed { entries, next: left.or(later).map(|rank| rank.order), is_contested })
    }

    async fn lease(
        &self,
        db: &Object,
        queue: &QueueId,
        ranks: &[Rank],
        taken: &Changes,
    ) -> Result<Vec<Entry>, Trouble> {
        let slot = self.seat.borrow().slot;
        let is_free = |rank| {
            self.leases.holder(queue, rank) == Holder::Nobody
                && taken.get(queue).is_none_or(|taken| !taken.contains_key(&rank))
        };
        let found = fetch(db, slot, queue, ranks, &[]).await?.into_iter();
        let free = found
            .filter(|(entry, is_leased_elsewhere)| !is_leased_elsewhere && is_free(entry.rank));
        let mut entries = Vec::from_iter(free.map(|(entry, _)| entry));
        entries.sort_unstable_by_key(|entry| entry.rank);
        Ok(entries)
    }

    fn lanes(&self, queue: &QueueId, rows: &[Row], since: u64) -> Result<Lanes, Trouble> {
        let mut found = Lanes { lanes: Vec::new(), edition: since };
        for row in rows {
            let number = |column| row.try_get(column).map(i64::cast_unsigned);
            let lane = schema::lane_of(row.try_get(0)?);
            found
                .lanes
                .push((lane, number(1)?.saturating_sub(self.leases.count(&queue.lane(lane)))));
            found.edition = found.edition.max(number(2)?);
        }
        found.lanes.sort_unstable();
        Ok(found)
    }
}
