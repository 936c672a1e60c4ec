//! A message, and the acknowledgement that travels with it.

mod ack;
mod download;
mod headers;
pub mod json;
mod meta;
mod record;

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use ack::{Ack, Custody, Fate, Intake, Ledger, Rider, Settled, Ticket};
pub use download::Download;
pub use headers::{HeaderValue, Headers};
pub use meta::{Death, Fact, Meta, Origin, Share, Station};
pub use record::View;

use crate::clock::Time;
use crate::units::KIB;

/// Written to the store as it stands: a change here is a new format version.
///
/// It is boxed because it passes through many queues, each of which would otherwise copy it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Message(Box<Contents>);

impl Deref for Message {
    type Target = Contents;

    fn deref(&self) -> &Contents {
        &self.0
    }
}

impl DerefMut for Message {
    fn deref_mut(&mut self) -> &mut Contents {
        &mut self.0
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Contents {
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
        Self(Box::new(Contents {
            payload,
            arrived: None,
            format: origin.format,
            key: None,
            headers: Headers::default(),
            ctx: None,
            meta: Meta::new(origin, position, time),
        }))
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

    /// A message made from this one. It keeps the key, the headers, `ctx` and most of `meta`.
    pub fn child(&self, payload: Bytes, origin: &Arc<Origin>, position: u64) -> Self {
        // Past another RabbitMQ queue, this would make all the children one message.
        let mut headers = self.headers.clone();
        headers.retain(|name| name != "message_id");
        Self(Box::new(Contents {
            payload: Some(payload),
            arrived: None,
            format: origin.format,
            key: self.key.clone(),
            headers,
            ctx: self.ctx.clone(),
            meta: Meta {
                origin: Arc::clone(origin),
                position,
                attempts: 0,
                due: None,
                ..self.meta.clone()
            },
        }))
    }

    /// The payload as a JSON value: itself if it is one, else a string.
    pub fn payload_as_json(&self) -> Bytes {
        json::value_or_string(self.bytes(), self.format == Format::Json).into()
    }

    /// Sets one field of `ctx` to a valid JSON value.
    pub fn remember(&mut self, name: &str, value: &[u8]) {
        let (mut members, mut ctx) = (Vec::new(), Vec::new());
        if let Ok(old) = json::Document::scan(self.ctx.as_deref().unwrap_or(b"{}"), &mut members) {
            let edit = |other: &[u8], _: &[u8]| {
                Ok::<_, ()>(if other == name.as_bytes() {
                    json::Edit::Remove
                } else {
                    json::Edit::Keep
                })
            };
            _ = old.splice(edit, [(name, value)], &mut ctx);
            self.ctx = Some(ctx.into());
        }
    }

    /// The weight of a message with nothing in it.
    pub const OVERHEAD: usize = size_of::<Envelope>() + size_of::<Contents>();

    /// Roughly the memory that this message takes.
    pub fn weight(&self) -> usize {
        let parts = [&self.payload, &self.arrived, &self.key, &self.ctx];
        let bytes: usize = parts.into_iter().flatten().map(Bytes::len).sum();
        Self::OVERHEAD + bytes + self.headers.weight()
    }

    /// Copies the payload out of the read buffer that it shares, so that a long wait does not keep
    /// the whole buffer alive.
    pub fn detach(&mut self) {
        for part in [&mut self.0.payload, &mut self.0.arrived].into_iter().flatten() {
            // The last slice of a buffer is unique too.
            if !part.is_unique() || part.len() < 64 * KIB {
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
        let mut message = self.message.clone();
        message.meta.narrow_share(0, 2);
        self.message.meta.narrow_share(1, 2);
        Self { message, ack: self.ack.fork() }
    }
}
