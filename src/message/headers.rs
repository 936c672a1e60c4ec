//! Headers as brokers have them: ordered, repeatable, and not always text.

use bytes::Bytes;
use compact_str::CompactString;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Headers(Vec<Header>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub name: CompactString,
    pub value: HeaderValue,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum HeaderValue {
    Absent,
    Bytes(Bytes),
    /// A typed AMQP value. RabbitMQ gets `encoded` back; everything else sees `text`.
    Amqp {
        text: Bytes,
        encoded: Bytes,
    },
}

impl HeaderValue {
    pub fn bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Absent => None,
            Self::Bytes(bytes) | Self::Amqp { text: bytes, .. } => Some(bytes),
        }
    }
}

impl From<String> for HeaderValue {
    fn from(text: String) -> Self {
        Self::Bytes(text.into())
    }
}

impl From<&[u8]> for HeaderValue {
    fn from(bytes: &[u8]) -> Self {
        Self::Bytes(Bytes::copy_from_slice(bytes))
    }
}

impl Headers {
    /// Of a repeated header, the last.
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.0.iter().rfind(|header| header.name == name)?.value.bytes()
    }

    pub fn push(&mut self, name: &str, value: impl Into<HeaderValue>) {
        self.0.push(Header { name: name.into(), value: value.into() });
    }

    pub fn set(&mut self, name: &str, value: impl Into<HeaderValue>) {
        self.retain(|other| other != name);
        self.push(name, value);
    }

    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.0.retain(|header| keep(&header.name));
    }

    pub fn iter(&self) -> std::slice::Iter<'_, Header> {
        self.0.iter()
    }

    pub(super) fn iter_mut(&mut self) -> std::slice::IterMut<'_, Header> {
        self.0.iter_mut()
    }

    pub(super) fn weight(&self) -> usize {
        let bytes =
            |header: &Header| header.name.len() + header.value.bytes().map_or(0, <[u8]>::len);
        self.iter().map(|header| size_of::<Header>() + bytes(header)).sum()
    }
}
