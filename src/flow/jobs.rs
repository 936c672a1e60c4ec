//! Counts what became of each record of an upload.
//!
//! A message's end is committed here before it is acknowledged, as the [`Share`] of its record that it
//! stood for. Counts and records change in one transaction, so they add up at every moment.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use compact_str::CompactString;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Context;
use super::state::Slot;
use crate::clock::Time;
use crate::message::{Ack, Message, Share};
use crate::store::{Entry, Error, QueueId, Store, Table, Tables};

/// No pipeline can have this name.
const OWNER: &str = "#jobs";
const KEPT_WHEN_DONE: Duration = Duration::from_secs(7 * 86_400);
const FOR_EVER: Time = Time(i64::MAX - 1);
/// Records are stored this many lines to an entry.
const PAGE: u64 = 128;
const MAX_REASONS: usize = 200;
const MAX_TEXT: usize = 200;
/// The key of the list of the latest jobs. No job's or page's key has this length.
const RECENT: Bytes = Bytes::from_static(b"recent");
const MAX_RECENT: usize = 100;

/// Of a record's messages, the last in this order counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Ending {
    Discarded,
    Delivered,
    Dead,
}

pub struct Outcome {
    share: Share,
    result: Record,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Record {
    ending: Ending,
    reason: CompactString,
    error: String,
    /// The ranges that have ended, sorted and apart. Empty once they cover the record.
    ended: Vec<(u64, u64)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Job {
    /// The path of the source that took the upload.
    pub source: String,
    /// `None` until the upload has been read through once.
    total: Option<u64>,
    last_line: u64,
    delivered: u64,
    discarded: u64,
    dead: u64,
    reasons: BTreeMap<CompactString, u64>,
}

/// A record that was not delivered.
#[derive(Serialize)]
pub struct Failure {
    line: u64,
    outcome: Ending,
    reason: CompactString,
    #[serde(skip_serializing_if = "String::is_empty")]
    error: String,
}

type Page = BTreeMap<u64, Record>;

impl Outcome {
    pub fn new(share: Share, ending: Ending, reason: &str, error: &str) -> Self {
        let [reason, error] =
            [reason, error].map(|text| &text[..text.floor_char_boundary(MAX_TEXT)]);
        Self {
            share,
            result: Record {
                ending,
                reason: reason.into(),
                error: error.into(),
                ended: vec![(share.first, share.last)],
            },
        }
    }
}

impl Job {
    fn settled(&self) -> u64 {
        self.delivered + self.discarded + self.dead
    }

    pub fn is_done(&self) -> bool {
        self.total.is_some_and(|total| self.settled() >= total)
    }

    pub fn progress(&self) -> serde_json::Value {
        let total = self.total.unwrap_or(0).max(self.settled());
        serde_json::json!({
            "state": if self.is_done() { "done" } else { "running" },
            "total": total,
            "delivered": self.delivered,
            "discarded": self.discarded,
            "dead": self.dead,
            "pending": total - self.settled(),
            "reasons": self.reasons,
        })
    }

    pub fn pages(&self) -> std::ops::RangeInclusive<u64> {
        0..=self.last_line / PAGE
    }

    fn count(&mut self, line: u64, record: &Record) {
        self.last_line = self.last_line.max(line);
        match record.ending {
            Ending::Delivered => return self.delivered += 1,
            Ending::Discarded => self.discarded += 1,
            Ending::Dead => self.dead += 1,
        }
        let has_room =
            self.reasons.len() < MAX_REASONS || self.reasons.contains_key(&record.reason);
        *self
            .reasons
            .entry(if has_room { record.reason.clone() } else { "other".into() })
            .or_default() += 1;
    }
}

impl Record {
    /// Joins ranges that touch. Returns whether they now cover the record.
    fn settles(&mut self) -> bool {
        self.ended.sort_unstable();
        self.ended.dedup_by(|later, earlier| {
            let touches = later.0 <= earlier.1.saturating_add(1);
            earlier.1 = if touches { earlier.1.max(later.1) } else { earlier.1 };
            touches
        });
        self.ended.pop_if(|range| *range == (0, u64::MAX)).is_some()
    }
}

/// Outcomes on their way to the store. Those that gather while it is busy share a transaction.
#[derive(Default)]
pub struct Ledger(Mutex<Option<Arc<Mutex<Gathered>>>>);

type Gathered = (Vec<Outcome>, Vec<Ack>);

pub fn report(context: &Context, outcome: Outcome, ack: Ack) {
    let mut open = context.jobs.0.lock();
    let gathered = open.get_or_insert_with(|| {
        let gathered = Arc::<Mutex<Gathered>>::default();
        let (ledger, clock) = (Arc::clone(&context.jobs), context.clock);
        let (to_record, to_acknowledge) = (Arc::clone(&gathered), Arc::clone(&gathered));
        let work = move |tables: &mut Tables| {
            ledger.0.lock().take_if(|open| Arc::ptr_eq(open, &to_record));
            record(tables, &mut to_record.lock().0, clock.now())
        };
        context.store.transact(work, move |()| {
            let acks = std::mem::take(&mut to_acknowledge.lock().1);
            acks.into_iter().for_each(Ack::safe);
        });
        gathered
    });
    gathered.lock().extend([(outcome, ack)]);
}

pub fn share_of(entry: &Entry) -> Option<Share> {
    Message::decode(&entry.value).ok()?.meta.share()
}

/// For stored messages that are being deleted in this transaction.
pub fn discard_stored(
    tables: &mut Tables,
    entries: &[Entry],
    reason: &str,
    now: Time,
) -> Result<(), Error> {
    let discard = |share| Outcome::new(share, Ending::Discarded, reason, "");
    record(tables, &mut Vec::from_iter(entries.iter().filter_map(share_of).map(discard)), now)
}

pub fn record(tables: &mut Tables, outcomes: &mut [Outcome], now: Time) -> Result<(), Error> {
    outcomes.sort_by_key(|outcome| (outcome.share.job, outcome.share.line));
    for of_job in outcomes.chunk_by_mut(|a, b| a.share.job == b.share.job) {
        let id = of_job[0].share.job;
        update(tables, id, now, |table, job| {
            for of_page in of_job.chunk_by_mut(|a, b| a.share.line / PAGE == b.share.line / PAGE) {
                let mut slot =
                    Slot::<Page>::read(table, page_key(id, of_page[0].share.line / PAGE), now)?;
                let mut page = slot.take().unwrap_or_default();
                of_page.iter().for_each(|outcome| enter(&mut page, outcome, job));
                slot.write(table, &page, FOR_EVER)?;
            }
            Ok(())
        })?;
    }
    Ok(())
}

fn enter(page: &mut Page, Outcome { share, result }: &Outcome, job: &mut Job) {
    let record = page.entry(share.line).or_insert_with(|| result.clone());
    if record.ended.is_empty() {
        return;
    }
    record.ended.extend(&result.ended);
    if result.ending > record.ending {
        (record.ending, record.reason, record.error) =
            (result.ending, result.reason.clone(), result.error.clone());
    }
    if record.settles() {
        job.count(share.line, record);
    }
}

/// Changes a job that is still running. If that finishes it, its week in the store begins.
fn update(
    tables: &mut Tables,
    id: u128,
    now: Time,
    change: impl FnOnce(&mut Table<'_>, &mut Job) -> Result<(), Error>,
) -> Result<(), Error> {
    tables.edit(&QueueId::state(OWNER), |table| {
        let mut slot = Slot::<Job>::read(table, job_key(id), now)?;
        let Some(mut job) = slot.take().filter(|job| !job.is_done()) else { return Ok(()) };
        change(table, &mut job)?;
        if !job.is_done() {
            return slot.write(table, &job, FOR_EVER);
        }
        for page in job.pages() {
            if let Some(entry) = table.take(&page_key(id, page))? {
                table.insert(&Entry { rank: table.rank((now + KEPT_WHEN_DONE).0), ..entry });
            }
        }
        slot.write(table, &job, now + KEPT_WHEN_DONE)
    })
}

pub fn create(tables: &mut Tables, id: u128, source: &str, now: Time) -> Result<(), Error> {
    let job = Job { source: source.into(), ..Job::default() };
    tables.edit(&QueueId::state(OWNER), |table| {
        let mut slot = Slot::<Vec<(u128, Time)>>::read(table, RECENT, now)?;
        let recent = Vec::from_iter(
            [(id, now)].into_iter().chain(slot.take().unwrap_or_default()).take(MAX_RECENT),
        );
        slot.write(table, &recent, now + 4 * KEPT_WHEN_DONE)?;
        Slot::read(table, job_key(id), now)?.write(table, &job, FOR_EVER)
    })
}

pub fn set_total(tables: &mut Tables, id: u128, total: u64, now: Time) -> Result<(), Error> {
    update(tables, id, now, |_, job| {
        job.total = Some(total);
        Ok(())
    })
}

pub async fn find(store: &Store, id: u128, now: Time) -> Result<Option<Job>, Error> {
    store
        .consult(move |tables| {
            tables.edit(&QueueId::state(OWNER), |table| {
                Ok(Slot::read(table, job_key(id), now)?.take())
            })
        })
        .await
}

/// The latest jobs, newest first, each with its id and when it was taken.
pub async fn recent(store: &Store, now: Time) -> Result<Vec<(u128, Time, Job)>, Error> {
    let read = move |table: &mut Table<'_>| {
        let mut found = Vec::new();
        for (id, created) in
            Slot::<Vec<(u128, Time)>>::read(table, RECENT, now)?.take().unwrap_or_default()
        {
            found.extend(Slot::read(table, job_key(id), now)?.take().map(|job| (id, created, job)));
        }
        Ok(found)
    };
    store.consult(move |tables| tables.edit(&QueueId::state(OWNER), read)).await
}

/// Those in these of the job's [`Job::pages`], by line.
pub async fn failures(
    store: &Store,
    id: u128,
    pages: Vec<u64>,
    now: Time,
) -> Result<Vec<Failure>, Error> {
    let read = move |table: &mut Table<'_>| {
        let pages = pages.iter().map(|&page| {
            Ok(Slot::<Page>::read(table, page_key(id, page), now)?.take().unwrap_or_default())
        });
        pages.collect::<Result<Vec<_>, Error>>()
    };
    let pages = store.consult(move |tables| tables.edit(&QueueId::state(OWNER), &read)).await?;
    let failed = pages
        .into_iter()
        .flatten()
        .filter(|(_, record)| record.ended.is_empty() && record.ending != Ending::Delivered);
    Ok(failed
        .map(|(line, Record { ending, reason, error, .. })| Failure {
            line,
            outcome: ending,
            reason,
            error,
        })
        .collect())
}

fn job_key(id: u128) -> Bytes {
    id.to_be_bytes().to_vec().into()
}

fn page_key(id: u128, page: u64) -> Bytes {
    [&id.to_be_bytes()[..], &page.to_be_bytes()].concat().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_settles_once_when_its_parts_have_all_ended_however_often() {
        let whole = Share::whole(1, 7);
        let parts = [
            whole.part(0, 3),
            whole.part(1, 3).part(0, 2),
            whole.part(1, 3).part(1, 2),
            whole.part(2, 3),
        ];
        let (mut page, mut job) = (Page::new(), Job::default());
        let endings = [
            (3, Ending::Discarded),
            (3, Ending::Discarded),
            (1, Ending::Dead),
            (0, Ending::Delivered),
        ];
        for (part, ending) in endings {
            enter(&mut page, &Outcome::new(parts[part], ending, "why", ""), &mut job);
            assert_eq!(job.settled(), 0);
        }
        for _ in 0..2 {
            enter(&mut page, &Outcome::new(parts[2], Ending::Delivered, "", ""), &mut job);
            assert_eq!((job.dead, job.settled(), job.reasons["why"]), (1, 1, 1));
        }
    }
}
