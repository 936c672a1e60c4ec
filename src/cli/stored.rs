//! `dead` and `held`, on a running process or on a stopped one's data folder.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::anyhow;
use reqwest::Method;
use serde_json::Value;
use tabwriter::TabWriter;

use super::client::Client;
use super::options::{DEFAULT_DATA, SharedStore, join};
use super::{Failure, Outcome};
use crate::admin::Listing;
use crate::admin::stored::{self, Action, Done, Page, Selector, Shelf};
use crate::clock::Clock;
use crate::flow::Context;
use crate::store::{Disk, Embedded, Store};

const PAGE: usize = 1000;
const MAX_CELL: usize = 100;

#[derive(clap::Subcommand)]
#[command(
    after_help = "Examples:\n  humpyard dead list --reason rejected\n  humpyard dead replay --pipeline orders"
)]
pub enum Dead {
    /// List dead letters, oldest first
    List(ListArgs),
    /// Send dead letters back to the step at which they failed
    Replay(Args),
    /// Delete dead letters
    Purge(Args),
}

#[derive(clap::Subcommand)]
#[command(
    after_help = "Examples:\n  humpyard held release --key order-17\n  humpyard held move --pipeline orders/old --to orders/new"
)]
pub enum Held {
    /// List held messages, in the order in which each hold will release them
    List(ListArgs),
    /// Send held messages on now
    Release(Args),
    /// Delete held messages
    Cancel(Args),
    /// Send held messages to another source, stage or sink. Those of a `delay` keep their time
    Move {
        /// Where to, as `pipeline/name`
        #[arg(long, value_name = "NAME")]
        to: String,
        #[command(flatten)]
        args: Args,
    },
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selector: Selector,
    /// The data folder of a stopped process [default: ./humpyard-data, if none is running]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    #[command(flatten)]
    shared: SharedStore,
    #[command(flatten)]
    client: Client,
}

#[derive(clap::Args)]
pub struct ListArgs {
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Stop after this many
    #[arg(long, value_name = "COUNT")]
    limit: Option<usize>,
    #[command(flatten)]
    args: Args,
}

impl Dead {
    pub async fn execute(self) -> Outcome {
        match self {
            Self::List(list) => list.execute(Shelf::Dead).await,
            Self::Replay(args) => args.execute(Action::Replay, "replayed").await,
            Self::Purge(args) => args.execute(Action::Purge, "purged").await,
        }
    }
}

impl Held {
    pub async fn execute(self) -> Outcome {
        match self {
            Self::List(list) => list.execute(Shelf::Held).await,
            Self::Release(args) => args.execute(Action::Release, "released").await,
            Self::Cancel(args) => args.execute(Action::Cancel, "cancelled").await,
            Self::Move { to, mut args } => {
                args.selector.to = Some(to);
                args.execute(Action::Move, "moved").await
            }
        }
    }
}

fn segment(name: impl serde::Serialize) -> String {
    serde_json::json!(name).as_str().unwrap_or_default().to_owned()
}

impl Args {
    /// The store itself, unless a running process is to be asked.
    async fn open_store(&self) -> Result<Option<Arc<Context>>, Failure> {
        let is_running = async || {
            self.client.admin.is_some()
                || tokio::net::TcpStream::connect(self.client.address()).await.is_ok()
        };
        if let (Some(url), None, None) = (&self.shared.store, &self.data, &self.client.admin) {
            return Ok(Some(Context::new(Clock::System, join(url, u64::MAX).await?)));
        }
        let folder = match &self.data {
            Some(folder) => folder.clone(),
            None if is_running().await => return Ok(None),
            None => std::env::var_os("HUMPYARD_DATA").map_or(DEFAULT_DATA.into(), PathBuf::from),
        };
        let disk = Embedded::open(&folder)?;
        if !disk.exists() && !folder.is_dir() {
            return Err(anyhow!("there is no data folder at {}; name one with `--data`, or a process with `--admin`", folder.display()).into());
        }
        Ok(Some(Context::new(Clock::System, Store::open(Box::new(disk), u64::MAX)?)))
    }

    async fn execute(self, action: Action, verb: &str) -> Outcome {
        if self.selector.is_empty() {
            return Err(Failure::Usage(
                "choose messages with --pipeline, --reason, --key, --id or --contains, or say --all".into(),
            ));
        }
        let Done { count, busy } = match self.open_store().await? {
            Some(context) => {
                let done = stored::act(&context, action, &self.selector, || {}).await?;
                context.store.close().await;
                done
            }
            None => {
                let path = format!("{}/{}", segment(action.shelf()), segment(action));
                self.client
                    .fetch(self.client.request(Method::POST, &path)?.json(&self.selector))
                    .await?
            }
        };
        let left = if busy > 0 {
            format!("; {busy} more were being delivered, and were left alone")
        } else {
            String::new()
        };
        writeln!(io::stdout(), "{verb} {count}{left}")?;
        Ok(ExitCode::SUCCESS)
    }
}

impl ListArgs {
    async fn execute(self, shelf: Shelf) -> Outcome {
        let (local, Args { selector, client, .. }) = (self.args.open_store().await?, &self.args);
        let columns: &[&str] = match shelf {
            Shelf::Dead => {
                &["time", "id", "pipeline", "step", "reason", "attempts", "error", "body"]
            }
            Shelf::Held => &["id", "pipeline", "step", "reason", "due", "priority", "key", "body"],
        };
        let mut table = TabWriter::new(io::stdout());
        let (mut after, mut listed) = (None, 0);
        while let left @ 1.. = self.limit.unwrap_or(usize::MAX) - listed {
            let listing = Listing { after: after.take(), limit: Some(left.min(PAGE)) };
            let page: Page = match &local {
                Some(context) => stored::list(&context.store, shelf, selector, &listing).await?,
                None => {
                    client
                        .fetch(
                            client
                                .request(Method::GET, &segment(shelf))?
                                .query(selector)
                                .query(&listing),
                        )
                        .await?
                }
            };
            if self.json {
                let lines: String =
                    page.messages.iter().flat_map(|message| [message.get(), "\n"]).collect();
                io::stdout().write_all(lines.as_bytes())?;
            } else {
                if listed == 0 && !page.messages.is_empty() {
                    writeln!(table, "{}", columns.join("\t").to_uppercase())?;
                }
                for message in &page.messages {
                    let fields: std::collections::HashMap<&str, &serde_json::value::RawValue> =
                        serde_json::from_str(message.get())?;
                    let cells: Vec<_> = columns
                        .iter()
                        .map(|name| cell(fields.get(name).map_or("null", |json| json.get())))
                        .collect();
                    writeln!(table, "{}", cells.join("\t"))?;
                }
                table.flush()?;
            }
            listed += page.messages.len();
            after = page.next;
            if after.is_none() {
                break;
            }
        }
        if let Some(context) = local {
            context.store.close().await;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Short, and with nothing in it that a terminal would act on.
fn cell(json: &str) -> String {
    let text = match serde_json::from_str(json) {
        Ok(Value::Null) => "-".into(),
        Ok(Value::String(text)) => text,
        _ => json.to_owned(),
    };
    let ellipsis = text.chars().nth(MAX_CELL).map(|_| '…');
    text.chars()
        .take(MAX_CELL)
        .map(|c| if c.is_control() { ' ' } else { c })
        .chain(ellipsis)
        .collect()
}
