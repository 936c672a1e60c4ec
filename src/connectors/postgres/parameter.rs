//! A JSON value as a parameter. It is sent as text, which the server reads as whatever type it expects.

use bytes::{BufMut, Bytes, BytesMut};
use tokio_postgres::types::{Format, IsNull, Kind, ToSql, Type, to_sql_checked};

use crate::message::json::{self, Scalar};

#[derive(Debug)]
pub struct Parameter(pub Bytes);

impl ToSql for Parameter {
    fn to_sql(
        &self,
        expected: &Type,
        out: &mut BytesMut,
    ) -> Result<IsNull, Box<dyn std::error::Error + Send + Sync>> {
        let json = self.0.trim_ascii();
        match Scalar::read(json) {
            Some(Scalar::Null) => return Ok(IsNull::Yes),
            Some(Scalar::Text(text)) => out.put_slice(text.as_bytes()),
            None if matches!(expected.kind(), Kind::Array(_)) && json.starts_with(b"[") => {
                write_array(json, out);
            }
            _ => out.put_slice(json),
        }
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        Format::Text
    }

    to_sql_checked!();
}

fn write_array(json: &[u8], out: &mut BytesMut) {
    out.put_u8(b'{');
    for (index, element) in json::elements(json).unwrap_or_default().into_iter().enumerate() {
        out.put_slice(if index > 0 { b"," } else { b"" });
        let text = match Scalar::read(element) {
            Some(Scalar::Null) => {
                out.put_slice(b"NULL");
                continue;
            }
            None if element.starts_with(b"[") => {
                write_array(element, out);
                continue;
            }
            Some(Scalar::Text(text)) => text,
            _ => String::from_utf8_lossy(element),
        };
        out.put_slice(
            format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")).as_bytes(),
        );
    }
    out.put_u8(b'}');
}
