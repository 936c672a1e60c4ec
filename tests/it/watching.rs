//! `tap`, `status --watch`, and what the dashboard asks of the API. `tests/outside` has the rest.

use std::process::Stdio;

use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::support::brokers::{Kafka, numbered, share_servers, variable};
use crate::support::{Project, client, json_lines, numbered_lines, unique};

const SOURCE: &str = "sources: { in: { file: { path: in.jsonl, follow: true } } }";

#[tokio::test]
async fn a_tap_shows_what_meets_its_condition_and_no_secret() {
    let project = Project::of(&format!(
        "{SOURCE}
stages:
  - script: headers.authorization = \"hunter2\"; ctx.password = \"hunter2\";
  - name: sort
    script: if body.id == 7 {{ throw \"unlucky\" }} else if body.id == 8 {{ discard(\"even\") }}
sinks: {{ out: {{ discard: {{}} }} }}"
    ));
    let process = project.start().await;
    let mut tap = project.command(&format!("tap p/sort --limit 3 --admin {}", process.admin));
    let tap = tap
        .args(["--when", "body.id in [6, 7, 8] && ctx.password == ()"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut tap = tap.spawn().unwrap();
    assert!(
        BufReader::new(tap.stderr.take().unwrap())
            .lines()
            .next_line()
            .await
            .unwrap()
            .unwrap()
            .contains("tapping")
    );
    project.write("in.jsonl", numbered_lines(0..20));

    let printed = String::from_utf8(tap.wait_with_output().await.unwrap().stdout).unwrap();
    let seen = Vec::from_iter(
        json_lines(&printed)
            .iter()
            .map(|line| json!([line["body"]["id"], line["outcome"], line["reason"]])),
    );
    assert_eq!(
        json!(seen),
        json!([[6, "passed", null], [7, "dead", "unlucky"], [8, "discarded", "even"]])
    );
    assert!(
        printed.contains(r#""authorization":"***""#) && !printed.contains("hunter2"),
        "{printed}"
    );

    for (arguments, help) in
        [("p/srot", "did you mean `p/sort`?"), ("p --when bdy.x", "did you mean `body`?")]
    {
        let refused = project.exec(&format!("tap {arguments} --admin {}", process.admin)).await;
        assert!(refused.code == Some(2) && refused.stderr.contains(help), "{}", refused.stderr);
    }
}

#[tokio::test]
async fn a_tap_that_is_not_read_or_never_ends_holds_up_nothing() {
    let project =
        Project::of(&format!("{SOURCE}\nsinks: {{ out: {{ file: {{ path: out.jsonl }} }} }}"));
    let (process, mut unread) = (project.start().await, Vec::new());
    for request in
        [json!({ "target": "p", "rate": 10_000 }), json!({ "target": "p", "when": "loop {}" })]
    {
        let response = client()
            .post(format!("{}/api/tap", process.admin))
            .json(&request)
            .send()
            .await
            .unwrap();
        unread.push(response.error_for_status().unwrap());
    }
    project.write("in.jsonl", numbered_lines(0..200_000));
    process.shows("p/out", "passed", 200_000).await;
}

#[tokio::test]
async fn a_watched_status_goes_on_with_rates() {
    let project = Project::of(&format!("{SOURCE}\nsinks: {{ out: {{ discard: {{}} }} }}"));
    let process = project.start().await;
    let mut watch = project
        .command(&format!("status --watch --admin {}", process.admin))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    while !lines.next_line().await.unwrap().unwrap().ends_with("A SECOND") {}
    project.write("in.jsonl", numbered_lines(0..123));
    while !lines.next_line().await.unwrap().unwrap().contains(" 123 ") {}
}

#[tokio::test]
async fn held_messages_are_counted_from_the_front_of_each_queue_and_can_be_searched() {
    let project = Project::of(&format!(
        "{SOURCE}
sinks:
  soon: {{ when: body.id < 5, stages: [delay: {{ for: 30m }}], discard: {{}} }}
  slow: {{ when: otherwise, stages: [priority: {{ by: 'if body.id < 8 {{ 9 }} else {{ 1 }}' }}], discard: {{}} }}"
    ));
    let process = project.start().await;
    process.ask("pause p/slow").await;
    project.write("in.jsonl", numbered_lines(0..30_000));
    let is_all = async || {
        Some(process.api("overview?pipeline=p").await)
            .filter(|all| all["by_reason"] == json!({ "delay": 5, "priority": 29_995 }))
    };
    let overview = crate::support::eventually("all are held", is_all).await;
    assert_eq!(
        (&overview["by_due"][3], &overview["by_priority"][0]),
        (&json!(["within 1h", 5]), &json!(["9", 3]))
    );
    let (lowest, uncounted) =
        (overview["by_priority"][1][1].as_u64().unwrap(), overview["uncounted"].as_u64().unwrap());
    assert!(uncounted > 0 && lowest + uncounted == 29_992, "{overview}");
    assert_eq!(
        json_lines(&process.ask("held list --json --contains :29999}").await)[0]["body"]["id"],
        29_999
    );
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn kafka_lag_grows_while_the_source_is_paused() {
    let (_servers, mut kafka) = (share_servers().await, Kafka::new());
    let (topic, group, brokers) =
        (kafka.topic(3).await, unique("group"), variable("KAFKA_BROKERS"));
    let project = Project::of(&format!(
        "sources: {{ in: {{ kafka: {{ brokers: '{brokers}', topics: {topic}, group: {group} }} }} }}\nsinks: {{ out: {{ discard: {{}} }} }}"
    ));
    kafka.send(&topic, numbered(0..10)).await;
    let process = project.start().await;
    process.shows("p/in", "passed", 10).await;
    process.shows("p/in", "lag", 0).await;
    process.ask("pause p/in").await;
    kafka.send(&topic, numbered(0..25)).await;
    process.shows("p/in", "lag", 25).await;
    let metrics = client()
        .get(format!("{}/metrics", process.admin))
        .send()
        .await
        .unwrap()
        .text()
        .await
        .unwrap();
    assert!(
        metrics.contains(r#"humpyard_kafka_lag_messages{pipeline="p",role="source",step="in"} 25"#),
        "{metrics}"
    );
}
