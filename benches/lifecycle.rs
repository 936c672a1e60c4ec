//! A reload under full load, and a hundred pipelines with nothing to do.

use std::process::Stdio;
use std::time::{Duration, Instant};

use tokio::io::AsyncReadExt;

use crate::data;
use crate::files::{EDIT, FILTER};
use crate::measure::{cost_while, median, percentile};
use crate::support::{Humpyard, Project};

const RELOADS: usize = 30;
/// Long enough for a changed file to settle and be loaded.
const WINDOW: Duration = Duration::from_millis(150);
const IDLE: Duration = Duration::from_secs(10);

pub async fn run() {
    reload().await;
    idle().await;
}

async fn reload() {
    let pipeline = |edition: usize| {
        format!(
            "sources: {{ in: {{ file: {{ path: 'in-*' }} }} }}\nstages:\n  - {FILTER}\n  - {EDIT}\n  - filter: body.id != -{edition}\nsinks: {{ out: {{ stdout: {{}} }} }}"
        )
    };
    let project = Project::of(&pipeline(1));
    project.write("data", data::orders(500_000));
    (0..40).for_each(|copy| {
        _ = std::fs::copy(project.path("data"), project.path(&format!("in-{copy}"))).unwrap();
    });
    assert!(std::process::Command::new("sync").status().unwrap().success());
    let mut command = project.command("run --admin 127.0.0.1:0 --log-format json");
    command.stdout(Stdio::piped());
    let mut process = Humpyard::ready(command).await;
    let (mut output, mut buffer) = (process.child.stdout.take().unwrap(), vec![0; 1 << 20]);
    let mut gaps = [Vec::new(), Vec::new()];
    for window in 0..2 * RELOADS {
        let (began, mut last, mut longest) = (Instant::now(), Instant::now(), Duration::ZERO);
        if window % 2 == 1 {
            project.write("pipelines/p.yaml", pipeline(window + 1));
        }
        while began.elapsed() < WINDOW || process.logs("reloaded").len() < window.div_ceil(2) {
            assert!(output.read(&mut buffer).await.unwrap() > 0, "the input ran out");
            longest = longest.max(std::mem::replace(&mut last, Instant::now()).elapsed());
        }
        gaps[window % 2].push(longest.as_secs_f64() * 1000.0);
    }
    println!("lifecycle: the longest gap in the output at full load, in {RELOADS} windows each");
    for (name, mut gaps) in ["without a reload", "with one"].into_iter().zip(gaps) {
        println!(
            "  {name:17}{:.1} ms at the median, {:.1} at most",
            percentile(&mut gaps, 0.5),
            percentile(&mut gaps, 1.0)
        );
    }
}

pub fn write_pipelines(project: &Project, count: usize) {
    for number in 0..count {
        let ends = format!(
            "sources: {{ in: {{ http: {{ listen: '127.0.0.1:0', path: /{number} }} }} }}\nsinks: {{ out: {{ http: {{ url: 'http://localhost:1/{{{{ body.id }}}}' }} }} }}"
        );
        project.write(
            &format!("pipelines/p{number}.yaml"),
            format!("{ends}\nstages:\n  - {FILTER}\n  - {EDIT}\n  - delay: {{ for: 1m }}"),
        );
    }
}

async fn idle() {
    let (project, mut starts) = (Project::new(), Vec::new());
    write_pipelines(&project, 100);
    for _ in 0..5 {
        let began = Instant::now();
        let mut process = project.start().await;
        starts.push(began.elapsed().as_secs_f64() * 1000.0);
        process.stop().await;
    }
    let process = project.start().await;
    let cost = cost_while(process.child.id().unwrap(), tokio::time::sleep(IDLE)).await;
    println!(
        "  100 idle pipelines: started in {:.0} ms, {} MiB, {:.1}% of a core",
        median(starts),
        cost.peak_mib,
        100.0 * cost.cpu / cost.wall
    );
}
