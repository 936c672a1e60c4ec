//! Three processes on one PostgreSQL store.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::brokers::{Kafka, new_store, numbered, own_servers, services, share_servers};
use crate::support::{
    Humpyard, Project, Service, client, jobs, json_lines, post_numbered, sorted_ids, until,
};

const HTTP_SOURCE: &str = "sources: { in: { http: { listen: '127.0.0.1:0' } } }";

async fn three_nodes(project: Project) -> (Project, Vec<Humpyard>) {
    let project = project.env("HUMPYARD_STORE", new_store().await);
    let nodes = futures_util::future::join_all([(); 3].map(|()| project.start())).await;
    (project, nodes)
}

fn sink(service: &Service, options: &str) -> String {
    format!("sinks: {{ out: {{ http: {{ url: '{}' }}, {options} }} }}", service.url())
}

async fn post(url: &str, body: Value) {
    assert_eq!(client().post(url).json(&body).send().await.unwrap().status(), 200);
}

async fn total(nodes: &[Humpyard], path: &str, pointer: &str) -> u64 {
    let parts = futures_util::future::join_all(nodes.iter().map(|node| node.part(path))).await;
    parts.iter().filter_map(|part| part.pointer(pointer)?.as_u64()).sum()
}

/// The one for which this count is not zero.
async fn which(nodes: &[Humpyard], path: &str, field: &str) -> usize {
    crate::support::eventually(&format!("a node's {path} has {field}"), async || {
        let parts = futures_util::future::join_all(nodes.iter().map(|node| node.part(path))).await;
        parts.iter().position(|part| part[field] != 0)
    })
    .await
}

#[tokio::test]
#[ignore = "needs Kafka and PostgreSQL"]
async fn nothing_is_lost_and_quotas_stay_exact_under_kills_a_freeze_and_a_database_restart() {
    const MESSAGES: u64 = 30_000;
    const ALLOWED: usize = 24_000;
    let (_servers, mut kafka) = (own_servers().await, Kafka::new());
    let topic = kafka.topic(6).await;
    let (project, mut nodes) = three_nodes(Project::of(&format!(
        "sources: {{ in: {{ kafka: {{ brokers: '${{KAFKA_BROKERS}}', topics: {topic}, group: {topic} }} }} }}
stages:
  - dedupe: {{ key: body.id, within: 1h }}
  - quota: {{ key: body.id % 3, limit: {}, per: 1h }}
  - delay: {{ for: 500ms }}
  - priority: {{ by: body.id % 7 }}
sinks: {{ out: {{ file: {{ path: out.jsonl }} }} }}",
        ALLOWED / 3
    )))
    .await;
    kafka.members(&topic, 3).await;
    let delivered = || {
        let text = project.read("out.jsonl");
        Vec::from_iter(
            text.lines()
                .filter_map(|line| serde_json::from_str::<Value>(line).ok()?["id"].as_u64()),
        )
    };
    let mut next = 0;
    let mut flow = async |kafka: &mut Kafka| {
        let before = delivered().len();
        kafka
            .send(
                &topic,
                numbered(next..next + MESSAGES / 6)
                    .map(|body| json!({ "id": body["id"], "key": body["id"].to_string() })),
            )
            .await;
        next += MESSAGES / 6;
        until("messages are flowing", async || delivered().len() > before).await;
    };
    for victim in &mut nodes[..2] {
        flow(&mut kafka).await;
        victim.kill().await;
        *victim = project.start().await;
    }
    flow(&mut kafka).await;
    nodes[2].signal("STOP").await;
    flow(&mut kafka).await;
    until("only the two live nodes are left", async || {
        nodes[0].status().await["store"]["nodes"] == 2
    })
    .await;
    nodes[2].signal("CONT").await;
    nodes[2].logged("the other nodes took this one for dead", 1).await;
    flow(&mut kafka).await;
    services(&["kill", "postgres"]).await;
    nodes[0].logged("cannot write to the store", 1).await;
    kafka.send(&topic, numbered(next..MESSAGES)).await;
    services(&["restart", "postgres"]).await;

    until("all is read", async || kafka.committed(&topic).await == MESSAGES).await;
    until("nothing is held", async || {
        total(&nodes, "p/delay", "/held").await + total(&nodes, "p/priority", "/held").await == 0
            && BTreeSet::from_iter(delivered()).len() >= ALLOWED
    })
    .await;
    assert_eq!(nodes[2].status().await["store"]["nodes"], 3);
    for node in &mut nodes {
        node.stop().await;
    }
    let (all, distinct) = (delivered().len(), BTreeSet::from_iter(delivered()));
    println!("repeated: {}", all - distinct.len());
    assert!((0..3).all(|key| distinct.iter().filter(|&id| id % 3 == key).count() == ALLOWED / 3));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn what_a_killed_or_frozen_node_had_claimed_is_released_by_the_others_within_15_seconds() {
    let (_servers, service) = (share_servers().await, Service::ok());
    let pipeline =
        format!("{HTTP_SOURCE}\nstages: [delay: {{ for: 100ms }}]\n{}", sink(&service, ""));
    let (_project, mut nodes) = three_nodes(Project::of(&pipeline)).await;
    let mut victims = Vec::new();
    for (id, signal) in [(0, "KILL"), (1, "STOP")] {
        service.stall();
        post_numbered(&nodes[0].url("p/in"), id..id + 1).await;
        let seen = service.has_received(2 * id as usize + 1).await.len();
        let victim = nodes.remove(which(&nodes, "p/out", "in_flight").await);
        victim.signal(signal).await;
        let died = Instant::now();
        victims.push(victim);
        service.unstall();
        let again = service.has_received(seen + 1).await.remove(seen);
        println!("released {:.1?} after {signal}", again.time - died);
        assert!(again.body["id"] == id && again.time - died < Duration::from_secs(15));
        nodes[0].shows("p/delay", "held", 0).await;
    }
    nodes[0].stop().await;
    victims[1].signal("CONT").await;
    victims[1].logged("the other nodes took this one for dead", 1).await;
    post_numbered(&victims[1].url("p/in"), 2..3).await;
    assert_eq!(sorted_ids(&service.has_accepted(5).await), [0, 0, 1, 1, 2]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_signal_on_one_node_wakes_a_wait_on_another_however_they_race() {
    let (_servers, shop) = (share_servers().await, Service::ok());
    let project = Project::shipped("order-timeout")
        .env("ORDERS_LISTEN", "127.0.0.1:0")
        .env("SHOP_URL", shop.url());
    let (_project, nodes) = three_nodes(project).await;
    let send = async |node: usize, source: &str| {
        for id in 0..200 {
            post(&nodes[node].url(source), json!({ "order_id": id, "payment_id": id })).await;
        }
    };
    tokio::join!(send(0, "orders/placed"), send(1, "payments/received"), send(2, "orders/placed"));
    shop.has_received(200).await;
    until("the repeats are discarded", async || {
        total(&nodes, "orders/dedupe", "/discarded/duplicate").await == 200
    })
    .await;
    nodes[0].shows("orders/payment", "held", 0).await;
    let shipped = BTreeSet::from_iter(shop.received().into_iter().map(|request| request.uri));
    assert_eq!(
        (shop.count(), shipped),
        (200, (0..200).map(|id| format!("/orders/{id}/ship")).collect())
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn schedule_and_watch_fire_once_and_pass_to_another_node() {
    let (_servers, service) = (share_servers().await, Service::ok());
    let project = Project::of(&format!(
        "sources: {{ tick: {{ schedule: {{ every: 200ms }} }}, files: {{ watch: {{ url: inbox, every: 50ms, stable_for: 0s }} }} }}\n{}",
        sink(&service, "")
    ));
    project.write("inbox/0", "");
    let (project, mut nodes) = three_nodes(project).await;
    let seen = |field: &str| {
        Vec::from_iter(
            service.accepted().iter().filter_map(|body| body[field].as_str().map(str::to_owned)),
        )
    };
    for (round, (source, signal)) in
        (1..).zip([("p/tick", "TERM"), ("p/files", "STOP"), ("p/files", "CONT")])
    {
        let ticks = seen("time").len();
        until("both have fired", async || {
            seen("time").len() > ticks + 5 && seen("name").len() == round
        })
        .await;
        let on_duty =
            if signal == "CONT" { nodes.len() - 1 } else { which(&nodes, source, "passed").await };
        // Between a tick's delivery and its bookmark, a freeze would rightly repeat it.
        if signal == "STOP" {
            nodes[on_duty].ask("pause p/tick").await;
            for node in &nodes {
                node.shows("p/tick", "state", "paused").await;
            }
        }
        let mut node = nodes.remove(on_duty);
        node.signal(signal).await;
        if signal == "STOP" {
            nodes[0].ask("resume p/tick").await;
        }
        match signal {
            "TERM" => assert_eq!(node.exit_code().await, Some(0)),
            _ => nodes.push(node),
        }
        project.write(&format!("inbox/{round}"), "");
    }
    let ticks = seen("time").len();
    until("both have fired", async || seen("time").len() > ticks + 10 && seen("name").len() >= 4)
        .await;
    let times = seen("time");
    assert_eq!(BTreeSet::from_iter(&times).len(), times.len());
    assert_eq!(seen("name"), ["0", "1", "2", "3"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_job_adds_up_on_every_node_and_outlives_the_node_that_took_it() {
    let (_servers, service) = (
        share_servers().await,
        Service::answering(|request| if request.body["id"] == "7" { 422 } else { 200 }),
    );
    let (project, mut nodes) = three_nodes(Project::of(&format!(
        "sources: {{ in: {{ http: {{ listen: '127.0.0.1:0', jobs: true, token: {} }}, format: csv }} }}
stages: [filter: '!body.id.ends_with(\"0\")']\n{}",
        jobs::TOKEN,
        sink(&service, "")
    )))
    .await;
    let rows: String = (0..3000).map(|id| format!("{id},x\n")).collect();
    service.stall();
    service.allow(1000);
    let job = jobs::upload(&nodes[0].url("p/in"), format!("id,name\n{rows}").as_bytes(), &[]).await;
    for node in &nodes {
        until("the node shows progress", async || {
            jobs::progress(&node.url("p/in"), &job).await["delivered"] == 999
        })
        .await;
    }
    nodes.remove(which(&nodes, "p/out", "in_flight").await).kill().await;
    service.unstall();
    for node in &nodes {
        let done = jobs::done(&node.url("p/in"), &job).await;
        assert_eq!(
            [&done["total"], &done["delivered"], &done["discarded"], &done["dead"]],
            [3000, 2699, 300, 1]
        );
    }
    println!("requests: {}", service.count());
    assert_eq!(jobs::failures(&nodes[1].url("p/in"), &job).await.len(), 301);
    assert_eq!(json_lines(&project.exec("dead list --json").await.stdout)[0]["body"]["id"], "7");
}

#[tokio::test]
#[ignore = "needs Kafka and PostgreSQL"]
async fn nodes_share_one_rate_and_keep_each_key_in_order_through_holds_and_retries() {
    let _servers = share_servers().await;
    let mut failed = BTreeSet::new();
    let service = Service::answering(move |request| {
        let id = request.body["id"].as_u64().unwrap();
        if id % 11 == 0 && failed.insert(id) { 500 } else { 200 }
    });
    let (mut kafka, options) = (Kafka::new(), "retry: { backoff: 100ms }");
    let topic = kafka.topic(4).await;
    let (_project, nodes) = three_nodes(Project::of(&format!(
        "sources: {{ in: {{ kafka: {{ brokers: '${{KAFKA_BROKERS}}', topics: {topic}, group: {topic} }} }} }}
stages: [delay: {{ for: 100ms }}, throttle: {{ rate: 50/s }}]\n{}",
        sink(&service, options)
    )))
    .await;
    kafka.members(&topic, 3).await;
    let began = Instant::now();
    kafka.send(&topic, (0..150).map(|id| json!({ "id": id, "key": (id % 4).to_string() }))).await;
    let accepted = service.has_accepted(150).await;
    assert!(began.elapsed() >= Duration::from_millis(149 * 20));
    assert_eq!(sorted_ids(&accepted), Vec::from_iter(0..150));
    let of_key = |key| {
        accepted.iter().filter_map(|body| body["id"].as_u64()).filter(move |id| id % 4 == key)
    };
    assert!((0..4).all(|key| of_key(key).is_sorted()), "{accepted:?}");
    for node in &nodes {
        assert_ne!(node.part("p/out").await["passed"], 0, "each node does some of the work");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_store_over_tls_needs_its_authority() {
    let _servers = share_servers().await;
    let url = format!("{}&sslmode=require", new_store().await);
    let trusting = format!("{url}&sslrootcert={}/ca.pem", services(&["get", "tls"]).await);
    let listed = async |url: &str| Project::new().exec(&format!("held list --store {url}")).await;
    assert_eq!(listed(&trusting).await.code, Some(0));
    let refused = listed(&url).await;
    assert!(refused.stderr.contains("certificate"), "{}", refused.stderr);
}
