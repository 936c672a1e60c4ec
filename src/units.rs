//! Durations, sizes, rates and time zones as users write them.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text)
        .map_err(|_| format!("`{text}` is not a duration: write 250ms, 30s, 1h30m or 7d"))
}

/// A duration in an option: `250ms`, `1h30m`.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", title = "duration")]
pub struct Period(pub Duration);

impl TryFrom<String> for Period {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        parse_duration(&text).map(Self)
    }
}

/// A number of bytes in an option: `64KiB`, `10MB`.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", title = "size")]
pub struct Size(pub usize);

impl TryFrom<String> for Size {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let size = text.parse::<bytesize::ByteSize>().ok();
        size.and_then(|size| size.as_u64().try_into().ok())
            .filter(|&bytes| bytes > 0)
            .map(Self)
            .ok_or_else(|| format!("`{text}` is not a size: write 64KiB or 10MB"))
    }
}

pub fn display_size(bytes: usize) -> impl std::fmt::Display {
    bytesize::ByteSize::b(bytes as u64)
}

/// `100/s`, `20/m`, `5/10s`: kept as the time between two messages.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", title = "rate")]
pub struct Rate(pub Duration);

impl TryFrom<String> for Rate {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parse = || {
            let (count, per) = text.split_once('/')?;
            let per = parse_duration(per.trim())
                .or_else(|_| parse_duration(&format!("1{}", per.trim())))
                .ok()?;
            Duration::try_from_secs_f64(per.as_secs_f64() / count.trim().parse::<f64>().ok()?).ok()
        };
        parse()
            .filter(|gap| !gap.is_zero())
            .map(Self)
            .ok_or_else(|| format!("`{text}` is not a rate: write 100/s or 20/m"))
    }
}

/// An IANA name, such as `Asia/Shanghai`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", title = "time zone")]
pub struct Zone(pub jiff::tz::TimeZone);

impl Default for Zone {
    fn default() -> Self {
        Self(jiff::tz::TimeZone::UTC)
    }
}

impl TryFrom<String> for Zone {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        jiff::tz::TimeZone::get(&name)
            .map(Self)
            .map_err(|_| format!("`{name}` is not a time zone: write Europe/Berlin or UTC"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_and_sizes_are_read_as_people_write_them() {
        let gaps = ["100/s", "20/m", "5/10s"]
            .map(|text| Rate::try_from(text.to_owned()).unwrap().0.as_millis());
        assert_eq!(gaps, [10, 3000, 2000]);
        assert_eq!(
            ["64KiB", "10MB"].map(|text| Size::try_from(text.to_owned()).unwrap().0),
            [65_536, 10_000_000]
        );
        assert!(["0/s", "5", "-1/s"].iter().all(|&text| Rate::try_from(text.to_owned()).is_err()));
    }
}
