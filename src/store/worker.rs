//! The one task that touches the backend. It serves all waiting requests as a group.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::sync::{mpsc, oneshot, watch};

use super::transaction::Transaction;
use super::{Claim, Claimed, Entry, Error, Lanes, QueueId, Rank, Summary};

const MAX_GROUP: usize = 1024;
const RETRY: Duration = Duration::from_secs(1);

#[async_trait]
pub trait Backend: Send {
    /// Commits the group's transactions, and then answers its reads. After a passing setback it is
    /// called again with the same group, until it succeeds.
    async fn serve(&mut self, group: &mut Group) -> Result<(), Setback>;

    /// Brings the summary up to date, and says whether that changed it.
    fn summarise(&self, summary: &mut Summary) -> bool;

    /// Waits until an empty group should be served, to hear of other nodes.
    async fn tick(&mut self) {
        std::future::pending::<()>().await;
    }

    async fn close(&mut self) -> Result<(), Error>;
}

pub enum Setback {
    /// Such as a full disk, or a database that is restarting.
    Passing(String),
    Fatal(Error),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

pub enum Request {
    Commit(Box<dyn Transaction>),
    Read(Read, oneshot::Sender<Answer>),
    Close,
}

pub enum Read {
    Claim(QueueId, Claim),
    Lease(QueueId, Vec<Rank>),
    Scan(QueueId, Rank, usize),
    Lanes(QueueId, u64),
    /// From the id's own lane on.
    NextLanes(QueueId, usize),
    Values(String),
}

pub enum Answer {
    Claimed(Claimed),
    Entries(Vec<Entry>),
    Lanes(Lanes),
    Values(Vec<(Bytes, Bytes)>),
}

#[derive(Default)]
pub struct Group {
    pub transactions: Vec<Box<dyn Transaction>>,
    /// The transactions need not be run again.
    pub is_staged: bool,
    pub reads: Vec<Read>,
    /// One for each read.
    pub answers: Vec<Answer>,
}

/// For each queue, a number that changes when another node has changed the queue.
pub type Editions = BTreeMap<QueueId, u64>;

pub fn spawn(
    backend: Box<dyn Backend>,
) -> (mpsc::UnboundedSender<Request>, watch::Receiver<Summary>) {
    let (sender, mut requests) = mpsc::unbounded_channel();
    let (summary, observed) = watch::channel(Summary::default());
    summary.send_if_modified(|summary| backend.summarise(summary));
    tokio::spawn(async move {
        if let Err(error) = serve(backend, &mut requests, &summary).await {
            summary.send_modify(|summary| summary.failure = Some(error.to_string()));
        }
    });
    (sender, observed)
}

async fn serve(
    mut backend: Box<dyn Backend>,
    requests: &mut mpsc::UnboundedReceiver<Request>,
    summary: &watch::Sender<Summary>,
) -> Result<(), Error> {
    let (mut received, mut is_closing) = (Vec::new(), false);
    while !is_closing {
        tokio::select! {
            biased;
            count = requests.recv_many(&mut received, MAX_GROUP) => is_closing = count == 0,
            () = backend.tick() => {}
        }
        let (mut group, mut replies) = (Group::default(), Vec::new());
        for request in received.drain(..) {
            match request {
                Request::Commit(transaction) => group.transactions.push(transaction),
                Request::Read(read, reply) => {
                    group.reads.push(read);
                    replies.push(reply);
                }
                Request::Close => is_closing = true,
            }
        }
        while let Err(setback) = backend.serve(&mut group).await {
            match setback {
                Setback::Passing(error) => report(summary, Some(&error)),
                Setback::Fatal(error) => return Err(error),
            }
            tokio::time::sleep(RETRY).await;
        }
        report(summary, None);
        summary.send_if_modified(|summary| backend.summarise(summary));
        replies.into_iter().zip(group.answers).for_each(|(reply, answer)| _ = reply.send(answer));
        group.transactions.into_iter().for_each(Transaction::finish);
    }
    backend.close().await
}

fn report(summary: &watch::Sender<Summary>, error: Option<&str>) {
    summary.send_if_modified(|summary| {
        let previous = std::mem::replace(&mut summary.write_error, error.map(Into::into));
        match (&previous, error) {
            (None, Some(error)) => tracing::error!(error, "cannot write to the store"),
            (Some(_), None) => tracing::info!("the store takes writes again"),
            _ => {}
        }
        previous.as_deref() != error
    });
}
