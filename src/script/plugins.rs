//! The plugins folder. Each file is both a script that a stage can run and a module of functions.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use rhai::{AST, Engine, Module, Scope, Shared, Stmt};

use super::engine;
use super::mistakes::{self, Mistake};
use super::usage::Usage;
use crate::clock::Clock;
use crate::yaml::{Diagnostics, Error, SourceFile};

pub struct Plugins {
    pub(super) engine: Arc<Engine>,
    library: [Shared<Module>; 2],
    by_name: BTreeMap<String, Plugin>,
}

struct Plugin {
    file: Arc<SourceFile>,
    module: Shared<Module>,
    usage: Usage,
    /// `None` if the file has a mistake.
    ast: Option<AST>,
}

impl Plugins {
    /// A plugin with a mistake goes to `errors` and is left empty, so that its users can still be checked.
    pub fn compile(files: &[Arc<SourceFile>], clock: Clock, errors: &mut Diagnostics) -> Self {
        let name = |file: &SourceFile| {
            file.path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
        };
        let library = engine::library(clock);
        // Plugins may call each other, so every name must be known before any is compiled.
        let (names, mut names_only) =
            (Vec::from_iter(files.iter().map(|file| name(file))), engine::new(&library));
        let known = Vec::from_iter(names.iter().map(String::as_str));
        for &name in known.iter().chain(&["http"]) {
            names_only.register_static_module(name, Module::new().into());
        }
        let mut report = |file: &Arc<SourceFile>, Mistake { error, offset }| {
            errors.0.push(error.within(file.word_at(offset)).in_file(file));
        };
        let compile = |file: &Arc<SourceFile>| {
            Plugin::compile(file, &names_only, &known).unwrap_or_else(|mistake| {
                report(file, mistake);
                Plugin {
                    file: Arc::clone(file),
                    module: Module::new().into(),
                    usage: Usage::default(),
                    ast: None,
                }
            })
        };
        let by_name = names.iter().cloned().zip(files.iter().map(compile)).collect();
        let mut plugins = Self {
            engine: Arc::new(with_modules(engine::new(&library), &by_name)),
            library,
            by_name,
        };
        for name in &names {
            let Plugin { file, ast: Some(ast), .. } = &plugins.by_name[name] else { continue };
            let found = mistakes::find(&plugins.engine, ast, &file.text, &plugins);
            if !found.is_empty() {
                found.into_iter().for_each(|mistake| report(file, mistake));
                plugins.by_name.entry(name.clone()).and_modify(|plugin| plugin.ast = None);
            }
        }
        plugins
    }

    pub(super) fn names(&self) -> Vec<&str> {
        self.by_name.keys().map(String::as_str).collect()
    }

    pub(super) fn texts(&self) -> impl Iterator<Item = &str> {
        self.by_name.values().map(|plugin| plugin.file.text.as_str())
    }

    /// Each with its number of parameters. `None` if that is not known.
    pub(super) fn functions(&self, plugin: &str) -> Option<Vec<(String, usize)>> {
        let functions = self.by_name.get(plugin)?.ast.as_ref()?.iter_functions();
        let named = functions
            .filter(|function| function.access.is_public() && !function.name.contains('$'));
        Some(named.map(|function| (function.name.to_owned(), function.params.len())).collect())
    }

    pub(super) fn is_broken(&self, file: &Arc<SourceFile>) -> bool {
        self.by_name.values().any(|plugin| Arc::ptr_eq(&plugin.file, file) && plugin.ast.is_none())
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
    fn compile(file: &Arc<SourceFile>, engine: &Engine, plugins: &[&str]) -> Result<Self, Mistake> {
        if file.text.trim().is_empty() {
            return Err(Mistake { error: Error::new("the plugin is empty"), offset: 0 });
        }
        let mut ast = mistakes::parse(engine, &file.text, plugins)?;
        ast.set_source(file.path.to_string_lossy().as_ref());
        let (usage, whole) = (Usage::of(&ast), ast.clone());
        // The constants of a plain library are worked out once. Other statements are for a stage.
        let only_declares =
            ast.statements().iter().all(|statement| matches!(statement, Stmt::Var(..)));
        if !only_declares || usage.reads_message() {
            ast.clear_statements();
        }
        let module = Module::eval_ast_as_new(Scope::new(), &ast, engine).map_err(|mut error| {
            let offset = mistakes::offset_of(&file.text, error.take_position());
            Mistake { error: Error::new(error), offset }
        })?;
        Ok(Self { file: Arc::clone(file), module: module.into(), usage, ast: Some(whole) })
    }
}
