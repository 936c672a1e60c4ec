//! `watch`, `download` and `upload`. OpenSSH serves this machine's files, so the file system is the
//! other end.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::path::Path;
use std::time::SystemTime;

use serde_json::json;

use crate::support::brokers::{new_store, services, share_servers, variable};
use crate::support::{Project, PubSub, Reply, Service, unique, until};

const ODD_NAME: &str = "100% ü #1?&'.csv";

/// By name.
fn files_in(folder: &Path) -> BTreeMap<String, u64> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let sized = entries.filter_map(|entry| {
        Some((entry.file_name().into_string().ok()?, entry.metadata().ok()?.len()))
    });
    sized.collect()
}

fn from_lines(lines: &[serde_json::Value], rest: &str) -> Project {
    let project =
        Project::of(&format!("sources: {{ in: {{ file: {{ path: in.jsonl }} }} }}\n{rest}"));
    project.write("in.jsonl", lines.iter().map(|line| format!("{line}\n")).collect::<String>());
    project
}

/// The server's URL without the password, and the folder of its keys.
async fn sftp_server() -> (String, String) {
    let mut url = reqwest::Url::parse(&variable("SFTP_URL")).unwrap();
    url.set_password(None).unwrap();
    (url.to_string(), services(&["get", "sftp"]).await)
}

#[tokio::test]
async fn watch_announces_each_version_of_a_file_once_and_only_when_it_has_stopped_growing() {
    let project = Project::of(
        "sources: { in: { watch: { url: inbox, pattern: '*.csv', every: 50ms, stable_for: 2s } } }
stages: [script: body.id = meta.id]
sinks: { out: { file: { path: out.jsonl } } }",
    );
    ["a.csv", ".hidden.csv", "other.txt", "folder.csv/inner.csv"]
        .iter()
        .for_each(|name| project.write(&format!("inbox/{name}"), "1"));
    let mut copying = fs::File::create(project.path("inbox/big.csv")).unwrap();
    let mut process = project.start().await;
    until("the finished file is announced", async || {
        copying
            .write_all(b"more")
            .and_then(|()| copying.set_modified(SystemTime::UNIX_EPOCH))
            .unwrap();
        !project.read("out.jsonl").is_empty()
    })
    .await;
    project.lines("out.jsonl", 2).await;
    process.stop().await;

    project.write("inbox/a.csv", "22");
    let mut process = project.start().await;
    project.lines("out.jsonl", 3).await;
    process.stop().await;
    let events = project.lines("out.jsonl", 3).await;
    let announced = Vec::from_iter(
        events
            .iter()
            .map(|event| (event["name"].as_str().unwrap(), event["size"].as_u64().unwrap())),
    );
    assert_eq!(
        announced,
        [("a.csv", 1), ("big.csv", copying.metadata().unwrap().len()), ("a.csv", 2)]
    );
    assert_eq!(events[1]["modified"], "1970-01-01T00:00:00.000Z");
    assert_ne!(events[0]["id"], events[2]["id"]);
}

#[tokio::test]
async fn a_download_is_decoded_and_uploaded_over_http_and_to_a_folder() {
    let origin = Service::answering(|request| match request.headers["x-key"].as_bytes() {
        b"k" => Reply::text("id;name\r\n1;Ann\r\n2;Bo\r\n"),
        _ => 403.into(),
    });
    let target = Service::ok();
    let project = from_lines(
        &[json!({ "name": ODD_NAME })],
        &format!(
            "stages: [download: {{ url: '{}/{{{{ body.name }}}}', to: 'spool/{{{{ body.name }}}}', headers: {{ x-key: k }} }}]
sinks:
  web: {{ upload: {{ url: '{}/files/' }} }}
  folder: {{ upload: {{ url: out }} }}
  rows: {{ stages: [decode: csv, script: 'body.at = `${{meta.file}}:${{meta.line}}`'], file: {{ path: rows.jsonl }} }}",
            origin.url(),
            target.url()
        ),
    );
    project.run(0).await;
    let (content, put) = (project.read(&format!("out/{ODD_NAME}")), target.received().remove(0));
    assert_eq!(origin.received()[0].uri, "/100%25%20%C3%BC%20%231%3F%26%27.csv");
    assert_eq!(
        (put.method.as_str(), put.uri.as_str()),
        ("PUT", "/files/100%25%20%C3%BC%20%231%3F&'.csv")
    );
    assert!(content.ends_with("2;Bo\r\n") && put.raw == content);
    assert_eq!(
        project.lines("rows.jsonl", 2).await[1],
        json!({ "id": "2", "name": "Bo", "at": format!("spool/{ODD_NAME}:3") })
    );
    assert_eq!(files_in(&project.path("spool")).len(), 1);
}

#[tokio::test]
async fn a_message_cannot_reach_a_file_outside_the_folder_and_a_broken_download_leaves_none() {
    let cut_short = Service::answering(|_| Reply::broken_off());
    let urls = [
        "secret",
        "/etc/hostname",
        "file:///etc/hostname",
        "sftp://tester@127.0.0.1:1/in/..%2Fsecret",
        &cut_short.url(),
    ];
    let lines = urls
        .map(|url| json!({ "url": url }))
        .into_iter()
        .chain(["../secret", ".."].map(|name| json!({ "name": name })));
    let project = from_lines(
        &Vec::from_iter(lines),
        "sinks:
  whole: { when: body.url != (), stages: [download: { url: '{{ body.url }}', to: spool/a, retry: { attempts: 1 } }], discard: {} }
  named: { when: otherwise, stages: [download: { url: 'inbox/{{ body.name }}', to: spool/b }], discard: {} }",
    );
    project.write("secret", "secret");
    project.write("inbox/other", "");
    project.run(3).await;
    let mut reasons = Vec::from_iter(
        project
            .dead_letters()
            .await
            .iter()
            .map(|letter| letter["reason"].as_str().unwrap().to_owned()),
    );
    reasons.sort();
    assert_eq!(reasons.join(" "), "failed script script script script script script");
    assert_eq!(files_in(&project.path("spool")), BTreeMap::new());
}

#[tokio::test]
#[ignore = "needs OpenSSH"]
async fn sftp_works_by_password_or_key_with_the_host_key_given_in_any_way() {
    let (_servers, (server, keys)) = (share_servers().await, sftp_server().await);
    let keygen = |options: &str| {
        std::process::Command::new("sh").args(["-c", options]).output().unwrap().stdout
    };
    let fingerprint = keygen(&format!(
        "cut -d' ' -f2 {keys}/host_ed25519.pub | base64 -d | openssl sha256 -binary | base64"
    ));
    let logins = [
        (variable("SFTP_URL"), format!("known_hosts: {keys}/known_hosts")),
        (server.clone(), format!("key: {keys}/key, host_key: '${{file:{keys}/host_rsa.pub}}'")),
        (
            server,
            format!(
                "key: {keys}/locked_key, passphrase: test-passphrase, host_key: 'SHA256:{}'",
                String::from_utf8(fingerprint).unwrap().trim().trim_end_matches('=')
            ),
        ),
    ];
    for (server, ssh) in logins {
        let project = Project::new();
        let root = format!("{server}{}", project.path("").display());
        project.write(
            "pipelines/p.yaml",
            format!(
                "sources: {{ in: {{ watch: {{ url: '{root}inbox', every: 50ms, stable_for: 0s, ssh: {{ {ssh} }} }} }} }}
stages: [download: {{ url: '{root}inbox/{{{{ body.name }}}}', to: 'spool/{{{{ body.name }}}}', ssh: {{ {ssh} }} }}]
sinks:
  events: {{ file: {{ path: events.jsonl }} }}
  out: {{ upload: {{ url: '{root}new/folder', remove: true, ssh: {{ {ssh} }} }} }}"
            ),
        );
        let content: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..)).take(3_000_001).collect();
        project.write(&format!("inbox/{ODD_NAME}"), &content);
        project.write("inbox/empty", "");
        let mut process = project.start().await;
        process.shows("p/out", "passed", 2).await;
        project.write("replacement", "changed");
        fs::rename(project.path("replacement"), project.path("inbox/empty")).unwrap();
        process.shows("p/out", "passed", 3).await;
        process.stop().await;
        assert_eq!(files_in(&project.path("new/folder")), files_in(&project.path("inbox")));
        assert!(fs::read(project.path(&format!("new/folder/{ODD_NAME}"))).unwrap() == content);
        assert_eq!(files_in(&project.path("spool")), BTreeMap::new());
        assert!(project.read("events.jsonl").contains("\"url\":\"sftp://tester@127.0.0.1:"));
    }
}

#[tokio::test]
#[ignore = "needs OpenSSH"]
async fn an_unknown_or_wrong_host_key_and_a_wrong_password_are_outages_that_name_their_cause() {
    let (_servers, (server, keys)) = (share_servers().await, sftp_server().await);
    let cases = [
        (format!("key: {keys}/key, known_hosts: {keys}/absent"), "is unknown"),
        (
            format!("key: {keys}/key, host_key: '${{file:{keys}/key.pub}}'"),
            "is not the one expected",
        ),
        (
            format!("password: hunter2, known_hosts: {keys}/known_hosts"),
            "the login of `tester` was refused",
        ),
    ];
    for (ssh, cause) in cases {
        let project = Project::of(&format!(
            "sources: {{ in: {{ watch: {{ url: '{server}/tmp', ssh: {{ {ssh} }} }} }} }}\nsinks: {{ out: {{ discard: {{}} }} }}"
        ));
        let part = project.start().await.shows("p/in", "state", "down").await.to_string();
        assert!(part.contains(cause) && !part.contains("hunter2"), "{part}");
    }
}

fn write_noise(path: &Path, size: usize) {
    let (mut file, mut block) = (fs::File::create(path).unwrap(), vec![0; size.min(1_000_000)]);
    for _ in 0..size / block.len() {
        fastrand::fill(&mut block);
        file.write_all(&block).unwrap();
    }
}

fn checksum(path: &Path) -> u128 {
    let (mut file, mut block, mut hash) =
        (fs::File::open(path).unwrap(), vec![0; 1 << 20], xxhash_rust::xxh3::Xxh3::new());
    while let count @ 1.. = file.read(&mut block).unwrap() {
        hash.update(&block[..count]);
    }
    hash.digest128()
}

#[tokio::test]
#[ignore = "needs OpenSSH, Pub/Sub and PostgreSQL"]
async fn file_distribution_shares_300_files_among_three_workers_one_of_which_is_killed() {
    const FILES: usize = 300;
    let (_servers, (server, keys)) = (share_servers().await, sftp_server().await);
    let (mut pubsub, store, upstream) = (PubSub::new(), new_store().await, Project::new());
    let (topic, outbox, delivered) =
        (pubsub.topic(false).await, upstream.path("outbox"), upstream.path("delivered/acme"));
    let (url, host_key) = (
        format!("{server}{}", outbox.display()),
        fs::read_to_string(format!("{keys}/host_ed25519.pub")).unwrap(),
    );
    let project = Project::shipped("file-distribution")
        .env("PUBSUB_PROJECT", "test")
        .env("FILES_TOPIC", &topic)
        .env("FILES_SUBSCRIPTION", unique("workers"))
        .env("HUMPYARD_STORE", store)
        .env("ACME_URL", &url)
        .env("ACME_KEY", format!("{keys}/key"))
        .env("ACME_HOST_KEY", &host_key)
        .env("WATCH_EVERY", "200ms")
        .env("FEED_KEYS", &keys)
        .env("DOWNSTREAM", upstream.path("delivered").display());
    project.write(
        "pipelines/file-distribution/feeds.csv",
        format!("feed,url,key,host_key\nacme,{url},key,{host_key}"),
    );
    fs::create_dir(&outbox).unwrap();
    (1..FILES).for_each(|number| write_noise(&outbox.join(format!("{number}.csv")), 1000 * number));
    let start = async |name: &str| {
        project.start_on(&format!("pipelines/file-distribution/{name}.yaml"), "").await
    };
    let mut workers = vec![start("worker").await, start("worker").await, start("worker").await];
    let watcher = start("watcher").await;
    let has_whole_files = |count: usize| {
        let (originals, copies) = (files_in(&outbox), files_in(&delivered));
        let named = copies.iter().filter(|(name, _)| !name.starts_with('.'));
        named
            .inspect(|&(name, size)| assert_eq!(*size, originals[name], "{name} is partial"))
            .count()
            == count
    };

    // Pub/Sub may deliver any event twice, and here it does so with all.
    let events = pubsub.take(&topic, FILES - 1).await;
    pubsub.publish(&topic, events.into()).await;
    let count = async |workers: &[crate::support::Humpyard], part: &str, pointer: &str| {
        let mut counts = Vec::new();
        for worker in workers {
            counts.push(
                worker
                    .part(part)
                    .await
                    .pointer(pointer)
                    .and_then(|count| count.as_u64())
                    .unwrap_or(0),
            );
        }
        counts
    };
    until("every event is done with", async || {
        has_whole_files(FILES - 1)
            && count(&workers, "worker/dedupe", "/discarded/duplicate").await.iter().sum::<u64>()
                >= FILES as u64 - 1
            && count(&workers, "worker/downstream", "/passed").await.iter().sum::<u64>()
                >= FILES as u64 - 1
    })
    .await;
    let shares = count(&workers, "worker/downstream", "/passed").await;
    assert!(
        shares.iter().sum::<u64>() == FILES as u64 - 1 && shares.iter().all(|&share| share >= 60),
        "{shares:?}"
    );

    write_noise(&outbox.join("large.csv"), 1_000_000_000);
    let is_midway =
        async || files_in(&project.path("spool")).values().any(|&size| size > 100_000_000);
    until("the large file is on its way", is_midway).await;
    let busy = count(&workers, "worker/download", "/in_flight")
        .await
        .iter()
        .position(|&count| count == 1)
        .unwrap();
    let mut peaks = vec![workers[busy].peak_memory()];
    workers.remove(busy).kill().await;
    until("the large file has arrived", async || {
        has_whole_files(FILES) && files_in(&project.path("spool")).is_empty()
    })
    .await;

    peaks.extend(workers.iter().map(|worker| worker.peak_memory()));
    println!("files for each worker: {shares:?}; peak memory in MiB: {peaks:?}");
    assert!(peaks.iter().all(|&peak| peak < 128), "{peaks:?}");
    assert_eq!(files_in(&delivered), files_in(&outbox));
    assert!(
        files_in(&outbox)
            .keys()
            .all(|name| checksum(&outbox.join(name)) == checksum(&delivered.join(name)))
    );
    assert_eq!(watcher.part("watcher/events").await["passed"], FILES);
}
