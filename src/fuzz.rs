//! Mutation fuzzing of the parsers written here. Each target runs a few thousand seeded inputs with the
//! other tests; `HUMPYARD_FUZZ_SECONDS=180 cargo test --lib fuzz` runs each for that long.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::Value;

use crate::clock::{Clock, Time};
use crate::formats::{Format, Reading};
use crate::message::json::{self, Document, Edit, Scanner};
use crate::message::{Death, Message, Share, Station};
use crate::pipeline::{Files, Plan};
use crate::script::Escape;
use crate::script::tests::with_compiler;
use crate::store::Role;
use crate::yaml::{Settings, SourceFile};

const QUICK_RUNS: usize = 2000;
const TOKENS: &[&str] = &[
    "{{",
    "}}",
    "${",
    "$${",
    ":-",
    "\"",
    "'",
    "`",
    "\\",
    "\\u00e9",
    "\\ud800",
    "é",
    "汉",
    "\u{feff}",
    "\n",
    "\r",
    "\t",
    ",",
    ";",
    ": ",
    "- ",
    "{",
    "}",
    "[",
    "]",
    "#{",
    "&a ",
    "*a",
    "<<: ",
    "|",
    "null",
    "-0",
    "1e999",
    "99999999999999999999",
    "..",
    "/",
    "%",
    "\0",
    "body.x",
    "0s",
    "999999999d",
];

fn mutate(input: &mut Vec<u8>, other: &[u8], rng: &mut Rng) {
    let at = rng.usize(..=input.len());
    let end = input.len().min(at + rng.usize(..12));
    let replacement = match rng.u8(..5) {
        0 => Vec::new(),
        1 => vec![rng.u8(..)],
        2 => other[rng.usize(..=other.len())..].iter().take(rng.usize(..40)).copied().collect(),
        _ => rng.choice(TOKENS).unwrap().as_bytes().repeat(rng.usize(1..3)),
    };
    input.splice(at..if rng.bool() { at } else { end }, replacement);
}

/// `target` says whether the input was accepted. Accepted inputs are mutated further.
fn fuzz<S: AsRef<[u8]>>(seeds: &[S], target: impl Fn(&[u8]) -> bool) {
    let seconds =
        std::env::var("HUMPYARD_FUZZ_SECONDS").map_or(0, |seconds| seconds.parse().unwrap());
    let (deadline, mut rng) =
        (Instant::now() + Duration::from_secs(seconds), Rng::with_seed(seconds));
    let mut corpus: Vec<_> = seeds.iter().map(|seed| seed.as_ref().to_vec()).collect();
    assert!(corpus.iter().all(|seed| target(seed)), "a seed is refused");
    let (mut runs, mut accepted) = (0, 0);
    while runs < QUICK_RUNS || Instant::now() < deadline {
        let mut input = rng.choice(&corpus).unwrap().clone();
        for _ in 0..rng.usize(1..4) {
            mutate(&mut input, rng.choice(&corpus).unwrap(), &mut rng);
        }
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| target(&input)));
        if outcome.unwrap_or_else(|_| panic!("on the input b\"{}\"", input.escape_ascii()))
            && input.len() < 4096
        {
            accepted += 1;
            corpus.push(input);
            if corpus.len() > 200 {
                corpus.swap_remove(rng.usize(seeds.len()..corpus.len()));
            }
        }
        runs += 1;
    }
    println!("{runs} inputs, {accepted} accepted");
    assert!(accepted > 0 && accepted < runs, "the inputs do not reach both sides of the parser");
}

#[test]
fn templates() {
    fuzz(
        &[
            "http://h/{{ body.x }}?a={{ `}}${body.x}` }}&${HOST}",
            "é{{ #{ a: '}' }.a }}$${x}{{ body.x }}",
        ],
        |input| {
            let source = String::from_utf8_lossy(input);
            let Ok(template) =
                with_compiler(&source, |compiler, text| compiler.template(text, Escape::Header))
            else {
                return false;
            };
            let rendered =
                template.render(&Message::of(r#"{"x":"\r\ninjected"}"#), &mut Scanner::default());
            assert!(!rendered.is_ok_and(|text| text.contains("\r\ninjected")));
            true
        },
    );
}

#[test]
fn settings() {
    let settings: Settings = [("A".into(), "${B}é".into())].into_iter().collect();
    fuzz(&["x${A}y$${z}${B:-d}", "${A:-}"], |input| {
        let text = String::from_utf8_lossy(input);
        assert_eq!(
            settings.fill(&text.replace("${", "$${")).as_deref(),
            Ok(&*text),
            "escaping gives the text back"
        );
        settings.fill(&text).is_ok()
    });
}

#[test]
fn json_editing() {
    fuzz(
        &[r#"{"a":1, "b" : {"c":[1.0,"\u00e9"]},"\u0061":null,"ddd":"x"}"#, " {} ", "[1]"],
        |input| {
            let (mut members, mut edited) = (Vec::new(), Vec::new());
            let (scanned, parsed) =
                (Document::scan(input, &mut members), serde_json::from_slice::<Value>(input));
            let (Ok(document), Ok(mut expected)) = (scanned.as_ref(), parsed) else {
                assert!(
                    scanned.is_ok() || serde_json::from_slice::<Value>(input).is_err(),
                    "valid JSON is refused"
                );
                return false;
            };
            assert_eq!(
                serde_json::from_slice::<Value>(&json::compact(input).unwrap()).unwrap(),
                expected
            );
            let Some(object) = expected.as_object_mut() else { return true };
            let edit = |name: &[u8], _: &[u8]| {
                Ok::<_, ()>(
                    [Edit::Keep, Edit::Remove, Edit::Replace(b"0".into())]
                        .into_iter()
                        .nth(name.len() % 3)
                        .unwrap(),
                )
            };
            document.splice(edit, [("new\"", &b"1"[..])], &mut edited).unwrap();
            object.retain(|name, _| name.len() % 3 != 1);
            object
                .iter_mut()
                .filter(|(name, _)| name.len() % 3 == 2)
                .for_each(|(_, value)| *value = 0.into());
            object.insert("new\"".into(), 1.into());
            assert_eq!(serde_json::from_slice::<Value>(&edited).unwrap(), expected);
            true
        },
    );
}

#[test]
fn stored_records() {
    let mut message = Message::of(r#"{"a":1}"#);
    message.headers.push("h", "v".to_owned());
    message.remember("c", b"1");
    message.meta.rare_mut().share = Some(Share::whole(1, 2));
    let station = Station::new(Role::Sink, "p", "s");
    message.meta.death = Some(
        Death { station, reason: "r".into(), error: "e".into(), attempts: 1, time: Time(5) }.into(),
    );
    fuzz(&[message.encode(), Message::of("").encode()], |input| {
        let Ok(mut message) = Message::decode(input) else { return false };
        assert_eq!(Message::decode(&message.encode()).unwrap().encode(), message.encode());
        serde_json::to_string(&message.view()).unwrap();
        message.remember("c", b"2");
        message.meta.narrow_share(1, 3);
        true
    });
}

#[test]
fn pipeline_files() {
    let seeds = [
        include_str!("../pipelines/quickstart/quickstart.yaml"),
        include_str!("../pipelines/order-timeout/orders.yaml"),
    ];
    fuzz(&seeds, |input| {
        let file =
            SourceFile { path: "p.yaml".into(), text: String::from_utf8_lossy(input).into() };
        let files = Files { pipelines: vec![Arc::new(file)], plugins: Vec::new() };
        Plan::compile(&files, &Settings::default(), Clock::System)
            .map_err(|errors| errors.render(false))
            .is_ok()
    });
}

#[test]
fn tables() {
    fuzz(&["Title\n\na;b\r\n1;\"x\n\"\"y\"\n2;z\n", "a,b,\n1,2,\n"], |input| {
        let mut records = Reading { format: Format::Csv, ..Reading::default() }
            .records(std::io::Cursor::new(input.to_vec()));
        let all: Vec<_> = std::iter::from_fn(|| records.read().unwrap()).flatten().collect();
        assert!(all.is_sorted_by(|a, b| a.line < b.line));
        assert!(all.iter().all(|record| record.fault.is_some()
            || serde_json::from_slice::<Value>(&record.payload).is_ok()));
        all.iter().all(|record| record.fault.is_none())
    });
}
