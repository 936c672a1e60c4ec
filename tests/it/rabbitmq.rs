//! The `rabbitmq` source and sink against RabbitMQ, with pika at the other end.

use std::time::{Duration, Instant};

use lapin::types::{AMQPValue, DecimalValue, FieldTable};
use serde_json::json;

use crate::support::brokers::{
    Rabbit, bodies, mutual_tls, numbered, own_servers, services, share_servers, variable,
};
use crate::support::{Project, Service, eventually, numbered_lines, sorted_ids, unique, until};

const FROM_FILE: &str = "sources: { in: { file: { path: in.jsonl } } }\n";

fn source(queue: &str, more: &str) -> String {
    format!("sources: {{ in: {{ rabbitmq: {{ url: '${{AMQP_URL}}', queue: {queue}{more} }} }} }}\n")
}

fn sink(options: &str, beside: &str) -> String {
    format!("sinks: {{ out: {{ rabbitmq: {{ url: '${{AMQP_URL}}', {options} }}{beside} }} }}\n")
}

fn to_http(service: &Service) -> String {
    format!(
        "sinks: {{ out: {{ http: {{ url: '{}' }}, breaker: {{ cooldown: 1s }} }} }}\n",
        service.url()
    )
}

fn with_input(pipeline: &str, input: &str) -> Project {
    let project = Project::of(pipeline);
    project.write("in.jsonl", input);
    project
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_sink_declares_and_publishes_with_priority_expiration_and_headers() {
    let (_servers, mut rabbit, name) = (share_servers().await, Rabbit::new(), unique("declared"));
    let declare = format!(
        "declare: {{ exchange: {{ type: topic }}, queue: {{ name: {name}, max_priority: 100 }}, binding: 'a.*' }}"
    );
    let options = format!(
        "exchange: {name}, routing_key: 'a.{{{{ body.id }}}}', priority: '{{{{ body.id * 10 }}}}', expiration: 1h, headers: {{ n: '{{{{ body.id }}}}' }}, {declare}"
    );
    with_input(&format!("{FROM_FILE}{}", sink(&options, "")), &numbered_lines(0..3)).run(0).await;
    let messages = rabbit.drain(&name, 3).await;
    assert_eq!(bodies(&messages, "body"), [2, 1, 0].map(|id| json!({ "id": id })));
    let first = &messages[0];
    assert_eq!(
        json!([first["priority"], first["expiration"], first["delivery_mode"], first["headers"]]),
        json!([20, "3600000", 2, { "n": "2" }])
    );
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn exactly_the_unroutable_and_the_oversized_become_dead_letters() {
    let (_servers, mut rabbit) = (share_servers().await, Rabbit::new());
    let queue = rabbit.queue(json!({})).await;
    let line = |id: u64| json!({ "id": id, "to": if id.is_multiple_of(2) { &queue } else { "nowhere" }, "pad": "x".repeat(if id == 1000 { 5 << 20 } else { 0 }) });
    let input: String = (0..2000).map(|id| format!("{}\n", line(id))).collect();
    let project = with_input(
        &format!("{FROM_FILE}{}", sink("routing_key: '{{ body.to }}'", ", retry: { attempts: 1 }")),
        &input,
    );
    project.run(3).await;
    let (dead, queued): (Vec<_>, Vec<_>) = (0..2000).partition(|id| id % 2 == 1 || *id == 1000);
    assert_eq!(sorted_ids(&bodies(&rabbit.drain(&queue, 999).await, "body")), queued);
    assert_eq!(sorted_ids(project.dead_letters().await.iter().map(|letter| &letter["body"])), dead);
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_message_that_closes_the_channel_takes_no_other_with_it() {
    let (_servers, mut rabbit) = (share_servers().await, Rabbit::new());
    let queue = rabbit.queue(json!({})).await;
    let exchange = r#"exchange: '{{ if body.id == 30 { "missing" } else { "" } }}'"#;
    let output = sink(&format!("{exchange}, routing_key: {queue}"), ", retry: { attempts: 1 }");
    let project = with_input(&format!("{FROM_FILE}{output}"), &numbered_lines(0..40));
    project.run(3).await;
    assert_eq!(sorted_ids(project.dead_letters().await.iter().map(|letter| &letter["body"])), [30]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn max_depth_keeps_the_queue_short() {
    let (_servers, mut rabbit) = (share_servers().await, Rabbit::new());
    let queue = rabbit.queue(json!({})).await;
    let options = format!("routing_key: {queue}, max_depth: {{ queue: {queue}, messages: 50 }}");
    let project =
        with_input(&format!("{FROM_FILE}{}", sink(&options, "")), &numbered_lines(0..1000));
    let process = project.start().await;
    process.shows("p/out", "state", "blocked").await;
    assert_eq!(rabbit.depth(&queue).await["messages"], 50);
    rabbit.drain(&queue, 50).await;
    until("it has sent more", async || process.part("p/out").await["passed"].as_u64() >= Some(100))
        .await;
    assert!(rabbit.depth(&queue).await["messages"].as_u64() <= Some(50));
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn headers_and_properties_keep_their_types_from_queue_to_queue() {
    let (_servers, mut rabbit) = (share_servers().await, Rabbit::new());
    let (from, to) = (rabbit.queue(json!({})).await, rabbit.queue(json!({})).await);
    let project = Project::of(&format!(
        "{}stages: [script: headers.added = headers.i8, delay: {{ for: 1ms }}]\n{}",
        source(&from, ""),
        sink(&format!("routing_key: {to}"), "")
    ));
    let _process = project.start().await;

    let properties = json!({ "correlation_id": "c", "reply_to": "r", "type": "t", "timestamp": 5, "priority": 3, "message_id": "m", "headers": { "i8": 1, "list": [1, "a"], "type": "header" } });
    rabbit.send_with(&from, numbered(0..1), properties.clone()).await;
    let mut arrived = rabbit.drain(&to, 1).await.remove(0);
    assert_eq!(arrived["headers"].as_object_mut().unwrap().remove("added").unwrap(), "1");
    properties
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(name, value)| assert_eq!(&arrived[name], value, "{name}"));

    // pika cannot choose an integer's width, so that part is checked with lapin.
    let inner: FieldTable =
        std::collections::BTreeMap::from([("void".into(), AMQPValue::Void)]).into();
    let values = [
        ("i8", AMQPValue::ShortShortInt(-1)),
        ("u8", AMQPValue::ShortShortUInt(200)),
        ("i16", AMQPValue::ShortInt(-2)),
        ("i32", AMQPValue::LongInt(3)),
        ("i64", AMQPValue::LongLongInt(1 << 40)),
        ("f32", AMQPValue::Float(0.5)),
        ("decimal", AMQPValue::DecimalValue(DecimalValue { scale: 2, value: 150 })),
        ("bytes", AMQPValue::ByteArray(vec![0xFF].into())),
        ("table", AMQPValue::FieldTable(inner)),
    ];
    let table: FieldTable = values
        .into_iter()
        .map(|(name, value)| (name.into(), value))
        .collect::<std::collections::BTreeMap<_, _>>()
        .into();
    let connection =
        lapin::Connection::connect(&variable("AMQP_URL"), Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    let sent = lapin::BasicProperties::default().with_headers(table.clone());
    channel
        .basic_publish("".into(), from.as_str().into(), Default::default(), b"{}", sent)
        .await
        .unwrap();
    let got = eventually("it arrives", async || {
        channel.basic_get(to.as_str().into(), Default::default()).await.unwrap()
    })
    .await;
    let mut headers = got.delivery.properties.headers().clone().unwrap().inner().clone();
    assert_eq!(headers.remove("added"), Some(AMQPValue::LongString("-1".into())));
    assert_eq!(&headers, table.inner());
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_key_passes_through_a_queue_and_each_child_has_an_id_of_its_own() {
    let (_servers, mut rabbit) = (share_servers().await, Rabbit::new());
    let (from, to) = (rabbit.queue(json!({})).await, rabbit.queue(json!({})).await);
    let project = Project::of(&format!(
        "{}stages:\n  - split: '[meta.priority, meta.routing_key]'\n  - script: key += \"!\"\n{}",
        source(&from, ""),
        sink(&format!("routing_key: {to}"), "")
    ));
    let _process = project.start().await;
    let properties = json!({ "priority": 3, "message_id": "m", "headers": { "message-key": "k" } });
    rabbit.send_with(&from, numbered(0..1), properties).await;
    let children = rabbit.drain(&to, 2).await;
    for (child, body) in children.iter().zip([json!(3), json!(from)]) {
        assert_eq!(child["body"], body.to_string());
        assert_eq!(child["headers"], json!({ "message-key": "k!" }));
    }
    assert_ne!(children[0]["message_id"], children[1]["message_id"]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_stream_is_refused() {
    let (_servers, mut rabbit) = (share_servers().await, Rabbit::new());
    let stream = rabbit.queue(json!({ "x-queue-type": "stream" })).await;
    let project =
        Project::of(&format!("{}sinks: {{ out: {{ discard: {{}} }} }}", source(&stream, "")));
    let mut process = project.start().await;
    until("it has given up", async || {
        rabbit.send(&stream, numbered(0..1)).await;
        !process.logs("source failed").is_empty()
    })
    .await;
    assert_eq!(process.exit_code().await, Some(1));
}

/// The plugin is not in the packaged broker, so this shows our side only: a delayed message is sent
/// once, with a numeric `x-delay`, and not as mandatory, which the plugin would answer with a return.
#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn only_a_message_that_an_exchange_may_delay_is_not_mandatory() {
    let (_servers, mut rabbit) = (share_servers().await, Rabbit::new());
    let queue = rabbit.queue(json!({})).await;
    let lines = [
        ("", queue.as_str(), "30s"),
        ("amq.direct", "unbound", "30s"),
        ("", "unbound", "30s"),
        ("", queue.as_str(), "60d"),
    ];
    let input =
        String::from_iter(lines.map(|(via, to, delay)| {
            format!("{}\n", json!({ "via": via, "to": to, "delay": delay }))
        }));
    let options = "exchange: '{{ body.via }}', routing_key: '{{ body.to }}', headers: { x-delay: '{{ body.delay }}' }";
    let project =
        with_input(&format!("{FROM_FILE}{}", sink(options, ", retry: { attempts: 1 }")), &input);
    project.run(3).await;
    let errors = Vec::from_iter(
        project.dead_letters().await.iter().map(|letter| letter["error"].to_string()),
    );
    assert!(
        errors.len() == 2
            && ["unroutable: exchange ``", "49 days"]
                .iter()
                .all(|cause| errors.concat().contains(cause)),
        "{errors:?}"
    );
    let [message] = &rabbit.drain(&queue, 1).await[..] else { panic!("one message") };
    assert_eq!(message["headers"]["x-delay"], 30_000);
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_declare_that_differs_is_one_error_and_leaves_the_queue_alone() {
    let (_servers, mut rabbit) = (share_servers().await, Rabbit::new());
    let queue = rabbit.queue(json!({ "x-max-priority": 5 })).await;
    rabbit.send(&queue, numbered(0..3)).await;
    let project = Project::of(&format!(
        "{}sinks: {{ out: {{ discard: {{}} }} }}",
        source(&queue, ", declare: { queue: { max_priority: 100 } }")
    ));
    let mut process = project.start().await;
    let error = process.shows("p/in", "state", "down").await["error"].to_string();
    assert!(error.contains(&queue) && error.contains("x-max-priority"), "{error}");
    assert_eq!(rabbit.depth(&queue).await["messages"], 3);
    process.stop().await;
    assert_eq!(process.logs("source is unavailable").len(), 1);
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_pause_hands_back_what_was_fetched_and_a_stop_repeats_nothing() {
    let (_servers, mut rabbit, service) = (share_servers().await, Rabbit::new(), Service::ok());
    let queue = rabbit.queue(json!({})).await;
    rabbit.send(&queue, numbered(0..1000)).await;
    service.stall();
    let project = Project::of(&format!("{}{}", source(&queue, ""), to_http(&service)));
    let mut process = project.start().await;
    let read = process.shows("p/in", "state", "pushed_back").await["passed"].as_u64().unwrap();
    process.ask("pause p/in").await;
    until("the rest is back", async || {
        rabbit.depth(&queue).await == json!({ "messages": 1000 - read, "consumers": 0 })
    })
    .await;
    service.unstall();
    process.ask("resume p/in").await;
    service.has_received(300).await;
    process.stop().await;
    let _process = project.start().await;
    assert_eq!(sorted_ids(&service.has_accepted(1000).await), Vec::from_iter(0..1000));
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn an_outage_past_the_consumer_timeout_costs_a_quorum_queue_one_requeue() {
    let (_servers, mut rabbit, mut service) = (share_servers().await, Rabbit::new(), Service::ok());
    // With a limit of 2 in place of the default 20, a loop of requeues would soon drop messages.
    let queue = rabbit
        .queue(
            json!({ "x-queue-type": "quorum", "x-consumer-timeout": 1500, "x-delivery-limit": 2 }),
        )
        .await;
    rabbit.send(&queue, numbered(0..300)).await;
    service.go_down().await;
    let pipeline = format!("{}{}", source(&queue, ""), to_http(&service).replace("1s", "15s"));
    let project = Project::of(&pipeline);
    let process = project.start().await;
    process.shows("p/out", "state", "down").await;
    let all_back = json!({ "messages": 300, "consumers": 0 });
    until("the broker has taken them back", async || rabbit.depth(&queue).await == all_back).await;
    let timed_out = Instant::now();
    until("several more timeouts could have passed", async || {
        timed_out.elapsed() > Duration::from_secs(7)
    })
    .await;
    service.come_up();
    until("all have arrived", async || {
        sorted_ids(&service.accepted()).chunk_by(PartialEq::eq).count() == 300
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn tls_and_passwords_work_and_a_wrong_one_is_an_outage() {
    let (_servers, mut rabbit) = (share_servers().await, Rabbit::new());
    let port = services(&["get", "rabbitmq_tls_port"]).await;
    let tls = format!(", tls: {}", mutual_tls().await);
    for (password, tls, complaint) in [
        ("test-password", &*tls, ""),
        ("hunter2", &tls, "ACCESS_REFUSED"),
        ("test-password", "", "UnknownIssuer"),
    ] {
        let (from, to) = (rabbit.queue(json!({})).await, rabbit.queue(json!({})).await);
        rabbit.send(&from, numbered(0..1)).await;
        let project = Project::of(&format!(
            "{}{}",
            source(&from, tls),
            sink(&format!("routing_key: {to}{tls}"), "")
        ));
        let project =
            project.env("AMQP_URL", format!("amqps://tester:{password}@127.0.0.1:{port}"));
        let process = project.start().await;
        if complaint.is_empty() {
            assert_eq!(sorted_ids(&bodies(&rabbit.drain(&to, 1).await, "body")), [0]);
        } else {
            let error = process.shows("p/in", "state", "down").await["error"].to_string();
            assert!(
                error.contains(complaint) && !format!("{:?}", process.logs("")).contains(password),
                "{error}"
            );
        }
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_memory_alarm_blocks_publishing_and_not_consuming() {
    let (_servers, mut rabbit, service) = (own_servers().await, Rabbit::new(), Service::ok());
    let (from, to) = (rabbit.queue(json!({})).await, rabbit.queue(json!({})).await);
    rabbit.send(&from, numbered(0..1000)).await;
    let project = with_input(
        &format!("{FROM_FILE}{}", sink(&format!("routing_key: {to}"), "")),
        &numbered_lines(0..100),
    );
    project.write("pipelines/consumer.yaml", format!("{}{}", source(&from, ""), to_http(&service)));
    services(&["tool", "rabbitmq", "set_vm_memory_high_watermark", "0.0000001"]).await;
    let process = project.start().await;
    let blocked = async {
        process.shows("p/out", "state", "blocked").await;
        service.has_accepted(1000).await;
    };
    // The alarm must be lifted whatever happens, or every later test would hang.
    let outcome = tokio::time::timeout(Duration::from_secs(60), blocked).await;
    services(&["tool", "rabbitmq", "set_vm_memory_high_watermark", "0.6"]).await;
    outcome.unwrap();
    assert_eq!(sorted_ids(&bodies(&rabbit.drain(&to, 100).await, "body")), Vec::from_iter(0..100));
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn flow_resumes_after_the_broker_restarts_under_load() {
    let (_servers, mut rabbit, service) = (own_servers().await, Rabbit::new(), Service::ok());
    let queue = rabbit.queue(json!({})).await;
    let options = format!("routing_key: {queue}, max_depth: {{ queue: {queue}, messages: 500 }}");
    let project = with_input(
        &format!("{FROM_FILE}{}", sink(&options, ", breaker: { cooldown: 1s }")),
        &numbered_lines(0..5000),
    );
    project
        .write("pipelines/consumer.yaml", format!("{}{}", source(&queue, ""), to_http(&service)));
    service.stall();
    service.allow(1000);
    let process = project.start().await;
    service.has_received(1001).await;
    services(&["restart", "rabbitmq"]).await;
    // These answers are for delivery tags of the old connection.
    service.unstall();
    until("all have arrived", async || {
        sorted_ids(&service.accepted()).chunk_by(PartialEq::eq).count() == 5000
    })
    .await;
    assert!(
        !format!("{:?}", process.logs("")).contains("unknown delivery tag")
            && process.logs("dead letter").is_empty()
    );
}
