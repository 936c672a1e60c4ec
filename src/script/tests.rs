use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::*;
use crate::clock::Clock;
use crate::yaml::{self, Settings, SourceFile, Span, Text};

const PLUGIN: &str =
    "const BONUS = 2;\nfn boost(n) {\n  if n < 0 { throw \"negative\" }\n  n + global::BONUS\n}";

thread_local!(static PLUGINS: Plugins = {
    let file = SourceFile { path: "plugins/score.rhai".into(), text: PLUGIN.into() };
    Plugins::compile(&[Arc::new(file)], Clock::System, &mut yaml::Diagnostics::default())
});

pub fn with_compiler<T>(
    source: &str,
    compile: impl FnOnce(&Compiler<'_>, &Text) -> Result<T, yaml::Error>,
) -> Result<T, yaml::Error> {
    let file = SourceFile { path: "p.yaml".into(), text: source.into() };
    let text = Text { text: source.into(), span: Span { start: 0, end: source.len() } };
    let settings: Settings = [("HOST".into(), "h/{{ x }}".into())].into_iter().collect();
    PLUGINS.with(|plugins| {
        let compiler = Compiler::new(&file, &settings, plugins);
        let compiled = compile(&compiler, &text);
        compiler.take_mistakes().into_iter().next().map_or(compiled, Err)
    })
}

fn script(source: &str) -> Script {
    with_compiler(source, |compiler, text| compiler.expression(text)).unwrap()
}

fn apply(source: &str, mut message: Message) -> Result<Message, Stop> {
    script(source).run(&message, &mut Scanner::default())?.1.apply(&mut message);
    Ok(message)
}

fn edited(source: &str, payload: &str) -> String {
    String::from_utf8(apply(source, Message::of(payload)).unwrap().bytes().into()).unwrap()
}

fn value(source: &str, payload: &str) -> String {
    script(source).value(&Message::of(payload), &mut Scanner::default()).unwrap().to_string()
}

fn fault(source: &str, payload: &str) -> Fault {
    apply(source, Message::of(payload)).unwrap_err().into_fault()
}

fn render(source: &str, escape: Escape, value: &str) -> Result<String, String> {
    let template = with_compiler(source, |compiler, text| compiler.template(text, escape)).unwrap();
    let message = Message::of(&serde_json::json!({ "x": value }).to_string());
    template
        .render(&message, &mut Scanner::default())
        .map(Into::into)
        .map_err(|stop| stop.into_fault().error)
}

#[test]
fn untouched_fields_keep_their_bytes_and_order() {
    let json = r#"{ "z": 1.50, "big": 123456789012345678901234, "o": {"y":"\u00e9", "x": 1}, "l": [1e2, 2] }"#;
    assert_eq!(
        edited("body.o.x += 1; body.l.push(3); body.b = 1; body.a = body.keys().len()", json),
        r#"{ "z": 1.50, "big": 123456789012345678901234, "o": {"y":"\u00e9", "x": 2}, "l": [1e2,2,3],"b":1,"a":5 }"#
    );
    assert_eq!(
        edited("body.remove(\"z\"); body.remove(\"o\")", json),
        r#"{ "big": 123456789012345678901234, "l": [1e2, 2] }"#
    );
    assert_eq!(value("type_of(body.big) + body.big", json), "string123456789012345678901234");
}

#[test]
fn a_payload_that_nothing_reads_is_not_parsed() {
    assert_eq!(edited("headers.seen = 1", "not json"), "not json");
    assert_eq!(edited("body = #{ text: raw, at: 1 }", "not json"), r#"{"text":"not json","at":1}"#);
    assert_eq!(fault("body.x", "not json").reason, "malformed");
}

#[test]
fn a_missing_field_is_unit_at_any_depth() {
    assert_eq!(value("body.a.b.c ?? 7", "{}"), "7");
    assert_eq!(value("let missing = body.a.b; missing ?? 7", r#"{"a":null}"#), "7");
    assert_eq!(fault("body.a.b = 1", "{}").reason, "script");
}

#[test]
fn text_is_not_lost_by_trimming_it_or_made_up_by_joining() {
    let tidy = r#"body.a = body.a.trim(); body.b = body.b.replace("-", '+'); body.c.trim()"#;
    assert_eq!(edited(tidy, r#"{"a":" x ","b":"1-2","c":" y"}"#), r#"{"a":"x","b":"1+2","c":"y"}"#);
    assert!(fault(r#"key = "a:" + body.id"#, "{}").error.contains("missing field"));
    assert_eq!(edited("body.first = body.items[0] ?? 0", "{}"), r#"{"first":0}"#);
}

#[test]
fn a_field_can_have_a_reserved_name() {
    assert_eq!(
        value(
            "body.default + body.in + body?.private.null + body.new.type_of()",
            r#"{"default":"a","in":"b","private":{"null":"c"}}"#
        ),
        "abc()"
    );
}

#[test]
fn comparing_a_number_with_anything_else_is_an_error() {
    for source in [
        "body.none > 1",
        "body.text <= 1.5",
        "body.text == 5",
        "5 != body.text",
        "1 < body.list",
        "body.yes >= 1",
    ] {
        assert!(
            fault(source, r#"{"text":"5","list":[],"yes":true}"#).error.contains("cannot compare"),
            "{source}"
        );
    }
    assert_eq!(value("body.none == 1", "{}"), "false");
}

#[test]
fn errors_name_their_line_in_the_script_or_the_plugin() {
    assert_eq!(value("score::boost(body.n)", r#"{"n":1}"#), "3");
    assert_eq!(fault("let a = 1;\nthrow \"no\"", "{}"), Fault::new("no", "p.yaml:2: no"));
    assert_eq!(
        fault("score::boost(-1)", "{}"),
        Fault::new("negative", "plugins/score.rhai:3: negative")
    );
    assert_eq!(fault("\n1.trim()", "{}").error, "p.yaml:2: Function not found: trim (i64)");
}

#[test]
fn verdicts_cannot_be_caught() {
    let outcome = |source| apply(source, Message::of("{}")).unwrap_err();
    assert_eq!(outcome("try { discard(\"spam\") } catch { }"), Stop::Discard("spam".into()));
    assert_eq!(
        outcome("[1].map(|n| retry_after(\"2s\"))"),
        Stop::Retry(Some(Duration::from_secs(2)))
    );
}

#[test]
fn key_headers_and_ctx_are_written_and_the_rest_is_read_only() {
    let mut message = Message::of("{}");
    ["a", "b", "a"].into_iter().for_each(|name| message.headers.push(name, name.to_owned()));
    let message = apply(
        "key = 7; headers.b = (); headers.c = headers.a + meta.attempt; ctx.n = [1]",
        message,
    )
    .unwrap();
    let headers: Vec<_> =
        message.headers.iter().map(|h| (h.name.as_str(), h.value.bytes().unwrap())).collect();
    assert_eq!(headers, [("a", &b"a"[..]), ("a", b"a"), ("c", b"a1")]);
    assert_eq!(
        (message.key.as_deref(), message.ctx.as_deref()),
        (Some(&b"7"[..]), Some(&br#"{"n":[1]}"#[..]))
    );
    for source in ["raw = \"x\"", "meta.id = 1", "vars.x = 1"] {
        assert_eq!(fault(source, "{}").reason, "script", "{source}");
    }
}

#[test]
fn the_library_gives_the_published_answers() {
    let cases = [
        (
            r#"hmac_sha256("Jefe", "what do ya want for nothing?")"#,
            "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843",
        ),
        (r#"sha1("abc")"#, "a9993e364706816aba3e25717850c26c9cd0d89d"),
        (r#"base64_decode(base64_encode("é")) + base64_encode("foob")"#, "éZm9vYg=="),
        (r#"format_time(parse_time("2030-07-01T12:00:00Z"), "%H:%M", "Asia/Shanghai")"#, "20:00"),
        (
            r#"format_time(parse_time("01.07.2030 14:00", "%d.%m.%Y %H:%M", "Europe/Berlin"))"#,
            "2030-07-01T12:00:00Z",
        ),
        (r#"captures("ab-12", "(\\w+)-(\\d+)")[2] + replace_matches("a1b", "\\d", "_")"#, "12a_b"),
        (r#"to_json(parse_json("[1, {\"a\": null}]"))"#, r#"[1,{"a":null}]"#),
        (r#"secure_eq("a", "a") && !secure_eq((), ()) && uuid() != uuid()"#, "true"),
    ];
    cases
        .into_iter()
        .for_each(|(source, expected)| assert_eq!(value(source, "{}"), expected, "{source}"));
}

#[test]
fn one_call_cannot_ask_for_unbounded_memory() {
    for source in
        ["let a = []; a.pad(1 << 40, 0)", "let s = \"\"; s.pad(1 << 40, 'x')", "blob(1 << 40)"]
    {
        assert!(fault(source, "{}").error.contains("MiB of memory"), "{source}");
    }
    assert!(fault("fn f(n) { f(n + 1) } f(0)", "{}").error.contains("Stack overflow"));
}

#[test]
fn a_value_stays_a_value_wherever_a_template_is_used() {
    assert_eq!(
        render("http://h/{{ body.x }}?q={{ body.x }}", Escape::Url, "a/b?c&é").unwrap(),
        "http://h/a%2Fb%3Fc%26%C3%A9?q=a%2Fb%3Fc%26%C3%A9"
    );
    assert_eq!(
        render("http://{{ body.x }}/a", Escape::Url, "u@h:1/").unwrap(),
        "http://u%40h:1%2F/a"
    );
    assert_eq!(render("{{ body.x }}", Escape::Url, "http://h/a?b").unwrap(), "http://h/a?b");
    assert!(render("http://h/a/{{ body.x }}/b", Escape::Url, "..").is_err());
    assert_eq!(render("out/{{ body.x }}.log", Escape::Path, "../é").unwrap(), "out/..%2Fé.log");
    assert_eq!(render("out/{{ body.x }}/f", Escape::Path, "..").unwrap(), "out/%2E%2E/f");
    assert!(
        render("{{ body.x }}", Escape::Path, "/etc/x").is_err()
            && render("{{ body.x }}", Escape::Path, "a/../../x").is_err()
    );
    assert!(
        render("v {{ body.x }}", Escape::Header, "a\r\nb: c").unwrap_err().contains("line break")
    );
    assert!(render("a{{ body.missing }}", Escape::None, "").unwrap_err().contains("missing field"));
    assert_eq!(
        render("${HOST}{{ #{ a: #{ b: \"}}\" }}.a.b }}", Escape::None, "").unwrap(),
        "h/{{ x }}}}"
    );
}

fn expression() -> impl Strategy<Value = String> {
    let atoms = [
        "body.a",
        "body.b",
        "body.c",
        "body.a.a",
        "body.b.c.a",
        "body[\"a\"]",
        "body[\"b\"].a",
        "body.a[\"b\"]",
        "body?.a?.b",
        "key",
        "headers.h",
        "headers.none",
        "vars.none",
        "0",
        "1",
        "-3",
        "9223372036854775807",
        "1.0",
        "0.1",
        "1e300",
        "\"\"",
        "\"a\"",
        "\"1\"",
        "true",
        "false",
        "()",
    ];
    let operators =
        ["==", "!=", "<", "<=", ">", ">=", "+", "-", "*", "/", "%", "&&", "||", "??", "??", "=="];
    // Most random expressions are type errors, so some are steered towards having a value.
    let numbers = || {
        prop::sample::select(vec![
            "(body.a ?? 2)",
            "(body.c.a ?? 0.5)",
            "1",
            "-3",
            "1.0",
            "9223372036854775807",
        ])
    };
    let numeric = (numbers(), prop::sample::select(operators[..11].to_vec()), numbers())
        .prop_map(|(l, op, r)| format!("({l} {op} {r})"));
    prop_oneof![3 => prop::sample::select(atoms.to_vec()).prop_map(String::from), 1 => numeric].prop_recursive(2, 3, 2, move |inner| {
        prop_oneof![
            6 => (inner.clone(), prop::sample::select(operators.to_vec()), inner.clone()).prop_map(|(l, op, r)| format!("({l} {op} {r})")),
            1 => inner.clone().prop_map(|operand| format!("!({operand})")),
            1 => (inner.clone(), inner.clone(), inner.clone()).prop_map(|(c, t, e)| format!("(if {c} != () {{ {t} }} else {{ {e} }})")),
            1 => (inner.clone(), inner).prop_map(|(set, value)| format!("({{ body.a = {set}; {value} }})")),
        ]
    })
}

fn program() -> impl Strategy<Value = String> {
    let target = || {
        prop::sample::select(vec!["body.a", "body.c", "body.z", "body[\"y y\"]", "body.d", "key"])
    };
    let statement = prop_oneof![
        expression(),
        (target(), expression()).prop_map(|(target, value)| format!("{target} = {value}")),
        (expression(), target(), expression())
            .prop_map(|(c, target, value)| format!("if {c} == () {{ {target} = {value} }}")),
    ];
    (prop::collection::vec(statement, 1..3), any::<bool>())
        .prop_map(|(all, ended)| all.join("; ") + if ended { ";" } else { "" })
}

pub fn document() -> impl Strategy<Value = String> {
    let scalars = [
        "null",
        "true",
        "false",
        "0",
        "1",
        "-0",
        "1.0",
        "1.00",
        "0.1",
        "-3",
        "1e300",
        "1E999",
        "9223372036854775807",
        "99999999999999999999",
        "\"\"",
        "\"a\"",
        "\"\\u0061\"",
        "\"1\"",
        "\"é\\n\"",
        "[]",
        "[1, {}]",
    ];
    let object = |value: BoxedStrategy<String>| {
        let name = prop::sample::select(vec!["\"a\"", "\"b\"", "\"c\"", "\"\\u0061\"", "\"x\""]);
        let member = (name, prop::sample::select(vec!["", " ", "\n "]), value)
            .prop_map(|(n, gap, v)| format!("{gap}{n}{gap}:{gap}{v}{gap}"));
        prop::collection::vec(member, 0..5).prop_map(|members| format!("{{{}}}", members.join(",")))
    };
    let value = prop::sample::select(scalars.to_vec())
        .prop_map(String::from)
        .prop_recursive(2, 4, 2, object);
    prop_oneof![20 => object(value.clone().boxed()), 1 => value, 1 => Just("{\"a\":".to_owned())]
}

#[test]
fn the_lowered_path_agrees_with_rhai() {
    let cases = Config::default().cases.max(8000);
    let mut runner = TestRunner::new(Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    });
    let answered = std::cell::Cell::new(0);
    let inputs = (
        program(),
        document(),
        prop::option::of(prop::sample::select(vec![&b"a"[..], b"1", b"\xFF"])),
    );
    let outcome = runner.run(&inputs, |(source, payload, key)| {
        // Rhai refuses some of these at load, such as `x && 0`.
        let Ok(script) = with_compiler(&source, |compiler, text| compiler.expression(text)) else {
            return Ok(());
        };
        let mut message = Message::of(&payload);
        message.key = key.map(Bytes::from_static);
        message.headers.push("h", "a".to_owned());
        let lowered = script
            .lowered
            .as_ref()
            .and_then(|program| program.run(&message, &mut Scanner::default(), &script.usage));
        if let Some((value, changes)) = lowered {
            answered.set(answered.get() + 1);
            let rhai = bind::run(&script, &message, &mut Scanner::default())
                .map(|(value, changes)| (format!("{value:?}"), changes));
            prop_assert_eq!(Ok((format!("{value:?}"), changes)), rhai);
        }
        Ok(())
    });
    outcome.unwrap();
    assert!(
        answered.get() > cases / 8,
        "only {} of {cases} cases took the lowered path",
        answered.get()
    );
}

#[test]
fn the_shipped_job_takes_the_lowered_path() {
    for source in [
        "body.priority ?? 0",
        "body.priority = body.priority ?? 0",
        r#"body.status != "draft" && body.amount > 100"#,
    ] {
        let (script, message) = (script(source), Message::of(r#"{"status":"new","amount":3}"#));
        assert!(
            script
                .lowered
                .as_ref()
                .unwrap()
                .run(&message, &mut Scanner::default(), &script.usage)
                .is_some(),
            "{source}"
        );
    }
}
