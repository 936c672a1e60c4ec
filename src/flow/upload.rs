//! An uploaded file, kept in the store in chunks until its last record is safe.

use std::io::{self, Read};

use bytes::{Buf, Bytes};
use tokio::runtime::Handle;

use super::{Context, jobs};
use crate::message::{Message, Share};
use crate::store::{Entry, Error, Kind, Op, QueueId, Rank, Store, Tables};
use crate::units::KIB;

const CHUNK: usize = 256 * KIB;
/// Chunks written between two waits for the store.
const WRITE_AHEAD: u64 = 8;
/// No pipeline can have this name.
const OWNER: &str = "#uploads";
/// The first entry of a finished upload.
const SEAL: Rank = Rank { order: -1, sequence: 0 };

fn queue(lane: u64) -> QueueId {
    QueueId::new(Kind::Upload, OWNER).lane(lane)
}

fn rank(chunk: u64) -> Rank {
    Rank { order: 0, sequence: chunk }
}

/// An upload in progress. Dropped before [`Self::submit`], it is deleted.
pub struct Upload {
    store: Store,
    lane: u64,
    chunks: u64,
    buffer: Vec<u8>,
    submitted: bool,
}

impl Upload {
    pub fn new(store: &Store) -> Self {
        Self {
            store: store.clone(),
            lane: store.sequence(1),
            chunks: 0,
            buffer: Vec::new(),
            submitted: false,
        }
    }

    pub fn has_space(&self) -> bool {
        !self.store.is_full(&self.store.summary())
    }

    pub async fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        for part in bytes.chunks(CHUNK) {
            self.buffer.extend_from_slice(part);
            if self.buffer.len() >= CHUNK {
                self.write_chunk();
                if self.chunks.is_multiple_of(WRITE_AHEAD) {
                    self.store.committed(Vec::new()).await?;
                }
            }
        }
        Ok(())
    }

    fn write_chunk(&mut self) {
        let entry = Entry {
            rank: rank(self.chunks),
            value: std::mem::take(&mut self.buffer).into(),
            unique: None,
        };
        self.store.tidy(vec![Op::Put(queue(self.lane), vec![entry])]);
        self.chunks += 1;
    }

    /// Makes it the job `id` of the source at `path`, in one commit. Each record inherits from `message`.
    pub async fn submit(
        mut self,
        context: &Context,
        path: &str,
        id: u128,
        mut message: Message,
    ) -> Result<(), Error> {
        self.write_chunk();
        self.submitted = true;
        let rare = message.meta.rare_mut();
        (rare.upload, rare.share) = (Some(self.lane), Some(Share::whole(id, 0)));
        let seal = Entry { rank: SEAL, value: Bytes::new(), unique: None };
        let parcel = Entry {
            rank: Rank { order: 0, sequence: self.store.sequence(1) },
            value: message.encode(),
            unique: None,
        };
        let ops = [
            Op::Put(queue(self.lane), vec![seal]),
            Op::Put(QueueId::new(Kind::Unpacking, path), vec![parcel]),
        ];
        let (path, now) = (path.to_owned(), context.clock.now());
        let committed = self.store.transaction(move |tables| {
            ops.into_iter().try_for_each(|op| tables.stage(op))?;
            jobs::create(tables, id, &path, now)
        });
        committed.await
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if !self.submitted {
            let lane = self.lane;
            self.store.transact(move |tables| delete(tables, lane), drop);
        }
    }
}

pub fn delete(tables: &mut Tables, lane: u64) -> Result<(), Error> {
    tables.edit(&queue(lane), |chunks| {
        chunks.take_ranked(SEAL)?;
        (0..)
            .map(|chunk| chunks.take_ranked(rank(chunk)))
            .find(|taken| !matches!(taken, Ok(Some(_))))
            .transpose()
            .map(drop)
    })
}

/// Deletes the uploads that a crash cut short. Must run before any new one starts.
pub async fn delete_unfinished(store: &Store) -> Result<(), Error> {
    for (lane, _) in store.lanes(queue(0)).await? {
        if store.scan(queue(lane), SEAL, 1).await?.first().is_none_or(|first| first.rank != SEAL) {
            store.transaction(move |tables| delete(tables, lane)).await?;
        }
    }
    Ok(())
}

/// Reads a finished upload. It blocks, so it is for use off the executor.
pub struct Reader {
    store: Store,
    runtime: Handle,
    lane: u64,
    next_chunk: u64,
    unread: Bytes,
}

impl Reader {
    pub fn new(store: &Store, lane: u64) -> Self {
        Self {
            store: store.clone(),
            runtime: Handle::current(),
            lane,
            next_chunk: 0,
            unread: Bytes::new(),
        }
    }
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() {
            let chunk =
                self.runtime.block_on(self.store.scan(queue(self.lane), rank(self.next_chunk), 1));
            self.unread =
                chunk.map_err(io::Error::other)?.pop().map(|entry| entry.value).unwrap_or_default();
            self.next_chunk += 1;
        }
        (&mut self.unread).reader().read(buffer)
    }
}
