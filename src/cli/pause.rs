//! `pause` and `resume`.

use std::io::Write;
use std::process::ExitCode;

use reqwest::Method;

use super::Outcome;
use super::client::Client;
use crate::admin::Target;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  humpyard pause orders/incoming\n  humpyard resume orders")]
pub struct Args {
    /// `pipeline`, or `pipeline/name` for a source, a hold or a sink
    target: String,
    #[command(flatten)]
    client: Client,
}

impl Args {
    pub async fn execute(self, pause: bool) -> Outcome {
        let verb = if pause { "pause" } else { "resume" };
        let request =
            self.client.request(Method::POST, verb)?.json(&Target { target: self.target });
        let Target { target } = self.client.fetch(request).await?;
        writeln!(std::io::stdout(), "{verb}d {target}")?;
        Ok(ExitCode::SUCCESS)
    }
}
