//! File to file. All but Benthos, which cannot, sync what they write.

use serde_json::{Value, json};

use crate::measure::{Cost, cost_of};
use crate::race::{Contender, OWN, digest, report};
use crate::support::Project;
use crate::{data, is_wanted};

const ROUNDS: usize = 5;
/// Whoever takes longer than this runs once.
const SLOW: f64 = 2.5;
const MQ_BRIDGE_SETTINGS: [(u32, u32); 3] = [(1024, 2), (4096, 1), (4096, 2)];

pub const FILTER: &str = r#"filter: body.status != "draft" && body.amount > 100"#;
pub const EDIT: &str = r#"script: body.tier = if body.amount > 500 { "high" } else { "low" }"#;
pub const MQ_BRIDGE_FILTER: &str = r#"status != "draft" and amount > 100"#;

const PLUGIN: &str = "fn unit(sku) { if sku.len() > 8 { 12 } else { 7 } }";
const SCRIPT: &str = r#"script: |
      let total = 0;
      let label = "";
      for item in body.items {
        total += item.count * pricing::unit(item.sku);
        if label != "" {
          label += ",";
        }
        label += item.sku.to_lower();
      }
      let band = "small";
      if total > 120 {
        band = "large";
      } else if total > 50 {
        band = "medium";
      }
      body.total = total;
      body.band = band;
      body.label = label;
      body.domain = body.customer.email.split("@")[1].to_upper();
      body.summary = `${body.status}: ${body.items.len()} items`;"#;
const BLOBLANG_SCRIPT: &str = r#"
map unit {
  root = if this.length() > 8 { 12 } else { 7 }
}
let total = this.items.map_each(item -> item.count * item.sku.apply("unit")).sum()
root.total = $total
root.band = if $total > 120 { "large" } else if $total > 50 { "medium" } else { "small" }
root.label = this.items.map_each(item -> item.sku.lowercase()).join(",")
root.domain = this.customer.email.split("@").index(1).uppercase()
root.summary = "%v: %v items".format(this.status, this.items.length())"#;

type Input = (fn(u64) -> String, u64);

const CASES: [(&str, &str, Input); 9] = [
    ("edit", "300 B", (data::orders, 1_000_000)),
    ("edit", "100 B", (data::readings, 1_000_000)),
    ("edit", "1 KB", (data::profiles, 200_000)),
    ("edit", "100 KB", (data::documents, 2000)),
    ("edit", "short", (data::orders, 20_000)),
    ("pass", "300 B", (data::orders, 1_000_000)),
    ("filter", "300 B", (data::orders, 1_000_000)),
    ("csv", "70 B", (data::table, 1_000_000)),
    ("script", "300 B", (data::orders, 200_000)),
];

pub fn pipeline(format: &str, stages: &[&str]) -> String {
    let stages = String::from_iter(stages.iter().map(|stage| format!("\n  - {stage}")));
    format!(
        "sources: {{ in: {{ format: {format}, file: {{ path: in }} }} }}\nstages:{stages}\nsinks: {{ out: {{ file: {{ path: out.jsonl }} }} }}"
    )
}

/// mq-bridge cannot add a field without naming the others.
pub fn mq_bridge_edit(input: &str) -> Value {
    let first: Value = serde_json::from_str(input.lines().next().unwrap()).unwrap();
    let kept = String::from_iter(
        first.as_object().unwrap().keys().map(|field| format!("{field}: {field}, ")),
    );
    json!({ "transform": { "expression": format!(r#"{{{kept}tier: amount > 500 ? "high" : "low"}}"#) } })
}

fn contenders(work: &str, input: &str) -> Vec<Contender> {
    let drop = r#"root = if this.status == "draft" || this.amount <= 100 { deleted() }"#;
    let (stages, bloblang) = match work {
        "edit" => (
            vec![FILTER, EDIT],
            vec![drop, r#"root.tier = if this.amount > 500 { "high" } else { "low" }"#],
        ),
        "filter" => (vec![FILTER], vec![drop]),
        "script" => (vec![SCRIPT], vec![BLOBLANG_SCRIPT]),
        _ => (vec![], vec![]),
    };
    let is_csv = work == "csv";
    let own = || Contender::humpyard(pipeline(if is_csv { "csv" } else { "json" }, &stages));
    let mutations = bloblang.iter().map(|text| json!({ "mutation": text }));
    let benthos = Contender::benthos(json!({
        "input": { "batched": {
            "child": { "file": { "paths": ["in"], "scanner": if is_csv { json!({ "csv": {} }) } else { json!({ "lines": { "max_buffer_size": 1 << 20 } }) } } },
            "policy": { "count": 1000, "byte_size": if is_csv { 0 } else { 1 << 20 }, "period": "50ms" },
        } },
        "pipeline": { "processors": Vec::from_iter(mutations.chain([json!({ "archive": { "format": "lines" } })])) },
        "output": { "file": { "path": "out.jsonl", "codec": "lines" } },
    }));
    if work == "script" {
        return vec![own(), own().on_one_core(), benthos];
    }
    let route = json!({
        "exit_on_empty": true,
        "input": {
            "file": { "path": "in", "format": if is_csv { "csv" } else { "raw" } },
            "middlewares": Vec::from_iter(stages.first().map(|_| json!({ "filter": MQ_BRIDGE_FILTER }))),
        },
        "output": {
            "file": { "path": "out.jsonl", "format": "raw", "fsync": "batch" },
            "middlewares": Vec::from_iter(stages.get(1).map(|_| mq_bridge_edit(input))),
        },
    });
    let mq_bridge =
        MQ_BRIDGE_SETTINGS.map(|settings| Contender::mq_bridge(route.clone(), settings));
    [own(), Contender::bare(&["file", work])]
        .into_iter()
        .chain(mq_bridge)
        .chain([benthos, Contender::camel(&[work])])
        .collect()
}

pub async fn run() {
    for (work, shape, (make, count)) in
        CASES.into_iter().filter(|(work, shape, _)| is_wanted(&format!("files/{work} {shape}")))
    {
        let (project, input) = (Project::new(), make(count));
        println!("files/{work} {shape}: {count} messages of {} bytes", input.len() as u64 / count);
        project.write("in", &input);
        project.write("plugins/pricing.rhai", PLUGIN);
        std::fs::File::open(project.path("in")).unwrap().sync_all().unwrap();
        let contenders =
            Vec::from_iter(contenders(work, &input).into_iter().filter(Contender::takes_part));
        let (mut costs, mut expected) = (vec![Vec::<Cost>::new(); contenders.len()], None);
        for round in 0..ROUNDS {
            for (contender, costs) in contenders.iter().zip(&mut costs) {
                if round > 0
                    && contender.name != OWN
                    && (costs[0].wall > SLOW || contender.name == "Camel")
                {
                    continue;
                }
                costs.push(cost_without_start(
                    &project,
                    cost_of(contender.command(&project).await).await,
                ));
                if round == 0 {
                    let output = digest(project.read("out.jsonl").lines());
                    assert!(
                        output.0 > 0 && output == *expected.get_or_insert(output),
                        "{} wrote something else",
                        contender.name
                    );
                }
                std::fs::remove_file(project.path("out.jsonl")).unwrap();
            }
        }
        report(&contenders, &costs);
    }
}

/// Python's start and Java's warm-up are not held against a peer, which then says what the rest took.
fn cost_without_start(project: &Project, whole: Cost) -> Cost {
    let Some((wall, cpu)) = project
        .read("cost.txt")
        .split_once(' ')
        .map(|(wall, cpu)| (wall.parse().unwrap(), cpu.parse().unwrap()))
    else {
        return whole;
    };
    std::fs::remove_file(project.path("cost.txt")).unwrap();
    Cost { wall, cpu, ..whole }
}
