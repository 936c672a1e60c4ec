//! The stages that keep state, each from a file to a file.

use std::time::Instant;

use crate::data;
use crate::measure::{cost_of, typical};
use crate::support::Project;

const MESSAGES: u64 = 1_000_000;
const ROUNDS: usize = 3;

/// Every message has a key of its own, which is the costly case, except at `quota`.
pub const STAGES: [(&str, &str); 5] = [
    ("delay", "delay: { for: 1s }"),
    ("priority", "priority: { by: body.amount }"),
    ("dedupe", "dedupe: { key: body.trace, within: 1h }"),
    ("quota", "quota: { key: body.status, limit: 1000000, per: 1h }"),
    ("wait", "wait: { key: body.trace, timeout: 1s }"),
];

fn pipeline(stage: &str) -> String {
    format!(
        "sources: {{ in: {{ file: {{ path: in.jsonl }} }} }}\nstages: [{stage}]\nsinks: {{ out: {{ file: {{ path: out.jsonl }} }} }}"
    )
}

pub async fn run() {
    println!("state: {MESSAGES} messages in and out, median of {ROUNDS} runs");
    let project = Project::new();
    project.write("in.jsonl", data::orders(MESSAGES));
    let mut delay_wall = None;
    for (name, stage) in STAGES {
        project.write("pipelines/p.yaml", pipeline(stage));
        let mut costs = Vec::new();
        for _ in 0..ROUNDS {
            costs
                .push(cost_of(project.command("run pipelines --admin off --log-level warn")).await);
            assert_eq!(project.read("out.jsonl").lines().count() as u64, MESSAGES);
            std::fs::remove_file(project.path("out.jsonl")).unwrap();
            _ = std::fs::remove_dir_all(project.path("humpyard-data"));
        }
        let cost = typical(&costs);
        let share = *delay_wall.get_or_insert(cost.wall) / cost.wall;
        println!(
            "  {name:9}{cost} {:7.0} a second, {share:.2} of delay's rate",
            MESSAGES as f64 / cost.wall
        );
    }

    project.write("pipelines/p.yaml", pipeline("wait: { key: body.trace, timeout: 1h }"));
    let mut process = project.start().await;
    process.shows("p/wait", "held", MESSAGES).await;
    let peak = process.peak_memory();
    process.kill().await;
    let restarted = Instant::now();
    let process = project.start().await;
    println!(
        "  {MESSAGES} open waits: {peak} MiB; after a kill, running in {:.1?} and {} MiB",
        restarted.elapsed(),
        process.peak_memory()
    );
}
