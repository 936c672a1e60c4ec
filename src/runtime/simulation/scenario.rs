//! A random graph, and what it should do to each message.

use std::fmt::Write;
use std::time::Duration;

use fastrand::Rng;

pub const ATTEMPTS: u32 = 4;
/// What a message's `id` must be a multiple of, for each thing to happen to it.
pub const FILTERED: u64 = 11;
pub const THROWS: u64 = 13;
pub const ASKS_FOR_RETRY: u64 = 7;
const SCRIPT_RETRY: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Filter,
    Throw,
    RetryAfter,
    Priority,
    FixedDelay(u64),
    OwnDelay,
}

#[derive(Clone, Debug)]
pub struct Stage {
    pub name: String,
    pub kind: Kind,
}

#[derive(Debug)]
pub struct Branch {
    pub name: String,
    /// Takes only ids that leave this remainder of 2.
    pub parity: Option<u64>,
    pub stages: Vec<Stage>,
    pub link: Option<Box<Graph>>,
    pub breaker_per_tenant: bool,
}

#[derive(Debug)]
pub struct Graph {
    pub name: String,
    pub sources: Vec<String>,
    pub stages: Vec<Stage>,
    pub branches: Vec<Branch>,
    pub has_dead_letter_sink: bool,
}

/// One way from the sources to a sink.
#[derive(Clone, Debug, Default)]
pub struct Path {
    pub stages: Vec<Stage>,
    pub parities: Vec<u64>,
    pub sink: String,
}

impl Graph {
    pub fn random(rng: &mut Rng, name: &str, sources: Vec<String>) -> Self {
        let mut branches: Vec<_> = (0..rng.usize(1..4))
            .map(|index| {
                let name = format!("{name}-sink{index}");
                // The first sink takes everything, so that nothing is unrouted.
                let parity = (index > 0 && rng.bool()).then(|| rng.u64(..2));
                Branch {
                    stages: random_stages(rng, &name, 3),
                    name,
                    parity,
                    link: None,
                    breaker_per_tenant: rng.bool(),
                }
            })
            .collect();
        if !sources.is_empty() && rng.u8(..3) == 0 {
            branches.last_mut().unwrap().link =
                Some(Self::random(rng, "second", Vec::new()).into());
        }
        Self {
            name: name.into(),
            sources,
            stages: random_stages(rng, name, 4),
            branches,
            has_dead_letter_sink: rng.bool(),
        }
    }

    pub fn paths(&self, before: &Path) -> Vec<Path> {
        let through = |branch: &Branch| {
            let stages = [&before.stages[..], &self.stages, &branch.stages].concat();
            let parities = before.parities.iter().copied().chain(branch.parity).collect();
            let path = Path { stages, parities, sink: branch.name.clone() };
            branch.link.as_ref().map_or_else(|| vec![path.clone()], |graph| graph.paths(&path))
        };
        self.branches.iter().flat_map(through).collect()
    }

    /// Each call draws new values for whatever can change without changing where messages go.
    pub fn files(&self, rng: &mut Rng) -> Vec<(String, String)> {
        let mut text = String::from("sources:\n");
        for source in &self.sources {
            writeln!(text, "  {source}: {{ file: {{ path: version-{} }} }}", rng.u8(..8) / 6)
                .unwrap();
        }
        if self.sources.is_empty() {
            text += "  link: { pipeline: {} }\n";
        }
        writeln!(text, "stages: [{}]\nsinks:", stage_list(&self.stages, rng)).unwrap();
        let mut files = Vec::new();
        for branch in &self.branches {
            writeln!(text, "  {}:\n    stages: [{}]", branch.name, stage_list(&branch.stages, rng))
                .unwrap();
            text.extend(branch.parity.map(|parity| format!("    when: body.id % 2 == {parity}\n")));
            match &branch.link {
                Some(graph) => {
                    writeln!(text, "    pipeline: {{ to: {} }}", graph.name).unwrap();
                    files = graph.files(rng);
                }
                None => text += &sink_options(branch.breaker_per_tenant, rng),
            }
        }
        if self.has_dead_letter_sink {
            writeln!(text, "dead_letter: {{ script: '{}' }}", rng.u8(..2)).unwrap();
        }
        files.push((self.name.clone(), text));
        files
    }
}

fn random_stages(rng: &mut Rng, owner: &str, fewer_than: usize) -> Vec<Stage> {
    let count = rng.usize(..fewer_than) * usize::from(rng.u8(..4) > 0);
    let stage = |index| {
        let kinds = [
            Kind::Filter,
            Kind::Throw,
            Kind::RetryAfter,
            Kind::Priority,
            Kind::FixedDelay(rng.u64(1..4000)),
            Kind::OwnDelay,
        ];
        Stage { name: format!("{owner}-stage{index}"), kind: rng.choice(kinds).unwrap() }
    };
    (0..count).map(stage).collect()
}

fn stage_list(stages: &[Stage], rng: &mut Rng) -> String {
    let write = |Stage { name, kind }: &Stage| {
        let capacity = rng.choice(["", "", ", capacity: 5", ", capacity: 40"]).unwrap();
        let options = match kind {
            Kind::Filter => format!("filter: 'body.id % {FILTERED} != 0'"),
            Kind::Throw => format!(
                "script: 'if body.id % {THROWS} == 0 {{ throw \"poison\" }} body.edit = {}'",
                rng.u8(..2)
            ),
            Kind::RetryAfter => format!(
                "script: 'if body.id % {ASKS_FOR_RETRY} == 0 && meta.attempt == 1 {{ retry_after(\"1500ms\") }}'"
            ),
            Kind::Priority => format!("priority: {{ by: body.priority{capacity} }}"),
            Kind::FixedDelay(millis) => format!("delay: {{ for: {millis}ms{capacity} }}"),
            Kind::OwnDelay => format!("delay: {{ for: '{{{{ body.wait }}}}ms'{capacity} }}"),
        };
        format!("{{ name: {name}, {options} }}")
    };
    stages.iter().map(write).collect::<Vec<_>>().join(", ")
}

fn sink_options(breaker_per_tenant: bool, rng: &mut Rng) -> String {
    let key = if breaker_per_tenant { ", key: body.tenant" } else { "" };
    let options = [
        "script: '0'".to_owned(),
        format!("concurrency: {}", rng.choice([1, 1, 2, 8]).unwrap()),
        format!(
            "batch: {{ count: {}, linger: {}ms }}",
            rng.choice([1, 1, 3, 20]).unwrap(),
            rng.choice([0, 0, 30]).unwrap()
        ),
        format!("retry: {{ attempts: {ATTEMPTS}, backoff: {}ms }}", rng.choice([5, 400]).unwrap()),
        format!(
            "breaker: {{ failures: {}, cooldown: {}ms{key} }}",
            rng.choice([1, 5]).unwrap(),
            rng.choice([50, 2000]).unwrap()
        ),
    ];
    options.iter().map(|line| format!("    {line}\n")).collect()
}

impl Path {
    /// Whether the message must either reach the sink or die on the way, given that it is not discarded.
    pub fn takes(&self, id: u64) -> bool {
        self.parities.iter().all(|&parity| id % 2 == parity)
            && !(self.has(Kind::Filter) && id.is_multiple_of(FILTERED))
    }

    pub fn has(&self, kind: Kind) -> bool {
        self.stages.iter().any(|stage| stage.kind == kind)
    }

    pub fn passes_through(&self, step: &str) -> bool {
        let name = step.rsplit('/').next().unwrap();
        name == self.sink || self.stages.iter().any(|stage| stage.name == name)
    }

    pub fn shortest_time(&self, id: u64, own_wait: u64) -> Duration {
        let wait = |stage: &Stage| match stage.kind {
            Kind::FixedDelay(millis) => Duration::from_millis(millis),
            Kind::OwnDelay => Duration::from_millis(own_wait),
            Kind::RetryAfter if id.is_multiple_of(ASKS_FOR_RETRY) => SCRIPT_RETRY,
            _ => Duration::ZERO,
        };
        self.stages.iter().map(wait).sum()
    }

    /// A key has one priority, so only these stages change the order in which a key reaches the sink.
    pub fn keeps_order(&self) -> bool {
        !self.has(Kind::OwnDelay) && !self.has(Kind::RetryAfter)
    }
}
