//! Every other stage, sink and command, at two sizes, to find what is out of line or grows too fast.

use std::time::Instant;

use crate::ends::End;
use crate::lifecycle::write_pipelines;
use crate::measure::{cost_of, promptly};
use crate::support::Project;
use crate::support::brokers::{new_store, services, variable};
use crate::{data, is_wanted};

const FILE: &str = "out: { file: { path: out.jsonl } }";
const KEYED: &str = "script: key = body.amount";

/// A name, the stages, the sinks, and how many messages make the larger run.
fn cases(server: &str, database: &str) -> Vec<(&'static str, String, String, u64)> {
    let http = format!("http: {{ url: '{server}' }}");
    let redis = variable("REDIS_URL");
    let stage = |name, stage: &str| (name, stage.to_owned(), FILE.to_owned(), 300_000);
    let sink =
        |name, stage: &str, sink: &str, count| (name, stage.to_owned(), sink.to_owned(), count);
    vec![
        stage("nothing", ""),
        stage("tags", "tags: '*'"),
        stage("rhai", "script: body.note = body.note.to_upper()"),
        stage("rhai on all", "script: body.fields = body.len()"),
        stage("ctx", "script: ctx.amount = body.amount, filter: ctx.amount >= 0"),
        stage("split", "split: body.items"),
        stage("decode", "decode: json"),
        stage("throttle", "throttle: { rate: 10000000/s, key: body.status }"),
        stage(
            "lookup file",
            "lookup: { key: body.amount, into: row, file: table.csv, column: id }",
        ),
        stage(
            "lookup redis",
            &format!("lookup: {{ key: body.amount, into: row, redis: '{redis}', cache: 1m }}"),
        ),
        sink(
            "path template",
            "",
            "out: { file: { path: 'out/{{ body.status }}.jsonl' } }",
            300_000,
        ),
        sink(
            "branches",
            "",
            "a: { when: body.amount > 500, file: { path: a } }, b: { when: otherwise, stages: [filter: true], file: { path: b } }",
            300_000,
        ),
        sink("ordered keys", KEYED, "out: { discard: {}, concurrency: 4 }", 300_000),
        sink("script sink", "", "out: { script: body.id }", 100_000),
        sink("http", "", &format!("out: {{ {http} }}"), 50_000),
        sink(
            "http keyed",
            KEYED,
            &format!("out: {{ http: {{ url: '{server}{{{{ body.id }}}}' }} }}"),
            50_000,
        ),
        sink("http batch", "", &format!("out: {{ {http}, batch: {{ count: 100 }} }}"), 300_000),
        sink("call", &format!("call: {{ into: reply, {http} }}"), "out: { discard: {} }", 50_000),
        sink(
            "postgres",
            "",
            &format!(
                "out: {{ postgres: {{ url: '{database}', query: 'INSERT INTO survey VALUES ($1, $2)', args: [body.id, body] }} }}"
            ),
            50_000,
        ),
    ]
}

pub async fn run() {
    println!(
        "survey: microseconds of CPU, and of wall time, for each message; a tenth of the size, then all of it"
    );
    let (server, database) = (End::server().await, new_store().await);
    let schema = database.rsplit("%3D").next().unwrap();
    services(&[
        "tool",
        "postgres",
        &format!("CREATE TABLE {schema}.survey (id bigint, body json)"),
    ])
    .await;
    let input = data::orders(300_000);
    let project_with = |count: u64, pipeline: &str| {
        let project =
            Project::of(&format!("sources: {{ in: {{ file: {{ path: in }} }} }}\n{pipeline}"));
        project.write("in", String::from_iter(input.split_inclusive('\n').take(count as usize)));
        project.write("table.csv", data::table(1000).replace("\nr", "\n"));
        project
    };
    for (name, stages, sinks, size) in cases(server.name(), &database)
        .into_iter()
        .filter(|case| is_wanted(&format!("survey/{}", case.0)))
    {
        print!("  {name:14}{size:7}");
        for count in [size / 10, size] {
            let project = project_with(count, &format!("stages: [{stages}]\nsinks: {{ {sinks} }}"));
            // It ends by itself, with status 0, only once every message has got through.
            let cost = cost_of(project.command("run --admin off --log-level warn")).await;
            print!(
                "  {:6.1} {:6.1}",
                cost.cpu * 1e6 / count as f64,
                cost.wall * 1e6 / count as f64
            );
            server.contents().await;
        }
        println!();
    }
    if !is_wanted("survey/commands") {
        return;
    }
    for count in [30_000, 300_000] {
        let project =
            project_with(count, "sinks: { out: { stages: [script: throw 1], discard: {} } }");
        let began = Instant::now();
        project.run(3).await;
        let dying = began.elapsed();
        project.write("pipelines/p.yaml", "sources: { in: { schedule: { every: 1d } } }\nsinks: { out: { stages: [script: '1'], discard: {} } }");
        let (process, began) = (project.start().await, Instant::now());
        assert_eq!(process.ask("dead list --json").await.lines().count() as u64, count);
        let (listing, began) = (began.elapsed(), Instant::now());
        process.ask("dead replay --all").await;
        promptly(async || process.part("p/out").await["discarded"]["discarded"] == count).await;
        let [dying, listing, replay] =
            [dying, listing, began.elapsed()].map(|time| time.as_secs_f64() * 1e6 / count as f64);
        println!(
            "  {count:6} dead letters, wall: dying {dying:.1}, `dead list` {listing:.1}, `dead replay` {replay:.1}"
        );
    }
    for count in [100, 1000] {
        let project = Project::new();
        write_pipelines(&project, count);
        let began = Instant::now();
        assert_eq!(project.exec("check").await.code, Some(0));
        println!("  `check` of {count} pipelines: {:.0?}", began.elapsed());
    }
}
