//! Errors that know their place in a file.

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use serde::{Deserialize, Serialize};

use crate::secret;

/// Byte offsets into a [`SourceFile`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub start: usize,
    pub end: usize,
}

impl Span {
    pub fn point(offset: usize) -> Self {
        Self { start: offset, end: offset }
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct SourceFile {
    pub path: PathBuf,
    pub text: String,
}

impl SourceFile {
    /// The line and column of an offset, from 1.
    pub fn position(&self, offset: usize) -> (usize, usize) {
        let before = &self.text[..self.text.floor_char_boundary(offset)];
        let line_start = before.rfind('\n').map_or(0, |newline| newline + 1);
        (before.matches('\n').count() + 1, before[line_start..].chars().count() + 1)
    }

    /// The name that starts at `offset`, if one does.
    pub fn word_at(&self, offset: usize) -> Span {
        let rest = self.text.get(offset..).unwrap_or_default();
        let after = rest.trim_start_matches(|c: char| c.is_alphanumeric() || c == '_');
        Span { start: offset, end: offset + rest.len() - after.len() }
    }

    fn range(&self, span: Span) -> Range<usize> {
        self.text.floor_char_boundary(span.start)..self.text.floor_char_boundary(span.end)
    }
}

/// A mistake in a file. One made without a place takes that of the value around it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub message: String,
    pub help: Option<String>,
    pub span: Option<Span>,
}

impl Error {
    pub fn new(message: impl fmt::Display) -> Self {
        Self { message: message.to_string(), help: None, span: None }
    }

    pub fn at(span: Span, message: impl fmt::Display) -> Self {
        Self::new(message).within(span)
    }

    pub fn within(mut self, span: Span) -> Self {
        self.span.get_or_insert(span);
        self
    }

    pub fn help(mut self, help: impl Into<String>) -> Self {
        self.help = Some(help.into());
        self
    }

    /// `what` is a noun: "key", "connector".
    pub fn unknown<S: AsRef<str>>(what: &str, name: &str, known: &[S]) -> Self {
        let error = Self::new(format!("unknown {what} `{name}`"));
        let known: Vec<_> = known.iter().map(AsRef::as_ref).collect();
        match did_you_mean(name, &known) {
            Some(help) => error.help(help),
            None if known.is_empty() => error,
            None => error.help(format!("expected one of: {}", known.join(", "))),
        }
    }

    /// With its help, for where there is no file to show.
    pub fn in_one_line(&self) -> String {
        [&self.message].into_iter().chain(&self.help).cloned().collect::<Vec<_>>().join("; ")
    }

    pub fn in_file(self, file: &Arc<SourceFile>) -> Diagnostic {
        Diagnostic { file: Arc::clone(file), error: Box::new(self) }
    }
}

pub fn did_you_mean(name: &str, known: &[&str]) -> Option<String> {
    let name = name.to_lowercase();
    let scored =
        known.iter().map(|word| (strsim::damerau_levenshtein(&name, &word.to_lowercase()), word));
    let (distance, nearest) = scored.min()?;
    (distance <= name.len().div_ceil(3)).then(|| format!("did you mean `{nearest}`?"))
}

/// An [`Error`] with its file. `Display` gives one line; [`Diagnostics::render`] adds the snippet.
#[derive(Clone, Debug)]
pub struct Diagnostic {
    file: Arc<SourceFile>,
    error: Box<Error>,
}

impl Diagnostic {
    /// About a file or folder that could not be read at all.
    pub fn unreadable(path: impl Into<PathBuf>, cause: impl fmt::Display) -> Self {
        Error::new(cause).in_file(&Arc::new(SourceFile { path: path.into(), text: String::new() }))
    }

    fn render(&self, renderer: &Renderer) -> String {
        let Some(span) = self.error.span else { return format!("error: {self}") };
        let (message, source) = (secret::mask(&self.error.message), secret::mask(&self.file.text));
        let snippet = Snippet::source(source)
            .path(self.file.path.to_string_lossy())
            .annotation(AnnotationKind::Primary.span(self.file.range(span)));
        let help = self.error.help.iter().map(|help| Level::HELP.message(help));
        renderer.render(&[Level::ERROR.primary_title(message).element(snippet).elements(help)])
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.file.path.display())?;
        if let Some(span) = self.error.span {
            let (line, column) = self.file.position(span.start);
            write!(f, ":{line}:{column}")?;
        }
        write!(f, ": {}", secret::mask(&self.error.message))?;
        self.error.help.iter().try_for_each(|help| write!(f, " ({help})"))
    }
}

/// Everything that is wrong with a set of files.
#[derive(Clone, Debug, Default)]
pub struct Diagnostics(pub Vec<Diagnostic>);

impl Diagnostics {
    pub fn render(&self, color: bool) -> String {
        let renderer = if color { Renderer::styled() } else { Renderer::plain() };
        self.0.iter().map(|each| each.render(&renderer)).collect::<Vec<_>>().join("\n\n")
    }

    pub fn or<T>(self, value: T) -> Result<T, Self> {
        if self.0.is_empty() { Ok(value) } else { Err(self) }
    }
}

impl From<Diagnostic> for Diagnostics {
    fn from(diagnostic: Diagnostic) -> Self {
        Self(vec![diagnostic])
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Diagnostic::to_string).collect::<Vec<_>>().join("; "))
    }
}

impl std::error::Error for Diagnostics {}
