//! The arguments that several commands share.

use std::path::PathBuf;

use super::Failure;
use crate::clock::Clock;
use crate::pipeline::Plan;
use crate::pipeline::Roots;
use crate::secret::Secret;
use crate::store::Store;
use crate::yaml::Settings;

pub const DEFAULT_ADMIN: &str = "127.0.0.1:4870";
pub const DEFAULT_DATA: &str = "humpyard-data";

#[derive(clap::Args)]
pub struct Paths {
    /// Pipeline files, or folders to search for them
    #[arg(default_value = "pipelines", value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// The folder of Rhai plugins [default: ./plugins]
    #[arg(long, value_name = "DIR", env = "HUMPYARD_PLUGINS")]
    plugins: Option<PathBuf>,
}

impl Paths {
    pub fn compile(self) -> Result<Plan, Failure> {
        Ok(Plan::compile(&self.roots()?.read()?, &Settings::from_environment(), Clock::System)?)
    }

    pub fn roots(self) -> Result<Roots, Failure> {
        if let Some(missing) = self.plugins.as_ref().filter(|folder| !folder.is_dir()) {
            return Err(Failure::Usage(format!(
                "`--plugins`: {} is not a folder",
                missing.display()
            )));
        }
        Ok(Roots { pipelines: self.paths, plugins: self.plugins.unwrap_or("plugins".into()) })
    }
}

#[derive(clap::Args)]
pub struct AdminToken {
    /// The admin API's token; needed off loopback
    #[arg(long, env = "HUMPYARD_ADMIN_TOKEN", hide_env_values = true, value_name = "TOKEN")]
    #[arg(value_parser = |text: &str| Secret::try_from(text.to_owned()))]
    pub admin_token: Option<Secret>,
}

#[derive(clap::Args)]
pub struct SharedStore {
    /// A PostgreSQL database to share with other processes, in place of the data folder
    #[arg(long, value_name = "URL", env = "HUMPYARD_STORE", hide_env_values = true)]
    #[arg(value_parser = |text: &str| Secret::try_from(text.to_owned()))]
    pub store: Option<Secret>,
}

#[cfg(feature = "postgres")]
pub async fn join(url: &Secret, limit: u64) -> Result<Store, Failure> {
    let invalid = |error: crate::yaml::Error| {
        Failure::Usage(error.in_one_line().replace("`url`", "`--store`"))
    };
    let database = crate::database::Database::compile(url, None).map_err(invalid)?;
    Ok(Store::join(database, crate::message::Message::key_in, limit).await?)
}

#[cfg(not(feature = "postgres"))]
pub async fn join(_: &Secret, _: u64) -> Result<Store, Failure> {
    Err(Failure::Usage("`--store` needs a build with the `postgres` feature".into()))
}
