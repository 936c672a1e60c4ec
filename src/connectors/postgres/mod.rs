//! PostgreSQL, as a sink and for `lookup`.

mod parameter;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::join_all;
use parameter::Parameter;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Output, SinkOptions, SinkUse};
use crate::causes::with_causes;
use crate::database::Database;
use crate::flow::Preview;
use crate::flow::{Sent, Sink, SinkDefaults, Verdict};
use crate::message::Message;
use crate::message::json::{self, Scanner};
use crate::script::{Compiler, Script, Stop};
use crate::secret::Secret;
use crate::tls::TlsOptions;
use crate::yaml::{Error, Shorthand, Text};

const TIMEOUT: Duration = Duration::from_secs(60);

/// Runs a statement for each message, a batch to a transaction. A value or a constraint that the database
/// refuses is a dead letter, and the rest of its batch goes in.
///
/// Values are bound, as text that the server reads as the type that it expects; maps and arrays go to
/// `json` and array columns.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PostgresOptions {
    /// `postgres://USER:PASSWORD@HOST:5432/DATABASE`. Off loopback, TLS is used if the server has it.
    url: Secret,
    /// SQL with `$1`, `$2`... Values are always bound, never put into its text.
    query: String,
    /// A list of Rhai, one for each parameter, or Rhai giving an array of them.
    args: Option<Shorthand<Text, Vec<Text>>>,
    /// Insists on TLS, as `sslmode=require` does.
    tls: Option<TlsOptions>,
}

impl SinkOptions for PostgresOptions {
    fn compile(self, compiler: &Compiler<'_>, _: SinkUse) -> Result<Output, Error> {
        Ok(Output::Sink(Arc::new(Statement::compile(self, compiler)?)))
    }
}

pub struct Statement {
    database: Database,
    query: String,
    args: Args,
}

enum Args {
    Each(Vec<Script>),
    Array(Box<Script>),
    Key,
}

impl Statement {
    fn compile(options: PostgresOptions, compiler: &Compiler<'_>) -> Result<Self, Error> {
        if options.query.contains("{{") && !options.query.contains("'{{") {
            return Err(Error::new("`query` is not a template")
                .help("write `$1` there, and the value in `args`"));
        }
        let args = match options.args {
            Some(Shorthand::Short(array)) => Args::Array(compiler.expression(&array)?.into()),
            Some(Shorthand::Long(each)) => Args::Each(
                each.iter().map(|arg| compiler.expression(arg)).collect::<Result<_, _>>()?,
            ),
            None => Args::Each(Vec::new()),
        };
        Ok(Self {
            database: Database::compile(&options.url, options.tls)?,
            query: options.query,
            args,
        })
    }

    pub fn compile_lookup(
        options: PostgresOptions,
        compiler: &Compiler<'_>,
    ) -> Result<Self, Error> {
        let takes_key = options.args.is_none();
        let Self { database, query, args } = Self::compile(options, compiler)?;
        let query = format!(
            "WITH found AS ({}\n) SELECT row_to_json(found)::text FROM found LIMIT 1",
            query.trim_end().trim_end_matches(';')
        );
        Ok(Self { database, query, args: if takes_key { Args::Key } else { args } })
    }

    fn parameters(&self, message: &Message, scanner: &mut Scanner) -> Result<Vec<Parameter>, Stop> {
        match &self.args {
            Args::Each(scripts) => {
                scripts.iter().map(|script| script.json(message, scanner).map(Parameter)).collect()
            }
            Args::Array(script) => {
                let array = script.json(message, scanner)?;
                let elements =
                    json::elements(&array).map_err(|_| script.fail("`args` must give an array"))?;
                Ok(elements
                    .into_iter()
                    .map(|element| Parameter(array.slice_ref(element)))
                    .collect())
            }
            Args::Key => Ok(vec![Parameter(
                json::value_or_string(message.key.as_deref().unwrap_or_default(), false).into(),
            )]),
        }
    }

    pub async fn first_row(&self, message: &Message) -> Result<Option<Bytes>, Verdict> {
        let parameters = self.parameters(message, &mut Scanner::default())?;
        self.with_connection(async |connection| {
            let statement = connection.prepare_cached(&self.query).await?;
            let rows: Vec<_> = futures_util::TryStreamExt::try_collect(
                connection.query_raw(&statement, parameters).await?,
            )
            .await?;
            rows.first().map(|row| row.try_get::<_, String>(0).map(Bytes::from)).transpose()
        })
        .await
    }

    async fn with_connection<T>(
        &self,
        work: impl AsyncFnOnce(&mut deadpool_postgres::Object) -> Result<T, tokio_postgres::Error>,
    ) -> Result<T, Verdict> {
        let mut connection = self
            .database
            .connection()
            .await
            .map_err(|error| Verdict::unavailable(format!("PostgreSQL: {error}")))?;
        let outcome = tokio::time::timeout(TIMEOUT, work(&mut connection)).await;
        if outcome.is_err() {
            self.database.cancel(connection.cancel_token());
        }
        let outcome = outcome
            .map_or(Err(Verdict::failed("PostgreSQL: no reply in time")), |result| {
                result.map_err(|error| classify(&error))
            });
        // Its prepared statement may be out of date, or it may still be busy.
        if matches!(outcome, Err(Verdict::Failed { .. } | Verdict::Unavailable { .. })) {
            drop(deadpool_postgres::Object::take(connection));
        }
        outcome
    }
}

#[async_trait]
impl Sink for Statement {
    fn preview(&self, message: &Message, scanner: &mut Scanner) -> Result<Preview, Verdict> {
        let value = |Parameter(json)| {
            serde_json::from_slice::<serde_json::Value>(&json).unwrap_or_default()
        };
        Ok(vec![("args", self.parameters(message, scanner)?.into_iter().map(value).collect())])
    }

    fn defaults(&self) -> SinkDefaults {
        SinkDefaults::batches_of(1000)
    }

    async fn send(&self, batch: &[Message]) -> Sent {
        let (mut scanner, mut rows, mut verdicts) = (Scanner::default(), Vec::new(), Vec::new());
        for message in batch {
            verdicts.push(
                self.parameters(message, &mut scanner)
                    .map(|row| rows.push(row))
                    .map_or_else(Verdict::from, |()| Verdict::Delivered),
            );
        }
        let write = async |connection: &mut deadpool_postgres::Object| {
            let statement = connection.prepare_cached(&self.query).await?;
            let transaction = connection.transaction().await?;
            // Started in order, and sent without waiting for each other's replies.
            let executions: Vec<_> =
                rows.into_iter().map(|row| transaction.execute_raw(&statement, row)).collect();
            join_all(executions).await.into_iter().try_for_each(|result| result.map(drop))?;
            transaction.commit().await
        };
        match self.with_connection(write).await {
            Ok(()) => Sent::Each(verdicts),
            // It may be one row's doing, as with a row-level policy. A rejection has the batch split.
            Err(Verdict::Failed { error, .. }) if batch.len() > 1 => {
                Sent::All(Verdict::rejected(error))
            }
            Err(verdict) => Sent::All(verdict),
        }
    }
}

/// By the class of the error's SQLSTATE.
fn classify(error: &tokio_postgres::Error) -> Verdict {
    let Some(refusal) = error.as_db_error() else {
        let text = format!("PostgreSQL: {}", with_causes(error));
        // The client itself refuses a wrong number of parameters.
        return if text.contains("parameter") {
            Verdict::rejected(text)
        } else {
            Verdict::unavailable(text)
        };
    };
    let (code, text) = (
        refusal.code().code(),
        format!("PostgreSQL: {} ({})", refusal.message(), refusal.code().code()),
    );
    match code.get(..2) {
        Some("21" | "22" | "23" | "44" | "54" | "P0") => Verdict::rejected(text),
        Some("08" | "25" | "28" | "3D" | "53" | "57" | "58") if code != "57014" => {
            Verdict::unavailable(text)
        }
        _ => Verdict::failed(text),
    }
}
