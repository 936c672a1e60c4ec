//! Finds and reads the pipeline files and the plugins.

use std::collections::{BTreeSet, HashSet};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use walkdir::WalkDir;

use crate::units::MIB;
use crate::yaml::{Diagnostic, Diagnostics, SourceFile};

const MAX_FILE_SIZE: usize = 4 * MIB;

/// Where the files are.
#[derive(Clone, Debug)]
pub struct Roots {
    /// Files and folders.
    pub pipelines: Vec<PathBuf>,
    /// May be missing.
    pub plugins: PathBuf,
}

/// Equal when every file has the same content.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Files {
    pub pipelines: Vec<Arc<SourceFile>>,
    pub plugins: Vec<Arc<SourceFile>>,
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

fn ends_with(path: &Path, endings: &[&str]) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    endings.iter().any(|ending| name.ends_with(ending))
}

fn is_test(path: &Path) -> bool {
    ends_with(path, &[".test.yaml", ".test.yml"])
}

fn is_pipeline(path: &Path) -> bool {
    ends_with(path, &[".yaml", ".yml"]) && !is_test(path)
}

fn is_plugin(path: &Path) -> bool {
    ends_with(path, &[".rhai"])
}

impl Roots {
    pub fn read(&self) -> Result<Files, Diagnostics> {
        let mut errors = Diagnostics::default();
        let mut pipelines = Vec::new();
        for root in &self.pipelines {
            // A file that is named outright need not look like a pipeline.
            let wanted = |path: &Path| is_pipeline(path) || (path == root && !is_test(path));
            pipelines.extend(find(WalkDir::new(root), wanted, &mut errors));
        }
        let mut seen = HashSet::new();
        pipelines.retain(|path| seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone())));
        if let Some(root) =
            self.pipelines.first().filter(|_| pipelines.is_empty() && errors.0.is_empty())
        {
            errors.0.push(Diagnostic::unreadable(root, "there is no pipeline (*.yaml) here"));
        }
        let plugins = self
            .plugins
            .exists()
            .then(|| find(WalkDir::new(&self.plugins).max_depth(1), is_plugin, &mut errors));
        let mut read_all = |paths: Vec<PathBuf>| {
            paths
                .iter()
                .filter_map(|path| read(path).map_err(|error| errors.0.push(error)).ok())
                .collect()
        };
        let files = Files {
            pipelines: read_all(pipelines),
            plugins: read_all(plugins.unwrap_or_default()),
        };
        errors.or(files)
    }

    /// The test files among the roots. A pipeline that is named outright stands for its tests.
    pub fn tests(&self) -> Result<Vec<Arc<SourceFile>>, Diagnostics> {
        let (mut errors, mut paths) = (Diagnostics::default(), Vec::new());
        for root in &self.pipelines {
            let beside = root
                .with_extension(format!("test.{}", root.extension().unwrap_or_default().display()));
            let root = if root.is_file() && is_pipeline(root) { &beside } else { root };
            paths.extend(find(WalkDir::new(root), is_test, &mut errors));
        }
        let tests = paths
            .iter()
            .filter_map(|path| read(path).map_err(|error| errors.0.push(error)).ok())
            .collect();
        errors.or(tests)
    }

    /// The pipelines in the folder of `file`, without those of folders within it.
    pub fn beside(&self, file: &Path) -> Result<Files, Diagnostics> {
        let folder =
            file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref());
        let mut errors = Diagnostics::default();
        let pipelines = find(WalkDir::new(folder).max_depth(1), is_pipeline, &mut errors);
        errors.0.extend(
            pipelines
                .is_empty()
                .then(|| Diagnostic::unreadable(file, "there is no pipeline beside this test")),
        );
        Self { pipelines: errors.or(pipelines)?, plugins: self.plugins.clone() }.read()
    }

    /// Whether a change to this file could matter. Editors' swap and backup files do not.
    pub fn concerns(path: &Path) -> bool {
        !is_hidden(path) && (is_pipeline(path) || is_plugin(path))
    }

    /// The folders in which `files` can change or get company.
    pub fn folders(&self, files: &Files) -> BTreeSet<PathBuf> {
        let files = files
            .pipelines
            .iter()
            .chain(&files.plugins)
            .filter_map(|file| file.path.canonicalize().ok());
        let roots = self
            .pipelines
            .iter()
            .chain([&self.plugins])
            .filter_map(|root| root.canonicalize().ok());
        files
            .filter_map(|file| file.parent().map(Path::to_owned))
            .chain(roots.filter(|root| root.is_dir()))
            .collect()
    }
}

fn find(walk: WalkDir, wanted: impl Fn(&Path) -> bool, errors: &mut Diagnostics) -> Vec<PathBuf> {
    let entries = walk.follow_links(true).sort_by_file_name().into_iter();
    let mut found = Vec::new();
    for entry in entries.filter_entry(|entry| entry.depth() == 0 || !is_hidden(entry.path())) {
        match entry {
            Ok(entry) if !entry.file_type().is_dir() && wanted(entry.path()) => {
                found.push(entry.into_path());
            }
            Ok(_) => {}
            Err(error) => {
                let (Some(path), Some(cause)) = (error.path(), error.io_error()) else { continue };
                // Editors leave dangling links as locks, and other files come and go during a walk.
                let vanished = cause.kind() == std::io::ErrorKind::NotFound && error.depth() > 0;
                if !vanished || Roots::concerns(path) {
                    errors.0.push(Diagnostic::unreadable(path, cause));
                }
            }
        }
    }
    found
}

pub fn read(path: &Path) -> Result<Arc<SourceFile>, Diagnostic> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_SIZE as u64 + 1).read_to_end(&mut bytes));
    if read.map_err(|error| Diagnostic::unreadable(path, error))? > MAX_FILE_SIZE {
        return Err(Diagnostic::unreadable(path, "the file is over 4 MiB"));
    }
    let (text, _, had_errors) = encoding_rs::UTF_8.decode(&bytes);
    let file = Arc::new(SourceFile { path: path.into(), text: text.replace("\r\n", "\n") });
    match file.text.find(char::REPLACEMENT_CHARACTER).filter(|_| had_errors) {
        Some(offset) => Err(crate::yaml::Error::at(
            crate::yaml::Span::point(offset),
            "this is not UTF-8; save the file as UTF-8",
        )
        .in_file(&file)),
        None => Ok(file),
    }
}
