//! The admin address, and the commands on it.

use crate::support::{Project, Service, client, json_lines, numbered_lines, sorted_ids};

const FOLLOW: &str = "sources: { in: { file: { path: in.jsonl, follow: true } } }\n";
const TO_FILE: &str = "sinks: { out: { file: { path: out.jsonl } } }\n";

#[tokio::test]
async fn the_api_checks_host_origin_and_token() {
    let project = Project::of(&format!("{FOLLOW}{TO_FILE}")).env("HUMPYARD_ADMIN_TOKEN", "s3cret");
    let (process, http) = (project.start().await, client());
    let get = |path: &str| http.get(format!("{}{path}", process.admin));
    let cases = [
        (get("/healthz"), 200),
        (get("/readyz"), 200),
        (get("/api/status"), 401),
        (get("/api/status").bearer_auth("wrong"), 401),
        (get("/api/status").bearer_auth("s3cret"), 200),
        (get("/api/status").bearer_auth("s3cret").header("origin", &process.admin), 200),
        (get("/api/status").bearer_auth("s3cret").header("origin", "http://other.example"), 403),
        (get("/api/status").bearer_auth("s3cret").header("origin", "null"), 403),
        (get("/api/status").bearer_auth("s3cret").header("host", "rebound.example"), 403),
        (
            http.post(format!("{}/api/dead/purge", process.admin))
                .bearer_auth("s3cret")
                .json(&serde_json::json!({})),
            400,
        ),
    ];
    for (index, (request, status)) in cases.into_iter().enumerate() {
        assert_eq!(request.send().await.unwrap().status(), status, "case {index}");
    }
    assert_eq!(project.exec(&format!("status --admin {}", process.admin)).await.code, Some(0));
    let refused =
        Project::of(&format!("{FOLLOW}{TO_FILE}")).exec("run pipelines --admin 0.0.0.0:0").await;
    assert!(refused.code == Some(2) && refused.stderr.contains("needs a token"));
}

#[tokio::test]
async fn status_says_why_nothing_moves_and_shows_no_secret() {
    let mut service = Service::ok();
    service.go_down().await;
    let url = service.url().replace("://", "://app:hunter2@") + "/hook/hunter2?key=hunter2";
    let stages = "stages: [script: 'headers.authorization = \"hunter2\"; ctx.secret = \"hunter2\"', priority: {}]";
    let project =
        Project::of(&format!("{FOLLOW}{stages}\nsinks: {{ out: {{ http: {{ url: '{url}' }} }} }}"));
    project.write("in.jsonl", numbered_lines(0..100));
    let process = project.start().await;
    process.shows("p/out", "state", "down").await;
    let ready = client().get(format!("{}/readyz", process.admin)).send().await.unwrap();
    assert_eq!(ready.status(), 200);
    process.ask("pause p/in").await;
    let status = process.ask("status").await;
    for expected in ["! p/in is paused", "! p/out is down since 20", "Connection refused"] {
        assert!(status.contains(expected), "{status}");
    }
    let held = process.ask("held list --json").await;
    assert!(held.lines().count() >= 84);
    let shown =
        format!("{status}{held}{}{:?}", process.ask("status --json").await, process.logs(""));
    assert!(!shown.contains("hunter2"), "{shown}");
}

#[tokio::test]
async fn dead_letters_are_listed_replayed_and_purged_running_or_stopped() {
    let project = Project::of(&format!(
        "{FOLLOW}stages: [script: 'key = body.id; throw `kind${{body.id % 2}}`']\n{TO_FILE}"
    ));
    project.write("in.jsonl", numbered_lines(0..6));
    let mut process = project.start().await;
    process.dead_letters(6).await;
    assert_eq!(process.ask("dead list --reason kind1").await.lines().count(), 1 + 3);
    assert_eq!(project.exec(&format!("dead purge --admin {}", process.admin)).await.code, Some(2));
    assert!(
        project
            .exec("dead list --data humpyard-data")
            .await
            .stderr
            .contains("in use by another process")
    );

    process.reload(|| project.edit("pipelines/p.yaml", "throw", "")).await;
    assert_eq!(process.ask("dead replay --reason kind0").await, "replayed 3\n");
    assert_eq!(sorted_ids(&project.lines("out.jsonl", 3).await), [0, 2, 4]);
    process.stop().await;

    let id = project.dead_letters().await[0]["id"].as_str().unwrap().to_owned();
    assert_eq!(
        project.exec(&format!("dead purge --id {id} --data humpyard-data")).await.stdout,
        "purged 1\n"
    );
    assert_eq!(
        project.exec("dead replay --pipeline p --data humpyard-data").await.stdout,
        "replayed 2\n"
    );
    let _process = project.start().await;
    assert_eq!(sorted_ids(&project.lines("out.jsonl", 5).await), [0, 2, 3, 4, 5]);
}

#[tokio::test]
async fn a_renamed_delay_strands_its_messages_until_they_are_moved() {
    let project = Project::of(&format!(
        "{FOLLOW}stages: [{{ name: old, delay: {{ for: 1h, key: body.id }} }}]\n{TO_FILE}"
    ));
    project.write("in.jsonl", numbered_lines(0..100));
    let process = project.start().await;
    process.shows("p/old", "held", 100).await;
    process.reload(|| project.edit("pipelines/p.yaml", "old", "new")).await;
    assert!(process.ask("status").await.contains("! p/old no longer exists; stranded there: 100"));
    let misspelt =
        project.exec(&format!("held move --all --to p/neww --admin {}", process.admin)).await;
    assert!(misspelt.code == Some(2) && misspelt.stderr.contains("did you mean `p/new`?"));

    let due = json_lines(&process.ask("held list --json --limit 1").await)[0]["due"].clone();
    assert_eq!(process.ask("held move --pipeline p/old --to p/new").await, "moved 100\n");
    crate::support::until("they have arrived", async || {
        process.ask("held list --reason moved").await.is_empty()
    })
    .await;
    assert_eq!(json_lines(&process.ask("held list --json --key 0").await)[0]["due"], due);
    assert_eq!(process.ask("held cancel --key 99").await, "cancelled 1\n");
    assert_eq!(process.ask("held release --pipeline p").await, "released 99\n");
    assert_eq!(sorted_ids(&project.lines("out.jsonl", 99).await), Vec::from_iter(0..99));
}

#[tokio::test]
async fn a_resume_overrides_the_file_through_restarts() {
    let project = Project::of(&format!(
        "sources: {{ in: {{ paused: true, file: {{ path: in.jsonl, follow: true }} }} }}\n{TO_FILE}"
    ));
    project.write("in.jsonl", numbered_lines(0..1));
    let mut process = project.start().await;
    assert_eq!(process.shows("p/in", "state", "paused").await["passed"], 0);
    process.ask("resume p").await;
    project.lines("out.jsonl", 1).await;
    process.kill().await;
    assert_eq!(project.start().await.part("p/in").await["state"], "running");
}
