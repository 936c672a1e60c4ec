//! Against the broker at `PULSAR_URL`, with Apache's Java client at the other end.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::support::brokers::{bodies, numbered, own_servers, services, share_servers, variable};
use crate::support::{
    Humpyard, Project, Pulsar, Service, client, numbered_lines, sorted_ids, until,
};

const CODECS: [&str; 5] = ["none", "lz4", "zlib", "zstd", "snappy"];

fn source(topic: &str, kind: &str) -> String {
    format!(
        "sources: {{ in: {{ pulsar: {{ url: '${{PULSAR_URL}}', topics: [{topic}], subscription: s, type: {kind}, prefetch: 20 }} }} }}"
    )
}

fn to_service(topic: &str, kind: &str, service: &Service, options: &str) -> Project {
    Project::of(&format!(
        "{}\nsinks: {{ out: {{ http: {{ url: '{}' }}, {options} }} }}",
        source(topic, kind),
        service.url()
    ))
}

fn from_file(lines: &str, stages: &str, sink: &str) -> Project {
    let project = Project::of(&format!(
        "sources: {{ in: {{ file: {{ path: in.jsonl }} }} }}\nstages: [{stages}]\nsinks: {{ out: {{ {sink} }} }}"
    ));
    project.write("in.jsonl", lines);
    project
}

fn keyed(ids: std::ops::Range<u64>) -> impl Iterator<Item = Value> {
    ids.map(|id| json!({ "id": id, "key": format!("ключ-{}", id % 20) }))
}

/// Each key's ids, in the order given.
fn by_key(bodies: &[Value]) -> BTreeMap<String, Vec<u64>> {
    let mut keys = BTreeMap::<_, Vec<_>>::new();
    bodies.iter().for_each(|body| {
        keys.entry(body["key"].to_string()).or_default().push(body["id"].as_u64().unwrap());
    });
    keys
}

struct Pair {
    services: [Service; 2],
    processes: Vec<Humpyard>,
    _projects: [Project; 2],
}

impl Pair {
    /// The first has subscribed before the second starts.
    async fn subscribe(pulsar: &mut Pulsar, topic: &str, kind: &str) -> Self {
        let services = [Service::ok(), Service::ok()];
        let projects =
            services.each_ref().map(|service| to_service(topic, kind, service, "ordered: all"));
        let mut processes = vec![projects[0].start().await];
        pulsar.shows(topic, "s", "consumers", 1).await;
        processes.push(projects[1].start().await);
        Self { services, processes, _projects: projects }
    }

    async fn have_accepted(&self, count: usize) -> [Vec<Value>; 2] {
        until("all have arrived", async || {
            self.services.iter().map(Service::count).sum::<usize>() >= count
        })
        .await;
        self.services.each_ref().map(Service::accepted)
    }
}

#[tokio::test]
#[ignore = "needs Pulsar"]
async fn exclusive_and_failover_give_all_to_one_process_in_order_and_then_to_the_other() {
    let (_servers, mut pulsar) = (share_servers().await, Pulsar::new());
    for kind in ["exclusive", "failover"] {
        let topic = pulsar.topic(0).await;
        let mut pair = Pair::subscribe(&mut pulsar, &topic, kind).await;
        if kind == "exclusive" {
            let error = pair.processes[1].shows("p/in", "state", "down").await["error"].to_string();
            assert!(error.contains("ConsumerBusy"), "{error}");
        } else {
            pulsar.shows(&topic, "s", "consumers", 2).await;
        }
        pulsar.send(&topic, numbered(0..100)).await;
        let active = pair.have_accepted(100).await.iter().position(|all| all.len() == 100).unwrap();
        pair.processes[active].stop().await;
        pulsar.send(&topic, numbered(100..200)).await;
        let accepted = pair.have_accepted(200).await;
        assert!(
            accepted[active].iter().chain(&accepted[1 - active]).cloned().eq(numbered(0..200)),
            "{kind}"
        );
    }
}

#[tokio::test]
#[ignore = "needs Pulsar"]
async fn shared_divides_messages_and_key_shared_divides_keys_even_of_our_own_batches() {
    let (_servers, mut pulsar) = (share_servers().await, Pulsar::new());
    for kind in ["shared", "key_shared"] {
        let topic = pulsar.topic(0).await;
        let pair = Pair::subscribe(&mut pulsar, &topic, kind).await;
        pulsar.shows(&topic, "s", "consumers", 2).await;
        let mut sent = Vec::from_iter(keyed(0..400));
        sent[200..].sort_by_key(|body| body["key"].to_string());
        let lines: String = sent.iter().map(|body| format!("{body}\n")).collect();
        let sink = format!("pulsar: {{ url: '${{PULSAR_URL}}', topic: {topic}, key: body.key }}");
        from_file(&lines, "", &sink).run(0).await;

        let accepted = pair.have_accepted(400).await;
        assert_eq!(sorted_ids(accepted.iter().flatten()), Vec::from_iter(0..400));
        let [first, second] = accepted.map(|bodies| by_key(&bodies));
        assert!(!first.is_empty() && !second.is_empty(), "{kind}");
        assert_eq!(first.keys().all(|key| !second.contains_key(key)), kind == "key_shared");
        assert!(first.values().chain(second.values()).all(|ids| ids.is_sorted()));
    }
}

#[tokio::test]
#[ignore = "needs Pulsar"]
async fn it_reads_what_java_writes_in_every_codec_batched_alone_or_chunked() {
    let (_servers, mut pulsar) = (share_servers().await, Pulsar::new());
    let (topic, service) = (pulsar.topic(0).await, Service::ok());
    let mut sent = Vec::new();
    for codec in CODECS.map(str::to_uppercase) {
        for (count, mut options) in
            [(11, json!({ "batch": 10 })), (2, json!({})), (2, json!({ "chunk": 1000 }))]
        {
            let noise =
                || String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(5000));
            let bodies = Vec::from_iter(
                (0..count).map(|id| json!({ "id": sent.len() + id, "noise": noise() })),
            );
            options["compression"] = codec.clone().into();
            pulsar.send_with(&topic, bodies.clone(), options).await;
            sent.extend(bodies);
        }
    }
    let project = to_service(&topic, "exclusive", &service, "ordered: all");
    let mut process = project.start().await;
    assert!(service.has_accepted(sent.len()).await == sent);
    process.stop().await;
    assert_eq!(pulsar.subscription(&topic, "s").await["backlog"], 0);
}

#[tokio::test]
#[ignore = "needs Pulsar"]
async fn java_reads_what_it_writes_in_every_codec_and_batches_keep_to_count_and_bytes() {
    let (_servers, mut pulsar) = (share_servers().await, Pulsar::new());
    let sent = Vec::from_iter((100..200).map(|id| json!({ "id": id, "pad": "x".repeat(981) })));
    let lines: String = sent.iter().map(|body| format!("{body}\n")).collect();
    for (codec, (batch, most)) in
        CODECS.into_iter().zip([("count: 25", 25), ("bytes: 10000", 10)].into_iter().cycle())
    {
        let topic = pulsar.topic(0).await;
        let sink = format!(
            "pulsar: {{ url: '${{PULSAR_URL}}', topic: 'persistent://{topic}', compression: {codec} }}, batch: {{ {batch} }}"
        );
        from_file(&lines, "", &sink).run(0).await;
        let received = pulsar.take(&topic, 100).await;
        assert!(bodies(&received, "value") == sent, "{codec}");
        assert_eq!(
            received.chunk_by(|a, b| a["entry"] == b["entry"]).map(<[_]>::len).max(),
            Some(most)
        );
        let stored = pulsar.subscription(&topic, "peer").await["stored"].as_u64().unwrap();
        assert_eq!(stored < 30_000, codec != "none", "{codec}: {stored}");
    }
}

#[tokio::test]
#[ignore = "needs Pulsar"]
async fn keys_properties_and_nulls_pass_between_partitioned_topics_to_the_partitions_that_java_chose()
 {
    let (_servers, mut pulsar) = (share_servers().await, Pulsar::new());
    let (from, to) = (pulsar.topic(5).await, pulsar.topic(5).await);
    let message = |body: Value| json!({ "key": body["key"], "value": body.to_string(), "properties": { "n": body["id"].to_string() } });
    let odd = [
        json!({ "key": "null", "value": null }),
        json!({ "key": "😀", "value": "" }),
        json!({ "key_base64": "/wA=", "value": "binary key" }),
    ];
    pulsar.produce(&from, json!({ "batch": 7, "messages": Vec::from_iter(keyed(0..200).map(message).chain(odd)) })).await;
    let project = Project::of(&format!(
        "{}\nsinks: {{ out: {{ pulsar: {{ url: '${{PULSAR_URL}}', topic: {to} }} }} }}",
        source(&from, "failover")
    ));
    let _process = project.start().await;
    let mut both = [pulsar.take(&from, 203).await, pulsar.take(&to, 203).await];
    for messages in &mut both {
        messages
            .iter_mut()
            .for_each(|message| (message["entry"], message["received"]) = Default::default());
        messages.sort_by_key(|message| message["key"].to_string());
    }
    assert_eq!(both[1], both[0]);
    assert_eq!(
        BTreeSet::from_iter(both[1].iter().map(|message| message["partition"].as_i64())).len(),
        5
    );
}

#[tokio::test]
#[ignore = "needs Pulsar"]
async fn deliver_after_and_deliver_at_are_never_early_even_in_a_batch() {
    let (_servers, mut pulsar) = (share_servers().await, Pulsar::new());
    for option in ["deliver_after: '{{ body.wait }}ms'", "deliver_at: '{{ body.due }}'"] {
        let topic = pulsar.topic(0).await;
        let sink = format!("pulsar: {{ url: '${{PULSAR_URL}}', topic: {topic}, {option} }}");
        let lines = "{\"wait\":4000}\n{\"wait\":2000}\n{\"wait\":0}\n";
        from_file(lines, "script: body.due = now() + body.wait", &sink).run(0).await;
        let received = pulsar.take(&topic, 3).await;
        let bodies = bodies(&received, "value");
        assert!(bodies.iter().map(|body| &body["wait"]).eq(&[0, 2000, 4000]), "{bodies:?}");
        assert!(
            received
                .iter()
                .zip(&bodies)
                .all(|(message, body)| message["received"].as_u64() >= body["due"].as_u64())
        );
    }
}

#[tokio::test]
#[ignore = "needs Pulsar"]
async fn a_kill_after_the_first_of_a_batch_loses_none_of_the_other_nine() {
    let (_servers, mut pulsar) = (share_servers().await, Pulsar::new());
    let (topic, service) = (pulsar.topic(0).await, Service::ok());
    pulsar.send_with(&topic, numbered(0..10), json!({ "batch": 10 })).await;
    service.stall();
    service.allow(1);
    let project = to_service(&topic, "shared", &service, "concurrency: 1");
    let mut process = project.start().await;
    process.shows("p/out", "passed", 1).await;
    service.has_received(2).await;
    process.kill().await;
    service.unstall();
    let _process = project.start().await;
    pulsar.shows(&topic, "s", "backlog", 0).await;
    assert!(sorted_ids(&service.accepted()[2..]).ends_with(&Vec::from_iter(1..10)));
}

#[tokio::test]
#[ignore = "needs Pulsar"]
async fn a_dead_address_is_passed_over_and_an_oversized_message_dies_alone() {
    let (_servers, mut pulsar, mut nobody) = (share_servers().await, Pulsar::new(), Service::ok());
    nobody.go_down().await;
    let url = variable("PULSAR_URL")
        .replace("://", &format!("://{},", nobody.url().trim_start_matches("http://")));
    let (topic, oversized) = (pulsar.topic(0).await, json!({ "pad": "x".repeat(6 << 20) }));
    let lines = format!("{}{oversized}\n{}", numbered_lines(0..50), numbered_lines(50..99));
    let project = from_file(&lines, "", &format!("pulsar: {{ url: '{url}', topic: {topic} }}"));
    project.run(3).await;
    assert!(bodies(&pulsar.take(&topic, 99).await, "value").into_iter().eq(numbered(0..99)));
    let dead = project.dead_letters().await;
    assert!(dead.len() == 1 && dead[0]["error"].to_string().contains("the broker's limit"));
}

#[tokio::test]
#[ignore = "needs Pulsar"]
async fn it_logs_in_by_token_over_tls_and_refuses_an_unknown_authority() {
    let (_servers, mut pulsar) = (share_servers().await, Pulsar::new());
    let topic = pulsar.topic(0).await;
    let with = |token: &str, tls: &str| {
        from_file(
            &numbered_lines(0..3),
            "",
            &format!(
                "pulsar: {{ url: '${{PULSAR_TLS_URL}}', topic: {topic}, token: '{token}', tls: {tls} }}"
            ),
        )
    };
    with("${PULSAR_TOKEN}", "{ ca: '${PULSAR_CA}' }").run(0).await;
    assert!(bodies(&pulsar.take(&topic, 3).await, "value").into_iter().eq(numbered(0..3)));
    for (token, tls, cause) in [
        ("f.a.lse", "{ ca: '${PULSAR_CA}' }", "AuthenticationError"),
        ("${PULSAR_TOKEN}", "true", "certificate"),
    ] {
        let project = with(token, tls);
        let part = project.start().await.shows("p/out", "state", "down").await;
        assert!(part["error"].to_string().contains(cause) && part["dead"] == 0, "{part}");
    }
}

#[tokio::test]
#[ignore = "needs Pulsar"]
async fn flow_resumes_unaided_when_topics_move_and_when_the_broker_restarts() {
    let (_servers, mut pulsar) = (own_servers().await, Pulsar::new());
    let (from, to) = (pulsar.topic(2).await, pulsar.topic(0).await);
    let project = Project::of(&format!(
        "{}\nstages: [throttle: {{ rate: 200/s }}]\nsinks: {{ out: {{ pulsar: {{ url: '${{PULSAR_URL}}', topic: {to} }} }} }}",
        source(&from, "shared")
    ));
    pulsar.send(&from, numbered(0..1500)).await;
    let (_process, mut seen) = (project.start().await, BTreeSet::new());
    let mut reach = async |pulsar: &mut Pulsar, count| {
        while seen.len() < count {
            seen.extend(sorted_ids(&bodies(&pulsar.take(&to, 1).await, "value")));
        }
    };
    reach(&mut pulsar, 100).await;
    pulsar.unload(&from).await;
    pulsar.unload(&to).await;
    reach(&mut pulsar, 400).await;
    // A broker that the tests did not start is not theirs to kill.
    if std::env::var("HUMPYARD_OWN_PULSAR") == std::env::var("PULSAR_URL") {
        services(&["restart", "pulsar"]).await;
    }
    reach(&mut pulsar, 1500).await;
}

#[tokio::test]
#[ignore = "needs Pulsar"]
async fn pulsar_orders_filters_by_tag_tries_again_later_and_ends_in_the_dead_letter_topic() {
    let (_servers, mut pulsar) = (share_servers().await, Pulsar::new());
    let (orders, reminders, dead) =
        (pulsar.topic(3).await, pulsar.topic(0).await, pulsar.topic(0).await);
    let mut is_in_stock = false;
    let warehouse = Service::answering(move |request| match request.body["order_id"].as_str() {
        Some("broken") => 500.into(),
        Some("later") if !std::mem::replace(&mut is_in_stock, true) => {
            crate::support::Reply::from(json!({ "retry_in": "700ms" })).status(409)
        }
        _ => 200.into(),
    });
    let shop = Service::ok();
    let project = Project::shipped("pulsar-orders")
        .env("ORDERS_LISTEN", "127.0.0.1:0")
        .env("ORDERS_TOPIC", &orders)
        .env("REMINDERS_TOPIC", &reminders)
        .env("DEAD_TOPIC", &dead)
        .env("WAREHOUSE_URL", warehouse.url())
        .env("SHOP_URL", shop.url())
        .env("REMIND_AFTER", "1s")
        .env("FIRST_RETRY", "100ms")
        .env("SECOND_RETRY", "300ms")
        .env("LAST_RETRY", "600ms");
    let (process, posted) = (project.start().await, std::time::Instant::now());
    for (order, kind) in
        [("later", "placed"), ("later", "paid"), ("later", "cancelled"), ("broken", "paid")]
    {
        let event = client()
            .post(process.url("intake/events"))
            .json(&json!({ "order_id": order, "type": kind }));
        assert_eq!(event.send().await.unwrap().status(), 200);
    }
    let letter = pulsar.take(&dead, 1).await.remove(0);
    assert_eq!(
        (&letter["key"], &letter["properties"]["humpyard-attempts"]),
        (&json!("broken"), &json!("4"))
    );
    let requests = warehouse.has_received(7).await;
    let of = |order: &str| {
        Vec::from_iter(requests.iter().filter(|request| request.body["order_id"] == order))
    };
    let waited = |order| {
        Vec::from_iter(of(order).windows(2).map(|pair| (pair[1].time - pair[0].time).as_millis()))
    };
    assert!(of("later").iter().map(|request| &request.body["type"]).eq(&[
        "paid",
        "paid",
        "cancelled"
    ]));
    assert!(
        waited("later")[0] >= 700
            && waited("broken").into_iter().zip([100, 300, 600]).all(|(took, level)| took >= level)
    );
    let reminder = shop.has_received(1).await.remove(0);
    assert!(reminder.uri == "/orders/later/remind" && (reminder.time - posted).as_secs() >= 1);
}
