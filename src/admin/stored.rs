//! Lists and edits dead letters and held messages. It needs only the store, so it serves a running
//! process and a stopped one's data folder alike.

use anyhow::{bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::Listing;
use super::walk::Walk;
use crate::clock::Time;
use crate::flow::rendezvous::key_of;
use crate::flow::{Context, Delivery, jobs, upload};
use crate::message::{Death, Message, View};
use crate::runtime::{self, is_within};
use crate::store::{self, Entry, Kind, Op, QueueId, Rank, Role, Store, Tables};

const SCAN_PAGE: usize = 1024;
const DEFAULT_LIMIT: usize = 100;
const MAX_LIMIT: usize = 10_000;
/// A search that has looked at this much returns what it has, and a place to go on from.
const MAX_SEARCHED: usize = 100_000;
const MAX_PAGE_BYTES: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Shelf {
    Dead,
    Held,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Replay,
    Purge,
    Release,
    Cancel,
    Move,
}

impl Action {
    pub fn shelf(self) -> Shelf {
        if matches!(self, Self::Replay | Self::Purge) { Shelf::Dead } else { Shelf::Held }
    }
}

/// Chooses the messages that meet all of its conditions.
#[derive(Clone, Debug, Default, Serialize, Deserialize, clap::Args)]
pub struct Selector {
    /// Only those of this pipeline, or of one part of it: `orders`, `orders/timeout`
    #[arg(long, value_name = "NAME")]
    pub pipeline: Option<String>,
    /// Only dead letters with this reason, or messages held for it: priority, delay, retry...
    #[arg(long)]
    pub reason: Option<String>,
    /// Only those with this key: the message's own, or the one that its stage holds it under
    #[arg(long)]
    pub key: Option<String>,
    /// Only the one with this id
    #[arg(long)]
    pub id: Option<String>,
    /// Only those with this text in their payload, key, id or error
    #[arg(long, value_name = "TEXT")]
    pub contains: Option<String>,
    /// All of them
    #[arg(long)]
    #[serde(default)]
    pub all: bool,
    /// Where `move` sends them.
    #[arg(skip)]
    pub to: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Page {
    pub messages: Vec<Box<RawValue>>,
    /// Pass it as `after` for more. A page can be empty and still have one.
    pub next: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Done {
    pub count: u64,
    /// Chosen, but being delivered just then.
    pub busy: u64,
}

#[derive(Serialize)]
struct Listed {
    #[serde(flatten)]
    message: View,
    #[serde(flatten)]
    hold: Option<HoldView>,
}

#[derive(Serialize)]
struct HoldView {
    pipeline: String,
    step: String,
    reason: &'static str,
    since: String,
    due: Option<String>,
    priority: Option<f64>,
    attempts: u32,
    /// The `key` of the stage that holds it.
    held_under: Option<String>,
}

pub(super) fn reason_held(kind: Kind) -> &'static str {
    match kind {
        Kind::Priority => "priority",
        Kind::Delay => "delay",
        Kind::Before(Role::Source) => "inbox",
        Kind::Before(_) | Kind::Parked => "retry",
        Kind::Moved => "moved",
        Kind::Wait => "wait",
        Kind::Unclaimed => "signal",
        Kind::Throttled => "throttle",
        Kind::Unpacking => "decode",
        Kind::Dead | Kind::Upload | Kind::State => "",
    }
}

impl Selector {
    pub fn is_empty(&self) -> bool {
        !self.all
            && [&self.pipeline, &self.reason, &self.key, &self.id, &self.contains]
                .iter()
                .all(|part| part.is_none())
    }

    pub(super) fn walk<'a>(&self, store: &'a Store, shelf: Shelf) -> Walk<'a> {
        Walk::new(store, |queue| self.covers(shelf, queue))
    }

    pub(super) fn covers(&self, shelf: Shelf, queue: &QueueId) -> bool {
        let is_on_shelf =
            if shelf == Shelf::Dead { queue.kind == Kind::Dead } else { queue.kind.is_held() };
        is_on_shelf && self.may_be_in(queue)
    }

    fn may_be_in(&self, queue: &QueueId) -> bool {
        let within = |name: &str| {
            is_within(&queue.owner, name)
                || (queue.kind == Kind::Dead && is_within(name, &queue.owner))
        };
        self.pipeline.as_deref().is_none_or(within)
            && (queue.kind == Kind::Dead
                || self.reason.as_deref().is_none_or(|reason| reason == reason_held(queue.kind)))
    }

    fn matches(&self, queue: &QueueId, entry: &Entry, message: &Message) -> bool {
        let is_this_death = |death: &Death| {
            self.pipeline.as_deref().is_none_or(|name| is_within(&death.station.path, name))
                && self.reason.as_deref().is_none_or(|reason| reason == death.reason)
        };
        let has_key = |key: &str| {
            [message.key.as_deref(), key_of(entry)]
                .into_iter()
                .flatten()
                .any(|own| own == key.as_bytes())
        };
        (queue.kind != Kind::Dead || message.meta.death.as_deref().is_some_and(is_this_death))
            && self.key.as_deref().is_none_or(has_key)
            && self.id.as_deref().is_none_or(|id| id == message.meta.id())
            && self.contains.as_deref().is_none_or(|text| mentions(message, text))
    }
}

fn mentions(message: &Message, text: &str) -> bool {
    let (id, error) =
        (message.meta.id(), message.meta.death.as_ref().map(|death| death.error.as_bytes()));
    let parts = [Some(message.bytes()), message.key.as_deref(), Some(id.as_bytes()), error];
    parts.into_iter().flatten().any(|part| memchr::memmem::find(part, text.as_bytes()).is_some())
}

pub async fn list(
    store: &Store,
    shelf: Shelf,
    selector: &Selector,
    listing: &Listing,
) -> anyhow::Result<Page> {
    let limit = listing.limit.unwrap_or(DEFAULT_LIMIT).clamp(1, MAX_LIMIT);
    let mut walk = selector.walk(store, shelf);
    listing.after.as_deref().map_or(Ok(()), |cursor| walk.resume(cursor))?;
    let (mut messages, mut searched, mut bytes) = (Vec::new(), 0, 0);
    while let Some((queue, entries)) = walk.page(SCAN_PAGE.min(limit.max(searched) + 1)).await? {
        for entry in entries {
            if messages.len() == limit || searched >= MAX_SEARCHED || bytes >= MAX_PAGE_BYTES {
                return Ok(Page { messages, next: Some(Walk::cursor(&queue, entry.rank)?) });
            }
            searched += 1;
            if let Some(message) = Message::decode(&entry.value)
                .ok()
                .filter(|message| selector.matches(&queue, &entry, message))
            {
                bytes += entry.value.len();
                messages.push(serde_json::value::to_raw_value(&describe(&queue, &entry, message))?);
            }
        }
    }
    Ok(Page { messages, next: None })
}

fn describe(queue: &QueueId, entry: &Entry, mut message: Message) -> Listed {
    let (pipeline, step) = queue.owner.split_once('/').unwrap_or_default();
    let hold = (queue.kind != Kind::Dead).then(|| HoldView {
        pipeline: pipeline.into(),
        step: step.into(),
        reason: reason_held(queue.kind),
        since: message.meta.since.to_string(),
        due: message.meta.due.map(|due| due.to_string()),
        priority: message.meta.priority,
        attempts: message.meta.attempts,
        held_under: key_of(entry).map(|key| String::from_utf8_lossy(key).into()),
    });
    message.meta.death.take_if(|_| hold.is_some());
    message.mask_credentials();
    Listed { message: message.view(), hold }
}

/// Each page of changes is one commit, after which `edited` is called.
pub async fn act(
    context: &Context,
    action: Action,
    selector: &Selector,
    edited: impl Fn(),
) -> anyhow::Result<Done> {
    ensure!(
        !selector.is_empty(),
        "choose messages with `pipeline`, `reason`, `key`, `id` or `contains`, or say `all`"
    );
    let store = &context.store;
    // What arrives from now on, such as a replayed message that dies again, is left alone.
    let newest = store.rank(0).sequence;
    let (mut walk, mut done) = (selector.walk(store, action.shelf()), Done::default());
    let destination = match (action, selector.to.as_deref()) {
        (Action::Move, Some(to)) if to.contains('/') => QueueId::new(Kind::Moved, to),
        (Action::Move, _) => bail!("`to` must name a source, stage or sink, as `pipeline/name`"),
        _ => QueueId::new(Kind::Moved, ""),
    };
    while let Some((queue, entries)) = walk.page(SCAN_PAGE).await? {
        let is_chosen = |entry: &&Entry| {
            entry.rank.sequence < newest
                && Message::decode(&entry.value)
                    .is_ok_and(|message| selector.matches(&queue, entry, &message))
        };
        let chosen: Vec<_> = entries.iter().filter(is_chosen).map(|entry| entry.rank).collect();
        if chosen.is_empty() {
            continue;
        }
        let (chosen_count, leased) =
            (chosen.len() as u64, store.lease(queue.clone(), chosen).await?);
        done.count += leased.len() as u64;
        done.busy += chosen_count - leased.len() as u64;
        let mut ops =
            vec![Op::Remove(queue.clone(), leased.iter().map(|entry| entry.rank).collect())];
        let cancelled = if action == Action::Cancel { leased.clone() } else { Vec::new() };
        for entry in leased {
            let message = Message::decode(&entry.value)?;
            match (rewrite(action, &queue, &destination, entry, message), ops.last_mut()) {
                (None, _) => {}
                (Some((to, entry)), Some(Op::Put(same, entries))) if *same == to => {
                    entries.push(entry);
                }
                (Some((to, entry)), _) => ops.push(Op::Put(to, vec![entry])),
            }
        }
        ops.extend(runtime::edit_notice(store));
        let now = context.clock.now();
        let work = move |tables: &mut Tables| {
            tables.apply(&ops).and_then(|()| wind_up(tables, &cancelled, now))
        };
        store.transaction(work).await?;
        edited();
    }
    Ok(done)
}

/// Tells the jobs of cancelled messages. A cancelled upload ends its job, with nothing to count.
fn wind_up(tables: &mut Tables, cancelled: &[Entry], now: Time) -> Result<(), store::Error> {
    let mut discarded = Vec::new();
    for entry in cancelled {
        let Ok(message) = Message::decode(&entry.value) else { continue };
        let upload = message.meta.rare.as_ref().and_then(|rare| rare.upload);
        tables.apply(upload.map(upload::delete).as_slice())?;
        match message.meta.share().filter(|_| upload.is_some() && message.meta.download().is_none())
        {
            Some(whole) => jobs::set_total(tables, whole.job, 0, now)?,
            None => discarded.push(entry.clone()),
        }
    }
    jobs::discard_stored(tables, &discarded, "cancelled", now)
}

/// Where the message goes, if anywhere.
fn rewrite(
    action: Action,
    from: &QueueId,
    destination: &QueueId,
    entry: Entry,
    mut message: Message,
) -> Option<(QueueId, Entry)> {
    let meta = &mut message.meta;
    let (queue, order, unique) = match action {
        Action::Purge | Action::Cancel => return None,
        Action::Replay => {
            let station = meta.death.take()?.station;
            meta.attempts = 0;
            message.headers.retain(|name| !name.starts_with(Death::HEADER_PREFIX));
            (QueueId::new(Kind::Before(station.role), &station.path), 0, None)
        }
        Action::Release => {
            meta.due = None;
            let keeps_its_place = from.kind == Kind::Parked && !Delivery::is_timed_lane(from.lane);
            (from.clone(), if keeps_its_place { entry.rank.order } else { i64::MIN }, entry.unique)
        }
        // What is still packed can only go on being unpacked.
        Action::Move if from.kind == Kind::Unpacking => {
            (QueueId::new(from.kind, &destination.owner), 0, None)
        }
        Action::Move => {
            // A timer's time still holds. Other due times belong to the step that is being left.
            meta.due.take_if(|_| !matches!(from.kind, Kind::Delay | Kind::Wait | Kind::Moved));
            meta.attempts = 0;
            (destination.clone(), meta.due.map_or(0, |due| due.0), None)
        }
    };
    Some((queue, Entry { rank: Rank { order, ..entry.rank }, value: message.encode(), unique }))
}
