//! Tables, and jobs on the `http` source.

use serde_json::json;

use crate::support::jobs::{TOKEN, done, failed_lines, failures, get, progress, upload};
use crate::support::{Project, Service, client, json_lines, until};

const SOURCE: &str = "sources: { in: { format: csv, http: { listen: '127.0.0.1:0', token: s3cret, jobs: true, max_upload: 1MB } } }\n";
const TO_FILE: &str = "sinks: { out: { file: { path: out.jsonl } } }";

#[tokio::test]
async fn a_table_is_read_from_a_file_or_from_a_message() {
    let project = Project::of(
        "sources: { in: { format: csv, file: { path: in.csv } } }\nsinks: { out: { stdout: {} } }",
    );
    project.write("in.csv", "a;b\n1;007\nbad\n");
    assert_eq!(project.run(3).await.stdout, "{\"a\":\"1\",\"b\":\"007\"}\n");
    assert_eq!(project.dead_letters().await[0]["body"], "bad");

    let project = Project::of(&format!("{}{TO_FILE}", SOURCE.replace("jobs: true", "jobs: false")));
    let process = project.start().await;
    assert_eq!(
        client()
            .post(process.url("p/in"))
            .bearer_auth(TOKEN)
            .body("a\n1\n2\n")
            .send()
            .await
            .unwrap()
            .status(),
        200
    );
    assert_eq!(project.lines("out.jsonl", 2).await, [json!({ "a": "1" }), json!({ "a": "2" })]);
}

#[tokio::test]
async fn a_record_settles_once_after_all_that_was_made_from_it() {
    let rest = r#"
stages:
  - split: body.parts.split(" ")
  - script: if body == "drop" { discard("dropped") }
sinks:
  now: { script: 'if body == "die" { throw "rejected" }' }
  later: { when: body == "slow", stages: [delay: { for: 1h }], discard: {} }
"#;
    let project = Project::of(&format!("{SOURCE}{rest}"));
    let process = project.start().await;
    let url = process.url("p/in");
    let job =
        upload(&url, b"parts\nok ok\ndrop drop\nok drop\nok die\nok slow\n\"open\nslow die\n", &[])
            .await;
    until("only the slow are pending", async || progress(&url, &job).await["pending"] == 2).await;
    assert_eq!(progress(&url, &job).await["state"], "running");
    process.ask("held cancel --reason delay").await;
    let expected = json!({ "state": "done", "total": 7, "delivered": 3, "discarded": 1, "dead": 3, "pending": 0, "reasons": { "bad_row": 1, "dropped": 1, "rejected": 2 } });
    assert_eq!(done(&url, &job).await, expected);
    assert_eq!(
        failed_lines(&url, &job).await,
        ["3 dropped", "5 rejected", "7 bad_row", "8 rejected"]
    );
}

#[tokio::test]
async fn jobs_need_the_token_and_bad_uploads_say_why() {
    let project = Project::of(&format!("{SOURCE}{TO_FILE}"));
    let (process, http) = (project.start().await, client());
    let url = process.url("p/in");
    let job = upload(&url, b"a,a\n1,2\n", &[]).await;
    assert_eq!(done(&url, &job).await["dead"], 1);
    assert!(
        failures(&url, &job).await[0]["error"].as_str().unwrap().contains("two columns named `a`")
    );
    assert_eq!(done(&url, &upload(&url, b"", &[]).await).await["total"], 0);

    let form = |body: &str| {
        http.post(&url)
            .bearer_auth(TOKEN)
            .header("content-type", "multipart/form-data; boundary=b")
            .body(body.to_owned())
    };
    let cases = [
        (http.get(format!("{}{job}", url.trim_end_matches('/'))), 401),
        (get(&url, "/jobs/0123456789abcdef0123456789abcdef"), 404),
        (http.post(&url).body("a\n1\n"), 401),
        (http.post(&url).bearer_auth(TOKEN).body("a\n1\n"), 202),
        (form("--b\r\nContent-Disposition: form-data; name=\"text\"\r\n\r\nhi\r\n--b--\r\n"), 400),
        (
            form(
                "--b\r\nContent-Disposition: form-data; name=\"f\"; filename=\"f\"\r\n\r\ncut short",
            ),
            400,
        ),
        (
            http.post(&url).bearer_auth(TOKEN).header("content-length", "2000000").body(
                reqwest::Body::wrap_stream(
                    futures_util::stream::pending::<std::io::Result<Vec<u8>>>(),
                ),
            ),
            413,
        ),
    ];
    for (index, (request, status)) in cases.into_iter().enumerate() {
        assert_eq!(request.send().await.unwrap().status(), status, "case {index}");
    }
}

#[tokio::test]
async fn a_small_job_does_not_wait_for_a_large_one_and_events_follow_it() {
    let service = Service::ok();
    let project = Project::of(&format!(
        "{SOURCE}stages: [throttle: {{ rate: 200/s }}]\nsinks: {{ out: {{ http: {{ url: '{}' }} }} }}",
        service.url()
    ));
    let process = project.start().await;
    let url = process.url("p/in");
    let large = upload(&url, format!("n\n{}", "1\n".repeat(200_000)).as_bytes(), &[]).await;
    let small = upload(&url, b"n\n2\n2\n2\n", &[]).await;
    let stream = get(&url, &small)
        .header("accept", "text/event-stream")
        .send()
        .await
        .unwrap()
        .text()
        .await
        .unwrap();
    let events = json_lines(
        &stream
            .lines()
            .filter_map(|line| line.strip_prefix("data: "))
            .collect::<Vec<_>>()
            .join("\n"),
    );
    assert_eq!(
        (&events[0]["state"], &events[events.len() - 1]["delivered"]),
        (&json!("running"), &json!(3))
    );
    assert!(progress(&url, &large).await["pending"].as_u64() > Some(150_000));
}

#[tokio::test]
async fn a_job_waits_out_a_missing_temporary_folder() {
    let mut workbook = rust_xlsxwriter::Workbook::new();
    workbook.add_worksheet().write_column(0, 0, ["phone", "1", "2"]).unwrap();
    let project = Project::of(&format!("{SOURCE}{TO_FILE}")).env("TMPDIR", "later");
    let process = project.start().await;
    let url = process.url("p/in");
    let job = upload(&url, &workbook.save_to_buffer().unwrap(), &[]).await;
    process.logged("source is unavailable", 1).await;
    std::fs::create_dir(project.path("later")).unwrap();
    assert_eq!(done(&url, &job).await["delivered"], 2);
}
