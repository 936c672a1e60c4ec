//! What a process costs.

use std::fmt;
use std::time::{Duration, Instant};

use crate::support::process::memory;

#[derive(Clone, Copy)]
pub struct Cost {
    pub wall: f64,
    pub cpu: f64,
    pub peak_mib: u64,
}

/// Runs it to its end. No other child may end meanwhile, or its CPU time would be counted.
pub async fn cost_of(mut command: tokio::process::Command) -> Cost {
    let (began, cpu_before) = (Instant::now(), cpu_seconds("self", 13));
    let mut child = command.spawn().unwrap();
    let (pid, mut peak_mib) = (child.id().unwrap(), 0);
    loop {
        peak_mib = peak_mib.max(memory(pid, "VmHWM").unwrap_or(0));
        if let Ok(status) = tokio::time::timeout(Duration::from_millis(10), child.wait()).await {
            assert!(status.unwrap().success());
            return Cost {
                wall: began.elapsed().as_secs_f64(),
                cpu: cpu_seconds("self", 13) - cpu_before,
                peak_mib,
            };
        }
    }
}

/// User plus system time from `/proc`: a process's own at field 11, and its ended children's at 13.
pub fn cpu_seconds(process: &str, field: usize) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
    let ticks = stat.rsplit_once(')').unwrap().1.split_whitespace().skip(field).take(2);
    ticks.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / 100.0
}

/// The same while a process goes on running, as `work` gives it something to do.
pub async fn cost_while(pid: u32, work: impl Future<Output = ()>) -> Cost {
    let (began, cpu_before) = (Instant::now(), cpu_seconds(&pid.to_string(), 11));
    work.await;
    let cpu = cpu_seconds(&pid.to_string(), 11) - cpu_before;
    Cost { wall: began.elapsed().as_secs_f64(), cpu, peak_mib: memory(pid, "VmHWM").unwrap() }
}

/// Unlike the tests' waits, this one looks often enough to time with, and has no end.
pub async fn promptly(mut condition: impl AsyncFnMut() -> bool) {
    while !condition().await {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

pub fn percentile(values: &mut [f64], share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share) as usize]
}

/// The median times, and the highest peak.
pub fn typical(costs: &[Cost]) -> Cost {
    let peak_mib = costs.iter().map(|cost| cost.peak_mib).max().unwrap();
    Cost {
        wall: median(costs.iter().map(|cost| cost.wall)),
        cpu: median(costs.iter().map(|cost| cost.cpu)),
        peak_mib,
    }
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    percentile(&mut Vec::from_iter(values), 0.5)
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:7.3} s wall {:7.3} s CPU {:4} MiB", self.wall, self.cpu, self.peak_mib)
    }
}

/// User and system time of all processes, interrupts included.
pub fn machine_cpu_seconds() -> f64 {
    let stat = std::fs::read_to_string("/proc/stat").unwrap();
    let ticks: Vec<f64> =
        stat.split_whitespace().skip(1).take(7).map(|ticks| ticks.parse().unwrap()).collect();
    [0, 1, 2, 5, 6].map(|column| ticks[column]).iter().sum::<f64>() / 100.0
}
