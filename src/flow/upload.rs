//! An uploaded file, kept in the store in chunks until its last record is safe.

use std::io::{self, Read};

use bytes::{Buf, Bytes};
use tokio::io::AsyncReadExt;
use tokio::runtime::Handle;

use super::{Context, jobs};
use crate::message::{Envelope, Message, Share};
use crate::store::{Claim, Entry, Error, Holder, Kind, Op, QueueId, Rank, Store, Work};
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

/// The first entry of an unfinished one, leased by the node that is receiving it.
fn marker(lane: u64) -> Rank {
    Rank { order: -2, sequence: lane }
}

fn blank(rank: Rank) -> Vec<Entry> {
    vec![Entry { rank, value: Bytes::new(), unique: None }]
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
        let lane = store.rank(0).sequence;
        store.tidy(vec![Op::PutLeased(queue(lane), blank(marker(lane)))]);
        Self { store: store.clone(), lane, chunks: 0, buffer: Vec::new(), submitted: false }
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
        self,
        context: &Context,
        path: &str,
        id: u128,
        mut message: Message,
    ) -> Result<(), Error> {
        message.meta.rare_mut().share = Some(Share::whole(id, 0));
        let (parcels, path, now) =
            (QueueId::new(Kind::Unpacking, path), path.to_owned(), context.clock.now());
        self.seal(parcels, message, move |tables| jobs::create(tables, id, &path, now)).await
    }

    /// Adds `message` to `parcels` as the one that stands for this upload, in one commit with `also`.
    async fn seal(
        mut self,
        parcels: QueueId,
        mut message: Message,
        also: impl Work<()>,
    ) -> Result<(), Error> {
        self.write_chunk();
        self.submitted = true;
        let lane = self.lane;
        message.meta.rare_mut().upload = Some(lane);
        let parcel = Entry { rank: self.store.rank(0), value: message.encode(), unique: None };
        let ops = [
            Op::Remove(queue(lane), vec![marker(lane)]),
            Op::Put(queue(lane), blank(SEAL)),
            Op::Put(parcels, vec![parcel]),
        ];
        let is_whole = self.store.transaction(move |tables| {
            // Once this node is taken for dead, another may delete what it has received.
            if tables.edit(&queue(lane), |chunks| Ok(chunks.holder(marker(lane))))?
                != Holder::ThisNode
            {
                return tables.apply(&[ops[0].clone(), delete(lane)]).map(|()| false);
            }
            tables.apply(&ops)?;
            also(tables).map(|()| true)
        });
        let interrupted = || Error::Stopped("the store was out of reach during the upload".into());
        is_whole.await?.then_some(()).ok_or_else(interrupted)
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if !self.submitted {
            self.store.tidy(vec![delete(self.lane)]);
        }
    }
}

/// Makes a parcel of a message and its downloaded file. If the file cannot be read, the parcel goes
/// without it, and whoever opens that makes the dead letter.
pub async fn store_download(
    store: &Store,
    parcels: QueueId,
    Envelope { message, ack }: Envelope,
) -> Result<(), Error> {
    let copy = async || {
        let mut file = tokio::fs::File::from_std(message.meta.download()?.open().ok()?);
        let (mut upload, mut chunk) = (Upload::new(store), vec![0; CHUNK]);
        while let count @ 1.. = file.read(&mut chunk).await.ok()? {
            upload.write(&chunk[..count]).await.ok()?;
        }
        Some(upload)
    };
    while let Some(upload) = copy().await {
        // It fails if this node was taken for dead meanwhile.
        if upload.seal(parcels.clone(), message.clone(), |_| Ok(())).await.is_ok() {
            ack.safe();
            return Ok(());
        }
        store.committed(Vec::new()).await?;
    }
    let parcel = Entry { rank: store.rank(0), value: message.encode(), unique: None };
    store.committed(vec![Op::Put(parcels, vec![parcel])]).await.map(|()| ack.safe())
}

pub fn delete(lane: u64) -> Op {
    Op::Clear(queue(lane))
}

/// Deletes the uploads that a crash cut short. Must run before this node starts any.
pub async fn delete_unfinished(store: &Store) -> Result<(), Error> {
    for (lane, _) in store.lanes(queue(0), 0).await?.lanes {
        let first = store.claim(queue(lane), Claim { count: 0, bytes: 0, up_to: i64::MAX }).await?;
        if first.next != Some(SEAL.order) && !first.is_contested {
            store.committed(vec![delete(lane)]).await?;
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
            let read = |from| {
                let found = self.runtime.block_on(self.store.scan(queue(self.lane), from, 1));
                found.map(|mut entries| entries.pop()).map_err(io::Error::other)
            };
            self.unread = match read(rank(self.next_chunk))? {
                Some(chunk) => chunk.value,
                None if read(SEAL)?.is_some() => Bytes::new(),
                // Not its end: the last line would be cut short.
                None => return Err(io::Error::other("the upload has been deleted")),
            };
            self.next_chunk += 1;
        }
        (&mut self.unread).reader().read(buffer)
    }
}
