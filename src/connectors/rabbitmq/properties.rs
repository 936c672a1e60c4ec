//! Between AMQP's properties and a message's headers.
//!
//! Properties such as `correlation_id` become headers of those names. Table entries become headers
//! too, and any that is not plain text keeps its wire form, so that it reaches another queue with
//! its type.

use bytes::Bytes;
use lapin::BasicProperties;
use lapin::types::generation::gen_value;
use lapin::types::parsing::parse_value;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use serde_json::Value;

use super::broker::short;
use crate::message::{HeaderValue, Headers};

type Getter = fn(&BasicProperties) -> &Option<ShortString>;
type Setter = fn(BasicProperties, ShortString) -> BasicProperties;

const TEXT_PROPERTIES: &[(&str, Getter, Setter)] = &[
    ("content_type", BasicProperties::content_type, BasicProperties::with_content_type),
    ("content_encoding", BasicProperties::content_encoding, BasicProperties::with_content_encoding),
    ("correlation_id", BasicProperties::correlation_id, BasicProperties::with_correlation_id),
    ("reply_to", BasicProperties::reply_to, BasicProperties::with_reply_to),
    ("expiration", BasicProperties::expiration, BasicProperties::with_expiration),
    ("message_id", BasicProperties::message_id, BasicProperties::with_message_id),
    ("type", BasicProperties::kind, BasicProperties::with_type),
    ("user_id", BasicProperties::user_id, BasicProperties::with_user_id),
    ("app_id", BasicProperties::app_id, BasicProperties::with_app_id),
];
const TIMESTAMP: &str = "timestamp";
/// AMQP has no place of its own for a message's key.
pub const KEY_HEADER: &str = "message-key";

/// Marks a header that was a property, and so becomes one again.
const WAS_PROPERTY: Bytes = Bytes::new();

pub fn to_headers(properties: &BasicProperties) -> Headers {
    let mut headers = Headers::default();
    let texts = TEXT_PROPERTIES
        .iter()
        .filter_map(|(name, get, _)| Some((*name, get(properties).as_ref()?.to_string())));
    for (name, text) in
        texts.chain(properties.timestamp().map(|seconds| (TIMESTAMP, seconds.to_string())))
    {
        headers.push(name, HeaderValue::Amqp { text: text.into(), encoded: WAS_PROPERTY });
    }
    for (name, value) in properties.headers().iter().flatten() {
        let value = match value {
            AMQPValue::LongString(text) if !is_property(name.as_str()) => text.as_bytes().into(),
            typed => HeaderValue::Amqp { text: text_of(typed), encoded: encode(typed).into() },
        };
        headers.push(name.as_str(), value);
    }
    headers
}

fn is_property(name: &str) -> bool {
    TEXT_PROPERTIES.iter().any(|(property, ..)| *property == name)
}

/// The broker acts on these, so a header from elsewhere that happens to have the name stays a header.
fn has_effects(property: &str) -> bool {
    matches!(property, "expiration" | "user_id")
}

pub fn from_headers(headers: &Headers, username: &str) -> Result<BasicProperties, String> {
    let (mut properties, mut table) = (BasicProperties::default(), FieldTable::default());
    for header in headers.iter() {
        let name = header.name.as_str();
        let (text, may_be_property) = match &header.value {
            HeaderValue::Amqp { text, encoded } if *encoded == WAS_PROPERTY => (text, true),
            HeaderValue::Bytes(text) => (text, !has_effects(name) && name != TIMESTAMP),
            HeaderValue::Amqp { encoded, .. } => {
                let (_, value) = parse_value(&encoded[..])
                    .map_err(|_| format!("the header `{name}` cannot be read"))?;
                table.insert(short(name)?, value);
                continue;
            }
            HeaderValue::Absent => {
                table.insert(short(name)?, AMQPValue::Void);
                continue;
            }
        };
        // The broker refuses a `user_id` that is not the publisher's own.
        let value = str::from_utf8(text)
            .ok()
            .filter(|value| may_be_property && (name != "user_id" || *value == username));
        let setter = TEXT_PROPERTIES.iter().find(|(property, ..)| *property == name);
        if let Some(((.., set), value)) = setter.zip(value.and_then(|value| short(value).ok())) {
            properties = set(properties, value);
        } else if let Some(seconds) =
            value.filter(|_| name == TIMESTAMP).and_then(|value| value.parse().ok())
        {
            properties = properties.with_timestamp(seconds);
        } else if matches!(name, "CC" | "BCC") {
            return Err(format!(
                "RabbitMQ refuses text in the header `{name}`, which it routes by"
            ));
        } else {
            table.insert(short(name)?, AMQPValue::LongString(text.to_vec().into()));
        }
    }
    Ok(if table.inner().is_empty() { properties } else { properties.with_headers(table) })
}

pub fn typed(value: &AMQPValue) -> HeaderValue {
    HeaderValue::Amqp { text: text_of(value), encoded: encode(value).into() }
}

pub fn encode(value: &AMQPValue) -> Vec<u8> {
    gen_value(value)(Vec::new().into()).map(|context| context.into_inner().0).unwrap_or_default()
}

fn text_of(value: &AMQPValue) -> Bytes {
    match value {
        AMQPValue::LongString(text) => text.as_bytes().to_vec().into(),
        AMQPValue::ByteArray(bytes) => bytes.as_slice().to_vec().into(),
        other => to_json(other).to_string().into(),
    }
}

fn to_json(value: &AMQPValue) -> Value {
    match value {
        AMQPValue::Boolean(value) => (*value).into(),
        AMQPValue::ShortShortInt(value) => (*value).into(),
        AMQPValue::ShortShortUInt(value) => (*value).into(),
        AMQPValue::ShortInt(value) => (*value).into(),
        AMQPValue::ShortUInt(value) => (*value).into(),
        AMQPValue::LongInt(value) => (*value).into(),
        AMQPValue::LongUInt(value) => (*value).into(),
        AMQPValue::LongLongInt(value) => (*value).into(),
        AMQPValue::Timestamp(value) => (*value).into(),
        AMQPValue::Float(value) => (*value).into(),
        AMQPValue::Double(value) => (*value).into(),
        AMQPValue::DecimalValue(decimal) => {
            (f64::from(decimal.value) / 10_f64.powi(decimal.scale.into())).into()
        }
        AMQPValue::ShortString(text) => text.as_str().into(),
        AMQPValue::LongString(text) => String::from_utf8_lossy(text.as_bytes()).into(),
        AMQPValue::ByteArray(bytes) => String::from_utf8_lossy(bytes.as_slice()).into(),
        AMQPValue::FieldArray(items) => items.as_slice().iter().map(to_json).collect(),
        AMQPValue::FieldTable(table) => {
            table.into_iter().map(|(name, value)| (name.as_str(), to_json(value))).collect()
        }
        AMQPValue::Void => Value::Null,
    }
}

pub fn table_from_json(map: &serde_json::Map<String, Value>) -> Result<FieldTable, String> {
    fn convert(value: &Value) -> Result<AMQPValue, String> {
        Ok(match value {
            Value::Null => AMQPValue::Void,
            Value::Bool(value) => AMQPValue::Boolean(*value),
            Value::Number(number) => number.as_i64().map_or(
                AMQPValue::Double(number.as_f64().unwrap_or_default()),
                AMQPValue::LongLongInt,
            ),
            Value::String(text) => AMQPValue::LongString(text.as_str().into()),
            Value::Array(items) => AMQPValue::FieldArray(
                items.iter().map(convert).collect::<Result<Vec<_>, _>>()?.into(),
            ),
            Value::Object(map) => AMQPValue::FieldTable(table_from_json(map)?),
        })
    }
    let entries = map.iter().map(|(name, value)| Ok((short(name)?, convert(value)?)));
    entries.collect::<Result<std::collections::BTreeMap<_, _>, String>>().map(Into::into)
}
