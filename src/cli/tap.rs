//! `tap`.

use std::io::{self, Write};
use std::process::ExitCode;

use futures_util::TryStreamExt;
use reqwest::Method;
use tokio::io::AsyncBufReadExt;
use tokio_util::io::StreamReader;

use super::Outcome;
use super::client::Client;
use crate::admin::tap::Request;

#[derive(clap::Args)]
#[command(
    after_help = "It prints a JSON object a line.\n\nExamples:\n  humpyard tap orders/incoming\n  \
                        humpyard tap orders --when 'body.total > 100' --limit 10"
)]
pub struct Args {
    #[command(flatten)]
    request: Request,
    /// Stop after this many
    #[arg(long, value_name = "COUNT")]
    limit: Option<usize>,
    /// Accepted as by the other listings; the output is JSON in any case
    #[arg(long, hide = true)]
    json: bool,
    #[command(flatten)]
    client: Client,
}

impl Args {
    pub async fn execute(self) -> Outcome {
        let response =
            self.client.send(self.client.request(Method::POST, "tap")?.json(&self.request)).await?;
        tracing::info!(name = self.request.target, "tapping");
        let mut lines =
            StreamReader::new(response.bytes_stream().map_err(io::Error::other)).lines();
        let mut left = self.limit.unwrap_or(usize::MAX);
        while left > 0
            && let Some(line) = lines.next_line().await?
        {
            if line.starts_with(r#"{"warning":"#) {
                tracing::warn!("{}", serde_json::from_str::<serde_json::Value>(&line)?["warning"]);
            } else if !line.is_empty() {
                writeln!(io::stdout(), "{line}")?;
                left -= 1;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
