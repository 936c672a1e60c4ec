//! Finds the mistakes in a script that Rhai would notice only when a message came, and explains those
//! that it does notice.

use rhai::{
    AST, ASTNode, Engine, Expr, FnCallExpr, FuncInfo, ParseErrorType, Position, Scope, Stmt,
};

use super::Plugins;
use super::usage::VARIABLES;
use crate::yaml::{Error, did_you_mean};

/// Rhai's evaluator answers these itself.
const BUILT_IN: [&str; 8] =
    ["Fn", "call", "curry", "contains", "is_def_fn", "is_def_var", "is_shared", "type_of"];
const HTTP: [&str; 5] = ["get", "delete", "post", "put", "patch"];
pub const META: [&str; 21] = [
    "id",
    "source",
    "time",
    "attempt",
    "priority",
    "job",
    "params",
    "signal",
    "topic",
    "partition",
    "offset",
    "exchange",
    "routing_key",
    "message_id",
    "batch_index",
    "file",
    "file_size",
    "file_written",
    "line",
    "index",
    "scheduled",
];
/// What other languages call things.
const FOREIGN: [(&[&str], &str); 9] = [
    (&["msg", "message", "payload", "event", "root", "data", "value"], "body"),
    (&["None", "NULL", "undefined"], "()"),
    (&["True"], "true"),
    (&["False"], "false"),
    (&["toUpperCase", "upper", "uppercase", "to_uppercase"], "to_upper"),
    (&["toLowerCase", "lower", "lowercase", "to_lowercase"], "to_lower"),
    (&["length", "size"], "len"),
    (&["includes"], "contains"),
    (&["strip"], "trim"),
];

pub struct Mistake {
    pub error: Error,
    /// In the script's own text.
    pub offset: usize,
}

pub fn parse(engine: &Engine, source: &str, plugins: &[&str]) -> Result<AST, Mistake> {
    let mut scope = Scope::new();
    for name in VARIABLES {
        scope.push(name, ());
    }
    engine.compile_with_scope(&scope, source).map_err(|rhai::ParseError(cause, position)| Mistake {
        error: explain(&cause, source, plugins),
        offset: offset_of(source, position),
    })
}

fn explain(cause: &ParseErrorType, source: &str, plugins: &[&str]) -> Error {
    let invalid = || Error::new(format!("invalid Rhai: {cause}"));
    let words = words(source);
    match cause {
        ParseErrorType::VariableUndefined(name) => {
            let known = Vec::from_iter(
                VARIABLES.into_iter().chain(declared(source)).filter(|known| known != name),
            );
            let usual =
                format!("a script has {}; text needs quotes: \"{name}\"", VARIABLES.join(", "));
            Error::new(format!("unknown variable `{name}`"))
                .help(suggest(name, &known, &VARIABLES).unwrap_or(usual))
        }
        ParseErrorType::ModuleUndefined(name) if name == "http" => {
            Error::new("only a `script` sink has `http::`")
                .help("to make a request in a stage, use `call`")
        }
        ParseErrorType::ModuleUndefined(name) => {
            let usual =
                format!("there is no `{name}.rhai` in the plugins folder, which `--plugins` names");
            Error::new(format!("unknown plugin `{name}`"))
                .help(did_you_mean(name, plugins).unwrap_or(usual))
        }
        ParseErrorType::Reserved(word) if word == "$" => {
            Error::new("settings are not filled in within Rhai")
                .help("pass the setting through `vars`")
        }
        ParseErrorType::Reserved(word) => {
            Error::new(format!("`{word}` is a reserved word in Rhai"))
                .help(format!("as a key, write it in quotes: \"{word}\"; for null, write `()`"))
        }
        ParseErrorType::BadInput(rhai::LexError::MalformedChar(_)) => {
            invalid().help("text is in double quotes")
        }
        _ if words.contains(&"and") || words.contains(&"or") => {
            invalid().help("write `&&` for and, `||` for or")
        }
        _ => invalid(),
    }
}

fn words(source: &str) -> Vec<&str> {
    source.split(|c| !is_in_a_name(c)).filter(|word| !word.is_empty()).collect()
}

fn is_in_a_name(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

fn declared(source: &str) -> Vec<&str> {
    words(source)
        .windows(2)
        .filter(|pair| matches!(pair[0], "let" | "const" | "for"))
        .map(|pair| pair[1])
        .collect()
}

/// `offered` are the names that may stand in for a foreign one here.
fn suggest(name: &str, known: &[&str], offered: &[&str]) -> Option<String> {
    let fits = |own: &str| offered.contains(&own) || matches!(own, "()" | "true" | "false");
    let foreign = FOREIGN.iter().find(|(theirs, own)| theirs.contains(&name) && fits(own));
    foreign.map(|(_, own)| format!("did you mean `{own}`?")).or_else(|| did_you_mean(name, known))
}

/// The calls of functions that do not exist, and the misspelt fields of `meta`.
pub fn find(engine: &Engine, ast: &AST, source: &str, plugins: &Plugins) -> Vec<Mistake> {
    const MAX_MISTAKES: usize = 20;
    let (checker, mut found) = (Checker { engine, ast, source, plugins }, Vec::new());
    ast.walk(&mut |path| {
        let mistake = match path.last() {
            Some(ASTNode::Expr(Expr::FnCall(call, at)) | ASTNode::Stmt(Stmt::FnCall(call, at))) => {
                checker.call(call).map(|error| (error, *at))
            }
            Some(ASTNode::Expr(Expr::Dot(chain, ..))) => checker.after_dot(&chain.lhs, &chain.rhs),
            _ => None,
        };
        found.extend(mistake.map(|(error, at)| Mistake { error, offset: offset_of(source, at) }));
        found.len() < MAX_MISTAKES
    });
    found
}

struct Checker<'a> {
    engine: &'a Engine,
    ast: &'a AST,
    source: &'a str,
    plugins: &'a Plugins,
}

impl Checker<'_> {
    fn call(&self, call: &FnCallExpr) -> Option<Error> {
        let (name, count) = (call.name.as_str(), call.args.len());
        if call.namespace.is_empty() {
            return name.starts_with(char::is_alphabetic).then(|| self.function(name))?;
        }
        let module = call.namespace.root();
        if module == "http" && !self.plugins.names().contains(&module) {
            return (!HTTP.contains(&name))
                .then(|| Error::unknown("function of `http::`", name, &HTTP));
        }
        let functions = self.plugins.functions(module)?;
        match functions
            .iter()
            .filter(|(own, _)| own == name)
            .min_by_key(|(_, takes)| takes.abs_diff(count))
        {
            Some(&(_, takes)) => (takes != count).then(|| {
                Error::new(format!(
                    "`{module}::{name}` takes {takes} argument{}, not {count}",
                    if takes == 1 { "" } else { "s" }
                ))
            }),
            None => {
                let names = Vec::from_iter(functions.iter().map(|(name, _)| name));
                Some(Error::unknown(&format!("function of `{module}::`"), name, &names))
            }
        }
    }

    fn function(&self, name: &str) -> Option<Error> {
        let own = || self.ast.iter_functions().map(|function| function.name).chain(BUILT_IN);
        let is_named = |function: FuncInfo<'_>| {
            (function.namespace.is_empty() && function.metadata.name == name).then_some(())
        };
        if own().any(|own| own == name)
            || !self.engine.collect_fn_metadata(None, is_named, true).is_empty()
        {
            return None;
        }
        let library = self.engine.collect_fn_metadata(
            None,
            |function| function.namespace.is_empty().then(|| function.metadata.name.clone()),
            true,
        );
        let known = Vec::from_iter(
            own()
                .chain(library.iter().map(|name| name.as_str()))
                .filter(|name| name.starts_with(char::is_alphabetic)),
        );
        let has_it = |plugin: &&str| {
            self.plugins.functions(plugin).is_some_and(|all| all.iter().any(|(own, _)| own == name))
        };
        let in_plugin = self
            .plugins
            .names()
            .into_iter()
            .find(has_it)
            .map(|plugin| format!("did you mean `{plugin}::{name}`?"));
        let closure = declared(self.source)
            .contains(&name)
            .then(|| format!("did you mean `{name}.call(...)`?"));
        Some(Error {
            help: closure.or(in_plugin).or_else(|| suggest(name, &known, &known)),
            ..Error::new(format!("there is no function `{name}`"))
        })
    }

    fn after_dot(&self, left: &Expr, right: &Expr) -> Option<(Error, Position)> {
        let method = |expr: &Expr| match expr {
            // A map's field can hold a function, so a name that is assigned to somewhere may be one.
            Expr::MethodCall(call, at) if !self.may_be_a_field(&call.name) => {
                Some((self.function(&call.name)?, *at))
            }
            _ => None,
        };
        let first =
            if let Expr::Dot(rest, ..) | Expr::Index(rest, ..) = right { &rest.lhs } else { right };
        if let (Expr::Variable(variable, ..), Expr::Property(field, at)) = (left, first)
            && variable.1 == "meta"
            && !META.contains(&field.2.as_str())
            && let Some(near) =
                META.iter().find(|known| strsim::damerau_levenshtein(known, &field.2) == 1)
            && !self.has_its_own_meta()
        {
            return Some((
                Error::new(format!("`meta` has no `{}`", field.2))
                    .help(format!("did you mean `{near}`?")),
                *at,
            ));
        }
        method(first)
    }

    fn has_its_own_meta(&self) -> bool {
        declared(self.source).contains(&"meta")
            || self.ast.iter_functions().any(|function| function.params.contains(&"meta"))
    }

    fn may_be_a_field(&self, name: &str) -> bool {
        let names_it = |text: &str| {
            let is_set = |at: usize| {
                text[at + name.len()..].trim_start_matches(['"', ']', ' ']).starts_with([':', '='])
            };
            text.match_indices(name)
                .any(|(at, _)| is_set(at) && !text[..at].ends_with(is_in_a_name))
        };
        names_it(self.source) || self.plugins.texts().any(names_it)
    }
}

/// The byte offset of a Rhai position; the end of the text if there is none.
pub fn offset_of(source: &str, position: Position) -> usize {
    let Some(line) = position.line() else { return source.trim_end().len() };
    let line_start: usize = source.split_inclusive('\n').take(line - 1).map(str::len).sum();
    let columns = source[line_start..].chars().take(position.position().unwrap_or(1) - 1);
    (line_start + columns.map(char::len_utf8).sum::<usize>()).min(source.trim_end().len())
}
