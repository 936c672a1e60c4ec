//! `download`.

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::StageOptions;
use crate::connectors::http::StatusKind;
use crate::connectors::transfer::{Access, Downloader, SshOptions};
use crate::flow::StageKind;
use crate::script::Compiler;
use crate::tls::TlsOptions;
use crate::units::Period;
use crate::yaml::{Error, Text};

/// Streams a file to `to`, which gets its name only once it is whole, and sets `meta.file` and
/// `meta.file_size`. It takes a sink's `concurrency`, `ordered`, `retry` and `breaker`.
///
/// Give each message a `to` of its own: `upload` and `decode` refuse a file that another message has
/// replaced.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DownloadOptions {
    /// Template: `sftp://`, `http://`, `https://`, or a local path whose folder is written out.
    url: Text,
    /// Template giving the local file. Missing folders are made.
    to: Text,
    /// For SFTP.
    #[serde(default)]
    ssh: SshOptions,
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

impl StageOptions for DownloadOptions {
    fn compile(self, compiler: &Compiler<'_>) -> Result<StageKind, Error> {
        let Self { url, to, ssh, headers, status, tls, timeout } = self;
        let access = Access { ssh, headers, method: None, status, tls, timeout };
        Ok(StageKind::Request(Arc::new(Downloader::compile(&url, &to, access, compiler)?)))
    }
}
