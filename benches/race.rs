//! Who takes part, and the table of how they did.

use std::path::Path;

use serde_json::Value;
use tokio::process::Command;

use crate::measure::{Cost, typical};
use crate::support::Project;

pub const OWN: &str = "humpyard";
pub const BARE: &str = "bare loop";
const RUN_PEER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers/run");

/// One program with one choice of settings.
pub struct Contender {
    pub name: &'static str,
    pub settings: String,
    program: String,
    arguments: Vec<String>,
    /// A file's name and content.
    config: Option<(&'static str, String)>,
}

impl Contender {
    fn new(
        name: &'static str,
        program: &str,
        arguments: &[&str],
        config: Option<(&'static str, String)>,
    ) -> Self {
        Self {
            name,
            settings: String::new(),
            program: program.into(),
            arguments: arguments.iter().map(|&each| each.into()).collect(),
            config,
        }
    }

    pub fn humpyard(pipeline: String) -> Self {
        let arguments = ["run", "pipelines", "--admin", "off", "--log-level", "error"];
        Self::new(
            OWN,
            env!("CARGO_BIN_EXE_humpyard"),
            &arguments,
            Some(("pipelines/p.yaml", pipeline)),
        )
    }

    pub fn bare(arguments: &[&str]) -> Self {
        let own = std::env::current_exe().unwrap();
        Self::new(BARE, own.to_str().unwrap(), &[&[crate::bare::COMMAND], arguments].concat(), None)
    }

    pub fn mq_bridge(mut route: Value, (batch, concurrency): (u32, u32)) -> Self {
        (route["batch_size"], route["concurrency"]) = (batch.into(), concurrency.into());
        let peer = Self::new(
            "mq-bridge",
            RUN_PEER,
            &["mq-bridge", "route.json"],
            Some(("route.json", route.to_string())),
        );
        Self { settings: format!("{batch} x {concurrency}"), ..peer }
    }

    pub fn benthos(mut config: Value) -> Self {
        (config["http"]["enabled"], config["logger"]["level"]) = (false.into(), "ERROR".into());
        config["metrics"]["none"] = serde_json::json!({});
        Self::new(
            "Benthos",
            RUN_PEER,
            &["benthos", "benthos.yaml"],
            Some(("benthos.yaml", config.to_string())),
        )
    }

    pub fn camel(arguments: &[&str]) -> Self {
        Self::new("Camel", RUN_PEER, &[&["camel"], arguments].concat(), None)
    }

    pub fn on_one_core(self) -> Self {
        let arguments = [vec!["-c".into(), "0".into(), self.program], self.arguments].concat();
        Self { name: "on one core", program: "taskset".into(), arguments, ..self }
    }

    /// `--alone` leaves out the peers, for a quick look while profiling.
    pub fn takes_part(&self) -> bool {
        self.program != RUN_PEER || !std::env::args().any(|argument| argument == "--alone")
    }

    pub async fn command(&self, project: &Project) -> Command {
        if self.program == RUN_PEER {
            assert!(
                Command::new(RUN_PEER).arg(&self.arguments[0]).status().await.unwrap().success()
            );
        }
        self.config.iter().for_each(|(name, content)| project.write(name, content));
        let mut command = Command::new(Path::new(&self.program));
        command
            .args(&self.arguments)
            .current_dir(project.path(""))
            .env("NO_PROXY", "*")
            .kill_on_drop(true);
        command
    }
}

/// Each program once, with its least CPU time and its least wall time, whichever settings gave them.
pub fn report(contenders: &[Contender], costs: &[Vec<Cost>]) {
    let results = Vec::from_iter(
        contenders
            .iter()
            .zip(costs)
            .filter(|(_, costs)| !costs.is_empty())
            .map(|(who, costs)| (who, typical(costs))),
    );
    let own = results[0].1;
    for tries in results.chunk_by(|a, b| a.0.name == b.0.name) {
        let &(who, cheapest) = tries.iter().min_by(|a, b| a.1.cpu.total_cmp(&b.1.cpu)).unwrap();
        let best = Cost {
            wall: tries.iter().map(|(_, cost)| cost.wall).fold(f64::MAX, f64::min),
            ..cheapest
        };
        println!(
            "  {:12}{best}   {:5.2} times our wall {:5.2} times our CPU   {}",
            who.name,
            best.wall / own.wall,
            best.cpu / own.cpu,
            who.settings
        );
    }
}

/// The number of messages, and a hash of them that ignores their order and that of their fields.
pub fn digest<T: AsRef<[u8]>>(messages: impl IntoIterator<Item = T>) -> (usize, u64) {
    messages.into_iter().fold((0, 0), |(count, sum), text| {
        let mut message: Value = serde_json::from_slice(text.as_ref()).unwrap();
        message.sort_all_objects();
        (count + 1, sum.wrapping_add(xxhash_rust::xxh3::xxh3_64(message.to_string().as_bytes())))
    })
}
