//! Files of this machine.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use super::{CHUNK, Stamp, partial_name};
use crate::flow::Verdict;
use crate::message::Download;

pub fn stamp(metadata: &fs::Metadata) -> Stamp {
    let Download { size, written, .. } = Download::new("", metadata);
    Stamp { size, modified: written }
}

pub fn list(folder: &Path, is_wanted: impl Fn(&str) -> bool) -> io::Result<Vec<(String, Stamp)>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().into_string().map_err(|name| {
            tracing::warn!(folder = %folder.display(), ?name, "a file is passed over, since its name is not UTF-8");
        });
        let Some(name) = name.ok().filter(|name| is_wanted(name)) else { continue };
        match fs::metadata(entry.path()) {
            Ok(metadata) if metadata.is_file() => files.push((name, stamp(&metadata))),
            Err(error) if error.kind() != ErrorKind::NotFound && !entry.path().is_symlink() => {
                return Err(error);
            }
            _ => {}
        }
    }
    Ok(files)
}

pub async fn open(path: &Path) -> Result<(tokio::fs::File, Stamp), Verdict> {
    let describe = |error: io::Error| Verdict::failed(format!("{}: {error}", path.display()));
    // Asked first, since opening a pipe would wait for ever.
    if !tokio::fs::metadata(path).await.map_err(describe)?.is_file() {
        return Err(Verdict::rejected(format!("{} is not a file", path.display())));
    }
    let file = tokio::fs::File::open(path).await.map_err(describe)?;
    let stamp = stamp(&file.metadata().await.map_err(describe)?);
    Ok((file, stamp))
}

/// Returns the number of bytes. Errors of `to` are judged by `on_write`.
pub async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    patience: Duration,
    on_write: impl Fn(io::Error) -> Verdict,
) -> Result<u64, Verdict> {
    let stalled = |_| Verdict::failed("the transfer made no progress in time");
    let (mut chunk, mut total) = (vec![0; CHUNK], 0);
    loop {
        let read = timeout(patience, from.read(&mut chunk)).await.map_err(stalled)?;
        let count =
            read.map_err(|error| Verdict::failed(format!("the transfer broke off: {error}")))?;
        if count == 0 {
            return timeout(patience, to.flush())
                .await
                .map_err(stalled)?
                .map(|()| total)
                .map_err(on_write);
        }
        timeout(patience, to.write_all(&chunk[..count]))
            .await
            .map_err(stalled)?
            .map_err(&on_write)?;
        total += count as u64;
    }
}

/// A file that gets its name at [`Self::finish`], and is deleted if it is dropped before.
pub struct Partial {
    target: PathBuf,
    /// Dropped before the file, and so while the lock is still held.
    path: tempfile::TempPath,
    file: tokio::fs::File,
}

impl Partial {
    pub async fn create(target: &Path) -> Result<Self, Verdict> {
        let owned = target.to_owned();
        blocking(target, move || {
            let target = std::path::absolute(owned)?;
            let (Some(folder), Some(name)) = (target.parent(), target.file_name()) else {
                return Err(ErrorKind::InvalidFilename.into());
            };
            let missing = folder.ancestors().take_while(|each| !each.exists()).count();
            fs::create_dir_all(folder)?;
            folder
                .ancestors()
                .skip(1)
                .take(missing)
                .try_for_each(|each| File::open(each)?.sync_all())?;
            let path = folder.join(partial_name(name.as_encoded_bytes()));
            let file = lock(&path)?;
            file.set_len(0)?;
            Ok(Self { target, path: tempfile::TempPath::try_from_path(path)?, file: file.into() })
        })
        .await
    }

    pub async fn fill(
        &mut self,
        from: impl AsyncRead + Unpin,
        patience: Duration,
    ) -> Result<u64, Verdict> {
        copy(from, &mut self.file, patience, |error| classify(&self.target, &error)).await
    }

    pub async fn finish(self) -> Result<fs::Metadata, Verdict> {
        let (file, target) = (self.file.into_std().await, self.target.clone());
        blocking(&self.target, move || {
            file.sync_all()?;
            self.path.persist(&target)?;
            target.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())?;
            file.metadata()
        })
        .await
    }
}

/// Waits for whoever else is writing the same file, who may then have renamed or deleted it.
fn lock(path: &Path) -> io::Result<File> {
    loop {
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        file.lock()?;
        let inode = file.metadata()?.ino();
        match fs::symlink_metadata(path) {
            Ok(named) if named.ino() == inode => return Ok(file),
            Ok(named) if named.is_symlink() => fs::remove_file(path)?,
            _ => {}
        }
    }
}

async fn blocking<T: Send + 'static>(
    target: &Path,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, Verdict> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(Verdict::failed)?
        .map_err(|error| classify(target, &error))
}

fn classify(target: &Path, error: &io::Error) -> Verdict {
    use ErrorKind::{AlreadyExists, InvalidFilename, InvalidInput, IsADirectory, NotADirectory};
    let text = format!("{}: {error}", target.display());
    match error.kind() {
        AlreadyExists | InvalidFilename | InvalidInput | IsADirectory | NotADirectory => {
            Verdict::rejected(text)
        }
        _ => Verdict::unavailable(text),
    }
}
