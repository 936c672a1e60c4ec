//! The JSON Schema of a pipeline file, put together from the options of each stage and connector.

use schemars::generate::SchemaSettings;
use schemars::transform::{RecursiveTransform, Transform};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Map, Value, json};

use crate::connectors::{self, Connector};
use crate::flow::{DeliveryOptions, RetryPolicy};
use crate::formats::Reading;
use crate::script::ScriptOptions;
use crate::stages::{STAGES, StageEntry};
use crate::yaml::Describe;

type Properties = Map<String, Value>;

/// Draft 7 is the one that every editor reads.
const DRAFT: &str = "http://json-schema.org/draft-07/schema#";

/// What the doc comments say of some options, with their strict types.
pub fn describe(options: Describe) -> Value {
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    options(&mut settings.into_generator()).to_value()
}

/// The schema of a whole file that is read as a `T`.
pub fn of_file<T: JsonSchema>() -> Schema {
    finish(describe(SchemaGenerator::subschema_for::<T>))
}

pub fn of_pipeline() -> Schema {
    let named = |definition: &str, description: &str| {
        let each = json!({ "$ref": format!("#/definitions/{definition}") });
        json!({ "description": description, "type": "object", "minProperties": 1, "additionalProperties": each })
    };
    let dead_letter = json!({
        "description": "A sink for dead letters. Without it, or when it fails, the store keeps them.",
        "allOf": [{ "$ref": "#/definitions/sink" }],
    });
    finish(json!({
        "title": "A humpyard pipeline",
        "type": "object",
        "properties": {
            "name": { "description": "Default: the file's name.", "type": "string" },
            "sources": named("source", "Where messages come from, each under a name of your choice."),
            "stages": stages("What every message goes through, in order."),
            "sinks": named("sink", "Where messages go, each under a name of your choice."),
            "dead_letter": dead_letter,
        },
        "patternProperties": { "^x-": { "description": "A place for YAML anchors." } },
        "additionalProperties": false,
        "required": ["sources", "sinks"],
        "definitions": { "source": source(), "stage": stage(), "sink": sink() },
    }))
}

fn stages(description: &str) -> Value {
    json!({ "description": description, "type": ["array", "null"], "items": { "$ref": "#/definitions/stage" } })
}

fn source() -> Value {
    let mut beside = properties_of::<Reading>();
    let paused =
        json!({ "description": "Starts paused, until `humpyard resume`.", "type": "boolean" });
    beside.insert("paused".into(), paused);
    one_of(connectors(|connector| Some(connector.source?.1)), beside)
}

fn sink() -> Value {
    let mut beside = properties_of::<DeliveryOptions>();
    let when =
        "Rhai that says whether the sink takes a message, or `otherwise` for what no other took.";
    beside.insert("when".into(), explained::<ScriptOptions>(when));
    beside.insert("stages".into(), stages("A branch: stages for this sink alone."));
    one_of(connectors(|connector| Some(connector.sink?.1)), beside)
}

fn stage() -> Value {
    let delivery = properties_of::<DeliveryOptions>();
    let kind = |stage: &StageEntry| {
        let mut options = describe(stage.describe);
        if let Some(own) = options
            .get_mut("properties")
            .and_then(Value::as_object_mut)
            .filter(|_| stage.makes_requests)
        {
            own.extend(delivery.clone());
        }
        (stage.name.to_owned(), options)
    };
    let mut beside = delivery.clone();
    beside.insert(
        "name".into(),
        explained::<String>("What the stage stores is kept under this name. Default: its kind."),
    );
    beside.insert(
        "retry".into(),
        explained::<RetryPolicy>(
            "For a stage that can fail. Default: 5 attempts, 1s apart and doubling.",
        ),
    );
    one_of(STAGES.iter().map(kind).collect(), beside)
}

fn connectors(side: impl Fn(&Connector) -> Option<Describe>) -> Properties {
    let options =
        |connector: &Connector| Some((connector.name.to_owned(), describe(side(connector)?)));
    connectors::all().filter_map(options).collect()
}

/// A mapping with exactly one of `kinds`.
fn one_of(mut kinds: Properties, beside: Properties) -> Value {
    let choices = Vec::from_iter(kinds.keys().map(|kind| json!({ "required": [kind] })));
    kinds.extend(beside);
    json!({ "type": "object", "properties": kinds, "additionalProperties": false, "oneOf": choices })
}

fn properties_of<T: JsonSchema>() -> Properties {
    describe(SchemaGenerator::subschema_for::<T>)["properties"]
        .as_object()
        .cloned()
        .unwrap_or_default()
}

fn explained<T: JsonSchema>(description: &str) -> Value {
    let mut schema = describe(SchemaGenerator::subschema_for::<T>);
    schema["description"] = description.into();
    schema
}

fn finish(schema: Value) -> Schema {
    let mut schema = Schema::try_from(schema).unwrap_or_default();
    loosen(&mut schema);
    RecursiveTransform(|schema: &mut Schema| {
        // VS Code shows a plain `description` with its backticks.
        if let Some(description) = schema.get("description").cloned() {
            schema.insert("markdownDescription".into(), description);
        }
    })
    .transform(&mut schema);
    schema.insert("$schema".into(), DRAFT.into());
    schema
}

/// Allows what the reader of YAML allows: a number for text, a setting for any single value, one item
/// for a list, and nothing for a mapping that needs nothing.
fn loosen(schema: &mut Schema) {
    schemars::transform::transform_subschemas(&mut loosen, schema);
    schema.remove("format");
    let is = |name: &str| match schema.get("type") {
        Some(Value::Array(types)) => types.contains(&name.into()),
        only => only.is_some_and(|only| only == name),
    };
    let also = if schema.get("enum").is_some()
        || schema.get("const").is_some()
        || is("integer")
        || is("number")
        || is("boolean")
    {
        json!({ "type": "string", "pattern": r"\$\{" })
    } else if is("string") {
        json!({ "type": ["number", "boolean"] })
    } else if is("object")
        && schema.get("required").is_none()
        && schema.get("oneOf").is_none()
        && schema.get("minProperties").is_none()
    {
        json!({ "type": "null" })
    } else if let Some(item) = schema.get("items").filter(|item| item.get("$ref").is_none()) {
        item.clone()
    } else {
        return;
    };
    let description = schema.remove("description");
    *schema = json_schema!({ "anyOf": [schema.clone(), also] });
    schema.ensure_object().extend(description.map(|text| ("description".to_owned(), text)));
}
