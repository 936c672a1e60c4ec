//! The functions that scripts have beyond Rhai's own.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use aws_lc_rs::{constant_time, digest, hmac};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use jiff::ZonedDateTime;
use jiff::fmt::strtime;
use regex::Regex;
use rhai::{Array, Dynamic, FuncRegistration, Module};

use super::convert::{self, from_bytes};
use super::engine::{Outcome, error};
use super::limits::bounded;
use crate::clock::{Clock, Time};
use crate::units::parse_duration;

pub fn register(module: &mut Module, clock: Clock) {
    register_time(module, clock);
    register_regex(module);
    register_encodings(module);
    register_hashes(module);
    volatile("uuid").set_into_module(module, || uuid::Uuid::new_v4().to_string());
    volatile("log")
        .set_into_module(module, |value: Dynamic| tracing::info!(target: "script", "{value}"));
    // Rhai's `log` of a float is its logarithm, which `log(x, 10.0)` still gives.
    volatile("log")
        .set_into_module(module, |value: f64| tracing::info!(target: "script", "{value}"));
}

/// Keeps the optimiser from calling a function once, at load.
fn volatile(name: &str) -> FuncRegistration {
    FuncRegistration::new(name).with_volatility(true)
}

fn bytes(value: &Dynamic) -> Outcome<bytes::Bytes> {
    convert::to_bytes(value).map_err(error)
}

fn register_time(module: &mut Module, clock: Clock) {
    fn zoned(millis: i64, zone: &str) -> Outcome<ZonedDateTime> {
        jiff::Timestamp::from_millisecond(millis).and_then(|time| time.in_tz(zone)).map_err(error)
    }
    fn format(millis: i64, format: &str, zone: &str) -> Outcome<String> {
        strtime::format(format, &zoned(millis, zone)?).map_err(error)
    }
    fn parse(text: &str, format: &str, zone: &str) -> Outcome<i64> {
        let parsed = strtime::parse(format, text).map_err(error)?;
        let local = || parsed.to_datetime()?.in_tz(zone).map(|time| time.timestamp());
        Ok(parsed.to_timestamp().or_else(|_| local()).map_err(error)?.as_millisecond())
    }
    volatile("now").set_into_module(module, move || clock.now().millis());
    module.set_native_fn("duration", |text: &str| {
        Ok((Time(0) + parse_duration(text).map_err(error)?).millis())
    });
    module.set_native_fn("parse_time", |time: Dynamic| {
        Ok(convert::to_time(&time).map_err(error)?.millis())
    });
    module.set_native_fn("parse_time", |text: &str, pattern: &str| parse(text, pattern, "UTC"));
    module.set_native_fn("parse_time", parse);
    module.set_native_fn("format_time", |millis: i64| {
        Ok(zoned(millis, "UTC")?.timestamp().to_string())
    });
    module
        .set_native_fn("format_time", |millis: i64, pattern: &str| format(millis, pattern, "UTC"));
    module.set_native_fn("format_time", format);
    module.set_native_fn("hour", |millis: i64, zone: &str| {
        Ok(i64::from(zoned(millis, zone)?.hour()))
    });
    module.set_native_fn("weekday", |millis: i64, zone: &str| {
        Ok(i64::from(zoned(millis, zone)?.weekday().to_monday_one_offset()))
    });
}

fn register_regex(module: &mut Module) {
    fn compiled(pattern: &str) -> Outcome<Rc<Regex>> {
        const MAX_CACHED: usize = 128;
        thread_local!(static CACHE: RefCell<HashMap<String, Rc<Regex>>> = RefCell::default());
        CACHE.with_borrow_mut(|cache| {
            if let Some(regex) = cache.get(pattern) {
                return Ok(Rc::clone(regex));
            }
            if cache.len() == MAX_CACHED {
                cache.clear();
            }
            let regex = Rc::new(Regex::new(pattern).map_err(error)?);
            cache.insert(pattern.to_owned(), Rc::clone(&regex));
            Ok(regex)
        })
    }
    module.set_native_fn("matches", |text: &str, pattern: &str| {
        Ok(compiled(pattern)?.is_match(text))
    });
    module.set_native_fn("captures", |text: &str, pattern: &str| {
        let group =
            |group: Option<regex::Match<'_>>| group.map_or(Dynamic::UNIT, |g| g.as_str().into());
        let found = compiled(pattern)?.captures(text);
        Ok(found.map_or(Dynamic::UNIT, |groups| groups.iter().map(group).collect::<Array>().into()))
    });
    module.set_native_fn("replace_matches", |text: &str, pattern: &str, with: &str| {
        let regex = compiled(pattern)?;
        bounded(regex.find_iter(text).count(), with.len())?;
        bounded(with.matches('$').count(), text.len())?;
        Ok(regex.replace_all(text, with).into_owned())
    });
}

fn register_encodings(module: &mut Module) {
    fn to_json(value: &Dynamic) -> Outcome<Dynamic> {
        Ok(from_bytes(&convert::to_json(value).map_err(error)?))
    }
    module.set_native_fn("parse_json", |text: &str| {
        convert::from_json(text.as_bytes()).map_err(error)
    });
    module.set_native_fn("to_json", |value: Dynamic| to_json(&value));
    module.set_native_fn("to_json", |map: rhai::Map| to_json(&map.into()));
    module.set_native_fn("base64_encode", |data: Dynamic| Ok(BASE64.encode(bytes(&data)?)));
    module.set_native_fn("base64_decode", |text: &str| {
        Ok(from_bytes(&BASE64.decode(text).map_err(error)?))
    });
    module.set_native_fn("hex_encode", |data: Dynamic| Ok(hex::encode(bytes(&data)?)));
    module.set_native_fn("hex_decode", |text: &str| {
        Ok(from_bytes(&hex::decode(text).map_err(error)?))
    });
}

fn register_hashes(module: &mut Module) {
    let algorithms = [
        ("sha1", hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY),
        ("sha256", hmac::HMAC_SHA256),
        ("sha512", hmac::HMAC_SHA512),
    ];
    for (name, algorithm) in algorithms {
        let sign = move |key: &Dynamic, data: &Dynamic| -> Outcome<String> {
            Ok(hex::encode(hmac::sign(&hmac::Key::new(algorithm, &bytes(key)?), &bytes(data)?)))
        };
        module.set_native_fn(name, move |data: Dynamic| {
            Ok(hex::encode(digest::digest(algorithm.digest_algorithm(), &bytes(&data)?)))
        });
        module.set_native_fn(format!("hmac_{name}"), move |key: Dynamic, data: Dynamic| {
            sign(&key, &data)
        });
    }
    // A missing signature is a wrong signature, not an error.
    module.set_native_fn("secure_eq", |left: Dynamic, right: Dynamic| {
        let sides = bytes(&left).ok().zip(bytes(&right).ok());
        Ok(sides.is_some_and(|(left, right)| {
            constant_time::verify_slices_are_equal(&left, &right).is_ok()
        }))
    });
}
