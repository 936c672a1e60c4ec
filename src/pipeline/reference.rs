//! Writes the manual's reference pages from the code, and fails when those in `docs/` are stale.

use std::fmt::Write;
use std::path::Path;

use serde_json::Value;

use super::schema::describe;
use crate::connectors;
use crate::script::FUNCTIONS;
use crate::stages::STAGES;

const NOTICE: &str =
    "<!-- Generated from the code. To update: HUMPYARD_BLESS=1 cargo test --lib reference -->";

fn stages() -> String {
    let mut page = format!(
        "# Stages\n\n{NOTICE}\n\n[Pipeline files](pipelines.md#beside-a-stage) has what can stand beside any stage, and the\n\
         [kinds of value](pipelines.md#three-kinds-of-value). Options in **bold** are needed.\n\n{}\n",
        contents(STAGES.iter().map(|stage| stage.name))
    );
    for stage in STAGES {
        write!(page, "\n## {}\n{}", stage.name, section(&describe(stage.describe))).unwrap();
    }
    page
}

fn connectors() -> String {
    let mut page = format!(
        "# Connectors\n\n{NOTICE}\n\n[Pipeline files](pipelines.md#beside-a-sources-connector) has what can stand beside any \
         connector, and\n[testing](testing.md) what each was tested against. Options in **bold** are needed.\n\n{}\n",
        contents(connectors::all().map(|connector| connector.name))
    );
    for connector in connectors::all() {
        writeln!(page, "\n## {}", connector.name).unwrap();
        let sides = [
            ("source", connector.source.map(|side| side.1)),
            ("sink", connector.sink.map(|side| side.1)),
        ];
        for (side, options) in
            sides.into_iter().filter_map(|(side, options)| Some((side, options?)))
        {
            write!(page, "\n### As a {side}\n{}", section(&describe(options))).unwrap();
        }
    }
    page
}

fn functions() -> String {
    let mut page = format!(
        "# Functions\n\n{NOTICE}\n\nWhat [scripts](scripts.md) have beside \
         [Rhai's own functions](https://rhai.rs/book/language/).\n\n| Function | |\n|---|---|\n"
    );
    for (calls, meaning) in FUNCTIONS {
        let calls = Vec::from_iter(calls.iter().map(|call| format!("`{call}`")));
        writeln!(page, "| {} | {meaning} |", calls.join(", ")).unwrap();
    }
    page
}

fn contents<'a>(names: impl Iterator<Item = &'a str>) -> String {
    Vec::from_iter(names.map(|name| format!("[{name}](#{name})"))).join(" · ")
}

fn section(options: &Value) -> String {
    let table = rows(options, "");
    let head = if table.is_empty() { "" } else { "\n| Option | Takes | |\n|---|---|---|\n" };
    format!(
        "\n{}\n{head}{table}",
        options["description"].as_str().expect("options have a doc comment")
    )
}

/// The schema itself, or the forms that it allows.
fn forms(schema: &Value) -> Vec<&Value> {
    let listed = schema.get("anyOf").or(schema.get("oneOf")).and_then(Value::as_array);
    listed.map_or(vec![schema], |forms_listed| forms_listed.iter().flat_map(forms).collect())
}

fn rows(schema: &Value, parent: &str) -> String {
    let mut rows_so_far = String::new();
    for form in forms(schema) {
        for (name, option) in form["properties"].as_object().into_iter().flatten() {
            let meaning = option["description"]
                .as_str()
                .unwrap_or_else(|| panic!("`{parent}{name}` has no doc comment"));
            let is_needed =
                form["required"].as_array().is_some_and(|all| all.contains(&name.as_str().into()));
            let bold = if is_needed && parent.is_empty() { "**" } else { "" };
            let meaning = meaning.replace('\n', " ").replace('|', "\\|");
            writeln!(
                rows_so_far,
                "| {bold}`{parent}{name}`{bold} | {} | {meaning} |",
                takes(option)
            )
            .unwrap();
            // These are the same everywhere, and described once.
            if !matches!(name.as_str(), "tls" | "http" | "body" | "verify") {
                rows_so_far += &rows(option, &format!("{parent}{name}."));
            }
        }
    }
    rows_so_far
}

fn takes(option: &Value) -> String {
    let word =
        |value: &Value| format!("`{}`", value.as_str().map_or(value.to_string(), Into::into));
    let words = |form: &Value| -> Vec<String> {
        if let Some(values) = form["enum"].as_array() {
            return values.iter().filter(|value| !value.is_null()).map(word).collect();
        }
        let kind = form["type"].as_str().or(form["type"][0].as_str()).map(|kind| match kind {
            "string" => "text",
            "integer" => "whole number",
            "array" => "list",
            "object" => "mapping",
            other => other,
        });
        let kind = form["title"].as_str().or(kind).filter(|&kind| kind != "null");
        form.get("const").map(word).or(kind.map(Into::into)).into_iter().collect()
    };
    Vec::from_iter(forms(option).into_iter().flat_map(words)).join(", ")
}

#[test]
#[cfg_attr(
    not(all(
        feature = "kafka",
        feature = "postgres",
        feature = "pubsub",
        feature = "pulsar",
        feature = "rabbitmq",
        feature = "redis"
    )),
    ignore = "the manual is of a full build"
)]
fn the_reference_pages_are_current() {
    for (name, page) in
        [("stages", stages()), ("connectors", connectors()), ("functions", functions())]
    {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("docs/{name}.md"));
        if std::env::var_os("HUMPYARD_BLESS").is_some() {
            std::fs::write(&path, &page).unwrap();
        }
        assert!(
            std::fs::read_to_string(path).unwrap() == page,
            "docs/{name}.md is stale.\n{NOTICE}"
        );
    }
}
