//! Against Google's emulator, with Google's Python client at the other end.

use serde_json::{Value, json};

use crate::support::brokers::{bodies, numbered, share_servers};
use crate::support::{Project, PubSub, Service, numbered_lines, sorted_ids, unique, until};

fn worker(subscription: &str, max_messages: usize, service: &Service) -> Project {
    Project::of(&format!(
        "sources: {{ in: {{ pubsub: {{ project: test, subscription: {subscription}, max_messages: {max_messages} }} }} }}
sinks: {{ out: {{ http: {{ url: '{}', timeout: 5m }}, concurrency: 50 }} }}",
        service.url()
    ))
}

#[tokio::test]
#[ignore = "needs Pub/Sub"]
async fn attributes_and_ordering_keys_pass_from_topic_to_topic_in_order() {
    let (_servers, mut pubsub) = (share_servers().await, PubSub::new());
    let (from, to) = (pubsub.topic(true).await, pubsub.topic(true).await);
    let message = |id: u64| json!({ "data": format!("é {id}"), "ordering_key": format!("k{}", id % 3), "attributes": { "n": id.to_string(), "blank": "" } });
    let mut sent: Vec<_> = (0..150).map(message).collect();
    pubsub.publish(&from, sent.clone().into()).await;
    let project = Project::of(&format!(
        "sources: {{ in: {{ pubsub: {{ project: test, subscription: {from} }} }} }}
sinks: {{ out: {{ pubsub: {{ project: other, topic: projects/test/topics/{to} }} }} }}"
    ));
    let mut process = project.start().await;
    let mut received = pubsub.take(&to, 150).await;
    process.stop().await;
    for messages in [&mut sent, &mut received] {
        messages.sort_by_key(|message| message["ordering_key"].to_string());
    }
    assert_eq!(received, sent);
    assert_eq!(pubsub.pull(&from, true).await, [] as [Value; 0]);
}

#[tokio::test]
#[ignore = "needs Pub/Sub"]
async fn a_worker_holds_no_more_than_max_messages_and_keeps_them_past_the_deadline() {
    let (_servers, mut pubsub) = (share_servers().await, PubSub::new());
    let (topic, control, service) =
        (pubsub.topic(false).await, pubsub.topic(false).await, Service::ok());
    pubsub.send(&topic, numbered(0..40)).await;
    service.stall();
    let project = worker(&topic, 5, &service);
    let mut process = project.start().await;
    service.has_received(5).await;
    let mut elsewhere = bodies(&pubsub.take(&topic, 35).await, "data");

    // A message that nobody extends shows each passing of the deadline.
    pubsub.send(&control, numbered(0..1)).await;
    for _ in 0..3 {
        until("the deadline has passed", async || {
            elsewhere.extend(bodies(&pubsub.pull(&topic, true).await, "data"));
            !pubsub.pull(&control, false).await.is_empty()
        })
        .await;
    }
    service.unstall();
    process.shows("p/out", "passed", 5).await;
    process.stop().await;
    assert_eq!(sorted_ids(elsewhere.iter().chain(&service.accepted())), Vec::from_iter(0..40));
}

#[tokio::test]
#[ignore = "needs Pub/Sub"]
async fn what_a_killed_worker_held_goes_to_the_next() {
    let (_servers, mut pubsub) = (share_servers().await, PubSub::new());
    let (topic, stalled, healthy) = (pubsub.topic(false).await, Service::ok(), Service::ok());
    pubsub.send(&topic, numbered(0..20)).await;
    stalled.stall();
    let (first, second) = (worker(&topic, 8, &stalled), worker(&topic, 8, &healthy));
    let mut killed = first.start().await;
    stalled.has_received(8).await;
    killed.kill().await;
    let _next = second.start().await;
    assert_eq!(sorted_ids(&healthy.has_accepted(20).await), Vec::from_iter(0..20));
}

#[tokio::test]
#[ignore = "needs Pub/Sub"]
async fn a_sink_declares_and_an_oversized_or_empty_message_dies_alone() {
    let (_servers, mut pubsub, name) = (share_servers().await, PubSub::new(), unique("topic"));
    let project = Project::of(&format!(
        "sources: {{ in: {{ file: {{ path: in.jsonl }} }} }}
stages: [script: 'if body.id == 1000 {{ body = blob() }}']
sinks: {{ out: {{ pubsub: {{ project: test, topic: {name}, declare: {{ subscriptions: [{name}] }} }} }} }}"
    ));
    let oversized = json!({ "id": 999, "pad": "x".repeat(10_000_000) });
    project.write(
        "in.jsonl",
        format!(
            "{}{oversized}\n{{\"id\":1000}}\n{}",
            numbered_lines(0..50),
            numbered_lines(50..99)
        ),
    );
    project.run(3).await;
    assert_eq!(sorted_ids(&bodies(&pubsub.take(&name, 99).await, "data")), Vec::from_iter(0..99));
    let reasons = Vec::from_iter(
        project.dead_letters().await.into_iter().map(|letter| letter["reason"].clone()),
    );
    assert_eq!(reasons, ["rejected", "rejected"]);
}

#[tokio::test]
#[ignore = "needs Pub/Sub"]
async fn a_missing_subscription_and_a_dead_endpoint_show_in_status() {
    let (_servers, mut nobody) = (share_servers().await, Service::ok());
    let missing = worker("missing", 1, &nobody);
    let error = missing.start().await.shows("p/in", "state", "down").await["error"].to_string();
    assert!(
        error.contains("projects/test/subscriptions/missing") && error.contains("404"),
        "{error}"
    );
    nobody.go_down().await;
    let dead = worker("any", 1, &nobody).env("PUBSUB_EMULATOR_HOST", nobody.url());
    let error = dead.start().await.shows("p/in", "state", "down").await["error"].to_string();
    assert!(error.contains("refused"), "{error}");
}

/// The file names this test's own server for tokens, so nothing else is looked for or asked.
#[tokio::test]
async fn without_the_emulator_it_uses_the_application_default_credentials() {
    let google = Service::answering(|request| match request.uri.as_str() {
        "/token" => json!({ "access_token": "t0ken", "token_type": "Bearer", "expires_in": 3600 }),
        _ => json!({ "messageIds": ["1"] }),
    });
    let project = Project::of(&format!(
        "sources: {{ in: {{ file: {{ path: in.jsonl }} }} }}
sinks: {{ out: {{ pubsub: {{ project: test, topic: orders, endpoint: '{}' }} }} }}",
        google.url()
    ))
    .env("PUBSUB_EMULATOR_HOST", "")
    .env("GOOGLE_APPLICATION_CREDENTIALS", "made-up.json");
    let user = json!({
        "type": "authorized_user", "client_id": "id", "client_secret": "secret", "refresh_token": "refresh",
        "token_uri": format!("{}/token", google.url()),
    });
    project.write("made-up.json", user.to_string());
    project.write("in.jsonl", numbered_lines(0..1));
    project.run(0).await;
    let publish = google.received().pop().unwrap();
    assert_eq!(publish.uri, "/v1/projects/test/topics/orders:publish");
    assert_eq!(publish.headers["authorization"], "Bearer t0ken");
}
