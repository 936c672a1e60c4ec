//! The plugins folder. Each file is both a script that a stage can run and a module of functions.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use rhai::{AST, Engine, Module, ParseError, Scope, Shared, Stmt};

use super::engine;
use super::usage::{Usage, VARIABLES};
use crate::clock::Clock;
use crate::yaml::{Diagnostics, Error, SourceFile, Span};

pub struct Plugins {
    pub(super) engine: Arc<Engine>,
    library: [Shared<Module>; 2],
    by_name: BTreeMap<String, Plugin>,
}

struct Plugin {
    file: Arc<SourceFile>,
    module: Shared<Module>,
    usage: Usage,
}

impl Plugins {
    pub fn compile(files: &[Arc<SourceFile>], clock: Clock) -> Result<Self, Diagnostics> {
        let name = |file: &SourceFile| {
            file.path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
        };
        let library = engine::library(clock);
        // Plugins may call each other, so every name must be known before any is compiled.
        let mut names_only = engine::new(&library);
        for name in files.iter().map(|file| name(file)).chain(["http".into()]) {
            names_only.register_static_module(name, Module::new().into());
        }
        let (mut by_name, mut errors) = (BTreeMap::new(), Diagnostics::default());
        for file in files {
            match Plugin::compile(file, &names_only) {
                Ok(plugin) => _ = by_name.insert(name(file), plugin),
                Err(error) => errors.0.push(error.in_file(file)),
            }
        }
        let engine = Arc::new(with_modules(engine::new(&library), &by_name));
        errors.or(Self { engine, library, by_name })
    }

    /// An engine that also has `extra`, as `name::`.
    pub(super) fn engine_with(&self, name: &str, extra: Module) -> Arc<Engine> {
        let mut engine = with_modules(engine::new(&self.library), &self.by_name);
        engine.register_static_module(name, extra.into());
        Arc::new(engine)
    }

    pub(super) fn file(&self, file_name: &str) -> Result<&Arc<SourceFile>, Error> {
        let name = file_name.strip_suffix(".rhai").unwrap_or(file_name);
        self.by_name.get(name).map(|plugin| &plugin.file).ok_or_else(|| {
            let known: Vec<_> = self.by_name.keys().map(|name| format!("{name}.rhai")).collect();
            let mut error = Error::unknown("plugin", file_name, &known);
            error.help.get_or_insert("the plugins folder is empty; `--plugins` names it".into());
            error
        })
    }

    /// Hashes every plugin that `usage` can reach, and says whether one may ask for a retry.
    pub(super) fn trace(&self, usage: &Usage, state: &mut impl Hasher) -> bool {
        let (mut seen, mut may_retry) = (BTreeSet::new(), false);
        let mut pending: Vec<_> = usage.modules.iter().collect();
        while let Some(name) = pending.pop() {
            if let Some(plugin) = self.by_name.get(name).filter(|_| seen.insert(name)) {
                plugin.file.text.hash(state);
                may_retry |= plugin.usage.may_retry;
                pending.extend(&plugin.usage.modules);
            }
        }
        may_retry
    }
}

fn with_modules(mut engine: Engine, plugins: &BTreeMap<String, Plugin>) -> Engine {
    for (name, plugin) in plugins {
        engine.register_static_module(name, Shared::clone(&plugin.module));
    }
    engine
}

impl Plugin {
    fn compile(file: &Arc<SourceFile>, engine: &Engine) -> Result<Self, Error> {
        let locate = |position| Span::point(offset_of(&file.text, position));
        if file.text.trim().is_empty() {
            return Err(Error::at(Span::default(), "the plugin is empty"));
        }
        let mut ast =
            parse(engine, &file.text).map_err(|error| describe(&error).within(locate(error.1)))?;
        ast.set_source(file.path.to_string_lossy().as_ref());
        let usage = Usage::of(&ast);
        // The constants of a plain library are worked out once. Other statements are for a stage.
        let only_declares =
            ast.statements().iter().all(|statement| matches!(statement, Stmt::Var(..)));
        if !only_declares || usage.reads_message() {
            ast.clear_statements();
        }
        let module = Module::eval_ast_as_new(Scope::new(), &ast, engine)
            .map_err(|mut error| Error::at(locate(error.take_position()), error))?;
        Ok(Self { file: Arc::clone(file), module: module.into(), usage })
    }
}

pub(super) fn parse(engine: &Engine, source: &str) -> Result<AST, ParseError> {
    let mut scope = Scope::new();
    for name in VARIABLES {
        scope.push(name, ());
    }
    engine.compile_with_scope(&scope, source)
}

pub(super) fn describe(error: &ParseError) -> Error {
    match &*error.0 {
        rhai::ParseErrorType::VariableUndefined(name) => {
            Error::unknown("variable", name, &VARIABLES)
        }
        rhai::ParseErrorType::ModuleUndefined(name) if name == "http" => {
            Error::new("only a `script` sink has `http::`")
        }
        rhai::ParseErrorType::ModuleUndefined(name) => Error::new(format!(
            "unknown plugin `{name}`"
        ))
        .help(format!("there is no `{name}.rhai` in the plugins folder, which `--plugins` names")),
        rhai::ParseErrorType::Reserved(word) => {
            Error::new(format!("`{word}` is a reserved word in Rhai"))
                .help(format!("as a key, write it in quotes: \"{word}\"; for null, write `()`"))
        }
        other => Error::new(format!("invalid Rhai: {other}")),
    }
}

/// The byte offset of a Rhai position; the end of the text if there is none.
pub(super) fn offset_of(source: &str, position: rhai::Position) -> usize {
    let Some(line) = position.line() else { return source.trim_end().len() };
    let line_start: usize = source.split_inclusive('\n').take(line - 1).map(str::len).sum();
    let columns = source[line_start..].chars().take(position.position().unwrap_or(1) - 1);
    (line_start + columns.map(char::len_utf8).sum::<usize>()).min(source.trim_end().len())
}
