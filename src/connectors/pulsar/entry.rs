//! An entry is what the broker stores: one message, or a batch of them, compressed as a whole.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::{Buf, BufMut, Bytes};
use magnetar_proto::pb::{KeyValue, MessageMetadata, SingleMessageMetadata};
use prost::Message as _;

use super::compression::{self, Compression};
use crate::message::Headers;

/// One message of an entry.
#[derive(Debug, PartialEq)]
pub struct Record {
    pub facts: SingleMessageMetadata,
    pub payload: Bytes,
}

impl Record {
    pub fn new(
        payload: Option<&Bytes>,
        key: Option<&[u8]>,
        headers: &Headers,
    ) -> Result<Self, String> {
        let mut properties: Vec<KeyValue> = Vec::new();
        for header in headers.iter() {
            let value = str::from_utf8(header.value.bytes().unwrap_or_default());
            let value = value.map_err(|_| format!("the header `{}` is not text", header.name))?;
            properties.push(KeyValue { key: header.name.to_string(), value: value.into() });
        }
        let text =
            key.map(|key| str::from_utf8(key).map(str::to_owned).map_err(|_| STANDARD.encode(key)));
        let facts = SingleMessageMetadata {
            properties,
            partition_key_b64_encoded: text.as_ref().is_some_and(Result::is_err).then_some(true),
            partition_key: text.map(|text| text.unwrap_or_else(|encoded| encoded)),
            null_value: payload.is_none().then_some(true),
            payload_size: payload
                .map_or(0, Bytes::len)
                .try_into()
                .map_err(|_| "it is too large")?,
            ..Default::default()
        };
        Ok(Self { facts, payload: payload.cloned().unwrap_or_default() })
    }

    pub fn key(&self) -> Option<Bytes> {
        let key = self.facts.partition_key.as_ref().filter(|_| !self.facts.null_partition_key());
        let decoded = key
            .filter(|_| self.facts.partition_key_b64_encoded())
            .and_then(|key| STANDARD.decode(key).ok());
        decoded.map(Bytes::from).or_else(|| key.cloned().map(Bytes::from))
    }

    /// Roughly what it adds to an entry.
    pub fn size(&self) -> usize {
        self.facts.encoded_len() + self.payload.len()
    }
}

/// The records must share a key, since `key_shared` subscriptions go by the entry's.
pub fn pack(
    records: &[&Record],
    compression: Compression,
) -> std::io::Result<(MessageMetadata, Bytes)> {
    let Some(Record { facts: first, payload }) = records.first() else {
        return Ok(Default::default());
    };
    let mut metadata = MessageMetadata {
        partition_key: first.partition_key.clone(),
        partition_key_b64_encoded: first.partition_key_b64_encoded,
        ..Default::default()
    };
    let plain = if records.len() == 1 {
        (metadata.properties, metadata.null_value) = (first.properties.clone(), first.null_value);
        payload.clone()
    } else {
        let mut batch = Vec::new();
        for Record { facts, payload } in records {
            batch.put_u32(facts.encoded_len() as u32);
            facts.encode(&mut batch)?;
            batch.put_slice(payload);
        }
        metadata.num_messages_in_batch = Some(records.len() as i32);
        batch.into()
    };
    metadata.uncompressed_size = Some(plain.len() as u32);
    let (kind, packed) = compression.compress(plain)?;
    metadata.set_compression(kind);
    Ok((metadata, packed))
}

pub fn unpack(metadata: &MessageMetadata, body: &Bytes) -> Result<Vec<Record>, String> {
    if !metadata.encryption_keys.is_empty() {
        return Err("it is encrypted".into());
    }
    let size = metadata.uncompressed_size() as usize;
    let mut plain = compression::decompress(metadata.compression(), body, size)
        .map_err(|error| format!("it cannot be decompressed: {error}"))?;
    let Some(count) = metadata.num_messages_in_batch else {
        return Ok(vec![whole(metadata, plain)]);
    };
    let mut next = || {
        let length = plain.try_get_u32().ok()? as usize;
        let facts = SingleMessageMetadata::decode(take(&mut plain, length)?).ok()?;
        Some(Record { payload: take(&mut plain, facts.payload_size.try_into().ok()?)?, facts })
    };
    (0..count).map(|_| next()).collect::<Option<_>>().ok_or_else(|| "its batch is damaged".into())
}

/// The entry as one message.
pub fn whole(metadata: &MessageMetadata, payload: Bytes) -> Record {
    let facts = SingleMessageMetadata {
        properties: metadata.properties.clone(),
        partition_key: metadata.partition_key.clone(),
        partition_key_b64_encoded: metadata.partition_key_b64_encoded,
        null_partition_key: metadata.null_partition_key,
        null_value: metadata.null_value,
        ..Default::default()
    };
    Record { facts, payload }
}

pub fn take(bytes: &mut Bytes, length: usize) -> Option<Bytes> {
    (length <= bytes.len()).then(|| bytes.split_to(length))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_that_is_cut_short_anywhere_is_refused_whole() {
        let record = |text: &'static str| {
            Record::new(Some(&text.into()), Some(b"\xFF"), &Headers::default()).unwrap()
        };
        let records = [record("first"), record("second")];
        for compression in
            [Compression::None, Compression::Lz4, Compression::Zstd, Compression::Snappy]
        {
            let (metadata, body) = pack(&records.each_ref(), compression).unwrap();
            assert_eq!(unpack(&metadata, &body).unwrap(), records);
            assert!((0..body.len()).all(|end| unpack(&metadata, &body.slice(..end)).is_err()));
        }
        assert_eq!(records[0].key().unwrap(), b"\xFF"[..]);
    }
}
