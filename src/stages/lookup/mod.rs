//! `lookup`. A file is a table in memory; the others are asked through a cache.

mod file;
mod remote;

use std::path::PathBuf;
use std::sync::Arc;

use remote::{CacheOptions, Directory, Remote};
use schemars::JsonSchema;
use serde::Deserialize;

use super::StageOptions;
use crate::connectors::http::{HttpOptions, Requester};
use crate::flow::StageKind;
use crate::formats::Encoding;
use crate::script::Compiler;
use crate::units::Period;
use crate::yaml::{Error, Shorthand, Text};

/// Puts the record that has a message's key in `ctx`, or `()` if there is none. Give one of `file`,
/// `redis`, `postgres` and `http`.
///
/// The last three take a sink's `concurrency`, `ordered`, `retry` and `breaker`. With or without `cache`,
/// messages that miss one key at the same time make one request.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LookupOptions {
    /// Rhai giving the key to look up.
    key: Text,
    /// The field of `ctx` for the record.
    into: String,
    /// CSV, xlsx, JSON, JSON lines or YAML, by its name. It is read again when it changes; if it is then
    /// broken, the old records stay. Two different records with one key are an error.
    file: Option<PathBuf>,
    /// The file's column that holds the keys. Without it, the file is one mapping of keys to records.
    column: Option<String>,
    /// Of a CSV file.
    encoding: Option<Encoding>,
    /// A URL, or the long form. A string is read as JSON if it is that; a hash becomes a map.
    #[cfg(feature = "redis")]
    redis: Option<crate::connectors::redis::RedisOptions>,
    /// The query's first row, with the key as `$1` unless there are `args`.
    #[cfg(feature = "postgres")]
    postgres: Option<crate::connectors::postgres::PostgresOptions>,
    #[cfg(not(feature = "redis"))]
    #[schemars(skip)]
    redis: Option<serde::de::IgnoredAny>,
    #[cfg(not(feature = "postgres"))]
    #[schemars(skip)]
    postgres: Option<serde::de::IgnoredAny>,
    /// As for an `http` sink, with `GET`. Here `key` is the lookup's key, and a 404 means no record.
    http: Option<HttpOptions>,
    /// How long to remember answers, "none" included, or `{ ttl, size }`. Default: not at all.
    cache: Option<Shorthand<Period, CacheOptions>>,
}

impl StageOptions for LookupOptions {
    fn compile(self, compiler: &Compiler<'_>) -> Result<StageKind, Error> {
        #[cfg(not(feature = "redis"))]
        self.redis.map_or(Ok(()), |_| Err(crate::connectors::missing_feature("redis")))?;
        #[cfg(not(feature = "postgres"))]
        self.postgres.map_or(Ok(()), |_| Err(crate::connectors::missing_feature("postgres")))?;
        let key = compiler.expression(&self.key)?;
        let mut directories = Vec::<Box<dyn Directory>>::new();
        if let Some(options) = self.http {
            directories.push(Box::new(Requester::compile(options, "GET", compiler)?));
        }
        #[cfg(feature = "redis")]
        if let Some(options) = self.redis {
            directories.push(Box::new(crate::connectors::redis::Redis::compile(options)?));
        }
        #[cfg(feature = "postgres")]
        if let Some(options) = self.postgres {
            directories.push(Box::new(crate::connectors::postgres::Statement::compile_lookup(
                options, compiler,
            )?));
        }
        match (self.file, directories.pop()) {
            (Some(path), None) => Ok(StageKind::Step(Arc::new(file::FileLookup::open(
                key,
                self.into,
                path,
                self.column,
                self.encoding,
            )?))),
            (None, Some(_)) if self.column.is_some() || self.encoding.is_some() => {
                Err(Error::new("`column` and `encoding` are for a `file`"))
            }
            (None, Some(directory)) if directories.is_empty() => Ok(StageKind::Request(Arc::new(
                Remote::new(key, self.into.into(), directory, self.cache),
            ))),
            _ => Err(Error::new("give one of `file`, `redis`, `postgres` and `http`")),
        }
    }
}
