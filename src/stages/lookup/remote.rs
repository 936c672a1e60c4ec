//! Looks keys up in another system. A batch asks once for each key that is not cached, and the next
//! batch waits for it, so misses at the same time make one request.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use futures_util::StreamExt;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::Instant;

use crate::connectors::http::Requester;
use crate::flow::Preview;
use crate::flow::Rehearsal;
use crate::flow::{Route, Sent, Sink, SinkDefaults, Verdict};
use crate::message::Message;
use crate::message::json::Scanner;
use crate::script::{self, Script, Stop};
use crate::units::{MIB, Period};
use crate::yaml::Shorthand;

const CONCURRENT_REQUESTS: usize = 16;
const DEFAULT_ENTRIES: usize = 100_000;
const MAX_CACHE_BYTES: u64 = 64 * MIB as u64;
const NONE: Bytes = Bytes::from_static(b"null");

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CacheOptions {
    /// Default: 1m.
    ttl: Option<Period>,
    /// The most keys; never more than 64 MiB of them. Default: 100000.
    size: Option<std::num::NonZeroUsize>,
}

#[async_trait]
pub trait Directory: Send + Sync {
    /// The record for `message.key`, as JSON.
    async fn find(&self, message: &Message) -> Result<Option<Bytes>, Verdict>;

    fn as_http(&self) -> Option<&Requester> {
        None
    }
}

#[async_trait]
impl Directory for Requester {
    async fn find(&self, message: &Message) -> Result<Option<Bytes>, Verdict> {
        let request = self.request(message, None, &mut Scanner::default())?;
        match self.send_allowing_absence(request).await? {
            Some(response) => Ok(Some(response.read().await?.body_json().into())),
            None => Ok(None),
        }
    }

    fn as_http(&self) -> Option<&Requester> {
        Some(self)
    }
}

#[cfg(feature = "redis")]
#[async_trait]
impl Directory for crate::connectors::redis::Redis {
    async fn find(&self, message: &Message) -> Result<Option<Bytes>, Verdict> {
        self.get(message.key.as_deref().unwrap_or_default()).await
    }
}

#[cfg(feature = "postgres")]
#[async_trait]
impl Directory for crate::connectors::postgres::Statement {
    async fn find(&self, message: &Message) -> Result<Option<Bytes>, Verdict> {
        self.first_row(message).await
    }
}

/// Makes each entry weigh enough that `size` of them fill the cache.
#[derive(Clone)]
struct Weigher(u64);

impl quick_cache::Weighter<Bytes, (Bytes, Instant)> for Weigher {
    fn weight(&self, key: &Bytes, (record, _): &(Bytes, Instant)) -> u64 {
        self.0.max((key.len() + record.len() + 128) as u64)
    }
}

struct Cache {
    entries: Mutex<quick_cache::unsync::Cache<Bytes, (Bytes, Instant), Weigher>>,
    ttl: Duration,
}

pub struct Remote {
    key: Script,
    into: Arc<str>,
    directory: Box<dyn Directory>,
    cache: Option<Cache>,
}

impl Remote {
    pub fn new(
        key: Script,
        into: Arc<str>,
        directory: Box<dyn Directory>,
        cache: Option<Shorthand<Period, CacheOptions>>,
    ) -> Self {
        let cache = cache.map(|options| {
            let CacheOptions { ttl, size } = match options {
                Shorthand::Short(ttl) => CacheOptions { ttl: Some(ttl), size: None },
                Shorthand::Long(options) => options,
            };
            let size = size.map_or(DEFAULT_ENTRIES, usize::from);
            let entries = quick_cache::unsync::Cache::with_weighter(
                MAX_CACHE_BYTES,
                Weigher(MAX_CACHE_BYTES / size as u64),
            );
            Cache {
                entries: Mutex::new(entries),
                ttl: ttl.map_or(Duration::from_secs(60), |ttl| ttl.0),
            }
        });
        Self { key, into, directory, cache }
    }

    fn cached(&self, key: &Bytes) -> Option<Bytes> {
        let cache = self.cache.as_ref()?;
        cache
            .entries
            .lock()
            .get(key)
            .filter(|(_, since)| since.elapsed() < cache.ttl)
            .map(|(record, _)| record.clone())
    }

    async fn fetch(&self, key: Bytes, mut message: Message) -> (Bytes, Result<Bytes, Verdict>) {
        message.key = Some(key.clone());
        let found = self.directory.find(&message).await.map(|record| record.unwrap_or(NONE));
        if let (Some(cache), Ok(record)) = (&self.cache, &found) {
            cache.entries.lock().insert(key.clone(), (record.clone(), Instant::now()));
        }
        (key, found)
    }
}

#[async_trait]
impl Sink for Remote {
    fn rehearsal(&self) -> Rehearsal {
        self.directory
            .as_http()
            .map_or(Rehearsal::Asks(Arc::clone(&self.into)), |_| Rehearsal::Requests)
    }

    fn preview(&self, message: &Message, scanner: &mut Scanner) -> Result<Preview, Verdict> {
        Ok(vec![(
            "key",
            String::from_utf8_lossy(&self.key.get(message, scanner, script::to_bytes)?).into(),
        )])
    }

    fn defaults(&self) -> SinkDefaults {
        SinkDefaults {
            many_destinations: self.directory.as_http().is_some_and(Requester::has_many_hosts),
            ..SinkDefaults::batches_of(512)
        }
    }

    fn route(&self, message: &Message, scanner: &mut Scanner) -> Result<Route, Stop> {
        let Some(http) = self.directory.as_http().filter(|http| http.has_many_hosts()) else {
            return Ok(Route::default());
        };
        let mut keyed = message.clone();
        keyed.key = Some(self.key.get(message, scanner, script::to_bytes)?);
        http.route(&keyed, false, scanner)
    }

    async fn send(&self, batch: &[Message]) -> Sent {
        let mut scanner = Scanner::default();
        let keys: Vec<_> = batch
            .iter()
            .map(|message| self.key.get(message, &mut scanner, script::to_bytes))
            .collect();
        let (mut records, mut misses) = (HashMap::default(), Vec::new());
        for (key, message) in
            keys.iter().zip(batch).filter_map(|(key, message)| Some((key.as_ref().ok()?, message)))
        {
            records.entry(key.clone()).or_insert_with(|| {
                self.cached(key)
                    .ok_or(Verdict::Unsent)
                    .inspect_err(|_| misses.push(self.fetch(key.clone(), message.clone())))
            });
        }
        let mut fetched = futures_util::stream::iter(misses).buffer_unordered(CONCURRENT_REQUESTS);
        while let Some((key, found)) = fetched.next().await {
            if let Err(outage @ Verdict::Unavailable { .. }) = found {
                // It stands for the unanswered keys too, or the breaker might never hear of it.
                let unanswered =
                    records.values_mut().filter(|record| **record == Err(Verdict::Unsent));
                unanswered.for_each(|record| *record = Err(outage.clone()));
                break;
            }
            records.insert(key, found);
        }
        // A message must not overtake an earlier one of its own key that has to be tried again.
        let mut held_up = HashSet::default();
        let verdict = |(key, message): (Result<Bytes, Stop>, &Message)| {
            let verdict =
                match key.map(|key| records.get(&key).cloned().unwrap_or(Err(Verdict::Unsent))) {
                    _ if message.key.as_ref().is_some_and(|key| held_up.contains(key)) => {
                        Verdict::Unsent
                    }
                    Ok(Ok(record)) => Verdict::Answered((Arc::clone(&self.into), record).into()),
                    Ok(Err(verdict)) => verdict,
                    Err(stop) => stop.into(),
                };
            held_up.extend(message.key.clone().filter(|_| !verdict.is_final()));
            verdict
        };
        Sent::Each(keys.into_iter().zip(batch).map(verdict).collect())
    }
}
