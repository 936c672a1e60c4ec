//! A message as bytes for the store, and as JSON for people.

use base64::Engine;
use bytes::Bytes;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::{Death, Format, Message, json};

impl Message {
    pub fn encode(&self) -> Bytes {
        let mut buffer = Vec::with_capacity(self.weight());
        // Writing plain data to a vector cannot fail.
        _ = postcard::to_extend(self, &mut buffer);
        buffer.into()
    }

    pub fn decode(record: &[u8]) -> Result<Self, impl std::error::Error + Send + Sync + use<>> {
        postcard::from_bytes(record)
    }

    /// The key of an encoded message, found without decoding the rest.
    pub fn key_in(record: &[u8]) -> Option<&[u8]> {
        type Start<'a> = (Option<&'a [u8]>, Option<&'a [u8]>, Format, Option<&'a [u8]>);
        postcard::take_from_bytes::<Start<'_>>(record).ok()?.0.3
    }

    /// For a copy that an operator will see.
    pub fn mask_credentials(&mut self) {
        self.ctx = None;
        let credentials = self
            .headers
            .iter_mut()
            .filter(|header| crate::secret::is_credential_header(&header.name));
        credentials.for_each(|header| header.value = b"***"[..].into());
    }

    /// The form that files and listings show. It leaves out `ctx`.
    pub fn view(&self) -> View {
        let death = self.meta.death.as_deref();
        let shown = |name: &str| death.is_none() || !name.starts_with(Death::HEADER_PREFIX);
        let headers = self.headers.iter().filter(|header| shown(&header.name));
        let (body, body_encoding) = self.body_as_json();
        View {
            id: self.meta.id(),
            death: death.map(|death| DeathView {
                pipeline: death.station.pipeline().to_owned(),
                step: death.station.step().to_owned(),
                reason: death.reason.to_string(),
                error: death.error.clone(),
                attempts: death.attempts,
                time: death.time.to_string(),
            }),
            key: self.key.as_deref().map_or(Value::Null, text_or_base64),
            headers: headers
                .map(|h| (h.name.to_string(), h.value.bytes().map_or(Value::Null, text_or_base64)))
                .collect(),
            body,
            body_encoding,
        }
    }

    fn body_as_json(&self) -> (Option<Box<RawValue>>, Option<&'static str>) {
        let Some(payload) = self.payload() else { return (None, None) };
        let quoted = |text: &str| serde_json::value::to_raw_value(text).ok();
        let compact = (self.format == Format::Json).then(|| json::compact(payload).ok()).flatten();
        match (compact.and_then(|json| String::from_utf8(json).ok()), str::from_utf8(payload)) {
            (Some(json), _) => (RawValue::from_string(json).ok(), None),
            (None, Ok(text)) => (quoted(text), Some("text")),
            (None, Err(_)) => (quoted(&base64(payload)), Some("base64")),
        }
    }
}

#[derive(Serialize)]
pub struct View {
    pub id: String,
    #[serde(flatten)]
    death: Option<DeathView>,
    key: Value,
    pub headers: Map<String, Value>,
    body: Option<Box<RawValue>>,
    /// Says that `body` is a string standing for a payload that is not JSON.
    #[serde(skip_serializing_if = "Option::is_none")]
    body_encoding: Option<&'static str>,
}

#[derive(Serialize)]
struct DeathView {
    pipeline: String,
    step: String,
    reason: String,
    error: String,
    attempts: u32,
    time: String,
}

fn base64(bytes: &[u8]) -> String {
    base64::engine::general_purpose::STANDARD.encode(bytes)
}

fn text_or_base64(bytes: &[u8]) -> Value {
    str::from_utf8(bytes)
        .map_or_else(|_| serde_json::json!({ "base64": base64(bytes) }), Value::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_key_is_found_in_an_encoded_message() {
        let mut message = Message::of("{}");
        assert_eq!(Message::key_in(&message.encode()), None);
        message.set_payload("changed".into(), Format::Text);
        message.key = Some("k".into());
        assert_eq!(Message::key_in(&message.encode()), Some(&b"k"[..]));
    }
}
