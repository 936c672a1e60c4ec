//! What was expected against what happened. A pattern names only the fields that matter.

use serde_json::{Map, Value};

use super::file::Pattern;
use crate::clock::Time;
use crate::message::Message;

/// All that is known of a message or a request.
pub type Fields = Map<String, Value>;

pub fn fields_of(message: &Message) -> Fields {
    match serde_json::to_value(message.view()) {
        Ok(Value::Object(fields)) => fields,
        _ => Fields::new(),
    }
}

pub fn matches(pattern: &Pattern, fields: &Fields) -> bool {
    as_the_pattern_sees(pattern, fields) == *pattern
}

/// `None` if each matches in turn; otherwise the difference, as lines.
pub fn difference(expected: &[Pattern], got: &[Fields]) -> Option<String> {
    let only_body = Pattern::from_iter([("body".to_owned(), Value::Null)]);
    let pattern = |index: usize| {
        expected
            .get(index)
            .or(expected.last())
            .filter(|pattern| index < expected.len() || !pattern.is_empty())
    };
    let seen =
        Vec::from_iter(got.iter().enumerate().map(|(index, fields)| {
            as_the_pattern_sees(pattern(index).unwrap_or(&only_body), fields)
        }));
    if seen == expected {
        return None;
    }
    let [expected, seen] = [expected, &seen].map(|all| String::from_iter(all.iter().map(lines)));
    let diff = similar::TextDiff::from_lines(&expected, &seen);
    let hunks = diff.unified_diff().context_radius(6).to_string();
    let lines =
        hunks.lines().map(|line| if line.starts_with("@@") { " ..." } else { line }).skip(1);
    Some(format!("`-` was expected, `+` happened\n{}", Vec::from_iter(lines).join("\n")))
}

/// One line if that is short, and otherwise a line for each field.
fn lines(fields: &Fields) -> String {
    let value = Value::Object(fields.clone());
    Some(format!(" {value}\n")).filter(|line| line.len() <= 100).unwrap_or_else(|| {
        format!(" {value:#}\n").replace("\n", "\n ").trim_end().to_owned() + "\n"
    })
}

/// The pattern itself, wherever it is right.
fn as_the_pattern_sees(pattern: &Pattern, fields: &Fields) -> Fields {
    let see = |(name, wanted): (&String, &Value)| {
        let seen = match name.strip_suffix("_has") {
            Some(whole) => fields.get(whole).map(|got| piece(wanted, got)),
            None => fields.get(name).map(|got| match name.as_str() {
                "body" => whole(wanted, got),
                "headers" => named(wanted, &spelt_as(wanted, got), loosely),
                "time" | "deliver_at"
                    if instant(wanted).is_some() && instant(wanted) == instant(got) =>
                {
                    wanted.clone()
                }
                "requests" => pairwise(wanted, got, request),
                _ => loosely(wanted, got),
            }),
        };
        let known = || {
            format!(
                "there is no such field, only {}",
                Vec::from_iter(fields.keys().map(String::as_str)).join(", ")
            )
        };
        (name.clone(), seen.unwrap_or_else(|| known().into()))
    };
    pattern.iter().map(see).collect()
}

/// `got`, in the order and the spelling of `wanted` where they agree.
fn whole(wanted: &Value, got: &Value) -> Value {
    match (wanted, got) {
        (Value::Number(left), Value::Number(right))
            if (left.is_f64() || right.is_f64()) && left.as_f64() == right.as_f64() =>
        {
            wanted.clone()
        }
        (Value::Object(wanted), Value::Object(got)) => {
            let shared = wanted
                .iter()
                .filter_map(|(name, value)| Some((name.clone(), whole(value, got.get(name)?))));
            shared
                .chain(got.clone().into_iter().filter(|(name, _)| !wanted.contains_key(name)))
                .collect()
        }
        _ => pairwise(wanted, got, whole),
    }
}

/// Keys and headers are text, which YAML writes without quotes.
fn loosely(wanted: &Value, got: &Value) -> Value {
    let is_as_text =
        (wanted.is_number() || wanted.is_boolean()) && got.as_str() == Some(&wanted.to_string());
    if is_as_text { wanted.clone() } else { whole(wanted, got) }
}

/// HTTP does not keep the letter case of a header's name.
fn spelt_as(wanted: &Value, headers: &Value) -> Value {
    let spelling = |name: &String| {
        wanted.as_object()?.keys().find(|own| own.eq_ignore_ascii_case(name)).cloned()
    };
    let headers = headers.as_object().into_iter().flatten();
    headers.map(|(name, value)| (spelling(name).unwrap_or(name.clone()), value.clone())).collect()
}

fn instant(value: &Value) -> Option<Time> {
    Time::parse(value.as_str()?).ok()
}

fn request(wanted: &Value, got: &Value) -> Value {
    wanted
        .as_object()
        .zip(got.as_object())
        .map_or(got.clone(), |(wanted, got)| as_the_pattern_sees(wanted, got).into())
}

/// Some of a text, or some fields of a mapping at any depth.
fn piece(wanted: &Value, got: &Value) -> Value {
    fn fields(wanted: &Value, got: &Value) -> Value {
        if got.is_array() { pairwise(wanted, got, fields) } else { named(wanted, got, fields) }
    }
    let is_within =
        wanted.as_str().zip(got.as_str()).is_some_and(|(piece, text)| text.contains(piece));
    if is_within { wanted.clone() } else { fields(wanted, got) }
}

type See = fn(&Value, &Value) -> Value;

/// Of a mapping, only what `wanted` names. Null stands for a missing field.
fn named(wanted: &Value, got: &Value, see: See) -> Value {
    let Some(names) = wanted.as_object().filter(|_| got.is_object()) else {
        return whole(wanted, got);
    };
    names.iter().map(|(name, value)| (name.clone(), see(value, &got[name]))).collect()
}

fn pairwise(wanted: &Value, got: &Value, see: See) -> Value {
    let Some(items) = got.as_array() else { return got.clone() };
    items
        .iter()
        .enumerate()
        .map(|(index, item)| wanted.get(index).map_or(item.clone(), |wanted| see(wanted, item)))
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_body_must_be_equal_and_the_rest_may_have_more() {
        let got = json!({ "key": "7", "headers": { "a": "1", "b": "2" }, "body": { "n": 1.0, "m": { "x": 1, "y": "2" } }, "error": "it broke" });
        let holds =
            |pattern: Value| matches(pattern.as_object().unwrap(), got.as_object().unwrap());
        assert!(holds(json!({ "key": 7, "headers": { "a": 1, "c": null }, "error_has": "broke" })));
        assert!(holds(json!({ "body": { "m": { "y": "2", "x": 1 }, "n": 1 } })));
        assert!(holds(json!({ "body_has": { "m": { "x": 1 } } })));
        for wrong in [
            json!({ "body": { "n": 1 } }),
            json!({ "body": { "n": 1, "m": { "x": 1, "y": 2 } } }),
            json!({ "body_has": { "m": { "x": 2 } } }),
            json!({ "headers": { "A": null } }),
            json!({ "error": "broke" }),
            json!({ "bdoy": null }),
        ] {
            assert!(!holds(wrong.clone()), "{wrong}");
        }
    }
}
