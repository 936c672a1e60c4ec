//! The pipelines in `pipelines/`, as they are.

use std::collections::HashSet;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use aws_lc_rs::hmac;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::support::brokers::{Kafka, Rabbit, bodies, share_servers};
use crate::support::{Humpyard, Project, Service, client, sorted_ids, unique, until};

#[tokio::test]
async fn quickstart_shows_a_dead_letter_priority_and_delays_and_then_an_edit() {
    let project = Project::shipped("quickstart");
    let mut command =
        project.command("run pipelines/quickstart --admin 127.0.0.1:0 --log-format json");
    command.stdout(Stdio::piped());
    let mut process = Humpyard::ready(command).await;
    let mut lines = BufReader::new(process.child.stdout.take().unwrap()).lines();
    let mut next =
        async || serde_json::from_str::<Value>(&lines.next_line().await.unwrap().unwrap()).unwrap();
    let (mut tasks, mut reasons) = (Vec::new(), Vec::new());
    while tasks.last().is_none_or(|task| task != "second reminder") {
        let line = next().await;
        tasks.extend(line["task"].as_str().map(str::to_owned));
        reasons.extend(line["reason"].as_str().map(str::to_owned));
    }
    assert_eq!(
        tasks,
        [
            "page the on-call engineer",
            "resize the images",
            "send the newsletter",
            "first reminder",
            "second reminder"
        ]
    );
    assert_eq!(reasons, ["no task given"]);
    process
        .reload(|| project.edit("pipelines/quickstart/quickstart.yaml", "?? 0;", "?? 42;"))
        .await;
    project.append("pipelines/quickstart/tasks.jsonl", "{\"task\":\"new\"}\n");
    while next().await != json!({ "task": "new", "priority": 42 }) {}
}

#[tokio::test]
#[ignore = "needs Kafka and RabbitMQ"]
async fn task_dispatch_delivers_each_task_once_through_an_outage_and_an_edit() {
    const TASKS: u64 = 20_000;
    let (_servers, mut kafka, mut rabbit) = (share_servers().await, Kafka::new(), Rabbit::new());
    let (tasks, errors, queue) = (kafka.topic(3).await, kafka.topic(1).await, unique("tasks"));
    let fixed = Arc::new(AtomicBool::new(false));
    let is_fixed = Arc::clone(&fixed);
    let mut service =
        Service::answering(move |request| match request.body["id"].as_u64().unwrap() % 4000 {
            7 if !is_fixed.load(Relaxed) => 422,
            8 if !is_fixed.load(Relaxed) => 500,
            _ => 200,
        });
    let project = Project::shipped("task-dispatch")
        .env("TASKS_TOPIC", &tasks)
        .env("TASKS_GROUP", &tasks)
        .env("ERRORS_TOPIC", &errors)
        .env("TASKS_EXCHANGE", &queue)
        .env("TASKS_QUEUE", &queue)
        .env("JOB_SERVICE_URL", service.url());
    let task = |id: u64| {
        if id.is_multiple_of(10) {
            json!({ "id": id, "priority": 1 + id % 99 })
        } else {
            json!({ "id": id })
        }
    };
    kafka.send(&tasks, (0..TASKS).map(task)).await;
    kafka.produce(&tasks, json!({ "records": [{ "value": "{not json" }] })).await;

    service.stall();
    service.allow(8000);
    let mut process = project.start().await;
    let members = kafka.members(&tasks, 1).await;
    service.has_received(8001).await;
    process.shows("intake/tasks", "passed", TASKS + 1).await;
    service.go_down().await;
    process.shows("dispatch/jobs", "state", "down").await;
    process.shows("intake/queue", "state", "blocked").await;
    assert!(
        rabbit.depth(&queue).await["messages"].as_u64() <= Some(1000),
        "the queue does not pile up"
    );
    process
        .reload(|| {
            project.edit(
                "pipelines/task-dispatch/dispatch.yaml",
                "?? 0",
                "?? 0; body.edited = true",
            );
        })
        .await;
    service.come_up();

    let accepted = service.has_accepted(TASKS as usize - 10).await;
    let (malformed, failed): (Vec<_>, Vec<_>) = kafka
        .read(&errors, 11)
        .await
        .into_iter()
        .partition(|record| record["value"] == "{not json");
    assert!(
        malformed[0]["headers"]
            .as_array()
            .unwrap()
            .contains(&json!(["humpyard-reason", "malformed"]))
    );
    assert_eq!(
        sorted_ids(&[&accepted[..], &bodies(&failed, "value")].concat()),
        Vec::from_iter(0..TASKS),
        "each task once"
    );
    assert!(accepted[0]["edited"].is_null() && accepted[15_000]["edited"] == true);
    assert!(
        accepted[12_000..].iter().all(|task| task["priority"] == 0),
        "the urgent tenth went first"
    );
    assert_eq!(
        (kafka.group(&tasks).await["members"].take(), process.logs("rebalance").len()),
        (members, 1)
    );

    fixed.store(true, Relaxed);
    process.ask("resume replay-errors").await;
    service.has_accepted(TASKS as usize).await;
    process.stop().await;
    assert_eq!(sorted_ids(&service.accepted()), Vec::from_iter(0..TASKS));
}

fn signature(secret: &str, body: &[u8]) -> String {
    format!(
        "sha256={}",
        hex::encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), body))
    )
}

#[tokio::test]
async fn webhooks_reach_each_tenant_in_order_while_another_is_down() {
    let (acme, mut globex) = (Service::ok(), Service::ok());
    globex.go_down().await;
    let project = Project::shipped("webhooks")
        .env("WEBHOOKS_LISTEN", "127.0.0.1:0")
        .env("WEBHOOKS_SECRET", "in");
    project.write(
        "pipelines/webhooks/tenants.csv",
        format!("tenant,url,secret\nacme,{},a\nglobex,{},g\n", acme.url(), globex.url()),
    );
    let (mut process, http) = (project.start().await, client());
    let send = async |event: Value, secret: &str| {
        let request = http
            .post(process.url("webhooks/events"))
            .header("x-signature", signature(secret, event.to_string().as_bytes()));
        request.body(event.to_string()).send().await.unwrap().status()
    };
    assert_eq!(send(json!({ "tenant": "acme" }), "forged").await, 401);
    assert_eq!(send(json!({ "tenant": "nobody" }), "in").await, 200);
    for id in 0..400 {
        assert_eq!(
            send(json!({ "id": id, "tenant": if id % 2 == 0 { "acme" } else { "globex" } }), "in")
                .await,
            200
        );
    }
    let requests = acme.has_received(200).await;
    assert!(
        requests.iter().map(|request| request.body["id"].as_u64().unwrap()).eq((0..400).step_by(2))
    );
    assert!(
        requests
            .iter()
            .all(|request| request.headers["x-signature"] == signature("a", &request.raw))
    );
    assert_eq!(
        requests.iter().map(|request| &request.headers["x-event-id"]).collect::<HashSet<_>>().len(),
        200
    );
    until("status names the tenant", async || {
        process.ask("status").await.contains("for globex, is down")
    })
    .await;
    assert_eq!(process.dead_letters(1).await[0]["reason"], "unknown tenant");

    process.stop().await;
    globex.come_up();
    let _process = project.start().await;
    assert!(
        globex
            .has_accepted(200)
            .await
            .iter()
            .map(|event| event["id"].as_u64().unwrap())
            .eq((1..400).step_by(2))
    );
}
