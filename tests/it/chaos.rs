//! Kafka, through `priority`, RabbitMQ and `delay`, to a file, while everything that can be broken is.
//! `tests/chaos` runs the long form.

use std::io::{BufRead, BufReader, Seek};
use std::time::Instant;

use fastrand::Rng;
use serde_json::json;

use crate::support::brokers::{Kafka, own_servers, services, variable};
use crate::support::{Humpyard, Project, Proxy, unique, until};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Reload,
    Kill,
    Cut,
    Restart(&'static str),
    /// The second node joins, with its data folder, or leaves.
    SecondNode,
}

fn is_long() -> bool {
    std::env::var_os("HUMPYARD_LONG_CHAOS").is_some()
}

/// Every version routes alike, but has another script and other sinks.
fn write_pipelines(project: &Project, version: usize) {
    let intake = format!(
        r#"
sources:
  in:
    kafka: {{ brokers: "${{KAFKA_BROKERS}}", topics: "${{NAME}}", group: "${{NAME}}", properties: {{ session.timeout.ms: 6000 }} }}
stages:
  - script: body.version = {version}
  - priority: {{ by: body.id % 7 }}
sinks:
  queue:
    rabbitmq: {{ url: "${{AMQP_URL}}", declare: {{ queue: {{ name: "${{NAME}}", max_priority: 7 }} }} }}
    breaker: {{ cooldown: {}ms }}
"#,
        200 + version / 10
    );
    let worker = format!(
        r#"
sources:
  in:
    rabbitmq: {{ url: "${{AMQP_URL}}", queue: "${{NAME}}", declare: {{ queue: {{ max_priority: 7 }} }} }}
sinks:
  out:
    stages:
      - delay: {{ for: "{{{{ body.id % 500 }}}}ms" }}
    file: {{ path: "${{OUTPUT}}" }}
    batch: {{ count: {} }}
"#,
        1000 + version % 2
    );
    project.write("next.yaml", intake);
    project.write("pipelines/worker.yaml", worker);
    std::fs::rename(project.path("next.yaml"), project.path("pipelines/intake.yaml")).unwrap();
}

/// How often each id is in the output so far.
struct Tally {
    file: BufReader<std::fs::File>,
    counts: Vec<u32>,
}

impl Tally {
    fn missing(&mut self) -> usize {
        let mut line = String::new();
        while self.file.read_line(&mut line).unwrap() > 0 && line.ends_with('\n') {
            // A kill can tear a line. Its message was not acknowledged, and comes again.
            if let Ok(body) = serde_json::from_str::<serde_json::Value>(&line) {
                self.counts[body["id"].as_u64().unwrap() as usize] += 1;
            }
            line.clear();
        }
        self.file.seek_relative(-(line.len() as i64)).unwrap();
        self.counts.iter().filter(|&&count| count == 0).count()
    }
}

/// Returns how many messages came more than once, and how many rebalances the last process saw.
async fn run(messages: u64, faults: &[(Fault, usize)]) -> (u32, usize) {
    let (_servers, mut kafka, began) = (own_servers().await, Kafka::new(), Instant::now());
    let seed = std::env::var("HUMPYARD_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut schedule: Vec<_> =
        faults.iter().flat_map(|&(fault, count)| vec![fault; count]).collect();
    Rng::with_seed(seed).shuffle(&mut schedule);

    let (name, shared) = (kafka.topic(6).await, Project::new());
    let rabbit_address = format!("127.0.0.1:{}", services(&["get", "rabbitmq_port"]).await);
    let (relay_port, relayed_port) = (
        services(&["get", "kafka_relay_port"]).await,
        services(&["get", "kafka_relayed_port"]).await,
    );
    let proxies = [
        Proxy::to(&rabbit_address).await,
        Proxy::on(&format!("127.0.0.1:{relay_port}"), &format!("127.0.0.1:{relayed_port}")).await,
    ];
    let projects = [(); 2].map(|()| {
        let amqp_url =
            variable("AMQP_URL").replace(&rabbit_address, &proxies[0].address.to_string());
        let project = Project::new().env("NAME", &name).env("OUTPUT", shared.path("out").display());
        write_pipelines(&project, 0);
        project.env("AMQP_URL", amqp_url).env("KAFKA_BROKERS", proxies[1].address)
    });
    shared.write("out", "");
    let mut tally = Tally {
        file: BufReader::new(std::fs::File::open(shared.path("out")).unwrap()),
        counts: vec![0; messages as usize],
    };
    let (mut first, mut second) = (projects[0].start().await, None::<Humpyard>);

    for (step, fault) in (0..).zip(&schedule) {
        let share = |step| messages * step / schedule.len() as u64;
        kafka
            .send(
                &name,
                (share(step)..share(step + 1))
                    .map(|id| json!({ "id": id, "key": unique("key"), "pad": "x".repeat(200) })),
            )
            .await;
        match fault {
            Fault::Reload => {
                first.reload(|| write_pipelines(&projects[0], step as usize + 1)).await;
            }
            Fault::Kill => {
                // A kill proves most while messages are moving, which they do not right after the last one.
                until("the first node is reading", async || {
                    first.part("intake/in").await["passed"] != 0
                })
                .await;
                first.kill().await;
                first = projects[0].start().await;
            }
            Fault::Cut => proxies.iter().for_each(|proxy| proxy.cut(true)),
            Fault::Restart(server) => _ = services(&["restart", server]).await,
            Fault::SecondNode => match second.take() {
                Some(mut node) if step % 2 == 0 => node.kill().await,
                Some(mut node) => node.stop().await,
                None => second = Some(projects[1].start().await),
            },
        }
    }
    if second.is_none() && schedule.contains(&Fault::SecondNode) {
        second = Some(projects[1].start().await);
    }
    // However long the backlog takes, only a standstill is a failure.
    while let missing @ 1.. = tally.missing() {
        until(&format!("fewer than {missing} are lost"), async || tally.missing() < missing).await;
    }
    until("all is committed", async || kafka.committed(&name).await == messages).await;
    for node in [&mut first].into_iter().chain(&mut second) {
        assert_eq!(node.ask("dead list").await, "");
        node.stop().await;
    }
    let (lost, repeated) = (tally.missing(), tally.counts.iter().map(|count| count - 1).sum());
    assert_eq!(
        tally.file.stream_position().unwrap(),
        std::fs::metadata(shared.path("out")).unwrap().len()
    );
    let rebalances = first.logs("rebalance").len() - 1;
    println!(
        "CHAOS {messages} messages, {faults:?}, {:.0?}: lost {lost}, repeated {repeated}",
        began.elapsed()
    );
    (repeated, rebalances)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka and RabbitMQ"]
async fn reloads_alone_repeat_nothing_and_cause_no_rebalance() {
    let (messages, reloads) = if is_long() { (1_000_000, 1000) } else { (30_000, 40) };
    assert_eq!(run(messages, &[(Fault::Reload, reloads)]).await, (0, 0));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka and RabbitMQ"]
async fn nothing_is_lost_under_kills_restarts_cuts_and_a_second_node() {
    let (messages, [reloads, kills, cuts, restarts, comings_and_goings]) =
        if is_long() { (1_000_000, [1000, 100, 30, 3, 10]) } else { (30_000, [20, 4, 3, 1, 3]) };
    let brokers = ["kafka", "rabbitmq"].map(|broker| (Fault::Restart(broker), restarts));
    let others = [
        (Fault::Reload, reloads),
        (Fault::Kill, kills),
        (Fault::Cut, cuts),
        (Fault::SecondNode, comings_and_goings),
    ];
    run(messages, &[&others[..], &brokers].concat()).await;
}
