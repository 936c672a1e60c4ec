//! `run`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::anyhow;

use super::options::{AdminToken, DEFAULT_ADMIN, DEFAULT_DATA, Paths, SharedStore, join};
use super::{Failure, MADE_DEAD_LETTERS, Outcome};
use super::{otlp, progress};
use crate::admin::Admin;
use crate::clock::Clock;
use crate::connectors::http::server::Address;
use crate::flow::Context;
use crate::pipeline::Plan;
use crate::runtime::Totals;
use crate::runtime::{Ending, Runtime, Supervisor};
use crate::store::{Disk, Embedded, Store};
use crate::units::Size;
use crate::yaml::Settings;

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  humpyard run pipelines/\n  humpyard run orders.yaml --data /var/lib/humpyard"
)]
pub struct Args {
    #[command(flatten)]
    paths: Paths,
    /// The data folder, made when first needed. It holds messages: keep it
    #[arg(long, value_name = "DIR", env = "HUMPYARD_DATA", default_value = DEFAULT_DATA)]
    data: PathBuf,
    #[command(flatten)]
    shared: SharedStore,
    /// With this much held, sources are pushed back
    #[arg(long, value_name = "SIZE", env = "HUMPYARD_STORE_LIMIT", default_value = "32GiB")]
    #[arg(value_parser = |text: &str| Size::try_from(text.to_owned()))]
    store_limit: Size,
    /// The address for the dashboard, metrics, health checks and the API, or `off` [default: 127.0.0.1:4870]
    #[arg(long, value_name = "ADDR", env = "HUMPYARD_ADMIN")]
    admin: Option<String>,
    #[command(flatten)]
    token: AdminToken,
    #[command(flatten)]
    traces: otlp::Options,
}

impl Args {
    pub async fn execute(self, is_watched: bool) -> Outcome {
        let began = Instant::now();
        let (roots, settings) = (self.paths.roots()?, Settings::from_environment());
        let files = roots.read()?;
        let plan = Plan::compile(&files, &settings, Clock::System)?;
        // Connections must not be able to use up the descriptors that the store needs.
        _ = rlimit::increase_nofile_limit(65_536);
        let _traces = self.traces.start()?;
        let supervisor = Supervisor::new()?;
        let admin = start_admin(self.admin.as_deref(), self.token)?;

        let limit = self.store_limit.0 as u64;
        let store = match &self.shared.store {
            Some(url) => join(url, limit).await?,
            None => {
                let mut disk = Embedded::open(&self.data)?;
                if plan.holds_messages() {
                    disk.create()?;
                }
                Store::open(Box::new(disk), limit)?
            }
        };
        let runtime = Runtime::new(Context::new(Clock::System, store)).await?;
        let pipelines = plan.pipelines.len();
        runtime.apply(plan).map_err(|errors| anyhow!("{errors}"))?;
        admin.iter().for_each(|admin| admin.ready(&runtime));
        tracing::info!(pipelines, "running");

        let bar = progress::Bar::show(&runtime, is_watched);
        let ending = supervisor.run(&runtime, roots, files, &settings).await?;
        drop(bar);
        let (totals, word) = (
            runtime.grand_totals(),
            if ending == Ending::Finished { "finished" } else { "stopped" },
        );
        let Totals { read, delivered, discarded, dead: dead_letters, held } = totals;
        if is_watched {
            _ = writeln!(
                std::io::stderr(),
                "{word} in {:.1?}: {}",
                began.elapsed(),
                progress::counts(totals)
            );
        } else {
            tracing::info!(read, delivered, discarded, dead_letters, held, "{word}");
        }
        Ok(if ending == Ending::Finished && dead_letters > 0 {
            MADE_DEAD_LETTERS.into()
        } else {
            ExitCode::SUCCESS
        })
    }
}

fn start_admin(
    asked: Option<&str>,
    AdminToken { admin_token }: AdminToken,
) -> Result<Option<Admin>, Failure> {
    if asked == Some("off") {
        return Ok(None);
    }
    let Address(address) = asked.unwrap_or(DEFAULT_ADMIN).parse().map_err(Failure::Usage)?;
    if !address.ip().is_loopback() && admin_token.is_none() {
        return Err(Failure::Usage(
            "off loopback, `--admin` needs a token: set HUMPYARD_ADMIN_TOKEN".into(),
        ));
    }
    match Admin::start(address, admin_token) {
        Ok(admin) => Ok(Some(admin)),
        Err(error) if asked.is_some() => Err(anyhow!(error).into()),
        // A second process on one machine should not fail over an address that it never asked for.
        Err(error) => {
            tracing::warn!(error, "running without an admin address; choose one with `--admin`");
            Ok(None)
        }
    }
}
