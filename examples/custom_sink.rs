//! The `humpyard` command with one more sink, `line_server`. It sends each payload as a line over TCP, and
//! takes the answer `ok` for a confirmation:
//!
//! `sinks: { out: { line_server: { address: "localhost:7000" } } }`

use std::time::Duration;

use humpyard::{Failure, Message, Program, Sink};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct LineServer {
    address: String,
}

impl Sink for LineServer {
    async fn send(&self, message: Message<'_>) -> Result<(), Failure> {
        if message.payload().contains(&b'\n') {
            return Err(Failure::Rejected("the payload is more than one line".into()));
        }
        let exchange = async {
            let mut server = TcpStream::connect(&self.address).await?;
            server.write_all(&[message.payload(), b"\n"].concat()).await?;
            BufReader::new(server).lines().next_line().await
        };
        match tokio::time::timeout(Duration::from_secs(10), exchange).await {
            Ok(Ok(Some(answer))) if answer == "ok" => Ok(()),
            Ok(Ok(Some(answer))) => Err(Failure::Rejected(answer)),
            Ok(Err(error)) => Err(Failure::Unavailable(error.to_string())),
            Ok(Ok(None)) | Err(_) => Err(Failure::Failed("no answer".into())),
        }
    }
}

fn main() -> std::process::ExitCode {
    Program::new().sink::<LineServer>("line_server").main()
}
