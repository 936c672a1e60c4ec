//! Turns the located text of a pipeline file into scripts and templates.

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use rhai::{Dynamic, Engine, Module};
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::lower::Program;
use super::mistakes::{self, Mistake};
use super::usage::Usage;
use super::{Plugins, Script, convert};
use crate::yaml::{self, Error, Node, Settings, Shorthand, SourceFile, Span, Text};

/// Compiles the options of one file. Where it can, it goes on after a mistake, so what it gives is of
/// use only if [`Self::take_mistakes`] has none.
pub struct Compiler<'a> {
    file: &'a SourceFile,
    settings: &'a Settings,
    plugins: &'a Plugins,
    /// Of the plugins used since [`Self::forget_plugins_used`].
    plugins_used: RefCell<DefaultHasher>,
    /// Those that it has stepped over, so as to find the next.
    mistakes: RefCell<Vec<Error>>,
}

/// Bare Rhai, or the long form.
pub type ScriptOptions = Shorthand<Text, LongScript>;

/// Rhai with its `vars`: written in place, or a file of the plugins folder.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LongScript {
    /// A file of the plugins folder.
    file: Option<Text>,
    /// Rhai written in place.
    source: Option<Text>,
    /// Settings for the script to read as `vars`.
    #[serde(default)]
    vars: serde_json::Map<String, serde_json::Value>,
}

impl<'a> Compiler<'a> {
    pub fn new(file: &'a SourceFile, settings: &'a Settings, plugins: &'a Plugins) -> Self {
        Self {
            file,
            settings,
            plugins,
            plugins_used: RefCell::default(),
            mistakes: RefCell::default(),
        }
    }

    pub fn options<T: DeserializeOwned>(&self, node: &Node) -> Result<T, Error> {
        yaml::from_node_or_part(node, self.settings, &mut self.mistakes.borrow_mut())
    }

    pub fn take_mistakes(&self) -> Vec<Error> {
        self.mistakes.take()
    }

    pub fn fill(&self, text: &str, span: Span) -> Result<String, Error> {
        self.settings.fill(text).map(Into::into).map_err(|problem| Error::at(span, problem))
    }

    pub fn forget_plugins_used(&self) {
        self.plugins_used.take();
    }

    /// Identifies `node` and the plugins that it was compiled with. A reload leaves alone whatever has
    /// the same fingerprint as before.
    pub fn fingerprint(&self, node: &Node) -> u64 {
        let mut state = self.plugins_used.take();
        node.fingerprint(self.settings, &mut state);
        state.finish()
    }

    pub fn expression(&self, text: &Text) -> Result<Script, Error> {
        self.part(text, 0..text.text.len())
    }

    /// `module` gives this script a further namespace.
    pub fn script(
        &self,
        options: ScriptOptions,
        module: Option<(&str, Module)>,
    ) -> Result<Script, Error> {
        let options = match options {
            Shorthand::Short(text) => {
                LongScript { file: None, source: Some(text), vars: Default::default() }
            }
            Shorthand::Long(options) => options,
        };
        let extended = module.map(|(name, module)| self.plugins.engine_with(name, module));
        let engine = extended.as_ref().unwrap_or(&self.plugins.engine);
        let vars = serde_json::Value::Object(options.vars).to_string();
        let vars = convert::from_json(vars.as_bytes()).map_err(Error::new)?;
        match (options.file, options.source) {
            (None, Some(text)) => self.inline(&text, 0..text.text.len(), engine, vars),
            (Some(name), None) => {
                let file = self.plugins.file(&self.fill(&name.text, name.span)?);
                let file = file.map_err(|error| error.within(name.span))?;
                file.text.hash(&mut *self.plugins_used.borrow_mut());
                // The plugin's own mistakes have been reported where they are.
                let source = if self.plugins.is_broken(file) { "()" } else { &file.text };
                let built = self.build(source, (file.path.display().to_string(), 1), engine, vars);
                built.map_err(|mut mistakes| mistakes.swap_remove(0).error.within(name.span))
            }
            _ => Err(Error::new("give either `file` or `source`")),
        }
    }

    pub(super) fn part(&self, text: &Text, part: std::ops::Range<usize>) -> Result<Script, Error> {
        self.inline(text, part, &self.plugins.engine, rhai::Map::new().into())
    }

    fn inline(
        &self,
        text: &Text,
        part: std::ops::Range<usize>,
        engine: &Arc<Engine>,
        vars: Dynamic,
    ) -> Result<Script, Error> {
        let source = &text.text[part.clone()];
        if source.trim().is_empty() {
            return Err(Error::at(text.span, "expected Rhai, found nothing"));
        }
        let place = (self.file.path.display().to_string(), self.file.position(text.span.start).0);
        self.build(source, place.clone(), engine, vars.clone()).or_else(|found| {
            let locate = |Mistake { error, offset }| {
                error.within(self.locate_word(text, part.start + offset))
            };
            self.mistakes.borrow_mut().extend(found.into_iter().map(locate));
            self.build("()", place, engine, vars)
                .map_err(|mut mistakes| mistakes.swap_remove(0).error)
        })
    }

    /// An error has one mistake at least.
    fn build(
        &self,
        source: &str,
        place: (String, usize),
        engine: &Arc<Engine>,
        vars: Dynamic,
    ) -> Result<Script, Vec<Mistake>> {
        let ast = mistakes::parse(engine, source, &self.plugins.names())
            .map_err(|mistake| vec![mistake])?;
        let found = mistakes::find(engine, &ast, source, self.plugins);
        if !found.is_empty() {
            return Err(found);
        }
        let mut usage = Usage::of(&ast);
        usage.may_retry |= self.plugins.trace(&usage, &mut *self.plugins_used.borrow_mut());
        let lowered = Program::lower(&ast, &vars);
        Ok(Script {
            engine: Arc::clone(engine),
            ast,
            usage,
            lowered,
            vars: vars.into_read_only().into_shared(),
            place,
        })
    }

    fn locate_word(&self, text: &Text, offset: usize) -> Span {
        self.file.word_at(self.locate(text, offset).start)
    }

    /// Finds an offset of a scalar's value in the file, where YAML may have indented or quoted it.
    pub(super) fn locate(&self, text: &Text, offset: usize) -> Span {
        let mut found = Some(text.span.start);
        for line in text.text[..text.text.floor_char_boundary(offset)].split('\n') {
            found = found.and_then(|from| {
                let rest = self.file.text.get(from..text.span.end)?;
                let indent = if line.is_empty() { rest.len() - rest.trim_start().len() } else { 0 };
                Some(from + rest.find(line)? + line.len() + indent)
            });
        }
        Span::point(found.unwrap_or(text.span.start))
    }
}
