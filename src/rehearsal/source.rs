//! Stands in for a source: it has what the test sends it.

use std::collections::VecDeque;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Notify;

use super::file::Sending;
use crate::clock::Time;
use crate::connectors::{SourcePlan, SourceSetup};
use crate::flow::{Arrival, Limit, Source, SourceError};
use crate::formats::{Reading, Record};
use crate::message::{Fact, Message, Origin, Settled, Ticket};

pub struct StandInSource {
    name: String,
    reading: Reading,
    reads_streams: bool,
    /// With how many there have been.
    unread: Mutex<(VecDeque<Arrival>, u64)>,
    sent: Notify,
}

impl StandInSource {
    pub fn new(name: &str, reading: Reading, reads_streams: bool) -> Self {
        Self {
            name: name.into(),
            reading,
            reads_streams,
            unread: Mutex::default(),
            sent: Notify::new(),
        }
    }

    /// A source of files cuts `payload` into records, unless it is one already.
    pub fn send(
        &self,
        sending: &Sending,
        payload: Option<Bytes>,
        now: Time,
    ) -> std::io::Result<()> {
        let is_one_record = sending.body.as_ref().is_some_and(|body| !body.is_string());
        let Some(content) = payload.clone().filter(|_| self.reads_streams && !is_one_record) else {
            self.add(sending, payload, None, now);
            return Ok(());
        };
        let mut records = self.reading.records(std::io::Cursor::new(content));
        while let Some(some) = records.read()? {
            some.into_iter().for_each(|record| {
                self.add(sending, Some(record.payload.clone()), Some(record), now);
            });
        }
        Ok(())
    }

    fn add(&self, sending: &Sending, payload: Option<Bytes>, record: Option<Record>, now: Time) {
        let (unread, count) = &mut *self.unread.lock();
        *count += 1;
        let mut origin = Origin::new(
            &self.name,
            self.reading.format.of_records(),
            format!("{}:{count}", self.name),
        );
        origin.facts.extend(
            record.as_ref().map(|record| ("line".into(), Fact::Number(record.line.cast_signed()))),
        );
        for (name, value) in &sending.meta {
            match (name.as_str(), value) {
                ("id", id) => {
                    origin.identity = id.as_str().map_or(id.to_string().into(), Into::into);
                }
                ("priority" | "time", _) => {}
                (_, Value::String(text)) => origin = origin.with(name, Fact::Text(text.into())),
                _ => origin = origin.with(name, Fact::Json(value.to_string())),
            }
        }
        let time = sending
            .meta
            .get("time")
            .and_then(|time| Time::parse(time.to_string().trim_matches('"')).ok());
        let mut message = Message::new(payload, origin.into(), 0, time.unwrap_or(now));
        message.key = sending.key.clone().map(Into::into);
        message.meta.priority = sending.meta.get("priority").and_then(Value::as_f64);
        sending.headers.iter().for_each(|(name, value)| message.headers.push(name, value.clone()));
        unread.push_back(Arrival {
            message,
            ticket: Ticket::default(),
            fault: record.and_then(|record| record.fault),
        });
        self.sent.notify_one();
    }
}

impl SourcePlan for StandInSource {
    fn open(self: Arc<Self>, _: SourceSetup) -> Result<Box<dyn Source>, String> {
        Ok(Box::new(self))
    }

    fn reads_streams(&self) -> bool {
        self.reads_streams
    }
}

#[async_trait]
impl Source for Arc<StandInSource> {
    async fn next(&mut self, limit: Limit) -> Result<Option<Vec<Arrival>>, SourceError> {
        while self.unread.lock().0.is_empty() {
            self.sent.notified().await;
        }
        Ok(Some(limit.take(&mut self.unread.lock().0)))
    }

    async fn settle(&mut self, _: &[Settled]) {}
}
