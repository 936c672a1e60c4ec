//! `init`, `test`, `graph` and the help.

use crate::support::Project;

const PIPELINE: &str = r#"
sources: { in: { kafka: { brokers: b, topics: t, group: g } } }
stages:
  - lookup: { key: body.user, into: user, redis: "redis://localhost:1" }
  - call: { into: rate, http: { url: "http://localhost:1/rates/{{ ctx.user.currency }}" } }
  - script: body.rate = ctx.rate
sinks:
  db: { postgres: { url: "postgres://localhost:1/db", query: "INSERT INTO t VALUES ($1, $2)", args: [body.user, body.rate] } }
  next: { pipeline: { to: "q" } }
"#;
const SECOND: &str = "sources: { in: { pipeline: {} } }\nsinks: { out: { when: 'body.user != \"<b>\"', file: { path: '{{ body.user }}.jsonl' } } }";
const REPLIES: &str = "
      - reply: { to: lookup, body: { currency: EUR } }
      - reply: { to: call, body: 1.5, matching: { url_has: /EUR } }";

fn project(steps: &str) -> Project {
    let project = Project::of(PIPELINE);
    project.write("pipelines/q.yaml", SECOND);
    project
        .write("pipelines/p.test.yaml", format!("tests:\n  - name: it works\n    steps:{steps}\n"));
    project
}

#[tokio::test]
async fn the_starter_runs_and_passes_its_tests_and_is_never_overwritten() {
    let project = Project::new().env("REMIND_AFTER", "1ms");
    assert_eq!(project.exec("init").await.code, Some(0));
    let tested = project.exec("test").await;
    assert!(
        tested.code == Some(0) && tested.stdout.contains("2 passed, 0 failed"),
        "{}",
        tested.stdout
    );
    let lines = project.run(0).await.stdout;
    assert!(lines.lines().count() == 3 && lines.contains(r#"{"remind":1,"owes":40}"#), "{lines}");

    project.write("plugins/pricing.rhai", "// mine");
    assert_eq!(project.exec("init").await.code, Some(2));
    assert_eq!(project.read("plugins/pricing.rhai"), "// mine");
}

#[tokio::test]
async fn every_shipped_folder_has_tests_and_they_pass() {
    for folder in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/pipelines")).unwrap() {
        let tested =
            Project::shipped(folder.unwrap().file_name().to_str().unwrap()).exec("test").await;
        assert_eq!(tested.code, Some(0), "{}{}", tested.stdout, tested.stderr);
    }
}

#[tokio::test]
async fn stand_ins_answer_and_record_and_nothing_is_written() {
    let project = project(&format!(
        "{REPLIES}
      - fail: {{ to: db, as: rejected, matching: {{ body_has: {{ user: bob }} }} }}
      - send: {{ to: in, body: {{ user: ann }} }}
      - send: {{ to: in, body: {{ user: bob }} }}
      - send: {{ to: in, raw: not json }}
      - send: {{ to: q/in, body: {{ user: a/b }} }}
      - expect:
          lookup: [{{ key: ann }}, {{ key: bob }}]
          db: [{{ args: [ann, 1.5] }}]
          next: [{{}}, {{}}]
          out: [{{ path: ann.jsonl }}, {{ path: bob.jsonl }}, {{ path: a%2Fb.jsonl }}]
          dead_letter: [{{ step: db, reason: rejected }}, {{ step: lookup, reason: malformed }}]"
    ));
    let tested = project.exec("test pipelines/p.yaml").await;
    assert_eq!(tested.code, Some(0), "{}{}", tested.stdout, tested.stderr);
    assert_eq!(std::fs::read_dir(project.path("")).unwrap().count(), 1);
}

#[tokio::test]
async fn a_failure_shows_its_line_and_the_difference_and_a_mistake_is_told_from_it() {
    let send = "\n      - send: { to: in, body: { user: ann } }";
    let cases = [
        (
            1,
            format!(
                "{REPLIES}{send}\n      - expect: {{ db: [{{ body: {{ user: ann, rate: 2 }} }}] }}"
            ),
        ),
        (1, format!("{REPLIES}{send}\n      - expect: {{ db: [] }}")),
        (1, format!("{REPLIES}{send}\n      - expect: {{ db: [{{ boddy: 1 }}] }}")),
        (
            1,
            format!(
                "{REPLIES}\n      - send: {{ to: in, body: {{}} }}\n      - expect: {{ db: [{{}}] }}"
            ),
        ),
        (1, format!("{REPLIES}{send}\n      - tried: {{ db: 2 }}")),
        (1, send.into()),
        (
            1,
            format!(
                "{REPLIES}\n      - fail: {{ to: db, matching: {{ body: {{ user: ann }} }} }}{send}"
            ),
        ),
        (2, "\n      - expect: { bd: [] }".into()),
        (2, "\n      - advnce: 1m\n      - advance: 30".into()),
        (2, "\n      - advance: 1m\n        expect: { db: [] }".into()),
        (2, "\n      - fail: { to: db, status: 500 }".into()),
    ];
    let mut report = String::new();
    for (code, steps) in cases {
        let tested = project(&steps).exec("test").await;
        assert_eq!(tested.code, Some(code), "{}{}", tested.stdout, tested.stderr);
        report.extend([tested.stdout.split(", in ").next().unwrap(), &tested.stderr, "\n\n"]);
    }
    insta::assert_snapshot!("failures", report);
    assert_eq!(
        Project::of(PIPELINE).exec("test").await.code,
        Some(2),
        "no tests at all is no success"
    );
}

#[tokio::test]
async fn a_graph_has_every_step_and_link_and_its_labels_stay_text() {
    insta::assert_snapshot!("graph", project("").exec("graph").await.stdout);
}

#[tokio::test]
async fn every_command_is_completed_and_has_an_example() {
    let project = Project::new();
    let (help, completions) =
        (project.exec("--help").await.stdout, project.exec("completions bash").await.stdout);
    let listed = help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .map_while(|line| line.split_whitespace().next());
    let commands = Vec::from_iter(listed.filter(|&command| command != "help"));
    assert!(commands.contains(&"tap"), "{help}");
    for command in commands {
        assert!(completions.contains(&format!("humpyard,{command})")), "{command}");
        assert!(
            project.exec(&format!("{command} --help")).await.stdout.contains("Example"),
            "{command}"
        );
    }
}

#[tokio::test]
async fn times_in_options_are_kept_to_the_millisecond() {
    let cases = [
        ("stages: [wait: { key: 1, until: '\"2030-01-07T12:05:00Z\"' }]", "", "12:05:00"),
        (
            "stages: [{ script: 'if meta.attempt < 3 { retry_after() }', retry: { levels: [1s, 5s] } }]",
            "",
            "12:00:06",
        ),
        ("stages: []", "fail: { to: out, as: failed, times: 3 }", "12:00:09"),
    ];
    for (stages, failure, time) in cases {
        let project = Project::of(&format!(
            "sources: {{ in: {{ stdin: {{}} }} }}\n{stages}\nsinks: {{ out: {{ stdout: {{}}, retry: {{ multiplier: 3, max_backoff: 5s }} }} }}"
        ));
        let steps = [
            failure,
            "send: { to: in, body: {} }",
            "advance: 1h",
            &format!("expect: {{ out: [time: '2030-01-07T{time}Z'] }}"),
        ];
        project.write(
            "pipelines/p.test.yaml",
            format!(
                "tests: [{{ name: t, steps: [{}] }}]",
                steps.join(", ").trim_start_matches(", ")
            ),
        );
        let tested = project.exec("test").await;
        assert_eq!(tested.code, Some(0), "{}{}", tested.stdout, tested.stderr);
    }
}

#[tokio::test]
async fn a_monthly_quota_starts_afresh_and_an_unordered_sink_lets_a_key_overtake_itself() {
    let project = Project::of(
        "sources: { in: { format: csv, delimiter: '~', stdin: {} } }
stages: [quota: { limit: 2, per: month }, script: key = 1]
sinks: { out: { ordered: false, batch: { count: 1 }, stdout: {} } }",
    );
    let tests = r#"
tests:
  - name: t
    steps:
      - fail: { to: out, as: failed, times: 1 }
      - send: { to: in, body: "a~b\n1~x\n2~x\n3~x\n" }
      - advance: 24d
      - send: { to: in, body: { a: "4" } }
      - advance: 12h
      - send: { to: in, body: { a: "5" } }
      - expect: { out: [body_has: { a: "2" }, body_has: { a: "1" }, body_has: { a: "5" }] }"#;
    project.write("pipelines/p.test.yaml", tests);
    let tested = project.exec("test").await;
    assert_eq!(tested.code, Some(0), "{}{}", tested.stdout, tested.stderr);
}
