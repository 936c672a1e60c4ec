//! Pub/Sub and Pulsar: from a file to the broker, and from there to a file again.

use crate::measure::{cost_of, cost_while, promptly};
use crate::race::{Contender, digest, report};
use crate::support::brokers::variable;
use crate::support::{Project, PubSub, Pulsar};
use crate::{data, is_wanted};

const ROUNDS: usize = 3;

pub async fn run() {
    for (broker, count) in [("pubsub", 40_000), ("pulsar", 500_000)]
        .into_iter()
        .filter(|(broker, _)| is_wanted(&format!("cloud/{broker}")))
    {
        let (project, input, mut costs) =
            (Project::new(), data::orders(count), [[vec![], vec![]], [vec![], vec![]]]);
        project.write("in", &input);
        let (expected, mut pubsub, mut pulsar) = (digest(input.lines()), None, None);
        for side in [0, 1].repeat(ROUNDS) {
            let topic = match broker {
                "pubsub" => pubsub.get_or_insert_with(PubSub::new).topic(false).await,
                _ => pulsar.get_or_insert_with(Pulsar::new).topic(0).await,
            };
            let [writers, readers] = contenders(broker, &topic);
            costs[0][side].push(cost_of(writers[side].command(&project).await).await);
            let mut reader = readers[side].command(&project).await.spawn().unwrap();
            let has_all = async || {
                project
                    .path("out.jsonl")
                    .metadata()
                    .is_ok_and(|file| file.len() >= input.len() as u64)
            };
            costs[1][side].push(cost_while(reader.id().unwrap(), promptly(has_all)).await);
            reader.kill().await.unwrap();
            assert_eq!(digest(project.read("out.jsonl").lines()), expected);
            std::fs::remove_file(project.path("out.jsonl")).unwrap();
        }
        for ((direction, contenders), costs) in
            ["out", "in"].into_iter().zip(contenders(broker, "")).zip(costs)
        {
            println!("cloud/{broker} {direction}: {count} messages, median of {ROUNDS} runs");
            report(&contenders, &costs);
        }
    }
}

fn contenders(broker: &str, topic: &str) -> [[Contender; 2]; 2] {
    let (sink, source) = match broker {
        "pubsub" => (
            format!("project: test, topic: {topic}"),
            format!("project: test, subscription: {topic}"),
        ),
        _ => {
            let url = variable("PULSAR_URL");
            (
                format!("url: '{url}', topic: {topic}"),
                format!("url: '{url}', topics: {topic}, subscription: own"),
            )
        }
    };
    let writer = format!(
        "sources: {{ in: {{ file: {{ path: in }} }} }}\nsinks: {{ out: {{ {broker}: {{ {sink} }} }} }}"
    );
    let reader = format!(
        "sources: {{ in: {{ {broker}: {{ {source} }} }} }}\nsinks: {{ out: {{ file: {{ path: out.jsonl }} }} }}"
    );
    [(writer, "out"), (reader, "in")].map(|(pipeline, direction)| {
        [Contender::humpyard(pipeline), Contender::bare(&[&format!("{broker}-{direction}"), topic])]
    })
}
