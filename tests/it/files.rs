//! `file`, `stdin` and `stdout`.

use std::process::Stdio;

use tokio::io::AsyncWriteExt;

use crate::support::{Humpyard, Project, Service, json_lines, numbered_lines, sorted_ids, until};

const FILE_SOURCE: &str = "sources: { in: { file: { path: 'in*.jsonl' } } }\n";
const FILE_SINK: &str = "sinks: { out: { file: { path: out.jsonl } } }\n";

#[tokio::test]
async fn a_run_filters_edits_and_ends_without_a_data_folder() {
    let project = Project::of(&format!(
        "{FILE_SOURCE}stages:\n  - filter: body.n > 1\n  - script: body.twice = math::twice(body.n)\n{FILE_SINK}"
    ));
    project.write("plugins/math.rhai", "fn twice(n) { n * 2 }");
    project.write("in1.jsonl", "\u{feff}{\"n\": 1}\r\n\r\n{\"z\": 1.10, \"n\": 2}\r\n");
    project.write("in2.jsonl", "{\"n\":3}");
    project.run(0).await;
    assert_eq!(
        project.read("out.jsonl"),
        "{\"z\": 1.10, \"n\": 2,\"twice\":4}\n{\"n\":3,\"twice\":6}\n"
    );
    assert!(!project.path("humpyard-data").exists());
}

#[tokio::test]
async fn a_malformed_message_is_a_dead_letter_that_names_the_cause_and_the_rest_flow() {
    let project = Project::of(&format!("{FILE_SOURCE}stages: [filter: body.id >= 0]\n{FILE_SINK}"));
    project.write("in.jsonl", b"{\"id\":0}\n{\"id\": oops}\n\xFF\xFE\x00\n{\"id\":1}\n");
    project.run(3).await;
    assert_eq!(project.read("out.jsonl"), numbered_lines(0..2));
    let dead = project.dead_letters().await;
    assert_eq!(
        [&dead[0]["reason"], &dead[0]["step"], &dead[0]["body"]],
        ["malformed", "filter", "{\"id\": oops}"]
    );
    assert_eq!(dead[0]["error"], "the payload is not valid JSON: expected value at byte 8");
    assert!(dead[0]["id"].as_str().unwrap().ends_with(":2"));
    assert_eq!([&dead[1]["body"], &dead[1]["body_encoding"]], ["//4A", "base64"]);
}

#[tokio::test]
async fn any_bytes_pass_through_and_a_torn_line_is_ended_first() {
    let project = Project::of(&format!("{FILE_SOURCE}{FILE_SINK}"));
    project.write("in.jsonl", b"not json \xFF\n");
    project.write("out.jsonl", "{\"torn\":");
    project.run(0).await;
    assert_eq!(std::fs::read(project.path("out.jsonl")).unwrap(), b"{\"torn\":\nnot json \xFF\n");
}

#[tokio::test]
async fn a_text_file_in_another_encoding_is_converted() {
    let project = Project::of(
        "sources: { in: { format: text, encoding: GBK, file: { path: in.txt } } }\nstages: [script: body += body.len()]\nsinks: { out: { stdout: {} } }",
    );
    project.write("in.txt", b"\xC4\xE3\xBA\xC3\n");
    assert_eq!(project.run(0).await.stdout, "你好2\n");
}

#[tokio::test]
async fn a_templated_path_stays_in_its_folder() {
    let project = Project::of(&format!(
        "{FILE_SOURCE}sinks: {{ out: {{ file: {{ path: 'out/{{{{ body.to }}}}/x.jsonl' }} }} }}"
    ));
    project.write(
        "in.jsonl",
        format!(
            "{{\"to\":\"a\"}}\n{{\"to\":\"../b\"}}\n{{\"to\":\"..\"}}\n{{}}\n{{\"to\":\"{}\"}}\n",
            "n".repeat(300)
        ),
    );
    project.run(3).await;
    let mut names: Vec<_> = std::fs::read_dir(project.path("out"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name())
        .collect();
    names.sort();
    assert_eq!(names, ["%2E%2E", "..%2Fb", "a"]);
    assert_eq!(project.dead_letters().await.len(), 2);
}

#[tokio::test]
async fn a_missing_file_is_a_failure_that_names_it() {
    assert!(
        Project::of(&format!("{FILE_SOURCE}{FILE_SINK}"))
            .run(1)
            .await
            .stderr
            .contains("no file matches `in*.jsonl`")
    );
}

#[tokio::test]
async fn an_interrupted_run_resumes_and_a_finished_one_starts_afresh() {
    let service = Service::ok();
    let project = Project::of(&format!(
        "{FILE_SOURCE}sinks: {{ out: {{ http: {{ url: '{}' }} }} }}",
        service.url()
    ));
    project.write("in.jsonl", numbered_lines(0..500));
    service.stall();
    service.allow(100);
    let mut process = project.start().await;
    service.has_received(101).await;
    process.signal("TERM").await;
    process.logged("stopping", 1).await;
    service.unstall();
    assert_eq!(process.exit_code().await, Some(0));
    assert!(service.count() < 500);
    project.run(0).await;
    assert_eq!(sorted_ids(&service.accepted()), Vec::from_iter(0..500));
    project.run(0).await;
    assert_eq!(service.count(), 1000);
}

#[tokio::test]
async fn small_files_that_are_read_together_each_keep_their_own_position() {
    let service = Service::ok();
    let project = Project::of(&format!(
        "sources: {{ in: {{ file: {{ path: 'in-*', follow: true }} }} }}\nsinks: {{ out: {{ http: {{ url: '{}' }} }} }}",
        service.url()
    ));
    (0..20).for_each(|file| {
        project.write(&format!("in-{file}"), numbered_lines(5 * file..5 * file + 5));
    });
    let mut process = project.start().await;
    process.shows("p/out", "passed", 100).await;
    process.stop().await;

    project.write("in-last", numbered_lines(100..101));
    let mut process = project.start().await;
    until("the last arrives", async || sorted_ids(&service.accepted()).contains(&100)).await;
    process.stop().await;
    assert_eq!(service.count(), 101);
}

#[tokio::test]
async fn a_followed_file_gives_whole_lines_through_rotation_and_truncation() {
    let project = Project::of(&format!(
        "sources: {{ in: {{ file: {{ path: in.log, follow: true }} }} }}\n{FILE_SINK}"
    ));
    let mut process = project.start().await;
    project.append("in.log", "{\"id\":0}\n{\"id\"");
    project.lines("out.jsonl", 1).await;
    project.append("in.log", ":1}\n");
    std::fs::rename(project.path("in.log"), project.path("in.log.1")).unwrap();
    project.append("in.log", &numbered_lines(2..4));
    project.lines("out.jsonl", 4).await;
    project.write("in.log", numbered_lines(4..5));
    project.lines("out.jsonl", 5).await;
    process.stop().await;
    project.append("in.log", &numbered_lines(5..6));
    let _process = project.start().await;
    assert_eq!(sorted_ids(&project.lines("out.jsonl", 6).await), Vec::from_iter(0..6));
}

#[tokio::test]
async fn what_was_read_from_a_pipe_survives_a_stop_with_the_sink_down() {
    let mut service = Service::ok();
    service.go_down().await;
    let project = Project::of(&format!(
        "sources: {{ in: {{ stdin: {{}} }} }}\nsinks: {{ out: {{ http: {{ url: '{}' }} }} }}",
        service.url()
    ));
    let mut command = project.command("run pipelines --admin 127.0.0.1:0 --log-format json");
    command.stdin(Stdio::piped());
    let mut process = Humpyard::ready(command).await;
    process
        .child
        .stdin
        .as_mut()
        .unwrap()
        .write_all(numbered_lines(0..200).as_bytes())
        .await
        .unwrap();
    process.shows("p/out", "state", "down").await;
    process.stop().await;
    service.come_up();
    project.run(0).await;
    assert_eq!(sorted_ids(&service.accepted()), Vec::from_iter(0..200));
}

#[tokio::test]
async fn a_dead_letter_file_has_one_object_a_line() {
    let project = Project::of(&format!(
        "{FILE_SOURCE}stages: [script: 'key = 7; headers.h = 1', script: 'throw \"no\"']\n{FILE_SINK}dead_letter: {{ stdout: {{}} }}"
    ));
    project.write("in.jsonl", "{\"big\": 123456789012345678901}\n");
    let printed = project.run(3).await.stdout;
    let letter = &json_lines(&printed)[0];
    let fields: Vec<_> = letter.as_object().unwrap().keys().collect();
    assert_eq!(
        fields,
        ["id", "pipeline", "step", "reason", "error", "attempts", "time", "key", "headers", "body"]
    );
    assert!(
        printed.ends_with(
            "\"key\":\"7\",\"headers\":{\"h\":\"1\"},\"body\":{\"big\":123456789012345678901}}\n"
        ),
        "{printed}"
    );
}

#[tokio::test]
async fn a_table_that_cannot_be_read_is_a_dead_letter() {
    let project = Project::of(&format!(
        "sources: {{ in: {{ file: {{ path: in.csv }}, format: csv, columns: [name] }} }}\n{FILE_SINK}"
    ));
    project.write("in.csv", "phone,sum\n1,2\n");
    project.run(3).await;
    assert_eq!(project.dead_letters().await[0]["reason"], "unreadable");
}

#[tokio::test]
async fn a_field_can_be_decoded() {
    let project = Project::of(&format!(
        "{FILE_SOURCE}stages: [script: body = body.csv, decode: csv]\n{FILE_SINK}"
    ));
    project.write("in.jsonl", r#"{"csv":"a,b\n1,2"}"#);
    project.run(0).await;
    assert_eq!(project.read("out.jsonl"), "{\"a\":\"1\",\"b\":\"2\"}\n");
}

#[tokio::test]
async fn a_script_that_runs_on_all_cores_keeps_the_order_and_each_outcome() {
    let project = Project::of(
        r#"sources: { in: { file: { path: in.jsonl } } }
stages: [script: body.text = sort::out(body.id), filter: body.id % 7 > 0]
sinks: { out: { file: { path: out.jsonl } } }"#,
    );
    project.write("plugins/sort.rhai", r#"fn out(n) { if n % 100 == 1 { throw "odd" } else if n % 10 == 2 { discard("two") } `n${n}` }"#);
    project.write("in.jsonl", crate::support::numbered_lines(0..20_000));
    project.run(3).await;
    let kept = (0..20_000).filter(|id| id % 100 != 1 && id % 10 != 2 && id % 7 > 0);
    assert!(
        project.read("out.jsonl")
            == String::from_iter(kept.map(|id| format!("{{\"id\":{id},\"text\":\"n{id}\"}}\n")))
    );
    assert_eq!(project.dead_letters().await.len(), 200);
}
