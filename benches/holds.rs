//! Filling and draining `priority` and `delay`, and ten million held messages.

use std::process::Stdio;
use std::time::{Duration, Instant, UNIX_EPOCH};

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::bare::store;
use crate::data;
use crate::ends::{End, drain, publish_confirmed};
use crate::measure::{median, percentile, promptly};
use crate::support::{Humpyard, Project};

const FILL: u64 = 500_000;
const FILLS: u64 = 10;
const RABBITMQ_FILL: usize = 100_000;
const MANY: u64 = 10_000_000;
const TIMERS_A_MILLISECOND: usize = 10;
const TIMER_MILLISECONDS: usize = 15_000;

async fn holds(process: &Humpyard, count: u64) {
    promptly(async || process.part("p/hold").await["held"] == count).await;
}

/// All of each fill is on disk before any of it leaves.
pub async fn fill_and_drain() {
    println!("holds: {FILL} messages in, then out; messages a second");
    let input = data::orders(FILL);
    let lines = Vec::from_iter(input.lines());
    let stages = [
        ("priority: { by: body.amount / 100 }", store::priority as fn(&[u8]) -> u64),
        ("delay: { for: 1ms }", |_| 0),
    ];
    for (stage, order) in stages {
        let bare = median((0..3).map(|_| {
            let began = Instant::now();
            assert_eq!(store::fill_and_drain(&lines, order), lines.len());
            FILL as f64 / began.elapsed().as_secs_f64()
        }));
        let project = Project::of(&format!(
            "sources: {{ in: {{ file: {{ path: 'in-*', follow: true }} }} }}\nstages: [{{ name: hold, {stage} }}]\nsinks: {{ out: {{ discard: {{}} }} }}"
        ));
        let (process, mut rates) = (project.start().await, Vec::new());
        for fill in 1..=FILLS {
            process.ask("pause p/hold").await;
            project.write("next", &input);
            std::fs::File::open(project.path("next")).unwrap().sync_all().unwrap();
            let began = Instant::now();
            std::fs::rename(project.path("next"), project.path(&format!("in-{fill}"))).unwrap();
            holds(&process, FILL).await;
            process.ask("resume p/hold").await;
            holds(&process, 0).await;
            rates.push(FILL as f64 / began.elapsed().as_secs_f64());
            assert_eq!(process.part("p/out").await["discarded"]["discarded"], fill * FILL);
        }
        let [all, early, late] =
            [&rates[..], &rates[..3], &rates[7..]].map(|rates| median(rates.iter().copied()));
        println!(
            "  {stage}: {all:.0}, {:.2} of the bare store's {bare:.0}; the first three fills {early:.0}, the last three {late:.0}",
            all / bare
        );
    }
    for prefetch in [250, 1000, 4000] {
        let End::Queue(queue, channel) = End::queue(true).await else { return };
        let began = Instant::now();
        publish_confirmed(&channel, &queue, &lines[..RABBITMQ_FILL], |line| {
            10 - store::priority(line) as u8
        })
        .await;
        assert_eq!(drain(&channel, &queue, RABBITMQ_FILL, prefetch).await.len(), RABBITMQ_FILL);
        println!(
            "  RabbitMQ, {RABBITMQ_FILL} messages, prefetch {prefetch}: {:.0}",
            RABBITMQ_FILL as f64 / began.elapsed().as_secs_f64()
        );
    }
}

const TIMERS: &str = "
sources:
  bulk: { file: { path: 'in-*', follow: true } }
  timers: { stdin: {} }
stages: [{ name: hold, delay: { until: body.due ?? 4000000000 + body.id } }]
sinks:
  timers: { when: body.due != (), stdout: {} }
  rest: { when: otherwise, discard: {} }";

fn unix_millis() -> f64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs_f64() * 1000.0
}

pub async fn ten_million() {
    println!("millions: {MANY} messages of 100 bytes in one `delay`");
    let (project, input) = (Project::of(TIMERS), data::readings(MANY / 10));
    (0..10).for_each(|part| project.write(&format!("in-{part}"), &input));
    let start = async || {
        let mut command = project.command("run --admin 127.0.0.1:0 --log-format json");
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        Humpyard::ready(command).await
    };
    let disk = || {
        walkdir::WalkDir::new(project.path("humpyard-data"))
            .into_iter()
            .flatten()
            .filter_map(|file| file.path().metadata().ok())
    };
    let disk =
        || disk().map(|file| std::os::unix::fs::MetadataExt::blocks(&file)).sum::<u64>() / 2048;

    let (began, mut process) = (Instant::now(), start().await);
    holds(&process, MANY).await;
    println!(
        "  filled in {:.1?}: {} MiB of memory, {} MiB on disk",
        began.elapsed(),
        process.peak_memory(),
        disk()
    );
    (0..10).for_each(|part| std::fs::remove_file(project.path(&format!("in-{part}"))).unwrap());
    process.kill().await;

    let (began, mut process) = (Instant::now(), start().await);
    let (mut timers, mut fired) = (
        process.child.stdin.take().unwrap(),
        BufReader::new(process.child.stdout.take().unwrap()).lines(),
    );
    timers.write_all(b"{\"due\":1}\n").await.unwrap();
    fired.next_line().await.unwrap().unwrap();
    println!("  after a kill, delivering again in {:.2?}", began.elapsed());

    let set = async {
        let mut ticks = tokio::time::interval(Duration::from_millis(1));
        for _ in 0..TIMER_MILLISECONDS {
            ticks.tick().await;
            let timer = |_| {
                format!("{{\"due\":{:.3}}}\n", unix_millis() + 1000.0 + fastrand::f64() * 1000.0)
            };
            timers
                .write_all(String::from_iter((0..TIMERS_A_MILLISECOND).map(timer)).as_bytes())
                .await
                .unwrap();
        }
    };
    let collect = async {
        let mut lateness = Vec::new();
        while lateness.len() < TIMER_MILLISECONDS * TIMERS_A_MILLISECOND {
            let line = fired.next_line().await.unwrap().unwrap();
            lateness.push(unix_millis() - line[7..line.len() - 1].parse::<f64>().unwrap());
        }
        lateness
    };
    let ((), mut lateness) = tokio::join!(set, collect);
    let [least, middle, p99, most] =
        [0.0, 0.5, 0.99, 1.0].map(|share| percentile(&mut lateness, share));
    assert!(least >= 0.0, "a timer fired early");
    println!(
        "  10,000 timers a second are late by {least:.2} ms at least, {middle:.1} at the median, {p99:.1} at p99, {most:.1} at most"
    );

    let (began, release) =
        (Instant::now(), format!("held release --all --admin {}", process.admin));
    assert!(project.command(&release).stdout(Stdio::null()).status().await.unwrap().success());
    holds(&process, 0).await;
    assert_eq!(process.part("p/rest").await["discarded"]["discarded"], MANY);
    println!(
        "  released and drained in {:.1?}: {} MiB of memory, {} MiB on disk",
        began.elapsed(),
        process.peak_memory(),
        disk()
    );
    _ = tokio::time::timeout(Duration::from_secs(60), promptly(async || disk() < 100)).await;
    println!("  {:.1?} after the release began: {} MiB on disk", began.elapsed(), disk());
}
