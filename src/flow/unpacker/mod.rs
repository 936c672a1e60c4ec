//! Cuts payloads and uploads into a message for each record, in bounded memory.
//!
//! A *parcel* is stored whole and acknowledged. Its records are then read as from any other source,
//! by a [`Pump`], with a bookmark so that a restart goes on where it left off.

mod parcel;
mod source;

use std::sync::Arc;

use arc_swap::ArcSwap;
use async_trait::async_trait;
use parking_lot::Mutex;

use source::Parcels;

use super::{
    Batch, Context, Demand, Feed, Next, Node, Outlet, Pump, Resident, Residents, SourceState,
    state, upload,
};
use crate::formats::Reading;
use crate::message::{Custody, Message};
use crate::store::{Entry, Kind, Op, QueueId, Rank};

pub struct Unpacker {
    queue: QueueId,
    context: Arc<Context>,
    reading: Arc<ArcSwap<Reading>>,
    /// Held while a downloaded file is copied into the store, which bounds the memory for that.
    copying: Arc<tokio::sync::Mutex<()>>,
    pump: Mutex<(Option<Pump>, Option<tokio::sync::watch::Receiver<SourceState>>)>,
}

impl Unpacker {
    pub fn wire(
        reading: &Reading,
        outlet: Outlet,
        next: Next,
        residents: &mut Residents,
    ) -> Arc<Self> {
        let (context, path) = (Arc::clone(&outlet.context), Arc::clone(&outlet.station.path));
        let unpacker = residents.get(&path, Some(Kind::Unpacking), || {
            let (queue, reading) = (
                QueueId::new(Kind::Unpacking, &path),
                ArcSwap::from_pointee(reading.clone()).into(),
            );
            Arc::new(Self {
                queue,
                context: Arc::clone(&context),
                reading,
                copying: Arc::default(),
                pump: Mutex::default(),
            })
        });
        unpacker.reading.store(reading.clone().into());
        let feed = Feed { next, outlet, max_size: usize::MAX, encoding: None };
        match &mut *unpacker.pump.lock() {
            (Some(pump), _) => pump.direct(feed),
            (pump, predecessor) => {
                let source =
                    Parcels::new(unpacker.queue.clone(), context, Arc::clone(&unpacker.reading));
                *pump = Some(Pump::spawn(Box::new(source), feed, predecessor.take()));
            }
        }
        unpacker
    }
}

impl Resident for Unpacker {
    fn retire(&self) {
        let (pump, predecessor) = &mut *self.pump.lock();
        *predecessor = pump.take().map(|pump| pump.state.clone()).or(predecessor.take());
    }
}

#[async_trait]
impl Node for Unpacker {
    async fn room(&self, demand: Demand) -> usize {
        if demand.custody == Custody::Source {
            self.context.store.space().await;
        }
        usize::MAX
    }

    fn push(&self, mut batch: Batch) {
        let store = &self.context.store;
        if store.is_shared() {
            // Any node may read the parcel, and only this one has the file.
            for envelope in batch.extract_if(.., |each| each.message.meta.download().is_some()) {
                let (store, queue, turn) =
                    (store.clone(), self.queue.clone(), Arc::clone(&self.copying));
                self.context.spawn(async move {
                    let _turn = turn.lock().await;
                    _ = upload::store_download(&store, queue, envelope).await;
                });
            }
        }
        let entry = |(sequence, message): (u64, &Message)| Entry {
            rank: Rank { order: 0, sequence },
            value: message.encode(),
            unique: None,
        };
        let messages = batch.iter().map(|each| &each.message);
        let entries = store.sequence(batch.len()).zip(messages).map(entry).collect();
        let acks = batch.into_iter().map(|each| each.ack).collect();
        state::keep(store, vec![Op::Put(self.queue.clone(), entries)], acks);
    }
}
