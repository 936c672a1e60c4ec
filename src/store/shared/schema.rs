//! The tables, and how the store's names are spelled in them.

use bytes::{BufMut, Bytes, BytesMut};
use deadpool_postgres::Object;
use tokio_postgres::Row;
use tokio_postgres::types::{FromSql, IsNull, ToSql, Type, accepts, to_sql_checked};

use super::Trouble;
use crate::store::{Entry, Error, QueueId, Rank};

const FORMAT_VERSION: i32 = 1;

type SqlError = Box<dyn std::error::Error + Sync + Send>;

/// Makes the tables if there are none.
pub async fn prepare(db: &Object) -> Result<(), Trouble> {
    db.batch_execute("BEGIN; SELECT pg_advisory_xact_lock(hashtext('humpyard_format'))").await?;
    let exists = "SELECT EXISTS (SELECT FROM pg_tables
                  WHERE tablename = 'humpyard_format' AND schemaname = current_schema())";
    if !db.query_one(exists, &[]).await?.try_get::<_, bool>(0)? {
        db.batch_execute(include_str!("schema.sql")).await?;
    }
    let found: i32 = db.query_one("SELECT version FROM humpyard_format", &[]).await?.try_get(0)?;
    if found != FORMAT_VERSION {
        return Err(Trouble::Fatal(Error::Database(format!(
            "its tables have format version {found}, and this build reads up to {FORMAT_VERSION}; \
             upgrade humpyard"
        ))));
    }
    Ok(db.batch_execute("COMMIT").await?)
}

/// Statements that take each owner's lock until the transaction ends, in one order for all nodes.
pub fn locks<'a>(queues: impl Iterator<Item = &'a QueueId>) -> String {
    let owners = queues.map(|queue| hash(queue.owner.as_bytes()) as i32);
    let lock = |owner| {
        format!(
            "SELECT pg_advisory_xact_lock('humpyard_queues'::regclass::oid::int, ({owner})::int);"
        )
    };
    std::collections::BTreeSet::from_iter(owners).into_iter().map(lock).collect()
}

pub fn hash(bytes: &[u8]) -> i64 {
    xxhash_rust::xxh3::xxh3_64(bytes).cast_signed()
}

/// The same for all of its lanes.
pub fn name(queue: &QueueId) -> String {
    serde_json::json!([queue.owner, queue.kind]).to_string()
}

pub fn parse_name(name: &str) -> Result<QueueId, Error> {
    let (owner, kind) = serde_json::from_str(name)
        .map_err(|_| Error::Database(format!("it has a queue of an unknown kind: {name}")))?;
    Ok(QueueId { owner, kind, lane: 0 })
}

/// The `queue` and `lane` columns.
pub fn address(queue: &QueueId) -> (i64, i64) {
    (hash(name(queue).as_bytes()), queue.lane.cast_signed() ^ i64::MIN)
}

/// The top bit is flipped, so that the column sorts as lanes do.
pub fn lane_of(column: i64) -> u64 {
    (column ^ i64::MIN).cast_unsigned()
}

pub fn digest((queue, lane): (i64, i64), unique: &[u8]) -> Wide {
    let mut digest = aws_lc_rs::digest::Context::new(&aws_lc_rs::digest::SHA256);
    [&queue.to_be_bytes()[..], &lane.to_be_bytes(), unique]
        .iter()
        .for_each(|part| digest.update(part));
    Wide(digest.finish().as_ref().first_chunk().map_or(0, |half| u128::from_be_bytes(*half)))
}

/// From the columns `rank, unique_key, value`. `None` if the value was left out.
pub fn entry(row: &Row) -> Result<Option<Entry>, Trouble> {
    let bytes =
        |column| row.try_get::<_, Option<&[u8]>>(column).map(|b| b.map(Bytes::copy_from_slice));
    let (rank, unique) = (row.try_get::<_, Wide>(0)?.into(), bytes(1)?);
    Ok(bytes(2)?.map(|value| Entry { rank, value, unique }))
}

/// A `uuid` column.
#[derive(Clone, Copy, Debug)]
pub struct Wide(u128);

impl From<Rank> for Wide {
    fn from(Rank { order, sequence }: Rank) -> Self {
        Self(u128::from((order ^ i64::MIN).cast_unsigned()) << 64 | u128::from(sequence))
    }
}

impl From<Wide> for Rank {
    fn from(Wide(bits): Wide) -> Self {
        Self { order: (bits >> 64) as i64 ^ i64::MIN, sequence: bits as u64 }
    }
}

impl ToSql for Wide {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, SqlError> {
        out.put_u128(self.0);
        Ok(IsNull::No)
    }

    accepts!(UUID);
    to_sql_checked!();
}

impl FromSql<'_> for Wide {
    fn from_sql(_: &Type, raw: &[u8]) -> Result<Self, SqlError> {
        Ok(Self(u128::from_be_bytes(raw.try_into()?)))
    }

    accepts!(UUID);
}
