//! File to file, filter on two fields and add a third, beside mq-bridge. Both sync what they write.

use serde_json::Value;
use tokio::process::Command;

use crate::data;
use crate::measure::{cost_of, typical};
use crate::support::Project;

const MESSAGES: u64 = 1_000_000;
const ROUNDS: usize = 5;
/// The batch sizes and concurrencies that mq-bridge is tried with. Its best counts.
const PEER_SETTINGS: [(&str, &str); 3] = [("1024", "2"), ("4096", "1"), ("4096", "2")];

const PIPELINE: &str = r#"
sources: { in: { file: { path: in.jsonl } } }
stages:
  - filter: body.status != "draft" && body.amount > 100
  - script: body.tier = if body.amount > 500 { "high" } else { "low" }
sinks: { out: { file: { path: out.jsonl } } }
"#;

pub async fn run() {
    let project = Project::of(PIPELINE);
    let input = data::orders(MESSAGES);
    println!(
        "files: {MESSAGES} lines of {} bytes, median of {ROUNDS} alternating runs",
        input.len() as u64 / MESSAGES
    );
    project.write("in.jsonl", input);
    let python = || Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/python"));
    assert!(python().args(["-c", "import mq_bridge"]).status().await.unwrap().success());
    let peer = |(batch, concurrency)| {
        let mut command = python();
        command
            .args([
                concat!(env!("CARGO_MANIFEST_DIR"), "/benches/mq_bridge_files.py"),
                batch,
                concurrency,
            ])
            .current_dir(project.path(""));
        command
    };
    let (mut costs, mut digests) = (vec![Vec::new(); 1 + PEER_SETTINGS.len()], Vec::new());
    for round in 0..ROUNDS {
        let commands = [project.command("run pipelines --admin off --log-level warn")]
            .into_iter()
            .chain(PEER_SETTINGS.map(peer));
        for (command, costs) in commands.zip(&mut costs) {
            costs.push(cost_of(command).await);
            digests.extend((round == 0).then(|| digest(&project.read("out.jsonl"))));
            std::fs::remove_file(project.path("out.jsonl")).unwrap();
        }
    }
    assert!(
        digests[0].0 > 0 && digests.iter().all(|digest| *digest == digests[0]),
        "the outputs differ: {digests:?}"
    );
    let own = typical(&costs[0]);
    println!("  humpyard           {own}");
    for ((batch, concurrency), costs) in PEER_SETTINGS.iter().zip(&costs[1..]) {
        let peer = typical(costs);
        println!(
            "  mq-bridge {batch} x {concurrency} {peer}   {:.1} times the wall, {:.1} times the CPU",
            peer.wall / own.wall,
            peer.cpu / own.cpu
        );
    }
}

/// The number of messages, and a hash of them that ignores their order and that of their fields.
fn digest(lines: &str) -> (usize, u64) {
    let hash = |line| {
        let mut message: Value = serde_json::from_str(line).unwrap();
        message.sort_all_objects();
        xxhash_rust::xxh3::xxh3_64(message.to_string().as_bytes())
    };
    (lines.lines().count(), lines.lines().map(hash).fold(0, u64::wrapping_add))
}
