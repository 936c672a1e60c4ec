//! Redis, for `lookup`.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, RedisError};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::Mutex;

use crate::flow::Verdict;
use crate::message::json;
use crate::secret::Secret;
use crate::yaml::{Error, Shorthand};

const TIMEOUT: Duration = Duration::from_secs(10);

/// A URL, or the long form. A string value is read as JSON if it is that; a hash becomes a map.
pub type RedisOptions = Shorthand<Secret, LongOptions>;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LongOptions {
    /// `redis://USER:PASSWORD@HOST:6379/DATABASE`, or `rediss://` for TLS.
    url: Secret,
    /// Goes before each key.
    #[serde(default)]
    prefix: String,
}

pub struct Redis {
    client: Client,
    prefix: String,
    connection: Mutex<Option<MultiplexedConnection>>,
}

impl Redis {
    pub fn compile(options: RedisOptions) -> Result<Self, Error> {
        let LongOptions { url, prefix } = match options {
            Shorthand::Short(url) => LongOptions { url, prefix: String::new() },
            Shorthand::Long(options) => options,
        };
        let client = Client::open(url.expose())
            .map_err(|_| Error::new("this is not a Redis URL").help("write redis://HOST:6379"))?;
        Ok(Self { client, prefix, connection: Mutex::default() })
    }

    pub async fn get(&self, key: &[u8]) -> Result<Option<Bytes>, Verdict> {
        match self.read(&[self.prefix.as_bytes(), key].concat()).await {
            Ok(record) => Ok(record.map(Bytes::from)),
            Err(error) if is_wrong_type(&error) => {
                Err(Verdict::rejected("Redis: the key holds neither a string nor a hash"))
            }
            // These concern one key, which waiting will not help.
            Err(error) if matches!(error.code(), Some("NOPERM" | "MOVED" | "ASK")) => {
                Err(Verdict::failed(format!("Redis: {error}")))
            }
            Err(error) => {
                *self.connection.lock().await = None;
                Err(Verdict::unavailable(format!("Redis: {error}")))
            }
        }
    }

    async fn read(&self, key: &[u8]) -> Result<Option<Vec<u8>>, RedisError> {
        let mut connection = self.connection().await?;
        match redis::cmd("GET").arg(key).query_async::<Option<Vec<u8>>>(&mut connection).await {
            Err(error) if is_wrong_type(&error) => {
                let hash: Vec<(Vec<u8>, Vec<u8>)> =
                    redis::cmd("HGETALL").arg(key).query_async(&mut connection).await?;
                let text = String::from_utf8_lossy;
                let mut record = Vec::new();
                json::write(
                    &hash
                        .iter()
                        .map(|(field, value)| (text(field), text(value)))
                        .collect::<BTreeMap<_, _>>(),
                    &mut record,
                );
                // It may have expired in between.
                Ok((!hash.is_empty()).then_some(record))
            }
            string => Ok(string?.map(|value| json::value_or_string(&value, true))),
        }
    }

    async fn connection(&self) -> Result<MultiplexedConnection, RedisError> {
        let mut current = self.connection.lock().await;
        if let Some(connection) = &*current {
            return Ok(connection.clone());
        }
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(TIMEOUT))
            .set_response_timeout(Some(TIMEOUT));
        Ok(current
            .insert(self.client.get_multiplexed_async_connection_with_config(&config).await?)
            .clone())
    }
}

fn is_wrong_type(error: &RedisError) -> bool {
    error.code() == Some("WRONGTYPE")
}
