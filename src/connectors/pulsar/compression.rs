//! The four codecs, each in the framing that Apache's clients use.

use std::io::{self, Read};

use bytes::Bytes;
use magnetar_proto::pb::CompressionType;
use schemars::JsonSchema;
use serde::Deserialize;

/// Far above what a producer's batch comes to, and a bound on what a small entry can claim to hold.
const MAX_UNCOMPRESSED: usize = 64 * crate::units::MIB;

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Compression {
    #[default]
    None,
    Lz4,
    Zlib,
    Zstd,
    Snappy,
}

impl Compression {
    pub fn compress(self, plain: Bytes) -> io::Result<(CompressionType, Bytes)> {
        let (kind, packed) = match self {
            Self::None => return Ok((CompressionType::None, plain)),
            Self::Lz4 => (CompressionType::Lz4, lz4_flex::block::compress(&plain)),
            Self::Zlib => {
                let mut packed = Vec::new();
                flate2::read::ZlibEncoder::new(&plain[..], Default::default())
                    .read_to_end(&mut packed)?;
                (CompressionType::Zlib, packed)
            }
            Self::Zstd => (CompressionType::Zstd, zstd::bulk::compress(&plain, 0)?),
            Self::Snappy => {
                (CompressionType::Snappy, snap::raw::Encoder::new().compress_vec(&plain)?)
            }
        };
        Ok((kind, packed.into()))
    }
}

pub fn decompress(kind: CompressionType, packed: &Bytes, size: usize) -> io::Result<Bytes> {
    if size > MAX_UNCOMPRESSED {
        return Err(io::Error::other("it is over 64 MiB"));
    }
    let mut plain = vec![0; if kind == CompressionType::None { 0 } else { size }];
    let written = match kind {
        CompressionType::None => return Ok(packed.clone()),
        CompressionType::Lz4 => {
            lz4_flex::block::decompress_into(packed, &mut plain).map_err(io::Error::other)?
        }
        CompressionType::Zlib => {
            flate2::read::ZlibDecoder::new(&packed[..]).read_exact(&mut plain).map(|()| size)?
        }
        CompressionType::Zstd => zstd::bulk::decompress_to_buffer(packed, &mut plain[..])?,
        CompressionType::Snappy => snap::raw::Decoder::new().decompress(packed, &mut plain)?,
    };
    (written == size).then(|| plain.into()).ok_or_else(|| io::Error::other("it is cut short"))
}
