//! The data folder: kills, damage, versions and a full disk.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::{
    Humpyard, Project, Service, client, json_lines, numbered_lines, post_numbered, sorted_ids,
    until,
};

const HTTP_SOURCE: &str = "sources: { in: { http: { listen: '127.0.0.1:0' } } }\n";
const HOLD_FOR_AN_HOUR: &str =
    "stages: [delay: { for: 1h }]\nsinks: { out: { file: { path: out.jsonl } } }\n";
const JOURNAL: &str = "humpyard-data/store/0.jnl";

/// Holds `count` messages, each synced by itself, and is then killed.
async fn killed_holding(count: u64) -> Project {
    let project = Project::of(&format!("{HTTP_SOURCE}{HOLD_FOR_AN_HOUR}"));
    let mut process = project.start().await;
    post_numbered(&process.url("p/in"), 0..count).await;
    process.shows("p/delay", "held", count).await;
    process.shows("p/in", "held", 0).await;
    process.kill().await;
    project
}

fn journal_length(project: &Project) -> u64 {
    fs::read(project.path(JOURNAL)).unwrap().iter().rposition(|&byte| byte != 0).unwrap() as u64 + 1
}

fn contents(folder: &Path) -> BTreeMap<PathBuf, u64> {
    let files = walkdir::WalkDir::new(folder)
        .into_iter()
        .flatten()
        .filter(|entry| entry.file_type().is_file());
    files
        .map(|file| {
            (file.path().to_owned(), xxhash_rust::xxh3::xxh3_64(&fs::read(file.path()).unwrap()))
        })
        .collect()
}

#[tokio::test]
async fn the_shorter_delay_leaves_first_and_both_survive_a_kill() {
    let service = Service::ok();
    let rest = format!(
        "stages: [delay: {{ for: '{{{{ body.id }}}}s' }}]\nsinks: {{ out: {{ http: {{ url: '{}' }} }} }}",
        service.url()
    );
    let project = Project::of(&format!("{HTTP_SOURCE}{rest}"));
    let (mut process, sent) = (project.start().await, Instant::now());
    process.ask("pause p/out").await;
    for seconds in [6, 4] {
        client().post(process.url("p/in")).json(&json!({ "id": seconds })).send().await.unwrap();
    }
    process.shows("p/delay", "held", 2).await;
    process.shows("p/in", "held", 0).await;
    process.kill().await;
    let process = project.start().await;
    process.ask("resume p/out").await;
    let requests = service.has_received(2).await;
    assert_eq!([&requests[0].body["id"], &requests[1].body["id"]], [4, 6]);
    assert!(
        requests[0].time - sent >= Duration::from_secs(4)
            && requests[1].time - sent >= Duration::from_secs(6)
    );
    assert_eq!(
        fs::metadata(project.path("humpyard-data")).unwrap().permissions().mode() & 0o777,
        0o700
    );
}

#[tokio::test]
async fn behind_a_million_an_urgent_message_waits_only_for_the_deliveries_in_flight() {
    let service = Service::ok();
    let sources = "sources:\n  backlog: { file: { path: in.jsonl } }\n  urgent: { http: { listen: '127.0.0.1:0' } }\n";
    let sink =
        format!("sinks: {{ out: {{ http: {{ url: '{}' }}, concurrency: 4 }} }}", service.url());
    let project = Project::of(&format!(
        "{sources}stages: [priority: {{ by: 'body.priority ?? 0' }}]\n{sink}"
    ));
    project.write("in.jsonl", numbered_lines(0..1_000_000));
    service.stall();
    service.allow(100);
    let process = project.start().await;
    process.shows("p/backlog", "passed", 1_000_000).await;
    let sent = process.shows("p/out", "in_flight", 4).await;
    client().post(process.url("p/urgent")).json(&json!({ "priority": 1 })).send().await.unwrap();
    until("the stage has it", async || {
        process.part("p/urgent").await["held"] == 0 && process.part("p/urgent").await["passed"] == 1
    })
    .await;
    assert!(
        sent["waiting"] == 0 && process.part("p/priority").await["held"].as_u64() > Some(999_000)
    );
    let before = service.count();
    service.allow(1);
    assert_eq!(service.has_received(before + 1).await[before].body["priority"], 1);
    assert!(process.peak_memory() < 256, "{} MiB", process.peak_memory());
}

#[tokio::test]
async fn a_torn_last_write_is_dropped_and_all_that_was_acknowledged_is_kept() {
    let project = killed_holding(20).await;
    let start_of_a_write = &fs::read(project.path(JOURNAL)).unwrap()[..60];
    let journal = fs::File::options().write(true).open(project.path(JOURNAL)).unwrap();
    journal.write_all_at(start_of_a_write, journal_length(&project)).unwrap();
    project.start().await.shows("p/delay", "held", 20).await;
}

#[tokio::test]
async fn a_newer_damaged_or_busy_store_is_refused_and_left_untouched() {
    type Harm = fn(&Project);
    let overwrite_the_middle: Harm = |project| {
        let journal = fs::File::options().write(true).open(project.path(JOURNAL)).unwrap();
        journal.write_all_at(&[0xAB; 700], journal_length(project) / 2).unwrap();
    };
    let harms: [(Harm, &str); 5] = [
        (|project| project.write("humpyard-data/format", "99\n"), "format version 99"),
        (|project| project.write("humpyard-data/format", "?"), "damaged"),
        (overwrite_the_middle, "damaged"),
        (|project| fs::remove_file(project.path(JOURNAL)).unwrap(), "damaged"),
        (|project| fs::remove_dir_all(project.path("humpyard-data/store")).unwrap(), "damaged"),
    ];
    for (harm, complaint) in harms {
        let project = killed_holding(10).await;
        harm(&project);
        let before = contents(&project.path("humpyard-data"));
        let errors = project.run(1).await.stderr;
        assert!(errors.contains(complaint), "{errors}");
        assert_eq!(contents(&project.path("humpyard-data")), before);
    }
    let project = killed_holding(1).await;
    let owner = project.start().await;
    assert!(project.run(1).await.stderr.contains("in use by another process"));
    owner.shows("p/delay", "held", 1).await;
}

/// A limit on file size fails writes as a full disk does, and can be lifted from outside.
#[tokio::test]
async fn a_full_disk_pushes_back_and_ends_by_itself() {
    let project = killed_holding(1).await;
    let mut command = tokio::process::Command::new("bash");
    let run = "trap '' XFSZ; exec \"$0\" run pipelines --admin 127.0.0.1:0 --log-format json";
    command
        .args(["-c", run, env!("CARGO_BIN_EXE_humpyard")])
        .current_dir(project.path(""))
        .kill_on_drop(true);
    let (mut process, http) = (Humpyard::ready(command).await, client());
    let pid = process.child.id().unwrap().cast_signed();
    let limit_files_to = |bytes| {
        rlimit::prlimit(pid, rlimit::Resource::FSIZE, Some((bytes, rlimit::INFINITY)), None)
            .unwrap();
    };
    let send = async |id: u64| {
        http.post(process.url("p/in")).json(&json!({ "id": id })).send().await.unwrap().status()
    };

    limit_files_to(journal_length(&project) + 100);
    let lift_once_refused = async {
        until("the store is full", async || process.status().await["store"]["full"] == true).await;
        assert_eq!(send(9).await, 503);
        limit_files_to(rlimit::INFINITY);
    };
    assert_eq!(tokio::join!(send(1), lift_once_refused).0, 200, "the answer waits for the disk");
    assert_eq!(send(2).await, 200);
    process.shows("p/delay", "held", 3).await;
    process.stop().await;
    let held = json_lines(&project.exec("held list --json --data humpyard-data").await.stdout);
    assert_eq!(sorted_ids(held.iter().map(|message| &message["body"])), [0, 1, 2]);
}

/// Every later build must pass this. The fixture's README says how it was made.
#[tokio::test]
async fn a_store_of_format_version_1_opens_whole() {
    let project = Project::new();
    project.copy_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/store-v1"), ".");
    // Git keeps no empty folders.
    (0..3).for_each(|keyspace| {
        fs::create_dir_all(
            project.path(&format!("humpyard-data/store/keyspaces/{keyspace}/tables")),
        )
        .unwrap();
    });
    for shelf in ["held", "dead"] {
        let listed = project.exec(&format!("{shelf} list --json --data humpyard-data")).await;
        assert_eq!(
            json_lines(&listed.stdout),
            json_lines(&project.read(&format!("{shelf}.jsonl"))),
            "{}",
            listed.stderr
        );
    }
    project.edit("pipelines/v1.yaml", "throw \"broken\"", "");
    let process = project.start().await;
    assert_eq!(process.part("v1/priority").await["stages"][0]["state"], "paused");
    for command in ["resume v1", "held release --all", "dead replay --all"] {
        process.ask(command).await;
    }
    process.shows("v1/parked", "passed", 1).await;
    project.write("in.jsonl", "{\"id\":2}\n{\"id\":8}\n");
    process.shows("v1/dedupe", "discarded", json!({ "duplicate": 1 })).await;
    process.shows("v1/quota", "discarded", json!({ "quota": 1 })).await;
    let lines = project.lines("out.jsonl", 6).await;
    assert_eq!(sorted_ids(&lines), Vec::from_iter(1..=6));
    assert!(
        lines
            .iter()
            .all(|line| line["ctx"] == "kept" && line["raw"].as_str().unwrap().contains("route"))
    );
}
