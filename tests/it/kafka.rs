//! The `kafka` source and sink against Apache Kafka, with Apache's Java client at the other end.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::brokers::{
    Kafka, bodies, mutual_tls, numbered, own_servers, services, share_servers,
};
use crate::support::{Project, Service, numbered_lines, sorted_ids, until};

/// The group has the topic's name.
fn source(topic: &str, more: &str) -> String {
    format!(
        "sources: {{ in: {{ kafka: {{ brokers: '${{KAFKA_BROKERS}}', topics: [{topic}], group: {topic}{more} }} }} }}\n"
    )
}

fn sink(topic: &str, more: &str) -> String {
    format!(
        "sinks: {{ out: {{ kafka: {{ brokers: '${{KAFKA_BROKERS}}', topic: {topic}{more} }} }} }}\n"
    )
}

fn to_http(service: &Service, more: &str) -> String {
    format!("sinks: {{ out: {{ http: {{ url: '{}', timeout: 5m }}{more} }} }}\n", service.url())
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn records_leave_as_they_came_and_keys_land_where_java_puts_them() {
    let (_servers, mut kafka) = (share_servers().await, Kafka::new());
    let from = kafka.topic(7).await;
    let mut records = vec![
        json!({ "key": "tombstone", "value": null }),
        json!({ "key": "", "value": "" }),
        json!({ "key": "\u{ff}\u{0}binary", "value": "\u{fe}\n", "headers": [["a", "1"], ["none", null], ["a", ""]] }),
    ];
    records.extend((0..200).map(|n| json!({ "key": format!("key-{n}"), "value": "v".repeat(n) })));
    kafka.produce(&from, json!({ "records": records })).await;
    let by_key = |mut records: Vec<Value>| {
        records.sort_by_key(|record| record["key"].to_string());
        records
    };
    for compression in ["none", "gzip", "snappy", "lz4", "zstd"] {
        let to = kafka.topic(7).await;
        let source = source(&from, "").replace(&format!("group: {from}"), &format!("group: {to}"));
        let project = Project::of(&format!(
            "{source}stages: [delay: {{ for: 1ms }}]\n{}",
            sink(&to, &format!(", compression: {compression}"))
        ));
        let _process = project.start().await;
        assert_eq!(
            by_key(kafka.read(&to, 203).await),
            by_key(kafka.read(&from, 203).await),
            "{compression}"
        );
    }
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn an_offset_passes_a_failing_message_only_once_the_store_has_it() {
    let (_servers, mut kafka) = (share_servers().await, Kafka::new());
    let (topic, repaired) = (kafka.topic(1).await, Arc::new(AtomicBool::new(false)));
    let is_repaired = Arc::clone(&repaired);
    let service = Service::answering(move |request| {
        if request.body["id"] == 1 && !is_repaired.load(Relaxed) { 500 } else { 200 }
    });
    let project = Project::of(&format!(
        "{}stages: [filter: body.id != 2]\n{}",
        source(&topic, ""),
        to_http(&service, ", retry: { attempts: 99 }")
    ));
    kafka.send(&topic, numbered(0..3)).await;
    let mut process = project.start().await;
    until("all three are committed", async || kafka.committed(&topic).await == 3).await;
    process.kill().await;
    repaired.store(true, Relaxed);
    let _process = project.start().await;
    assert_eq!(sorted_ids(&service.has_accepted(2).await), [0, 1]);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn transactions_and_compaction_leave_gaps_that_a_restart_does_not_repeat() {
    let (_servers, mut kafka) = (share_servers().await, Kafka::new());
    let config =
        json!({ "cleanup.policy": "compact", "segment.ms": 100, "min.cleanable.dirty.ratio": 0 });
    let topic = kafka.topic_with(json!({ "config": config })).await;
    let records = |ids: &[u64]| {
        ids.iter().map(|id| json!({ "key": (id % 100).to_string(), "value": json!({ "id": id }).to_string() })).collect::<Vec<_>>()
    };
    for (ids, ending) in [(&[0, 101, 2][..], "commit"), (&[50, 51], "abort"), (&[1, 3], "commit")] {
        kafka.produce(&topic, json!({ "records": records(ids), "transaction": ending })).await;
    }
    until("the old value of key 1 is compacted away", async || {
        kafka.produce(&topic, json!({ "records": records(&[60]), "transaction": "abort" })).await;
        !sorted_ids(&bodies(&kafka.read(&topic, 1).await, "value")).contains(&101)
    })
    .await;
    // Each waits longer than the next, so deliveries finish in reverse.
    let service = Service::ok();
    let script = "'let end = now() + 900 - 200 * body.id; while now() < end { http::get(vars.idle); } http::post(vars.url, body)'";
    let idle = Service::ok();
    let sink = format!(
        "sinks: {{ out: {{ script: {{ source: {script}, vars: {{ url: '{}', idle: '{}' }} }} }} }}",
        service.url(),
        idle.url()
    );
    let project = Project::of(&format!("{}{sink}", source(&topic, "")));
    let mut process = project.start().await;
    service.has_accepted(4).await;
    process.stop().await;
    kafka.produce(&topic, json!({ "records": records(&[4]) })).await;
    let mut process = project.start().await;
    until("the new one arrives", async || sorted_ids(&service.accepted()).contains(&4)).await;
    process.stop().await;
    assert_eq!(sorted_ids(&service.accepted()), [0, 1, 2, 3, 4]);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_long_stall_and_a_pause_cause_no_rebalance() {
    let (_servers, mut kafka) = (share_servers().await, Kafka::new());
    let (topic, service) = (kafka.topic(4).await, Service::ok());
    let limits = ", properties: { max.poll.interval.ms: 10000, session.timeout.ms: 6000, heartbeat.interval.ms: 1000 }";
    let projects = [(); 2]
        .map(|()| Project::of(&format!("{}{}", source(&topic, limits), to_http(&service, ""))));
    let nodes = [projects[0].start().await, projects[1].start().await];
    let members = kafka.members(&topic, 2).await;
    nodes[0].ask("pause p/in").await;
    service.stall();
    kafka
        .send(
            &topic,
            (0..4000).map(|id| json!({ "id": id, "key": id.to_string(), "pad": "x".repeat(2000) })),
        )
        .await;
    nodes[1].shows("p/in", "state", "pushed_back").await;
    let stalled = Instant::now();
    until("four poll limits have passed", async || {
        assert_eq!(kafka.group(&topic).await["members"], members);
        stalled.elapsed() > Duration::from_secs(40)
    })
    .await;
    assert_eq!(nodes[0].part("p/in").await["passed"], 0);
    nodes[0].ask("resume p/in").await;
    service.unstall();
    until("all are committed", async || kafka.committed(&topic).await == 4000).await;
    assert_eq!(sorted_ids(&service.accepted()), Vec::from_iter(0..4000));
    assert_eq!(kafka.group(&topic).await["members"], members);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn offsets_never_fall_when_a_partition_moves_with_deliveries_outstanding() {
    let (_servers, mut kafka) = (share_servers().await, Kafka::new());
    let (topic, slow, fast) = (kafka.topic(2).await, Service::ok(), Service::ok());
    let projects = [&slow, &fast]
        .map(|service| Project::of(&format!("{}{}", source(&topic, ""), to_http(service, ""))));
    let keyed =
        |ids: std::ops::Range<u64>| ids.map(|id| json!({ "id": id, "key": id.to_string() }));
    slow.stall();
    let _first = projects[0].start().await;
    kafka.members(&topic, 1).await;
    for id in 0..12 {
        kafka.send(&topic, keyed(id..id + 1)).await;
    }
    slow.has_received(12).await;
    let _second = projects[1].start().await;
    kafka.members(&topic, 2).await;
    kafka.send(&topic, keyed(12..200)).await;
    until("the second node has committed", async || kafka.committed(&topic).await > 12).await;
    // The first node now learns that deliveries from the partition that it lost have succeeded.
    slow.unstall();
    let mut highest = [0, 0];
    until("all are committed", async || {
        let offsets = kafka.group(&topic).await["offsets"].take();
        let now = ["0", "1"].map(|partition| offsets[partition].as_u64().unwrap_or(0));
        assert!(now[0] >= highest[0] && now[1] >= highest[1], "{now:?} after {highest:?}");
        highest = now;
        now[0] + now[1] == 200
    })
    .await;
    let mut ids = sorted_ids(&[slow.accepted(), fast.accepted()].concat());
    ids.dedup();
    assert_eq!(ids, Vec::from_iter(0..200));
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn one_oversized_record_among_a_hundred_is_the_only_dead_letter() {
    let (_servers, mut kafka) = (share_servers().await, Kafka::new());
    let topic = kafka.topic_with(json!({ "config": { "max.message.bytes": 20_000 } })).await;
    let project = Project::of(&format!(
        "sources: {{ in: {{ file: {{ path: in.jsonl }} }} }}\n{}",
        sink(&topic, "")
    ));
    project.write(
        "in.jsonl",
        format!(
            "{}{}\n{}",
            numbered_lines(0..50),
            json!({ "id": 50, "pad": "x".repeat(30_000) }),
            numbered_lines(51..100)
        ),
    );
    assert!(!project.run(3).await.stderr.contains("breaker opened"));
    assert_eq!(
        sorted_ids(&bodies(&kafka.read(&topic, 99).await, "value")),
        Vec::from_iter((0..100).filter(|&id| id != 50))
    );
    assert_eq!(sorted_ids(project.dead_letters().await.iter().map(|letter| &letter["body"])), [50]);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn dead_letters_that_find_their_way_back_stop_after_eight_hops() {
    let (_servers, mut kafka) = (share_servers().await, Kafka::new());
    let topic = kafka.topic(1).await;
    let dead_letter =
        "dead_letter: { kafka: { brokers: '${KAFKA_BROKERS}', topic: '{{ meta.topic }}' } }";
    let project = Project::of(&format!(
        "{}stages: [script: throw]\nsinks: {{ out: {{ discard: {{}} }} }}\n{dead_letter}",
        source(&topic, "")
    ));
    kafka.send(&topic, numbered(0..1)).await;
    project.start().await.dead_letters(1).await;
    let header_counts: Vec<_> = kafka
        .read(&topic, 9)
        .await
        .iter()
        .map(|record| record["headers"].as_array().unwrap().len())
        .collect();
    assert_eq!(header_counts, [0, 7, 7, 7, 7, 7, 7, 7, 7]);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn starting_at_the_latest_offset_skips_nothing_after_a_kill() {
    let (_servers, mut kafka) = (share_servers().await, Kafka::new());
    let (topic, service) = (kafka.topic(1).await, Service::ok());
    kafka.send(&topic, numbered(0..5)).await;
    let project = Project::of(&format!(
        "{}{}",
        source(&topic, ", start: latest"),
        to_http(&service, ", concurrency: 1")
    ));
    service.stall();
    let mut process = project.start().await;
    let mut next = 5;
    until("one is in flight", async || {
        next += 1;
        kafka.send(&topic, numbered(next - 1..next)).await;
        service.count() == 1
    })
    .await;
    process.kill().await;
    let _process = project.start().await;
    let requests = service.has_received(2).await;
    assert!(requests[0].body["id"].as_u64() >= Some(5) && requests[1].body == requests[0].body);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn starting_at_the_latest_offset_skips_nothing_on_a_partition_that_was_quiet_or_is_new() {
    let (_servers, mut kafka) = (share_servers().await, Kafka::new());
    let (topic, service) = (kafka.topic(1).await, Service::ok());
    kafka.send(&topic, numbered(0..5)).await;
    let project =
        Project::of(&format!("{}{}", source(&topic, ", start: latest"), to_http(&service, "")));
    let mut process = project.start().await;
    process.logged("rebalance: assigned", 1).await;
    process.stop().await;
    kafka.grow(&topic).await;
    kafka.send(&topic, (5..45).map(|id| json!({ "id": id, "key": id.to_string() }))).await;
    let _process = project.start().await;
    assert_eq!(sorted_ids(&service.has_accepted(40).await), Vec::from_iter(5..45));
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn tls_and_passwords_work_and_a_wrong_one_is_an_outage() {
    let (_servers, mut kafka) = (share_servers().await, Kafka::new());
    let authority = format!("tls: {{ ca: {}/ca.pem }}", services(&["get", "tls"]).await);
    let login = |mechanism, password| {
        format!(
            ", {authority}, sasl: {{ mechanism: {mechanism}, username: tester, password: {password} }}"
        )
    };
    let cases = [
        ("kafka_tls_port", format!(", tls: {}", mutual_tls().await), None),
        ("kafka_sasl_port", login("PLAIN", "test-password"), None),
        ("kafka_sasl_port", login("SCRAM-SHA-256", "test-password"), None),
        ("kafka_sasl_port", login("PLAIN", "hunter2"), Some("uthentication")),
        ("kafka_tls_port", ", tls: true".into(), Some("certificate verify failed")),
    ];
    for (port, options, complaint) in cases {
        let (from, to) = (kafka.topic(1).await, kafka.topic(1).await);
        kafka.send(&from, numbered(0..1)).await;
        let sources =
            source(&from, &options).replace("{ in:", "{ seed: { file: { path: in.jsonl } }, in:");
        let project = Project::of(&format!("{sources}{}", sink(&to, &options)))
            .env("KAFKA_BROKERS", format!("127.0.0.1:{}", services(&["get", port]).await));
        project.write("in.jsonl", numbered_lines(1..2));
        let process = project.start().await;
        let Some(complaint) = complaint else {
            assert_eq!(sorted_ids(&bodies(&kafka.read(&to, 2).await, "value")), [0, 1]);
            continue;
        };
        for path in ["p/in", "p/out"] {
            until(&format!("{path} says why"), async || {
                process.part(path).await["error"].to_string().contains(complaint)
            })
            .await;
        }
        assert!(
            process.logs("dead letter").is_empty()
                && !format!("{:?}", process.logs("")).contains("hunter2")
        );
    }
}

/// `HUMPYARD_LAG=10000000` makes the lag ten million.
#[tokio::test]
#[ignore = "needs Kafka"]
async fn memory_levels_off_under_a_long_lag_and_a_stalled_sink() {
    let (_servers, mut kafka) = (share_servers().await, Kafka::new());
    let (topic, service) = (kafka.topic(8).await, Service::ok());
    let filler = Project::of(&format!(
        "sources: {{ in: {{ file: {{ path: in.jsonl }} }} }}\n{}",
        sink(&topic, "")
    ));
    filler.write("in.jsonl", format!("{}\n", json!({ "pad": "x".repeat(290) })).repeat(500_000));
    for _ in
        0..std::env::var("HUMPYARD_LAG").map_or(1, |lag| lag.parse::<usize>().unwrap() / 500_000)
    {
        filler.run(0).await;
    }
    service.stall();
    let project = Project::of(&format!("{}{}", source(&topic, ""), to_http(&service, "")));
    let process = project.start().await;
    // Each round lets the client resume and fetch, and then stalls it again.
    for round in 1..=4 {
        service.allow(3000);
        service.has_received(round * 3000).await;
        process.shows("p/in", "state", "pushed_back").await;
        println!("round {round}: {} MiB at most", process.peak_memory());
    }
    assert!(process.peak_memory() < 200, "{} MiB", process.peak_memory());
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_stop_with_the_broker_and_the_sink_down_ends_in_time_and_loses_nothing() {
    let (_servers, mut kafka) = (own_servers().await, Kafka::new());
    let (topic, mut service) = (kafka.topic(1).await, Service::ok());
    kafka.send(&topic, numbered(0..500)).await;
    service.go_down().await;
    let project = Project::of(&format!("{}{}", source(&topic, ""), to_http(&service, "")));
    let mut process = project.start().await;
    process.shows("p/out", "state", "down").await;
    services(&["kill", "kafka"]).await;
    process.signal("TERM").await;
    let ended = tokio::time::timeout(Duration::from_secs(21), process.exit_code()).await;
    services(&["restart", "kafka"]).await;
    assert_eq!(ended, Ok(Some(0)));
    service.come_up();
    let _process = project.start().await;
    until("all have arrived", async || {
        sorted_ids(&service.accepted()).chunk_by(PartialEq::eq).count() == 500
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_message_has_the_same_id_and_facts_after_a_kill() {
    let (_servers, mut kafka) = (share_servers().await, Kafka::new());
    let (topic, service) = (kafka.topic(1).await, Service::ok());
    kafka.send(&topic, numbered(0..1)).await;
    let facts = "stages: [script: 'body = [meta.id, meta.topic, meta.partition, meta.offset, meta.time]']\n";
    let project = Project::of(&format!("{}{facts}{}", source(&topic, ""), to_http(&service, "")));
    service.stall();
    for count in [1, 2] {
        let mut process = project.start().await;
        service.has_received(count).await;
        process.kill().await;
    }
    let [first, second] = &service.accepted()[..] else { panic!("two requests") };
    assert_eq!(first, second);
    assert_eq!(*first, json!([format!("{topic}:0:0"), topic, 0, 0, first[4].as_u64().unwrap()]));
}
