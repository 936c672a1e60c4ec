//! SFTP sessions, one for each login, opened when first needed.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, anyhow, bail};
use quick_cache::sync::Cache;
use russh::client::{self, Handle, KeyboardInteractiveAuthResponse as Prompted};
use russh::keys::known_hosts::known_host_keys_path;
use russh::keys::{
    HashAlg, PrivateKeyWithHashAlg, PublicKey, PublicKeyOrCertificate, load_secret_key,
};
use russh_sftp::client::SftpSession;

use super::location::Login;
use crate::flow::Verdict;

const MAX_SESSIONS: usize = 64;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const KEEPALIVE: Duration = Duration::from_secs(15);

pub struct Sessions(Cache<Login, Arc<Session>>);

pub struct Session {
    ssh: Handle<HostCheck>,
    pub sftp: SftpSession,
}

impl Default for Sessions {
    fn default() -> Self {
        Self(Cache::new(MAX_SESSIONS))
    }
}

impl Sessions {
    pub async fn get(&self, login: &Login, patience: Duration) -> Result<Arc<Session>, Verdict> {
        self.0.remove_if(login, |session| session.ssh.is_closed());
        let connect = async {
            let session = tokio::time::timeout(CONNECT_TIMEOUT, connect(login, patience)).await;
            session.unwrap_or_else(|_| Err(anyhow!("no answer"))).map(Arc::new)
        };
        let session = self.0.get_or_insert_async(login, Box::pin(connect)).await;
        session.map_err(|error| {
            Verdict::unavailable(format!("{}:{}: {error:#}", login.host, login.port))
        })
    }

    /// After an error that may have left it unusable. Transfers that are under way keep it.
    pub fn forget(&self, login: &Login) {
        self.0.remove(login);
    }
}

async fn connect(login: &Login, patience: Duration) -> anyhow::Result<Session> {
    let check = HostCheck::new(login)?;
    let mut config = client::Config::default();
    (config.keepalive_interval, config.nodelay) = (Some(KEEPALIVE), true);
    // A server has keys of several kinds, and shows the first that is asked for.
    let kinds =
        Vec::from_iter(check.keys.iter().map(|key| std::mem::discriminant(&key.algorithm())));
    config
        .preferred
        .key
        .to_mut()
        .sort_by_key(|kind| !kinds.contains(&std::mem::discriminant(kind)));
    let mut ssh = client::connect(config.into(), (login.host.as_str(), login.port), check).await?;
    log_in(&mut ssh, login).await?;
    let channel = ssh.channel_open_session().await?;
    channel.request_subsystem(true, "sftp").await?;
    let config = russh_sftp::client::Config {
        request_timeout_secs: patience.as_secs().max(1),
        ..Default::default()
    };
    Ok(Session { sftp: SftpSession::new_with_config(channel.into_stream(), config).await?, ssh })
}

async fn log_in(
    ssh: &mut Handle<HostCheck>,
    Login { user, password, key, passphrase, .. }: &Login,
) -> anyhow::Result<()> {
    if user.is_empty() || (password.is_none() && key.is_none()) {
        bail!("give a user, and a password or a key, in the URL or under `ssh`");
    }
    if let Some(file) = key {
        let (path, passphrase) = (file.clone(), passphrase.clone());
        let key = tokio::task::spawn_blocking(move || load_secret_key(path, passphrase.as_deref()))
            .await?;
        let key = key.with_context(|| format!("cannot read the key `{file}`"))?;
        let hash = ssh.best_supported_rsa_hash().await?.flatten();
        if ssh
            .authenticate_publickey(user, PrivateKeyWithHashAlg::new(key.into(), hash))
            .await?
            .success()
        {
            return Ok(());
        }
    }
    if let Some(password) = password {
        if ssh.authenticate_password(user, password).await?.success() {
            return Ok(());
        }
        // Some servers ask for the password only as a prompt.
        let mut reply = ssh.authenticate_keyboard_interactive_start(user, None).await;
        while let Ok(Prompted::InfoRequest { prompts, .. }) = &reply {
            reply = ssh
                .authenticate_keyboard_interactive_respond(vec![password.clone(); prompts.len()])
                .await;
        }
        if matches!(reply, Ok(Prompted::Success)) {
            return Ok(());
        }
    }
    bail!("the login of `{user}` was refused")
}

pub struct HostCheck {
    keys: Vec<PublicKey>,
    fingerprint: Option<String>,
}

impl HostCheck {
    fn new(Login { host, port, host_key, known_hosts, .. }: &Login) -> anyhow::Result<Self> {
        let known = match (host_key.as_deref().map(str::trim), known_hosts) {
            (Some(fingerprint), _) if fingerprint.starts_with("SHA256:") => {
                return Ok(Self { keys: Vec::new(), fingerprint: Some(fingerprint.into()) });
            }
            (Some(key), _) => vec![(
                0,
                PublicKey::from_openssh(key)
                    .context("`host_key` is neither a key nor a fingerprint")?,
            )],
            (None, file) => {
                let usual = || Some(std::env::home_dir()?.join(".ssh/known_hosts"));
                let file = file.as_ref().map(PathBuf::from).or_else(usual).unwrap_or_default();
                unrevoked_keys(host, *port, &file)
                    .with_context(|| format!("cannot read `{}`", file.display()))?
            }
        };
        Ok(Self { keys: known.into_iter().map(|(_, key)| key).collect(), fingerprint: None })
    }
}

/// The library passes over `@revoked` lines, which would leave their keys trusted.
fn unrevoked_keys(host: &str, port: u16, file: &Path) -> anyhow::Result<Vec<(usize, PublicKey)>> {
    let (mut keys, text) = (
        known_host_keys_path(host, port, file)?,
        std::fs::read_to_string(file).unwrap_or_default(),
    );
    for line in text.lines().filter_map(|line| line.trim_start().strip_prefix("@revoked")) {
        let revoked = line
            .split_whitespace()
            .nth(2)
            .and_then(|key| russh::keys::parse_public_key_base64(key).ok());
        keys.retain(|(_, key)| {
            revoked.as_ref().is_none_or(|revoked| revoked.key_data() != key.key_data())
        });
    }
    Ok(keys)
}

impl client::Handler for HostCheck {
    type Error = anyhow::Error;

    async fn check_server_key(&mut self, shown: &PublicKeyOrCertificate) -> anyhow::Result<bool> {
        let PublicKeyOrCertificate::PublicKey { key, .. } = shown else {
            bail!("host certificates are not supported")
        };
        let fingerprint = key.fingerprint(HashAlg::Sha256).to_string();
        if self.keys.iter().any(|known| known.key_data() == key.key_data())
            || self.fingerprint.as_ref() == Some(&fingerprint)
        {
            Ok(true)
        } else if self.keys.is_empty() && self.fingerprint.is_none() {
            bail!(
                "its host key, {fingerprint}, is unknown; if it is the right one, give it as `host_key` under `ssh`"
            )
        } else {
            bail!("its host key, {fingerprint}, is not the one expected")
        }
    }
}
