//! The `upload` sink.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::StreamExt;
use reqwest::Url;
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderValue};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::Notify;
use tokio_util::io::ReaderStream;

use super::CHUNK;
use super::local::{self, Partial};
use super::location::{Access, Location, Locator, SshOptions};
use crate::connectors::http::StatusKind;
use crate::connectors::{Output, SinkOptions, SinkUse};
use crate::flow::Preview;
use crate::flow::{Route, Sent, Sink, SinkDefaults, Verdict};
use crate::message::Message;
use crate::message::json::Scanner;
use crate::script::{Compiler, Stop};
use crate::tls::TlsOptions;
use crate::units::Period;
use crate::yaml::{Error, Text};

/// Sends on the file at `meta.file`, streamed. In a folder or over SFTP it gets its name only once it is
/// whole, and replaces any file of that name.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UploadOptions {
    /// Template: `sftp://`, `http://`, `https://` or a local path. The file keeps its own name if
    /// this ends in `/` or, other than over HTTP, if it is a folder or has no `{{ }}`.
    url: Text,
    /// Deletes the local file once it has been sent.
    #[serde(default)]
    remove: bool,
    /// For SFTP.
    #[serde(default)]
    ssh: SshOptions,
    /// For HTTP; template. Default: `PUT`.
    method: Option<Text>,
    /// For HTTP; templates.
    #[serde(default)]
    headers: BTreeMap<String, Text>,
    /// For HTTP: as for the `http` sink.
    #[serde(default)]
    status: BTreeMap<String, StatusKind>,
    /// A private authority or a client certificate, for `https`.
    tls: Option<TlsOptions>,
    /// How long the transfer may go without progress. Default: 1m.
    timeout: Option<Period>,
}

impl SinkOptions for UploadOptions {
    fn compile(self, compiler: &Compiler<'_>, _: SinkUse) -> Result<Output, Error> {
        let Self { url, remove, ssh, method, headers, status, tls, timeout } = self;
        let to = Locator::compile(
            &url,
            Access { ssh, headers, method, status, tls, timeout },
            "PUT",
            compiler,
        )?;
        Ok(Output::Sink(Arc::new(Uploader {
            #[cfg(feature = "sftp")]
            sftp: super::sftp::Sftp::new(to.patience),
            to,
            remove,
        })))
    }
}

struct Uploader {
    to: Locator,
    remove: bool,
    #[cfg(feature = "sftp")]
    sftp: super::sftp::Sftp,
}

#[async_trait]
impl Sink for Uploader {
    fn preview(&self, message: &Message, scanner: &mut Scanner) -> Result<Preview, Verdict> {
        message.meta.file().ok_or_else(no_file)?;
        Ok(vec![("url", self.to.preview(message, scanner)?)])
    }

    fn defaults(&self) -> SinkDefaults {
        self.to.defaults()
    }

    fn route(&self, message: &Message, scanner: &mut Scanner) -> Result<Route, Stop> {
        self.to.route(message, scanner)
    }

    async fn send(&self, batch: &[Message]) -> Sent {
        Sent::in_turn(batch, |message| self.upload(message)).await
    }
}

fn no_file() -> Verdict {
    Verdict::rejected("the message has no `meta.file`; put a `download` stage first")
}

impl Uploader {
    async fn upload(&self, message: &Message) -> Result<Verdict, Verdict> {
        let path = Path::new(message.meta.file().ok_or_else(no_file)?);
        let name = path.file_name().and_then(|name| name.to_str()).ok_or_else(no_file)?;
        let (to, (file, stamp)) = (self.to.locate(message)?, local::open(path).await?);
        let download = message.meta.download();
        let check = |file: &Metadata| download.as_ref().map_or(Ok(()), |own| own.check(file));
        file.metadata()
            .await
            .and_then(|file| check(&file))
            .map_err(|error| Verdict::rejected(format!("{}: {error}", path.display())))?;
        match to {
            Location::Local(mut target) => {
                // A fixed path could only be overwritten by each file in turn, so it is a folder.
                if self.to.has_fixed_url()
                    || target.as_os_str().as_encoded_bytes().ends_with(b"/")
                    || target.is_dir()
                {
                    target.push(name);
                }
                if target
                    .canonicalize()
                    .is_ok_and(|target| path.canonicalize().is_ok_and(|own| own == target))
                {
                    return Ok(Verdict::Delivered);
                }
                let mut partial = Partial::create(&target).await?;
                partial.fill(file, self.to.patience).await?;
                partial.finish().await?;
            }
            Location::Http(mut url) => {
                if url.path().ends_with('/') {
                    _ = url.path_segments_mut().map(|mut path| _ = path.pop_if_empty().push(name));
                }
                self.put(url, message, file, stamp.size).await?;
            }
            #[cfg(feature = "sftp")]
            Location::Sftp(login, mut target) => {
                if self.to.has_fixed_url()
                    || target.ends_with('/')
                    || self.sftp.is_folder(&login, &target).await?
                {
                    target = format!("{}/{name}", target.trim_end_matches('/'));
                }
                self.sftp.upload(&login, &target, file).await?;
            }
        }
        if self.remove
            && tokio::fs::metadata(path).await.is_ok_and(|file| check(&file).is_ok())
            && let Err(error) = tokio::fs::remove_file(path).await
        {
            tracing::warn!(file = %path.display(), %error, "a file was sent, but cannot be removed");
        }
        Ok(Verdict::Delivered)
    }

    async fn put(
        &self,
        url: Url,
        message: &Message,
        file: tokio::fs::File,
        size: u64,
    ) -> Result<(), Verdict> {
        let (mut request, progress) =
            (self.to.http.head(url, message, &mut Scanner::default())?, Arc::new(Notify::new()));
        let headers = request.headers_mut();
        headers.insert(CONTENT_LENGTH, size.into());
        headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/octet-stream"));
        let reporter = Arc::clone(&progress);
        let chunks =
            ReaderStream::with_capacity(file, CHUNK).inspect(move |_| reporter.notify_one());
        *request.body_mut() = Some(reqwest::Body::wrap_stream(chunks));
        let stalled = async {
            while tokio::time::timeout(self.to.patience, progress.notified()).await.is_ok() {}
        };
        tokio::select! {
            response = self.to.http.send(request) => response.map(drop),
            () = stalled => Err(Verdict::failed("the transfer made no progress in time")),
        }
    }
}
