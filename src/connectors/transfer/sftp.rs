//! Files on an SFTP server.

use std::time::Duration;

use russh_sftp::client::SftpSession;
use russh_sftp::client::error::Error;
use russh_sftp::client::fs::Metadata;
use russh_sftp::protocol::{OpenFlags, StatusCode};

use super::local::{self, Partial};
use super::location::Login;
use super::ssh::Sessions;
use super::{Stamp, partial_name};
use crate::clock::Time;
use crate::flow::Verdict;

pub struct Sftp {
    sessions: Sessions,
    patience: Duration,
}

fn stamp(metadata: &Metadata) -> Stamp {
    Stamp {
        size: metadata.len(),
        modified: Time::from_millis(1000 * i64::from(metadata.mtime.unwrap_or(0))),
    }
}

fn is_missing(error: &Error) -> bool {
    matches!(error, Error::Status(status) if status.status_code == StatusCode::NoSuchFile)
}

impl Sftp {
    pub fn new(patience: Duration) -> Self {
        Self { sessions: Sessions::default(), patience }
    }

    pub async fn list(
        &self,
        login: &Login,
        folder: &str,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<(String, Stamp)>, Verdict> {
        let (session, judge) =
            (self.sessions.get(login, self.patience).await?, self.judge(login, folder));
        let mut files = Vec::new();
        for entry in session.sftp.read_dir(folder).await.map_err(&judge)? {
            let name = entry.file_name();
            if name.contains('/') || !is_wanted(&name) {
                continue;
            }
            let metadata = match entry.file_type().is_symlink() {
                true => session.sftp.metadata(entry.path()).await,
                false => Ok(entry.metadata()),
            };
            match metadata {
                Ok(metadata) if metadata.file_type().is_file() => {
                    files.push((name, stamp(&metadata)));
                }
                // A link that leads nowhere is no file.
                Err(error) if !matches!(error, Error::Status(_)) => return Err(judge(error)),
                _ => {}
            }
        }
        Ok(files)
    }

    pub async fn is_folder(&self, login: &Login, path: &str) -> Result<bool, Verdict> {
        let session = self.sessions.get(login, self.patience).await?;
        Ok(session.sftp.metadata(path).await.is_ok_and(|metadata| metadata.file_type().is_dir()))
    }

    /// Returns the size, unless the file changed meanwhile.
    pub async fn download(
        &self,
        login: &Login,
        path: &str,
        into: &mut Partial,
    ) -> Result<Option<u64>, Verdict> {
        let (session, judge) =
            (self.sessions.get(login, self.patience).await?, self.judge(login, path));
        let before = session.sftp.metadata(path).await.map_err(&judge)?;
        if before.file_type().is_dir() {
            return Err(Verdict::rejected(format!("{path} is a folder")));
        }
        let file = session.sftp.open(path).await.map_err(&judge)?;
        let size =
            into.fill(file, self.patience).await.inspect_err(|_| self.sessions.forget(login))?;
        let after = session.sftp.metadata(path).await.map_err(&judge)?;
        Ok((stamp(&before) == stamp(&after) && after.size.is_none_or(|stated| stated == size))
            .then_some(size))
    }

    pub async fn upload(
        &self,
        login: &Login,
        path: &str,
        from: tokio::fs::File,
    ) -> Result<(), Verdict> {
        let (session, judge) =
            (self.sessions.get(login, self.patience).await?, self.judge(login, path));
        let (sftp, (folder, name)) = (&session.sftp, path.rsplit_once('/').unwrap_or((".", path)));
        // The usual name lets the next try clear away what a crash has left.
        let usual = format!("{folder}/{}", partial_name(name.as_bytes()));
        let own = format!("{usual}.{:016x}", fastrand::u64(..));
        let create = |name| {
            sftp.open_with_flags(name, OpenFlags::WRITE | OpenFlags::CREATE | OpenFlags::EXCLUDE)
        };
        let (mut file, partial) = match create(&usual).await {
            Ok(file) => (file, &usual),
            Err(error) if is_missing(&error) => {
                make_folders(sftp, folder).await;
                (create(&usual).await.map_err(&judge)?, &usual)
            }
            // Another worker may be writing it.
            Err(_) => (create(&own).await.map_err(&judge)?, &own),
        };
        let written = async {
            let size = local::copy(from, &mut file, self.patience, |error| {
                Verdict::failed(format!("{path}: {error}"))
            })
            .await?;
            file.sync_all().await.map_err(&judge)?;
            file.close().await.map_err(|error| judge(error.into())).map(|()| size)
        };
        let written = written.await;
        if written.is_err() {
            _ = sftp.remove_file(partial).await;
            self.sessions.forget(login);
        }
        let size = written?;

        if *partial == usual {
            sftp.rename(&usual, &own).await.map_err(&judge)?;
        } else {
            _ = sftp.remove_file(&usual).await;
        }
        let named = async {
            // Under the usual name it may have been another worker's. Under its own, it can be measured.
            if sftp.metadata(&own).await.map_err(&judge)?.len() != size {
                return Err(Verdict::failed(format!("{path}: something else is writing it too")));
            }
            replace(sftp, &own, path).await.map_err(&judge)
        };
        let named = named.await;
        if named.is_err() {
            _ = sftp.remove_file(&own).await;
        }
        named
    }

    fn judge<'a>(&'a self, login: &'a Login, path: &'a str) -> impl Fn(Error) -> Verdict + 'a {
        move |error| {
            let text = format!("{}:{path}: {error}", login.host);
            if !matches!(error, Error::Status(_)) {
                self.sessions.forget(login);
            }
            match error {
                Error::Status(_) | Error::Timeout => Verdict::failed(text),
                _ => Verdict::unavailable(text),
            }
        }
    }
}

/// Whatever goes wrong here shows when the file is made.
async fn make_folders(sftp: &SftpSession, folder: &str) {
    let ends = folder.match_indices('/').map(|(slash, _)| slash).chain([folder.len()]);
    for end in ends.filter(|&end| end > 0).collect::<Vec<_>>() {
        _ = sftp.create_dir(&folder[..end]).await;
    }
}

/// SFTP's rename does not replace. The old file is deleted only once the new one has its name.
async fn replace(sftp: &SftpSession, new: &str, path: &str) -> Result<(), Error> {
    let Err(refusal) = sftp.rename(new, path).await else { return Ok(()) };
    let is_in_the_way = matches!(refusal, Error::Status(_))
        && sftp.metadata(path).await.is_ok_and(|old| old.file_type().is_file());
    if !is_in_the_way {
        return Err(refusal);
    }
    let old = format!("{new}.old");
    sftp.rename(path, &old).await?;
    let renamed = sftp.rename(new, path).await;
    _ = if renamed.is_ok() { sftp.remove_file(&old).await } else { sftp.rename(&old, path).await };
    renamed
}
