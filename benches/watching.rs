//! What it costs to be watched, and how listings grow.

use std::time::{Duration, Instant};

use crate::data;
use crate::ends::End;
use crate::files::{EDIT, FILTER, pipeline};
use crate::measure::{cost_of, median, promptly};
use crate::support::{Project, client};

const ROUNDS: usize = 10;
/// What the dashboard asks for each second or less often, and a scrape.
const POLLED: [&str; 5] = [
    "api/status",
    "api/history?pipeline=p",
    "api/overview?pipeline=p",
    "api/held?pipeline=p&limit=25",
    "metrics",
];

pub async fn run() {
    let project = Project::of(&pipeline("json", &[FILTER, EDIT]));
    project.write("in", data::orders(2_000_000));
    let (admin, mut cpu) = (End::callers(), [Vec::new(), Vec::new()]);
    for round in 0..2 * ROUNDS {
        // In the order 0 1 1 0, so that neither always follows the other.
        let (side, mut answered) = (round.div_ceil(2) % 2, 0);
        let watch = async {
            loop {
                let mut rest = Duration::from_millis(20);
                for path in POLLED.iter().filter(|_| side == 1) {
                    if client()
                        .get(format!("http://{}/{path}", admin.name()))
                        .send()
                        .await
                        .is_ok_and(|reply| reply.status() == 200)
                    {
                        (answered, rest) = (answered + 1, Duration::from_secs(1));
                    }
                }
                tokio::time::sleep(rest).await;
            }
        };
        tokio::select! {
            cost = cost_of(project.command(&format!("run --log-level warn --admin {}", ["off", admin.name()][side]))) => cpu[side].push(cost.cpu),
            () = watch => {}
        }
        assert_eq!(answered > 0, side == 1);
        std::fs::remove_file(project.path("out.jsonl")).unwrap();
        _ = std::fs::remove_dir_all(project.path("humpyard-data"));
    }
    let [alone, watched] = cpu.map(median);
    println!("watching: median of {ROUNDS} alternating runs of two million messages");
    println!(
        "  {alone:.2} s CPU with no admin address, {watched:.2} s watched: {:+.1}%",
        100.0 * (watched / alone - 1.0)
    );
    for count in [1000, 1_000_000] {
        listings(count).await;
    }
}

async fn listings(count: u64) {
    let project = Project::of(
        "sources: { in: { file: { path: in } } }\nsinks:\n  held: { stages: [delay: { for: 1d }], discard: {} }\n  dead: { stages: [script: throw 1], discard: {} }",
    );
    project.write("in", data::readings(count));
    let (process, http) = (project.start().await, client());
    promptly(async || {
        let pipeline = &process.status().await["pipelines"][0];
        pipeline["dead_letters"] == count && pipeline["sinks"][0]["stages"][0]["held"] == count
    })
    .await;
    print!("  with {count:7}:");
    for path in ["dead", "held", "overview"] {
        let mut times = Vec::new();
        for _ in 0..21 {
            let began = Instant::now();
            let reply: serde_json::Value = http
                .get(format!("{}/api/{path}", process.admin))
                .send()
                .await
                .unwrap()
                .json()
                .await
                .unwrap();
            times.push(began.elapsed().as_secs_f64() * 1000.0);
            assert!(
                reply["messages"]
                    .as_array()
                    .map_or(reply["by_reason"]["delay"] == count, |page| page.len() == 100)
            );
        }
        print!("  {path} {:.1} ms", median(times));
    }
    println!();
}
