//! Where a file is, and how to be let in.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use reqwest::Url;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::connectors::http::{HttpOptions, Requester, StatusKind};
use crate::flow::{Route, SinkDefaults};
use crate::message::Message;
use crate::message::json::Scanner;
use crate::script::{Compiler, Escape, Stop, Template};
use crate::tls::TlsOptions;
use crate::units::Period;
use crate::yaml::{Error, Text};

const DEFAULT_PATIENCE: Duration = Duration::from_secs(60);

/// How to log in over SFTP. The server's key is always checked.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SshOptions {
    /// Template. Default: the URL's.
    user: Option<Text>,
    /// Template. Default: the URL's.
    password: Option<Text>,
    /// Template giving the file of a private key.
    key: Option<Text>,
    /// Template giving the passphrase of that key.
    passphrase: Option<Text>,
    /// Template giving the server's key (`ssh-ed25519 AAAA...`), or its fingerprint (`SHA256:...`).
    host_key: Option<Text>,
    /// Template giving the file to look in without `host_key`. Default: `~/.ssh/known_hosts`.
    known_hosts: Option<Text>,
}

/// The options that `download`, `upload` and `watch` share.
#[derive(Default)]
pub struct Access {
    pub ssh: SshOptions,
    pub headers: BTreeMap<String, Text>,
    pub method: Option<Text>,
    pub status: BTreeMap<String, StatusKind>,
    pub tls: Option<TlsOptions>,
    pub timeout: Option<Period>,
}

/// A `url` option, compiled.
pub(super) struct Locator {
    url: Template,
    is_local: bool,
    /// In the order of [`SshOptions`].
    ssh: [Option<Template>; 6],
    pub http: Requester,
    /// How long a transfer may go without progress.
    pub patience: Duration,
}

pub(super) enum Location {
    Local(PathBuf),
    Http(Url),
    #[cfg(feature = "sftp")]
    Sftp(Box<Login>, String),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Login {
    pub host: String,
    pub port: u16,
    pub user: String,
    pub password: Option<String>,
    pub key: Option<String>,
    pub passphrase: Option<String>,
    pub host_key: Option<String>,
    pub known_hosts: Option<String>,
}

fn parse_remote(text: &str) -> Result<Url, String> {
    let url = Url::parse(text)
        .ok()
        .filter(|url| url.has_host() && matches!(url.scheme(), "sftp" | "http" | "https"));
    match url {
        Some(url) if url.scheme() == "sftp" && !cfg!(feature = "sftp") => Err("SFTP needs a build with the `sftp` feature".into()),
        Some(url) => Ok(url),
        None => Err("expected an sftp://, http:// or https:// URL; a local file needs its folder written out in the pipeline".into()),
    }
}

impl Locator {
    pub fn compile(
        url: &Text,
        access: Access,
        method: &str,
        compiler: &Compiler<'_>,
    ) -> Result<Self, Error> {
        let unescaped = compiler.template(url, Escape::None)?;
        // Only the pipeline's own text can say that it is local.
        let is_local = !unescaped.prefix().is_empty()
            && (unescaped.prefix().starts_with("file://") || !unescaped.prefix().contains("://"));
        let SshOptions { user, password, key, passphrase, host_key, known_hosts } = access.ssh;
        let template = |text: Option<Text>, escape| {
            text.map(|text| compiler.template(&text, escape)).transpose()
        };
        // Its URL is replaced for each file.
        let placeholder = Text { text: "http://localhost".into(), span: url.span };
        let Access { headers, status, tls, .. } = access;
        let http = HttpOptions {
            url: placeholder,
            method: access.method,
            headers,
            body: None,
            timeout: None,
            status,
            tls,
        };
        Ok(Self {
            url: match is_local {
                true => compiler.template(url, Escape::Name)?,
                false => compiler.parsed_template(url, Escape::Url, parse_remote)?,
            },
            is_local,
            ssh: [
                template(user, Escape::None)?,
                template(password, Escape::None)?,
                template(key, Escape::Path)?,
                template(passphrase, Escape::None)?,
                template(host_key, Escape::None)?,
                template(known_hosts, Escape::Path)?,
            ],
            http: Requester::compile(http, method, compiler)?,
            patience: access.timeout.map_or(DEFAULT_PATIENCE, |timeout| timeout.0),
        })
    }

    pub fn is_fixed(&self) -> bool {
        self.ssh.iter().flatten().chain([&self.url]).all(|template| template.fixed().is_some())
    }

    pub fn has_fixed_url(&self) -> bool {
        self.url.fixed().is_some()
    }

    pub fn defaults(&self) -> SinkDefaults {
        SinkDefaults { many_destinations: self.has_many_hosts(), ..SinkDefaults::one_by_one(4) }
    }

    fn has_many_hosts(&self) -> bool {
        let after_scheme = self.url.prefix().split_once("://").map(|(_, rest)| rest);
        !self.is_local
            && self.url.fixed().is_none()
            && !after_scheme.is_some_and(|rest| rest.contains('/'))
    }

    pub fn route(&self, message: &Message, scanner: &mut Scanner) -> Result<Route, Stop> {
        let mut route = Route::default();
        if self.has_many_hosts() {
            let url = self.url.parse(message, scanner, parse_remote)?;
            route.destination = url[url::Position::BeforeHost..url::Position::AfterPort].into();
        }
        Ok(route)
    }

    /// The URL, once all that the transfer would work out has been.
    pub fn preview(
        &self,
        message: &Message,
        scanner: &mut Scanner,
    ) -> Result<serde_json::Value, Stop> {
        self.locate(message)?;
        Ok(self.url.render(message, scanner)?.into())
    }

    pub fn locate(&self, message: &Message) -> Result<Location, Stop> {
        let mut scanner = Scanner::default();
        if self.is_local {
            return Ok(Location::Local(
                self.url.render(message, &mut scanner)?.trim_start_matches("file://").into(),
            ));
        }
        match self.url.parse(message, &mut scanner, parse_remote)? {
            #[cfg(feature = "sftp")]
            url if url.scheme() == "sftp" => self.locate_by_sftp(&url, message, &mut scanner),
            url => Ok(Location::Http(url)),
        }
    }

    #[cfg(feature = "sftp")]
    fn locate_by_sftp(
        &self,
        url: &Url,
        message: &Message,
        scanner: &mut Scanner,
    ) -> Result<Location, Stop> {
        let decode =
            |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
        let [user, password, key, passphrase, host_key, known_hosts] =
            self.ssh.each_ref().map(|template| {
                let text = template
                    .as_ref()
                    .map(|template| template.render(message, scanner))
                    .transpose()?;
                // A column that a feed leaves empty.
                Ok::<_, Stop>(text.filter(|text| !text.is_empty()).map(String::from))
            });
        let names = Vec::from_iter(url.path().split('/').map(decode));
        if names.iter().any(|name| name.contains(['/', '\0'])) {
            return Err(crate::script::Fault::new(
                "script",
                "a name in an SFTP path cannot hold a slash",
            )
            .into());
        }
        let login = Login {
            host: url.host_str().unwrap_or_default().trim_matches(['[', ']']).into(),
            port: url.port().unwrap_or(22),
            user: user?.unwrap_or_else(|| decode(url.username())),
            password: password?.or_else(|| url.password().map(decode)),
            key: key?,
            passphrase: passphrase?,
            host_key: host_key?,
            known_hosts: known_hosts?,
        };
        let path = names.join("/");
        // As in curl, `/~/` is the user's home.
        let path = match path.strip_prefix("/~/") {
            Some(rest) => format!("./{rest}"),
            None if matches!(path.as_str(), "" | "/~") => "./".into(),
            None => path,
        };
        Ok(Location::Sftp(login.into(), path))
    }

    /// The URL of a folder's file, without a password.
    pub fn url_of(&self, name: &str) -> Option<Url> {
        let folder = self.url.fixed()?;
        let mut url = match self.is_local {
            true => Url::from_directory_path(
                std::path::absolute(folder.trim_start_matches("file://")).ok()?,
            )
            .ok()?,
            false => parse_remote(folder).ok()?,
        };
        _ = url.set_password(None);
        if url.path().is_empty() {
            url.set_path("/~");
        }
        url.path_segments_mut().ok()?.pop_if_empty().push(name);
        Some(url)
    }
}
