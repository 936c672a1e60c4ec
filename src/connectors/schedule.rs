//! The `schedule` source.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Input, SourceOptions, SourcePlan, SourceSetup};
use crate::clock::Time;
use crate::flow::{Arrival, Context, Duty, Limit, Source, SourceError, Watermark};
use crate::formats::Reading;
use crate::message::{Message, Origin, Settled, Ticket};
use crate::script::Compiler;
use crate::store;
use crate::units::{Period, Zone};
use crate::yaml::Error;

/// Sends `{"time": ...}` at set times. Times missed while stopped or held back make one message, late.
/// Of nodes that share a store, one sends them.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ScheduleOptions {
    /// Five fields, or six with seconds first. Give this or `every`.
    cron: Option<String>,
    /// The first message comes this long after the first start.
    every: Option<Period>,
    /// Of `cron`. Default: UTC.
    #[serde(default)]
    timezone: Zone,
}

enum Schedule {
    Cron(Box<croner::Cron>, Zone),
    Every(Duration),
}

impl SourceOptions for ScheduleOptions {
    fn compile(self, _: &Compiler<'_>, _: &Reading) -> Result<Input, Error> {
        let schedule = match (self.cron, self.every) {
            (Some(cron), None) => {
                let parsed = cron.parse().map_err(|error| {
                    Error::new(format!("`{cron}` is not a cron pattern: {error}"))
                })?;
                Schedule::Cron(Box::new(parsed), self.timezone)
            }
            (None, Some(Period(every))) if every >= Duration::from_millis(1) => {
                Schedule::Every(every)
            }
            (None, Some(_)) => return Err(Error::new("`every` must be at least 1ms")),
            _ => return Err(Error::new("give either `cron` or `every`")),
        };
        schedule
            .after(Time(0))
            .ok_or_else(|| Error::new("`cron` names a time that never comes"))?;
        Ok(Input::Source(Arc::new(schedule)))
    }
}

impl Schedule {
    fn after(&self, time: Time) -> Option<Time> {
        match self {
            Self::Every(every) => Some(time + *every),
            Self::Cron(cron, zone) => {
                let whole_second = Time(time.0 - time.0.rem_euclid(1_000_000)).in_zone(&zone.0);
                Some(Time(
                    cron.find_next_occurrence(&whole_second, false)
                        .ok()?
                        .timestamp()
                        .as_microsecond(),
                ))
            }
        }
    }

    /// Where to count on from, so that no more of the times up to `now` come.
    fn skip(&self, due: Time, now: Time) -> Time {
        match self {
            Self::Every(every) => Time(now.0 - (now.0 - due.0) % (Time(0) + *every).0),
            Self::Cron(..) => now,
        }
    }
}

impl SourcePlan for Schedule {
    fn open(self: Arc<Self>, setup: SourceSetup) -> Result<Box<dyn Source>, String> {
        let origin =
            Arc::new(setup.origin(format!("{}:", setup.station.path)).counting("scheduled"));
        let bookmark = format!("{}/last", setup.station.path);
        Ok(Box::new(Ticker {
            schedule: self,
            duty: Duty::new(&setup.context.store, &setup.station.path),
            setup,
            origin,
            bookmark,
            last: Time(0),
            watermark: Watermark::default(),
        }))
    }
}

struct Ticker {
    schedule: Arc<Schedule>,
    setup: SourceSetup,
    origin: Arc<Origin>,
    bookmark: String,
    last: Time,
    duty: Duty,
    watermark: Watermark,
}

#[async_trait]
impl Source for Ticker {
    async fn next(&mut self, _: Limit) -> Result<Option<Vec<Arrival>>, SourceError> {
        let context = Arc::clone(&self.setup.context);
        let due = loop {
            // Asked again once the time has come, since the duty may have passed on meanwhile.
            let last =
                self.take_up().await.map_err(|error| SourceError::Fatal(error.to_string()))?;
            let Some(due) = self.schedule.after(last) else { return Ok(None) };
            if due <= context.clock.now() {
                break due;
            }
            context.clock.reach(Some(due)).await;
        };
        self.last = self.schedule.skip(due, context.clock.now().max(due));
        let covered = self.last.0.cast_unsigned();
        self.watermark.track(covered);
        let body = serde_json::json!({ "time": due.to_string() }).to_string();
        let message = Message::new(
            Some(body.into()),
            Arc::clone(&self.origin),
            due.millis().cast_unsigned(),
            due,
        );
        Ok(Some(vec![Arrival::new(message, Ticket { stream: 0, position: covered })]))
    }

    async fn settle(&mut self, outcomes: &[Settled]) {
        outcomes
            .iter()
            .filter(|outcome| outcome.safe)
            .for_each(|safe| self.watermark.settle(safe.ticket.position));
        if let Some(covered) = self.watermark.reached() {
            let context = &self.setup.context;
            context.bookmarks.set(&self.bookmark, covered);
            context.bookmarks.save_for_other_nodes(&context.store);
        }
    }

    async fn close(&mut self) {
        self.duty.resign();
    }
}

impl Ticker {
    /// Waits until this node is the one to fire, and returns the time that is covered so far.
    async fn take_up(&mut self) -> Result<Time, store::Error> {
        let Context { bookmarks, store, clock, .. } = &*self.setup.context;
        self.duty.assume().await?;
        let stored = Time(bookmarks.fetch(store, &self.bookmark).await?.cast_signed());
        let last = match self.last.max(stored) {
            Time(0) => clock.now(),
            last => last,
        };
        if stored == Time(0) {
            bookmarks.set(&self.bookmark, last.0.cast_unsigned());
        }
        self.last = last;
        Ok(last)
    }
}
