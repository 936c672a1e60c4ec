//! The arguments that several commands share.

use std::path::PathBuf;

use super::Failure;
use crate::pipeline::Roots;
use crate::secret::Secret;

pub const DEFAULT_ADMIN: &str = "127.0.0.1:4870";
pub const DEFAULT_DATA: &str = "humpyard-data";

#[derive(clap::Args)]
pub struct Paths {
    /// Pipeline files, or folders to search for them
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// The folder of Rhai plugins [default: ./plugins]
    #[arg(long, value_name = "DIR", env = "HUMPYARD_PLUGINS")]
    plugins: Option<PathBuf>,
}

impl Paths {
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
