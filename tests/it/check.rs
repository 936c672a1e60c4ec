//! Mistakes in pipeline files.

use crate::support::Project;

const SOURCE: &str = "sources:\n  in:\n    stdin: {}\n";
const SINK: &str = "sinks:\n  out:\n    stdout: {}\n";

async fn errors(project: &Project) -> String {
    let finished = project.exec("check pipelines").await;
    assert_eq!(finished.code, Some(2), "{}", project.read("pipelines/p.yaml"));
    finished.stderr
}

#[tokio::test]
async fn a_newcomers_mistakes_are_each_explained() {
    let stage = |stage: &str| format!("{SOURCE}stages:\n  - {stage}\n{SINK}");
    let sink = |sink: &str| format!("{SOURCE}sinks:\n  out:\n    {sink}\n");
    let source = |source: &str| format!("sources:\n  in:\n    {source}\n{SINK}");
    let cases = [
        ("empty file", String::new()),
        ("no sinks", SOURCE.into()),
        ("tab", format!("{SOURCE}\tx: 1\n")),
        ("repeated key", format!("{SOURCE}{SINK}sinks: {{}}\n")),
        ("misspelt section", format!("{SOURCE}{SINK}stage: []\n")),
        ("stages without dashes", format!("{SOURCE}stages:\n  filter: body.ok\n{SINK}")),
        ("sources as a list", format!("sources:\n  - stdin: {{}}\n{SINK}")),
        ("source without a name", format!("sources:\n  file:\n    path: in.jsonl\n{SINK}")),
        ("misspelt connector", source("kafak: { brokers: b, topics: t, group: g }")),
        ("sink as a source", source("stdout: {}")),
        ("topic for topics", source("kafka: { brokers: b, topic: t, group: g }")),
        ("open to the network", source("http: { listen: '0.0.0.0:80' }")),
        ("unknown format", source("file: { path: in.csv }\n    format: cvs")),
        ("misspelt stage", stage("filtre: true")),
        ("two stages in one item", stage("filter: body.ok\n    delay: { for: 1s }")),
        ("negation as a tag", stage("filter: ! body.x")),
        ("map as a comment", stage("script: body = #{ a: 1 }")),
        ("misspelt variable", stage("filter: bdoy.x > 1")),
        ("foreign variable", stage("filter: payload.x > 1")),
        ("misspelt local", stage("script: |\n      let total = 1;\n      body.total = totl;")),
        ("single quotes", stage("filter: body.status == 'paid'")),
        ("text without quotes", stage("filter: body.status == paid")),
        ("and", stage("filter: body.a > 1 and body.b > 1")),
        ("null", stage("filter: body.a != null")),
        ("setting in rhai", stage("filter: body.total > ${LIMIT}")),
        ("open bracket", stage("script: |\n      let a = 1;\n      let b = (a;")),
        ("misspelt function", stage("script: body.id = uid()")),
        ("foreign method", stage("script: body.name = body.name.toUpperCase()")),
        ("misspelt meta", stage("filter: meta.attempts < 3")),
        ("misspelt plugin", stage("script: body.n = prcing::total(body)")),
        ("misspelt plugin function", stage("script: body.n = pricing::totl(body)")),
        ("plugin function without its plugin", stage("script: body.n = total(body)")),
        ("too many arguments", stage("script: body.n = pricing::total(body, 2)")),
        ("missing script file", stage("script: { file: pricng.rhai }")),
        ("http in a stage", stage("script: http::get(\"http://h\")")),
        ("duration without a unit", stage("delay: { for: 30 }")),
        ("both for and until", stage("delay: { for: 1s, until: body.t }")),
        ("two unnamed delays", stage("delay: { for: 1s }\n  - delay: { for: 2s }")),
        ("word for a number", stage("priority: { capacity: lots }")),
        ("missing option", sink("http: {}")),
        ("connector without braces", format!("{SOURCE}sinks:\n  out: stdout\n")),
        ("wrong scheme", sink("http: { url: 'ftp://h' }")),
        ("broken template", sink("http: { url: 'http://h/{{ body. }}' }")),
        ("unset variable", sink("http: { url: '${NO_SUCH_VARIABLE}' }")),
        ("option not indented", sink("http:\n    url: http://h")),
        (
            "delivery option indented",
            sink("http:\n      url: http://h\n      retry: { attempts: 3 }"),
        ),
        ("link to nowhere", sink("pipeline: { to: nowhere }")),
        ("unsafe property", sink("kafka: { brokers: b, topic: t, properties: { acks: 0 } }")),
        ("no exchange", sink("rabbitmq: { url: 'amqp://h' }")),
        (
            "several in one sink",
            sink(
                "http:\n      url: http://h/{{ bdy.id }}\n      metod: PUT\n      status: { 404: okay }\n      body: nw()\n    retry: { atempts: 2, backoff: soon }",
            ),
        ),
    ];
    let mut report = String::new();
    for (name, pipeline) in cases {
        let project = Project::of(&pipeline);
        project.write("plugins/pricing.rhai", "fn total(order) { order.price * order.count }");
        report += &format!("# {name}\n\n{}\n", errors(&project).await);
    }
    insta::assert_snapshot!("mistakes", report);
}

#[tokio::test]
async fn all_mistakes_are_reported_at_once_and_no_password_with_them() {
    let sink = "sinks:\n  out:\n    rabbitmq: { url: 'amqp://app:hunter2@h', exchnage: x }\n";
    let project =
        Project::of(&format!("{SOURCE}stages:\n  - filter: 1 +\n  - delay: {{}}\n{sink}"));
    let errors = errors(&project).await;
    assert_eq!(errors.matches("error: ").count(), 3, "{errors}");
    assert!(!errors.contains("hunter2"));
}

#[tokio::test]
async fn a_mistake_in_a_plugin_points_into_the_plugin() {
    let project = Project::of(&format!("{SOURCE}{SINK}"));
    project.write("plugins/broken.rhai", "fn f() {\n  let = 1;\n}\n");
    project.write("plugins/unsound.rhai", "fn f() {\n\n  nw()\n}\n");
    project.write("pipelines/q.yaml", format!("{SOURCE}stages: [script: broken::f(), filter: {{ file: unsound.rhai }}, dely: 1]\n{SINK}"));
    let errors = errors(&project).await;
    for place in ["plugins/broken.rhai:2:", "plugins/unsound.rhai:3:3", "pipelines/q.yaml:4:"] {
        assert_eq!(errors.matches(place).count(), 1, "{place}: {errors}");
    }
}

#[tokio::test]
async fn loops_are_load_errors() {
    let linked = |to: &str| {
        format!(
            "sources: {{ in: {{ pipeline: {{}} }} }}\nsinks: {{ out: {{ pipeline: {{ to: {to} }} }} }}"
        )
    };
    let project = Project::of(&linked("q"));
    project.write("pipelines/q.yaml", linked("p"));
    assert!(errors(&project).await.contains("cycle: p -> q -> p"));

    for (source, dead_letter) in [
        ("kafka: { brokers: b, topics: [a, t], group: g }", "kafka: { brokers: b, topic: t }"),
        ("file: { path: '*.jsonl' }", "file: { path: ./dead.jsonl }"),
        (
            "rabbitmq: { url: 'amqp://h', queue: q }",
            "rabbitmq: { url: 'amqp://h:5672/%2f', routing_key: q }",
        ),
    ] {
        let project = Project::of(&format!(
            "sources: {{ in: {{ {source} }} }}\n{SINK}dead_letter: {{ {dead_letter} }}"
        ));
        assert!(errors(&project).await.contains("round in circles"), "{source}");
    }
}

#[tokio::test]
async fn files_as_editors_save_them_are_read_and_the_rest_are_skipped() {
    let project = Project::of(
        &format!("\u{feff}{SOURCE}stages:\n  - script: |\n      let a = 1;\n      a\n{SINK}")
            .replace('\n', "\r\n"),
    );
    for skipped in [".p.yaml.swp", "p.yaml~", ".hidden/q.yaml", "p.test.yaml", "notes.txt"] {
        project.write(&format!("pipelines/{skipped}"), "not: [a pipeline");
    }
    assert_eq!(project.exec("check pipelines").await.stdout, "ok  pipelines/p.yaml\n");
    project.write("pipelines/more/P.YML", format!("name: p\n{SOURCE}{SINK}"));
    assert!(errors(&project).await.contains("is also named `p`"));
}

#[tokio::test]
async fn a_function_in_a_field_and_a_scripts_own_meta_are_no_mistakes() {
    let script = "let tools = #{ double: |n| n * 2 }; let f = |meta| meta.ids; body.n = tools.double(body.n);";
    let project = Project::of(&format!("{SOURCE}stages:\n  - script: |\n      {script}\n{SINK}"));
    assert_eq!(project.exec("check pipelines").await.code, Some(0));
}

#[tokio::test]
async fn a_source_may_be_public_if_it_says_so() {
    let project = Project::of(&format!(
        "sources: {{ in: {{ http: {{ listen: '0.0.0.0:80', public: true }} }} }}\n{SINK}"
    ));
    assert_eq!(project.exec("check").await.code, Some(0));
}
