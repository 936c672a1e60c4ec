//! Runs a script in Rhai: puts the message into scope, and reads back what changed.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::Bytes;
use rhai::{Dynamic, EvalAltResult, Map, Scope};

use super::convert::{self, Writer, from_bytes, same};
use super::usage::Use;
use super::{Changes, Fault, Script, Stop};
use crate::message::json::{Document, Scanner};
use crate::message::{Fact, Format, HeaderValue, Headers, Message};

pub fn run(
    script: &Script,
    message: &Message,
    scanner: &mut Scanner,
) -> Result<(Dynamic, Changes), Stop> {
    let usage = &script.usage;
    let body = match (message.payload(), message.format) {
        (Some(payload), Format::Json) if usage.reads_body => Some(scanner.scan(payload)?),
        _ => None,
    };
    let mut ctx_members = Vec::new();
    let ctx = message.ctx.as_deref().filter(|_| usage.variable("ctx").is_used());
    let ctx = Document::scan(ctx.unwrap_or(b"{}"), &mut ctx_members)?;

    let mut scope = Scope::new();
    let mut originals = Vec::new();
    for name in super::usage::VARIABLES {
        let wanted = usage.variable(name);
        let value = match name {
            _ if !wanted.is_used() => continue,
            "body" => read_body(message, body, wanted, usage.reads_body)?,
            "raw" => from_bytes(message.raw()),
            "key" => message.key.as_deref().map_or(Dynamic::UNIT, from_bytes),
            "headers" => read_headers(&message.headers, wanted),
            "ctx" => convert::from_document(ctx, wanted)?,
            "meta" => read_meta(message, wanted)?,
            _ => script.vars.clone(),
        };
        if matches!(name, "raw" | "meta" | "vars") {
            scope.push_constant_dynamic(name, value);
        } else {
            if usage.may_write {
                originals.push((name, value.clone()));
            }
            scope.push_dynamic(name, value);
        }
    }

    let declared = scope.len();
    let eval =
        AssertUnwindSafe(|| script.engine.eval_ast_with_scope::<Dynamic>(&mut scope, &script.ast));
    let value = catch_unwind(eval).map_err(|_| script.fail("a built-in function crashed"))?;
    let value = value.map_err(|error| explain(script, &error))?;
    // A `let body` of the script's own must not pass for the message's.
    scope.rewind(declared);

    let mut changes = Changes::default();
    for (name, before) in originals {
        let Some(after) = scope.get(name).filter(|after| !same(&before, after)) else { continue };
        let written = match name {
            "body" => write_body(script, message, body, &before, after)
                .map(|new| changes.payload = Some(new)),
            "key" => optional_bytes(after).map(|new| changes.key = Some(new)),
            "headers" => write_headers(&message.headers, &before, after)
                .map(|new| changes.headers = Some(new)),
            _ if !after.is_map() => Err("it must stay a map".into()),
            _ => {
                Writer(usage).merged(ctx, &before, after).map(|new| changes.ctx = Some(new.into()))
            }
        };
        written.map_err(|problem| script.fail(format!("cannot write `{name}`: {problem}")))?;
    }
    Ok((value.flatten(), changes))
}

/// Stands for a payload that the script may replace but never reads, so that it need not be parsed.
#[derive(Clone)]
struct Unread;

fn read_body(
    message: &Message,
    json: Option<Document<'_>>,
    wanted: &Use,
    read: bool,
) -> Result<Dynamic, Stop> {
    match (json, message.payload()) {
        _ if !read => Ok(Dynamic::from(Unread)),
        (Some(document), _) => Ok(convert::from_document(document, wanted)?),
        (None, None) => Ok(Dynamic::UNIT),
        (None, Some(text)) => {
            str::from_utf8(text).map(|text| text.to_owned().into()).map_err(|error| {
                Fault::new("malformed", format!("the payload is not UTF-8 text: {error}")).into()
            })
        }
    }
}

fn write_body(
    script: &Script,
    message: &Message,
    json: Option<Document<'_>>,
    before: &Dynamic,
    after: &Dynamic,
) -> Result<(Bytes, Format), String> {
    let writer = Writer(&script.usage);
    if after.is::<Unread>() {
        Ok((message.payload().cloned().unwrap_or_default(), message.format))
    } else if after.is_blob() || (after.is_string() && message.format == Format::Text) {
        Ok((convert::to_bytes(after)?, Format::Text))
    } else if let Some(document) = json {
        Ok((writer.merged(document, before, after)?.into(), Format::Json))
    } else {
        Ok((writer.fresh(after)?.into(), Format::Json))
    }
}

fn optional_bytes(value: &Dynamic) -> Result<Option<Bytes>, String> {
    (!value.is_unit()).then(|| convert::to_bytes(value)).transpose()
}

fn read_headers(headers: &Headers, wanted: &Use) -> Dynamic {
    let wanted = headers.iter().filter(|header| wanted.includes(&header.name));
    let value = |value: &HeaderValue| value.bytes().map_or(Dynamic::UNIT, from_bytes);
    wanted.map(|header| (header.name.as_str().into(), value(&header.value))).collect::<Map>().into()
}

/// Untouched headers keep their order, repeats and types. Setting one to `()` removes it.
fn write_headers(original: &Headers, before: &Dynamic, after: &Dynamic) -> Result<Headers, String> {
    let (Ok(before), Ok(after)) = (before.as_map_ref(), after.as_map_ref()) else {
        return Err("it must stay a map".into());
    };
    let unchanged = |name: &str| match (before.get(name), after.get(name)) {
        (Some(old), Some(new)) => same(old, new),
        (old, new) => old.is_none() && new.is_none(),
    };
    let mut headers = original.clone();
    headers.retain(unchanged);
    for (name, value) in after.iter().filter(|(name, _)| !unchanged(name)) {
        if let Some(bytes) = optional_bytes(value)? {
            headers.push(name, HeaderValue::Bytes(bytes));
        }
    }
    Ok(headers)
}

fn read_meta(message: &Message, wanted: &Use) -> Result<Dynamic, Stop> {
    let (meta, origin) = (&message.meta, &*message.meta.origin);
    let mut map = Map::new();
    let mut offer = |name: &str, value: &dyn Fn() -> Dynamic| {
        if wanted.includes(name) {
            map.insert(name.into(), value());
        }
    };
    offer("id", &|| meta.id().into());
    offer("source", &|| origin.source.as_str().into());
    offer("time", &|| meta.time.millis().into());
    offer("attempt", &|| (i64::from(meta.attempts) + 1).into());
    offer("priority", &|| match meta.priority {
        Some(whole) if whole.fract() == 0.0 => (whole as i64).into(),
        other => other.map_or(Dynamic::UNIT, Dynamic::from),
    });
    if let Some(share) = meta.share() {
        offer("job", &|| format!("{:032x}", share.job).into());
    }
    if let Some(signal) = meta.rare.as_ref().and_then(|rare| rare.signal.as_ref()) {
        offer("signal", &|| convert::from_json(signal).unwrap_or_default());
    }
    if let Some(name) = &origin.position_name {
        offer(name, &|| meta.position.cast_signed().into());
    }
    for (name, fact) in origin.facts.iter().filter(|(name, _)| wanted.includes(name)) {
        let value = match fact {
            Fact::Number(number) => (*number).into(),
            Fact::Text(text) => text.as_str().into(),
            Fact::Json(json) => convert::from_json(json.as_bytes())?,
        };
        map.insert(name.as_str().into(), value);
    }
    Ok(map.into())
}

/// Names the line of the innermost failure, which may be in a plugin.
fn explain(script: &Script, mut error: &EvalAltResult) -> Stop {
    let (mut file, mut first_line) = (script.place.0.as_str(), script.place.1);
    while let EvalAltResult::ErrorInFunctionCall(_, source, inner, _) = error {
        if !source.is_empty() && !inner.position().is_none() {
            (file, first_line) = (source, 1);
        }
        error = inner;
    }
    let line = first_line + error.position().line().map_or(0, |line| line - 1);
    let (reason, cause) = match error {
        EvalAltResult::ErrorTerminated(token, _) => match token.read_lock::<Stop>() {
            Some(stop) => return stop.clone(),
            None => ("script".into(), token.to_string()),
        },
        EvalAltResult::ErrorRuntime(thrown, _) => {
            // A thrown map can give `reason` and `error` apart.
            let field = |name| thrown.as_map_ref().ok()?.get(name).map(Dynamic::to_string);
            let whole = Some(thrown.to_string()).filter(|text| !text.is_empty());
            let reason = field("reason").or(whole).unwrap_or("thrown".into());
            (reason.clone(), field("error").unwrap_or(reason))
        }
        EvalAltResult::ErrorSystem(_, cause) => ("script".into(), cause.to_string()),
        other => {
            let text = other.to_string();
            let suffix = format!(" ({})", other.position());
            ("script".into(), text.strip_suffix(&suffix).unwrap_or(&text).to_owned())
        }
    };
    Fault::new(&reason, format!("{file}:{line}: {cause}")).into()
}
