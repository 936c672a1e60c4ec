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

/// Each way to call them, and what they do. `docs/functions.md` is made from this.
#[cfg(test)]
pub const FUNCTIONS: &[(&[&str], &str)] = &[
    (&["discard(reason)"], "Ends the script, and drops the message on purpose; counted by reason"),
    (
        &["retry_after(duration)", "retry_after()"],
        "Ends the script, holds the message durably, then runs this stage or sink again. Spends an attempt of its `retry`; with no argument, waits the policy's next step",
    ),
    (&["now()"], "Unix milliseconds"),
    (&["duration(text)"], "`\"30m\"` in milliseconds"),
    (
        &["parse_time(time)", "parse_time(text, format)", "parse_time(text, format, zone)"],
        "To Unix milliseconds. Formats are `strftime`'s; zones are IANA names, and UTC by default",
    ),
    (
        &[
            "format_time(millis)",
            "format_time(millis, format)",
            "format_time(millis, format, zone)",
        ],
        "RFC 3339 by default",
    ),
    (&["hour(millis, zone)"], "0 to 23"),
    (&["weekday(millis, zone)"], "1 for Monday to 7"),
    (&["matches(text, regex)"], "Whether it matches anywhere"),
    (&["captures(text, regex)"], "An array of the groups, or `()`"),
    (&["replace_matches(text, regex, with)"], "Replaces every match; `$1` is a group"),
    (&["parse_json(text)", "to_json(value)"], "From and to JSON"),
    (
        &["base64_encode(data)", "base64_decode(text)", "hex_encode(data)", "hex_decode(text)"],
        "Bytes that are not UTF-8 are a blob",
    ),
    (&["sha1(data)", "sha256(data)", "sha512(data)"], "In hex"),
    (&["hmac_sha1(key, data)", "hmac_sha256(key, data)", "hmac_sha512(key, data)"], "In hex"),
    (&["secure_eq(a, b)"], "Compares in constant time; `false` if either is missing"),
    (&["uuid()"], "A random one"),
    (&["log(value)"], "Writes to the log"),
    (
        &[
            "http::get(url)",
            "http::delete(url)",
            "http::post(url, body)",
            "http::put(url, body)",
            "http::patch(url, body)",
        ],
        "In a `script` sink only. A map of headers may follow. They give `#{ status, headers, body }` for any reply",
    ),
];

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

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_function_is_in_the_manual_with_each_number_of_arguments() {
        let mut module = Module::new();
        register(&mut module, Clock::System);
        let mut engine = rhai::Engine::new_raw();
        engine.register_global_module(module.into());
        let signature = |function: rhai::FuncInfo<'_>| {
            Some((function.metadata.name.to_string(), function.metadata.num_params))
        };
        let registered = BTreeSet::from_iter(engine.collect_fn_metadata(None, signature, true));

        let is_registered_elsewhere = |call: &str| {
            ["discard", "retry_after", "http::"].iter().any(|name| call.starts_with(name))
        };
        let calls = FUNCTIONS
            .iter()
            .flat_map(|(calls, _)| *calls)
            .filter(|call| !is_registered_elsewhere(call));
        let documented = calls.filter_map(|call| call.split_once('(')).map(|(name, rest)| {
            (
                name.to_owned(),
                rest.split([',', ')']).filter(|argument| !argument.is_empty()).count(),
            )
        });
        assert_eq!(registered, documented.collect());
    }
}
