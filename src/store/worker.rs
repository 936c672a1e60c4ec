//! The one task that touches the disk. It serves all waiting requests as a group.

use std::time::Duration;

use tokio::sync::{mpsc, watch};

use super::{Error, Summary, Tables};

const MAX_GROUP: usize = 1024;
const WRITE_RETRY: Duration = Duration::from_secs(1);

pub type Synced = Box<dyn FnOnce() + Send>;
/// Reads and stages changes, and says what to do once they are durable.
type Transaction = Box<dyn FnOnce(&mut Tables) -> Result<Option<Synced>, Error> + Send>;
type Read = Box<dyn FnOnce(&mut Tables) -> Result<(), Error> + Send>;

pub enum Request {
    Commit(Transaction),
    Read(Read),
    Close,
}

pub fn spawn(tables: Tables) -> (mpsc::UnboundedSender<Request>, watch::Receiver<Summary>) {
    let (sender, mut requests) = mpsc::unbounded_channel();
    let (summary, observed) = watch::channel(Summary::default());
    publish(&summary, &tables);
    tokio::spawn(async move {
        if let Err(error) = serve(tables, &mut requests, &summary).await {
            summary.send_modify(|summary| summary.failure = Some(error.to_string()));
        }
    });
    (sender, observed)
}

async fn serve(
    tables: Tables,
    requests: &mut mpsc::UnboundedReceiver<Request>,
    summary: &watch::Sender<Summary>,
) -> Result<(), Error> {
    let mut worker = Box::new(Worker { tables, group: Group::default(), has_unsynced: false });
    let mut received = Vec::new();
    while !worker.group.closing && requests.recv_many(&mut received, MAX_GROUP).await > 0 {
        worker.group.extend(received.drain(..));
        loop {
            let write_error;
            (worker, write_error) = offload(worker, Worker::serve_group).await?;
            summary.send_if_modified(|summary| {
                let previous = std::mem::replace(&mut summary.write_error, write_error.clone());
                match (&previous, &write_error) {
                    (None, Some(error)) => tracing::error!(error, "cannot write to the store"),
                    (Some(_), None) => tracing::info!("the store takes writes again"),
                    _ => {}
                }
                previous != write_error
            });
            if write_error.is_none() {
                break;
            }
            tokio::time::sleep(WRITE_RETRY).await;
        }
        publish(summary, &worker.tables);
        worker.group.synced.drain(..).for_each(|synced| synced());
    }
    offload(worker, |worker| worker.tables.disk().close()).await.map(drop)
}

fn publish(summary: &watch::Sender<Summary>, tables: &Tables) {
    summary.send_if_modified(|summary| {
        let changed = summary.queues != *tables.totals();
        if changed {
            summary.queues.clone_from(tables.totals());
            summary.bytes = summary.queues.values().map(|usage| usage.bytes).sum();
        }
        changed
    });
}

/// One short blocking call for each group. A permanent one would stop a paused clock.
async fn offload<T: Send + 'static>(
    mut worker: Box<Worker>,
    work: fn(&mut Worker) -> Result<T, Error>,
) -> Result<(Box<Worker>, T), Error> {
    let latency = worker.tables.disk().simulated_latency();
    let run = move || work(&mut worker).map(|output| (worker, output));
    match latency {
        None => {
            tokio::task::spawn_blocking(run).await.map_err(|e| Error::Stopped(e.to_string()))?
        }
        Some(latency) => {
            tokio::time::sleep(latency).await;
            run()
        }
    }
}

struct Worker {
    tables: Tables,
    group: Group,
    has_unsynced: bool,
}

#[derive(Default)]
struct Group {
    transactions: Vec<Transaction>,
    synced: Vec<Synced>,
    reads: Vec<Read>,
    closing: bool,
}

impl Group {
    fn extend(&mut self, requests: impl Iterator<Item = Request>) {
        for request in requests {
            match request {
                Request::Commit(transaction) => self.transactions.push(transaction),
                Request::Read(read) => self.reads.push(read),
                Request::Close => self.closing = true,
            }
        }
    }
}

impl Worker {
    /// `Ok(Some(_))` is a failed write, which a full disk causes and another call may get past.
    fn serve_group(&mut self) -> Result<Option<String>, Error> {
        let Self { tables, group, has_unsynced } = self;
        for transaction in group.transactions.drain(..) {
            group.synced.extend(transaction(tables)?);
        }
        tables.tally()?;
        // A transaction that only read has nothing to sync, unless what it read is itself unsynced.
        let sync = !group.synced.is_empty();
        if tables.has_staged() || (sync && *has_unsynced) {
            *has_unsynced = true;
            tables.disk().create()?;
            if let Err(error) = tables.flush(sync) {
                return Ok(Some(error.to_string()));
            }
            *has_unsynced = !sync;
        }
        group.reads.drain(..).try_for_each(|read| read(tables))?;
        Ok(None)
    }
}
