//! A scratch folder, and the binary running in it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use super::{client, eventually, json_lines, until};

pub struct Project {
    folder: tempfile::TempDir,
    env: Vec<(String, String)>,
}

pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Project {
    pub fn new() -> Self {
        let project = Self { folder: tempfile::tempdir().unwrap(), env: Vec::new() };
        fs::create_dir(project.path("pipelines")).unwrap();
        project
    }

    /// With one pipeline, named `p`.
    pub fn of(pipeline: &str) -> Self {
        let project = Self::new();
        project.write("pipelines/p.yaml", pipeline);
        project
    }

    /// With copies of one of the shipped folders of pipelines, and of the shipped plugins.
    pub fn shipped(name: &str) -> Self {
        let project = Self::new();
        for folder in [&format!("pipelines/{name}"), "plugins"] {
            project.copy_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join(folder), folder);
        }
        project
    }

    pub fn copy_in(&self, from: &Path, to: &str) {
        for file in walkdir::WalkDir::new(from)
            .into_iter()
            .flatten()
            .filter(|entry| entry.file_type().is_file())
        {
            self.write(
                &format!("{to}/{}", file.path().strip_prefix(from).unwrap().display()),
                fs::read(file.path()).unwrap(),
            );
        }
    }

    pub fn env(mut self, name: &str, value: impl std::fmt::Display) -> Self {
        self.env.push((name.into(), value.to_string()));
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn append(&self, name: &str, content: &str) {
        let mut file = fs::File::options().append(true).create(true).open(self.path(name)).unwrap();
        std::io::Write::write_all(&mut file, content.as_bytes()).unwrap();
    }

    pub fn edit(&self, name: &str, from: &str, to: &str) {
        assert!(self.read(name).contains(from), "{name} has no `{from}`");
        self.write(name, self.read(name).replace(from, to));
    }

    /// Empty if the file is missing.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Waits until the file has at least this many whole lines.
    pub async fn lines(&self, name: &str, count: usize) -> Vec<Value> {
        let complete = |text: &String| text.ends_with('\n') && text.lines().count() >= count;
        json_lines(
            &eventually(&format!("{name} has {count} lines"), async || {
                Some(self.read(name)).filter(complete)
            })
            .await,
        )
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_humpyard"));
        command.args(arguments.split_whitespace()).current_dir(&self.folder).envs(self.env.clone());
        command.env("NO_PROXY", "*").stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    pub async fn exec(&self, arguments: &str) -> Finished {
        let output = tokio::time::timeout(super::PATIENCE, self.command(arguments).output())
            .await
            .expect("it ends")
            .unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Finished {
            code: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    /// Runs the pipelines until they end by themselves with this status.
    pub async fn run(&self, expected: i32) -> Finished {
        let finished = self.exec("run pipelines --admin off").await;
        assert_eq!(finished.code, Some(expected), "{}", finished.stderr);
        finished
    }

    /// Of a stopped process.
    pub async fn dead_letters(&self) -> Vec<Value> {
        json_lines(&self.exec("dead list --json --data humpyard-data").await.stdout)
    }

    pub async fn start(&self) -> Humpyard {
        self.start_with("").await
    }

    pub async fn start_with(&self, options: &str) -> Humpyard {
        self.start_on("pipelines", options).await
    }

    pub async fn start_on(&self, path: &str, options: &str) -> Humpyard {
        Humpyard::ready(
            self.command(&format!("run {path} --admin 127.0.0.1:0 --log-format json {options}")),
        )
        .await
    }
}

pub struct Humpyard {
    pub child: Child,
    pub admin: String,
    logs: Arc<Mutex<Vec<Value>>>,
    log_reader: tokio::task::JoinHandle<()>,
}

impl Humpyard {
    /// `command` must log JSON and have an admin address.
    pub async fn ready(mut command: Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let (logs, mut lines) = (
            Arc::<Mutex<Vec<Value>>>::default(),
            BufReader::new(child.stderr.take().unwrap()).lines(),
        );
        let kept = Arc::clone(&logs);
        let log_reader = tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                // Only a test's output is hidden unless it fails.
                if env!("CARGO_CRATE_NAME") != "bench" {
                    eprintln!("{line}");
                }
                kept.lock().extend(serde_json::from_str::<Value>(&line));
            }
        });
        let mut process = Self { child, admin: String::new(), logs, log_reader };
        process.logged("running", 1).await;
        process.admin = process.logs("admin listening")[0]["url"].as_str().unwrap().to_owned();
        process
    }

    /// The entries whose message starts like this.
    pub fn logs(&self, message: &str) -> Vec<Value> {
        self.logs
            .lock()
            .iter()
            .filter(|entry| entry["message"].as_str().unwrap().starts_with(message))
            .cloned()
            .collect()
    }

    /// Waits for the `count`th such entry.
    pub async fn logged(&self, message: &str, count: usize) -> Value {
        eventually(&format!("`{message}` is logged {count} times"), async || {
            let has_ended = self.log_reader.is_finished();
            let entry = self.logs(message).get(count - 1).cloned();
            assert!(entry.is_some() || !has_ended, "the process ended without logging `{message}`");
            entry
        })
        .await
    }

    /// Where the `http` source of this path listens.
    pub fn url(&self, source: &str) -> String {
        self.logs("listening").iter().rfind(|entry| entry["source"] == source).unwrap()["url"]
            .as_str()
            .unwrap()
            .to_owned()
    }

    pub async fn api(&self, path: &str) -> Value {
        let reply = client().get(format!("{}/api/{path}", self.admin)).send().await.unwrap();
        reply.json().await.unwrap()
    }

    pub async fn status(&self) -> Value {
        self.api("status").await
    }

    /// The status of the source, stage or sink at `pipeline/name`.
    pub async fn part(&self, path: &str) -> Value {
        let ((pipeline, name), status) = (path.split_once('/').unwrap(), self.status().await);
        let pipeline = status["pipelines"]
            .as_array()
            .unwrap()
            .iter()
            .find(|each| each["name"] == pipeline)
            .unwrap();
        let mut parts = ["sources", "stages", "sinks"]
            .into_iter()
            .flat_map(|role| pipeline[role].as_array().unwrap());
        parts.find(|part| part["name"] == name).unwrap().clone()
    }

    /// Waits until that status has `value` in `field`.
    pub async fn shows(&self, path: &str, field: &str, value: impl Into<Value>) -> Value {
        let value = value.into();
        eventually(&format!("{path} has {field} {value}"), async || {
            Some(self.part(path).await).filter(|part| part[field] == value)
        })
        .await
    }

    /// Runs a command against this process, and returns what it printed.
    pub async fn ask(&self, arguments: &str) -> String {
        let finished = Project::new().exec(&format!("{arguments} --admin {}", self.admin)).await;
        assert_eq!(finished.code, Some(0), "{}", finished.stderr);
        finished.stdout
    }

    pub async fn dead_letters(&self, count: usize) -> Vec<Value> {
        let listed = async || {
            Some(json_lines(&self.ask("dead list --json").await))
                .filter(|letters| letters.len() >= count)
        };
        eventually(&format!("there are {count} dead letters"), listed).await
    }

    /// Makes a change to the files, and waits until it has been loaded.
    pub async fn reload(&self, change: impl FnOnce()) {
        let before = self.logs("reloaded").len();
        change();
        self.logged("reloaded", before + 1).await;
    }

    pub async fn signal(&self, name: &str) {
        let pid = self.child.id().unwrap().to_string();
        assert!(Command::new("kill").args(["-s", name, &pid]).status().await.unwrap().success());
    }

    /// The most memory that it has had so far, in MiB.
    pub fn peak_memory(&self) -> u64 {
        memory(self.child.id().unwrap(), "VmHWM").unwrap()
    }

    pub async fn stop(&mut self) {
        self.signal("TERM").await;
        assert_eq!(self.exit_code().await, Some(0));
    }

    pub async fn kill(&mut self) {
        self.child.kill().await.unwrap();
    }

    pub async fn exit_code(&mut self) -> Option<i32> {
        let status = eventually("the process ends", async || self.child.try_wait().unwrap()).await;
        until("its logs are read", async || self.log_reader.is_finished()).await;
        status.code()
    }
}

/// A field of a live process's `/proc` status, in MiB.
pub fn memory(pid: u32, field: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status.lines().find(|line| line.starts_with(field))?;
    Some(line.split_whitespace().nth(1)?.parse::<u64>().ok()? / 1024)
}
