//! The `watch` source.
//!
//! What has been announced is kept in the store, by name, once its message is safe. A file that has
//! gone is forgotten, so the store holds no more than the folder does.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use schemars::JsonSchema;
use serde::Deserialize;

use super::location::{Access, Location, Locator, SshOptions};
use super::{PARTIAL_PREFIX, Stamp, local};
use crate::clock::Time;
use crate::connectors::{Input, SourceOptions, SourcePlan, SourceSetup};
use crate::flow::state::Slot;
use crate::flow::{Arrival, Duty, Limit, Source, SourceError};
use crate::formats::Reading;
use crate::message::{Format, Message, Origin, Settled, Ticket};
use crate::script::Compiler;
use crate::store::{self, QueueId, Rank, Store, Table};
use crate::units::Period;
use crate::yaml::{Error, Text};

const DEFAULT_EVERY: Duration = Duration::from_secs(10);
const DEFAULT_STABLE_FOR: Duration = Duration::from_secs(5);
const FOR_EVER: Time = Time(i64::MAX - 1);

/// Sends `{url, name, size, modified}` for each new or changed file of a folder, once it has stopped
/// changing. `meta.id` is the same whenever that version of the file is announced. Of nodes that share a
/// store, one watches.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WatchOptions {
    /// A local folder, or `sftp://USER@HOST/FOLDER`. Folders within it are not looked into.
    url: Text,
    /// A glob for the file's name. A leading dot must be written out. Default: `*`.
    pattern: Option<String>,
    /// How often to look. Default: 10s.
    every: Option<Period>,
    /// How long size and time must be seen to stay the same. Default: 5s.
    stable_for: Option<Period>,
    /// For SFTP.
    #[serde(default)]
    ssh: SshOptions,
}

type Listing = Result<Vec<(String, Stamp)>, String>;

struct Folder {
    locator: Locator,
    location: Location,
    pattern: glob::Pattern,
    every: Duration,
    stable_for: Duration,
    #[cfg(feature = "sftp")]
    sftp: super::sftp::Sftp,
}

impl SourceOptions for WatchOptions {
    fn compile(self, compiler: &Compiler<'_>, _: &Reading) -> Result<Input, Error> {
        let locator = Locator::compile(
            &self.url,
            Access { ssh: self.ssh, ..Access::default() },
            "GET",
            compiler,
        )?;
        let blank = Message::new(None, Origin::new("", Format::Json, "").into(), 0, Time(0));
        let location = match locator.is_fixed().then(|| locator.locate(&blank)) {
            None => return Err(Error::new("`watch` has no message to fill a `{{ }}` from")),
            Some(Ok(Location::Http(_))) => {
                return Err(Error::at(self.url.span, "expected a folder or an sftp:// URL"));
            }
            Some(location) => {
                location.map_err(|stop| Error::at(self.url.span, stop.into_fault().error))?
            }
        };
        let pattern = self.pattern.unwrap_or("*".into());
        if pattern.contains('/') {
            return Err(Error::new("`pattern` is for a file's name; put its folder in `url`"));
        }
        let every = self.every.map_or(DEFAULT_EVERY, |every| every.0);
        if every.is_zero() {
            return Err(Error::new("`every` must be longer than zero"));
        }
        Ok(Input::Source(Arc::new(Folder {
            #[cfg(feature = "sftp")]
            sftp: super::sftp::Sftp::new(locator.patience),
            pattern: pattern
                .parse()
                .map_err(|error| Error::new(format!("`{pattern}` is not a glob: {error}")))?,
            stable_for: self.stable_for.map_or(DEFAULT_STABLE_FOR, |time| time.0),
            every,
            locator,
            location,
        })))
    }
}

impl SourcePlan for Folder {
    fn open(self: Arc<Self>, setup: SourceSetup) -> Result<Box<dyn Source>, String> {
        let (listing, next_look, announced, unsettled, ready, on_their_way, issued) =
            Default::default();
        let duty = Duty::new(&setup.context.store, &setup.station.path);
        let queue = QueueId::state(&format!("{}#watch", setup.station.path));
        Ok(Box::new(Watcher {
            folder: self,
            setup,
            queue,
            duty,
            listing,
            next_look,
            announced,
            unsettled,
            ready,
            on_their_way,
            issued,
        }))
    }
}

impl Folder {
    async fn list(self: Arc<Self>) -> Listing {
        let (pattern, options) = (
            self.pattern.clone(),
            glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() },
        );
        let is_wanted = move |name: &str| {
            pattern.matches_with(name, options) && !name.starts_with(PARTIAL_PREFIX)
        };
        match &self.location {
            Location::Local(folder) => {
                let owned = folder.clone();
                let listed =
                    tokio::task::spawn_blocking(move || local::list(&owned, is_wanted)).await;
                listed
                    .unwrap_or_else(|error| Err(error.into()))
                    .map_err(|error| format!("{}: {error}", folder.display()))
            }
            #[cfg(feature = "sftp")]
            Location::Sftp(login, folder) => {
                let listed = self.sftp.list(login, folder, is_wanted).await;
                listed.map_err(|verdict| verdict.error().unwrap_or_default().to_owned())
            }
            Location::Http(_) => Ok(Vec::new()),
        }
    }
}

struct Watcher {
    folder: Arc<Folder>,
    setup: SourceSetup,
    queue: QueueId,
    duty: Duty,
    /// Kept here so that `next` can be cancelled.
    listing: Option<BoxFuture<'static, Listing>>,
    next_look: Time,
    /// With the term of duty in which that was read from the store.
    announced: Option<(Rank, HashMap<String, Stamp>)>,
    /// Files that are new or changed, and since when they have been as they are.
    unsettled: HashMap<String, (Stamp, Time)>,
    ready: VecDeque<Arrival>,
    on_their_way: HashMap<u64, (String, Stamp)>,
    issued: u64,
}

#[async_trait]
impl Source for Watcher {
    async fn next(&mut self, limit: Limit) -> Result<Option<Vec<Arrival>>, SourceError> {
        let clock = self.setup.context.clock;
        if self.ready.is_empty() {
            clock.reach(Some(self.next_look)).await;
        }
        self.take_up().await.map_err(|error| SourceError::Fatal(error.to_string()))?;
        if !self.ready.is_empty() {
            return Ok(Some(limit.take(&mut self.ready)));
        }
        let files =
            self.listing.get_or_insert_with(|| Box::pin(Arc::clone(&self.folder).list())).await;
        self.listing = None;
        self.compare(files.map_err(SourceError::Unavailable)?, clock.now());
        // They go out with the next call, which first makes sure that this node is still on duty.
        Ok(Some(Vec::new()))
    }

    async fn settle(&mut self, outcomes: &[Settled]) {
        let ended = outcomes.iter().filter_map(|each| {
            self.on_their_way.remove(&each.ticket.position).filter(|_| each.safe)
        });
        let files: Vec<_> = ended.collect();
        self.edit(move |table| {
            files.iter().try_for_each(|(name, stamp)| {
                Slot::read(table, name.clone().into(), Time(0))?.write(table, stamp, FOR_EVER)
            })
        });
    }

    async fn close(&mut self) {
        self.duty.resign();
    }
}

impl Watcher {
    /// Waits until this node is the one to watch, and learns what was announced before.
    async fn take_up(&mut self) -> Result<(), store::Error> {
        let term = self.duty.assume().await?;
        if self.announced.as_ref().is_none_or(|(known, _)| *known != term) {
            let announced = load(&self.setup.context.store, &self.queue).await?;
            self.ready
                .drain(..)
                .for_each(|arrival| _ = self.on_their_way.remove(&arrival.ticket.position));
            (self.announced, self.listing) = (Some((term, announced)), None);
        }
        Ok(())
    }

    fn compare(&mut self, mut files: Vec<(String, Stamp)>, now: Time) {
        let Some((_, announced)) = &mut self.announced else { return };
        let present: HashSet<_> = files.iter().map(|(name, _)| name).collect();
        let gone = Vec::from_iter(
            announced.extract_if(|name, _| !present.contains(name)).map(|(name, _)| name),
        );
        let (before, mut settled) = (std::mem::take(&mut self.unsettled), Vec::new());
        files.retain(|(name, stamp)| announced.get(name) != Some(stamp));
        files.sort_by(|(a, first), (b, second)| (first.modified, a).cmp(&(second.modified, b)));
        for (name, stamp) in files {
            let since =
                before.get(&name).filter(|(seen, _)| *seen == stamp).map(|&(_, since)| since);
            if since.is_some_and(|since| now.since(since) >= self.folder.stable_for) {
                announced.insert(name.clone(), stamp);
                settled.push((name, stamp));
            } else {
                self.unsettled.insert(name, (stamp, since.unwrap_or(now)));
            }
        }
        settled.into_iter().for_each(|(name, stamp)| self.announce(name, stamp, now));
        // A file need not wait a long `every` to be found unchanged.
        let second_look = self.folder.stable_for.max(Duration::from_secs(1));
        self.next_look = now
            + if self.unsettled.is_empty() {
                self.folder.every
            } else {
                self.folder.every.min(second_look)
            };
        if !gone.is_empty() {
            self.edit(move |table| {
                gone.iter().try_for_each(|name| table.take(name.as_bytes()).map(drop))
            });
        }
    }

    fn announce(&mut self, name: String, stamp: Stamp, now: Time) {
        let url = self.folder.locator.url_of(&name).map(String::from);
        let body = serde_json::json!({ "url": url, "name": name, "size": stamp.size, "modified": stamp.modified.to_string() });
        let version = xxhash_rust::xxh3::xxh3_128(
            format!("{url:?} {} {}", stamp.size, stamp.modified.0).as_bytes(),
        );
        let origin =
            Origin { format: Format::Json, ..self.setup.origin(format!("{version:032x}")) };
        let message = Message::new(Some(body.to_string().into()), origin.into(), 0, now);
        self.issued += 1;
        self.on_their_way.insert(self.issued, (name, stamp));
        self.ready.push_back(Arrival::new(message, Ticket { stream: 0, position: self.issued }));
    }

    fn edit(&self, edit: impl Fn(&mut Table<'_>) -> Result<(), store::Error> + Send + 'static) {
        let queue = self.queue.clone();
        self.setup.context.store.transact(move |tables| tables.edit(&queue, &edit), drop);
    }
}

async fn load(store: &Store, queue: &QueueId) -> Result<HashMap<String, Stamp>, store::Error> {
    let (mut announced, mut from) = (HashMap::new(), Rank::FIRST);
    loop {
        let page = store.scan(queue.clone(), from, 4096).await?;
        let Some(last) = page.last() else { return Ok(announced) };
        from = last.rank.successor();
        announced.extend(page.iter().filter_map(|entry| {
            Some((
                String::from_utf8_lossy(entry.unique.as_ref()?).into_owned(),
                postcard::from_bytes(&entry.value).ok()?,
            ))
        }));
    }
}
