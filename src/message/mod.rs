//! A message, and the acknowledgement that travels with it.

mod ack;
mod headers;
pub mod json;
mod meta;
mod record;

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use ack::{Ack, Custody, Intake, Settled, Ticket};
pub use headers::{HeaderValue, Headers};
pub use meta::{Death, Fact, Meta, Origin, Station};
pub use record::View;

use crate::clock::Time;

/// Written to the store as it stands: a change here is a new format version.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Message {
    /// `None` is a Kafka tombstone, which differs from an empty payload.
    payload: Option<Bytes>,
    /// The payload as it arrived, once it has been changed.
    arrived: Option<Bytes>,
    pub format: Format,
    pub key: Option<Bytes>,
    pub headers: Headers,
    /// The scripts' scratch map, as a JSON object.
    pub ctx: Option<Bytes>,
    pub meta: Meta,
}

/// How a script reads the payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Format {
    #[default]
    Json,
    Text,
}

impl Message {
    pub fn new(payload: Option<Bytes>, origin: Arc<Origin>, position: u64, time: Time) -> Self {
        Self {
            payload,
            arrived: None,
            format: origin.format,
            key: None,
            headers: Headers::default(),
            ctx: None,
            meta: Meta::new(origin, position, time),
        }
    }

    pub fn payload(&self) -> Option<&Bytes> {
        self.payload.as_ref()
    }

    pub fn bytes(&self) -> &[u8] {
        self.payload.as_deref().unwrap_or_default()
    }

    pub fn raw(&self) -> &[u8] {
        self.arrived.as_deref().unwrap_or_else(|| self.bytes())
    }

    pub fn set_payload(&mut self, payload: Bytes, format: Format) {
        let previous = self.payload.replace(payload);
        self.arrived.get_or_insert(previous.unwrap_or_default());
        self.format = format;
    }

    /// Roughly the memory that this message takes.
    pub fn weight(&self) -> usize {
        let parts = [&self.payload, &self.arrived, &self.key, &self.ctx];
        let bytes: usize = parts.into_iter().flatten().map(Bytes::len).sum();
        size_of::<Envelope>() + bytes + self.headers.weight()
    }

    /// Copies the payload out of the read buffer that it shares, so that a long wait does not keep
    /// the whole buffer alive.
    pub fn detach(&mut self) {
        for part in [&mut self.payload, &mut self.arrived].into_iter().flatten() {
            if !part.is_unique() {
                *part = Bytes::copy_from_slice(part);
            }
        }
    }

    #[cfg(test)]
    pub fn of(payload: &str) -> Self {
        let origin = Arc::new(Origin::new("test", Format::Json, "test:"));
        Self::new(Some(payload.to_owned().into()), origin, 0, Time(0))
    }
}

/// A message on its way through a pipeline.
pub struct Envelope {
    pub message: Message,
    pub ack: Ack,
}

impl Envelope {
    /// A copy. The source is acknowledged once both are safe.
    pub fn fork(&mut self) -> Self {
        Self { message: self.message.clone(), ack: self.ack.fork() }
    }
}
