//! Mistakes in pipeline files.

use crate::support::Project;

const SOURCE: &str = "sources:\n  in:\n    stdin: {}\n";
const SINK: &str = "sinks:\n  out:\n    stdout: {}\n";

async fn errors(project: &Project) -> String {
    let finished = project.exec("check pipelines").await;
    assert_eq!(finished.code, Some(2), "{}", finished.stderr);
    finished.stderr
}

#[tokio::test]
async fn each_mistake_has_a_file_a_line_a_column_and_a_cause() {
    let stage = |stage: &str| format!("{SOURCE}stages:\n  - {stage}\n{SINK}");
    let sink = |sink: &str| format!("{SOURCE}sinks:\n  out:\n    {sink}\n");
    let cases = [
        (String::new(), "1:1", "the file is empty"),
        (SOURCE.into(), "1:1", "needs `sinks`"),
        (format!("{SOURCE}\tx: 1\n"), "4:2", "invalid YAML"),
        (format!("{SOURCE}{SINK}sinks: {{}}\n"), "7:1", "the key `sinks` is repeated"),
        (format!("{SOURCE}{SINK}stage: []\n"), "7:1", "did you mean `stages`?"),
        (stage("filtre: true"), "5:5", "did you mean `filter`?"),
        (stage("filter: ! body.x"), "5:13", "quote the value"),
        (stage("script: body = #{ a: 1 }"), "5:20", "as a comment"),
        (stage("filter: bdoy.x > 1"), "5:13", "did you mean `body`?"),
        (stage("script: |\n      let a = 1;\n      let b = (a;"), "7:17", "invalid Rhai"),
        (stage("script: nope::f()"), "5:13", "unknown plugin `nope`"),
        (stage("script: { file: nope.rhai }"), "5:21", "unknown plugin `nope.rhai`"),
        (stage("delay: { for: 30 }"), "5:19", "not a duration"),
        (stage("delay: { for: 1s, until: body.t }"), "5:5", "either `for` or `until`"),
        (stage("delay: { for: 1s }\n  - delay: { for: 2s }"), "6:5", "both named `delay`"),
        (stage("priority: { capacity: lots }"), "5:27", "expected a whole number"),
        (sink("http: {}"), "6:11", "`url` is missing"),
        (sink("http: { url: 'ftp://h' }"), "6:18", "http:// or https://"),
        (sink("http: { url: 'http://h/{{ body. }}' }"), "6:36", "invalid Rhai"),
        (sink("http: { url: '${NO_SUCH_VARIABLE}' }"), "6:18", "`NO_SUCH_VARIABLE` is not set"),
        (sink("http:\n    url: http://h"), "7:5", "indent it under"),
        (sink("pipeline: { to: nowhere }"), "5:3", "unknown pipeline `nowhere`"),
        (
            sink("kafka: { brokers: b, topic: t, properties: { acks: 0 } }"),
            "6:5",
            "`acks` cannot be set",
        ),
        (sink("rabbitmq: { url: 'amqp://h' }"), "6:5", "give an `exchange`"),
        (
            format!("sources:\n  in:\n    http: {{ listen: '0.0.0.0:80' }}\n{SINK}"),
            "3:5",
            "`public: true`",
        ),
    ];
    for (pipeline, place, cause) in cases {
        let errors = errors(&Project::of(&pipeline)).await;
        assert!(
            errors.contains(&format!("pipelines/p.yaml:{place}\n")) && errors.contains(cause),
            "{pipeline}\n{errors}"
        );
    }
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
    let errors = errors(&project).await;
    assert!(errors.contains("plugins/broken.rhai:2:"), "{errors}");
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
async fn a_function_that_does_not_exist_is_found_without_a_message() {
    let project = Project::of(
        "sources: { in: { stdin: {} } }\nstages:\n  - script: body.x = nofn(1)\nsinks: { out: { stdout: {} } }",
    );
    let errors = project.exec("check pipelines").await.stderr;
    assert!(
        errors.contains("there is no function `nofn`") && errors.contains("p.yaml:3:22"),
        "{errors}"
    );
}
