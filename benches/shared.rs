//! The stages that keep state on a PostgreSQL store, against bare inserts and deletes.

use std::time::Instant;

use tokio_postgres::{Client, NoTls};

use crate::data;
use crate::measure::{cost_of, machine_cpu_seconds, median};
use crate::state::STAGES;
use crate::support::brokers::new_store;
use crate::support::{Project, post_numbered};

const MESSAGES: u64 = 300_000;
const ROUNDS: usize = 3;
const BATCH: usize = 2048;

pub async fn run() {
    println!("shared: {MESSAGES} messages in and out of PostgreSQL, median of {ROUNDS} runs");
    let input = data::orders(MESSAGES);
    let lines: Vec<_> = input.lines().map(str::as_bytes).collect();
    let mut bare = Vec::new();
    for _ in 0..ROUNDS {
        bare.push(bare_rate(&lines).await);
    }
    let bare = median(bare);
    println!("  bare inserts and deletes {bare:7.0} a second");
    for ((name, stage), nodes) in STAGES.map(|stage| (stage, 1)).into_iter().chain([(STAGES[0], 3)])
    {
        let mut runs = Vec::new();
        for _ in 0..ROUNDS {
            runs.push(through(stage, nodes, &input).await);
        }
        let [rate, own, database] =
            [0, 1, 2].map(|column| median(runs.iter().map(|run| run[column])));
        println!(
            "  {name:9} on {nodes} {rate:7.0} a second, {:.2} of bare; CPU a message: {own:.1} µs in nodes, {database:.1} µs in the database",
            rate / bare
        );
    }
    one_at_a_time().await;
}

/// The rate, and the microseconds of CPU that a message costs the nodes and the rest of the machine.
async fn through(stage: &str, nodes: usize, input: &str) -> [f64; 3] {
    let project = Project::of(&format!(
        "sources: {{ in: {{ file: {{ path: 'in-${{NODE}}.jsonl' }} }} }}\nstages: [{stage}]
sinks: {{ out: {{ file: {{ path: 'out-${{NODE}}.jsonl' }} }} }}"
    ))
    .env("HUMPYARD_STORE", new_store().await);
    let commands = (0..nodes).map(|node| {
        project.write(
            &format!("in-{node}.jsonl"),
            String::from_iter(input.split_inclusive('\n').skip(node).step_by(nodes)),
        );
        let mut command = project.command("run pipelines --admin off --log-level warn");
        command.env("NODE", node.to_string());
        command
    });
    let (commands, before) = (Vec::from_iter(commands), machine_cpu_seconds());
    // The last to end has counted the CPU time of all.
    let costs = futures_util::future::join_all(commands.into_iter().map(cost_of)).await;
    let (all, cost) = (
        machine_cpu_seconds() - before,
        costs.iter().max_by(|a, b| a.wall.total_cmp(&b.wall)).unwrap(),
    );
    let written: usize =
        (0..nodes).map(|node| project.read(&format!("out-{node}.jsonl")).lines().count()).sum();
    assert_eq!(written as u64, MESSAGES);
    [
        MESSAGES as f64 / cost.wall,
        cost.cpu * 1e6 / MESSAGES as f64,
        (all - cost.cpu) * 1e6 / MESSAGES as f64,
    ]
}

async fn connect(url: &str) -> Client {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

/// The least that a durable queue can do, on one connection: no leases, no counts, and a known key range
/// for each batch.
async fn bare_rate(lines: &[&[u8]]) -> f64 {
    let db = connect(&new_store().await).await;
    db.batch_execute(
        "CREATE TABLE bare (id bigint PRIMARY KEY, value bytea NOT NULL); SET enable_seqscan = off",
    )
    .await
    .unwrap();
    let insert = db
        .prepare("INSERT INTO bare SELECT unnest($1::bigint[]), unnest($2::bytea[])")
        .await
        .unwrap();
    let delete =
        db.prepare("DELETE FROM bare WHERE id >= $1 AND id < $2 RETURNING value").await.unwrap();
    let (began, firsts, mut deleted) = (Instant::now(), (0_i64..).step_by(BATCH), 0);
    for (first, batch) in firsts.clone().zip(lines.chunks(BATCH)) {
        db.execute(&insert, &[&Vec::from_iter((first..).take(batch.len())), &batch]).await.unwrap();
    }
    for first in firsts.take(lines.len().div_ceil(BATCH)) {
        deleted += db.query(&delete, &[&first, &(first + BATCH as i64)]).await.unwrap().len();
    }
    assert_eq!(deleted, lines.len());
    lines.len() as f64 / began.elapsed().as_secs_f64()
}

/// With nothing to batch, each request waits for a commit of its own.
async fn one_at_a_time() {
    const REQUESTS: u64 = 2000;
    let pipeline =
        "sources: { in: { http: { listen: '127.0.0.1:0' } } }\nsinks: { out: { discard: {} } }";
    for (name, project) in [
        ("a data folder", Project::of(pipeline)),
        ("PostgreSQL", Project::of(pipeline).env("HUMPYARD_STORE", new_store().await)),
    ] {
        let mut process = project.start().await;
        let began = Instant::now();
        post_numbered(&process.url("p/in"), 0..REQUESTS).await;
        println!(
            "  one HTTP request at a time, on {name}: {:.2?} each",
            began.elapsed() / REQUESTS as u32
        );
        process.shows("p/out", "discarded", serde_json::json!({ "discarded": REQUESTS })).await;
        process.stop().await;
    }
}
