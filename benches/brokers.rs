//! Paths through Kafka, RabbitMQ and HTTP. The brokers share the cores, so the figure that counts is the
//! CPU time of the contender's own process. It is warmed up, and frozen while a broker is loaded for it.

use serde_json::json;

use crate::ends::End;
use crate::files::{EDIT, FILTER, MQ_BRIDGE_FILTER, mq_bridge_edit};
use crate::measure::{Cost, cost_while, promptly};
use crate::race::{Contender, digest, report};
use crate::support::Project;
use crate::support::brokers::variable;
use crate::{bare, data, is_wanted};

const PATHS: [(&str, usize); 4] = [
    ("kafka-kafka", 400_000),
    ("kafka-rabbitmq", 40_000),
    ("rabbitmq-http", 30_000),
    ("http-kafka", 40_000),
];
/// After one that is not counted.
const ROUNDS: usize = 3;

async fn ends(path: &str) -> (End, End) {
    match path {
        "kafka-kafka" => (End::topic().await, End::topic().await),
        "kafka-rabbitmq" => (End::topic().await, End::queue(true).await),
        "rabbitmq-http" => (End::queue(false).await, End::server().await),
        _ => (End::callers(), End::topic().await),
    }
}

/// Only humpyard sorts on the way to RabbitMQ, and mq-bridge sets no priority. Camel's RabbitMQ component
/// has not been tried.
fn contenders(path: &str, from: &str, to: &str, input: &str) -> Vec<Contender> {
    let (brokers, amqp) = (variable("KAFKA_BROKERS"), variable("AMQP_URL"));
    let consumer_options = [
        ["auto.offset.reset", "earliest"],
        ["fetch.queue.backoff.ms", "10"],
        ["session.timeout.ms", "45000"],
    ];
    let (source, mut input_end) = match path.split_once('-').unwrap().0 {
        "kafka" => (
            format!("kafka: {{ brokers: '{brokers}', topics: {from}, group: {from} }}"),
            json!({ "kafka": { "url": brokers, "topic": from, "group_id": from, "consumer_options": consumer_options } }),
        ),
        "rabbitmq" => (
            format!("rabbitmq: {{ url: '{amqp}', queue: {from} }}"),
            json!({ "amqp": { "url": amqp, "queue": from, "no_declare_queue": true, "prefetch_count": 1024 } }),
        ),
        _ => (format!("http: {{ listen: '{from}' }}"), json!({ "http": { "url": from } })),
    };
    let (sink, mut output_end) = match path.split_once('-').unwrap().1 {
        "kafka" => (
            format!("kafka: {{ brokers: '{brokers}', topic: {to} }}"),
            json!({ "kafka": { "url": brokers, "topic": to, "producer_options": [["acks", "all"], ["enable.idempotence", "true"]] } }),
        ),
        "rabbitmq" => (
            format!("rabbitmq: {{ url: '{amqp}', routing_key: {to} }}"),
            json!({ "amqp": { "url": amqp, "queue": to, "no_declare_queue": true } }),
        ),
        _ => (
            format!("http: {{ url: '{to}' }}"),
            json!({ "http": { "url": to, "batch_concurrency": 16 } }),
        ),
    };
    let stages = match path {
        "kafka-kafka" => {
            (input_end["middlewares"], output_end["middlewares"]) =
                (json!([{ "filter": MQ_BRIDGE_FILTER }]), json!([mq_bridge_edit(input)]));
            format!("\n  - {FILTER}\n  - {EDIT}")
        }
        "kafka-rabbitmq" => "\n  - priority: { by: body.amount / 100 }".into(),
        _ => String::new(),
    };
    let route = json!({ "input": input_end, "output": output_end });
    let camel = (!path.contains("rabbitmq")).then(|| Contender::camel(&[path, from, to]));
    let others = [
        Contender::humpyard(format!(
            "sources: {{ in: {{ {source} }} }}\nstages:{stages}\nsinks: {{ out: {{ {sink} }} }}"
        )),
        Contender::bare(&[path, from, to]),
        Contender::mq_bridge(route.clone(), (1024, 1)),
        Contender::mq_bridge(route, (1024, 4)),
    ];
    others.into_iter().chain(camel).collect()
}

pub async fn run() {
    for (path, count) in PATHS.into_iter().filter(|(path, _)| is_wanted(&format!("brokers/{path}")))
    {
        println!("brokers/{path}: {count} messages, median of {ROUNDS} runs");
        let input = data::orders(count as u64);
        let lines = Vec::from_iter(input.lines());
        let work = if path == "kafka-kafka" { "edit" } else { "pass" };
        let outputs = Vec::from_iter(lines.iter().filter_map(|line| bare::made_of(work, line)));
        let (listed, mut costs) = (contenders(path, "", "", &input), Vec::new());
        for (index, takes_part) in listed.iter().map(Contender::takes_part).enumerate() {
            if !takes_part {
                costs.push(Vec::new());
                continue;
            }
            let (from, to) = ends(path).await;
            let contender = contenders(path, from.name(), to.name(), &input).remove(index);
            costs.push(measure(&contender, (&from, &to), &lines, outputs.len()).await);
            let contents = to.contents().await;
            assert_eq!(contents.len(), outputs.len() * (1 + ROUNDS), "{}", contender.name);
            assert_eq!(
                digest(&contents[..]).1,
                digest(&outputs).1.wrapping_mul(1 + ROUNDS as u64),
                "{}",
                contender.name
            );
        }
        report(&listed, &costs);
    }
}

async fn measure(
    contender: &Contender,
    (from, to): (&End, &End),
    lines: &[&str],
    outputs: usize,
) -> Vec<Cost> {
    let (project, mut costs) = (Project::new(), Vec::new());
    let mut child = contender.command(&project).await.spawn().unwrap();
    let pid = child.id().unwrap();
    let signal = async |name: &str| {
        assert!(
            tokio::process::Command::new("kill")
                .args([name, &pid.to_string()])
                .status()
                .await
                .unwrap()
                .success()
        );
    };
    for round in 0..=ROUNDS {
        let is_called = matches!(from, End::Callers(_));
        if !is_called {
            signal("-STOP").await;
            from.feed(lines).await;
            signal("-CONT").await;
        }
        let work = async {
            if is_called {
                from.feed(lines).await;
            }
            promptly(async || {
                to.count().await >= outputs * (round + 1) || child.try_wait().unwrap().is_some()
            })
            .await;
        };
        costs.push(cost_while(pid, work).await);
    }
    child.kill().await.unwrap();
    costs.split_off(1)
}
