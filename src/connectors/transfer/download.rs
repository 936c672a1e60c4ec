//! Fetches each message's file.

use std::path::Path;

use async_trait::async_trait;

use super::local::{self, Partial};
use super::location::{Access, Location, Locator};
use crate::flow::Preview;
use crate::flow::Rehearsal;
use crate::flow::{Route, Sent, Sink, SinkDefaults, Verdict};
use crate::message::Download;
use crate::message::Message;
use crate::message::json::Scanner;
use crate::script::{Compiler, Escape, Stop, Template};
use crate::yaml::{Error, Text};

pub struct Downloader {
    from: Locator,
    to: Template,
    #[cfg(feature = "sftp")]
    sftp: super::sftp::Sftp,
}

impl Downloader {
    pub fn compile(
        url: &Text,
        to: &Text,
        access: Access,
        compiler: &Compiler<'_>,
    ) -> Result<Self, Error> {
        let from = Locator::compile(url, access, "GET", compiler)?;
        if to.text.is_empty() || to.text.ends_with('/') {
            return Err(
                Error::at(to.span, "`to` must name a file").help("such as spool/{{ body.name }}")
            );
        }
        Ok(Self {
            #[cfg(feature = "sftp")]
            sftp: super::sftp::Sftp::new(from.patience),
            to: compiler.template(to, Escape::Name)?,
            from,
        })
    }

    async fn download(&self, message: &Message) -> Result<Verdict, Verdict> {
        let (from, to) =
            (self.from.locate(message)?, self.to.render(message, &mut Scanner::default())?);
        let (mut partial, patience) = (Partial::create(Path::new(&*to)).await?, self.from.patience);
        let size = match from {
            Location::Local(path) => {
                let (mut file, before) = local::open(&path).await?;
                let size = partial.fill(&mut file, patience).await?;
                file.metadata()
                    .await
                    .is_ok_and(|after| local::stamp(&after) == before)
                    .then_some(size)
            }
            Location::Http(url) => {
                let request = self.from.http.head(url, message, &mut Scanner::default())?;
                let response = tokio::time::timeout(patience, self.from.http.send(request)).await;
                let response = response.map_err(|_| Verdict::failed("no reply in time"))??;
                Some(partial.fill(response.reader(), patience).await?)
            }
            #[cfg(feature = "sftp")]
            Location::Sftp(login, path) => self.sftp.download(&login, &path, &mut partial).await?,
        };
        size.ok_or_else(|| Verdict::failed("the file changed while it was being read"))?;
        Ok(Verdict::Downloaded(Download::new(&to, &partial.finish().await?).into()))
    }
}

#[async_trait]
impl Sink for Downloader {
    fn rehearsal(&self) -> Rehearsal {
        Rehearsal::Downloads
    }

    fn preview(&self, message: &Message, scanner: &mut Scanner) -> Result<Preview, Verdict> {
        Ok(vec![
            ("url", self.from.preview(message, scanner)?),
            ("to", self.to.render(message, scanner)?.into()),
        ])
    }

    fn defaults(&self) -> SinkDefaults {
        self.from.defaults()
    }

    fn route(&self, message: &Message, scanner: &mut Scanner) -> Result<Route, Stop> {
        self.from.route(message, scanner)
    }

    async fn send(&self, batch: &[Message]) -> Sent {
        Sent::in_turn(batch, |message| self.download(message)).await
    }
}
