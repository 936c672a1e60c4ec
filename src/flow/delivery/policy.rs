//! The options that stand beside a sink's connector.

use std::num::{NonZeroU16, NonZeroU32};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::flow::{Batching, RetryPolicy, SinkDefaults};
use crate::script::{Compiler, Script};
use crate::units::{Period, Size};
use crate::yaml::{Error, Text};

const DEFAULT_BATCH: usize = 100;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DeliveryOptions {
    /// Deliveries in flight. The default depends on the connector.
    concurrency: Option<NonZeroU16>,
    /// `true` (the default) keeps the order of each key, `all` of everything, `false` of nothing.
    #[schemars(schema_with = "order_schema")]
    #[serde(default)]
    ordered: Option<Order>,
    /// How messages are grouped into one delivery. The default depends on the connector.
    batch: Option<BatchOptions>,
    /// Default: 5 attempts, 1s apart and doubling.
    retry: Option<RetryPolicy>,
    /// Default: opens after 5 failures in a row, for 5s.
    #[serde(default)]
    breaker: BreakerOptions,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub enum Order {
    #[serde(rename = "true")]
    ByKey,
    #[serde(rename = "false")]
    None,
    #[serde(rename = "all")]
    All,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct BatchOptions {
    /// The most messages in a batch.
    count: Option<NonZeroU32>,
    /// The most payload bytes in a batch. A larger message goes alone.
    bytes: Option<Size>,
    /// How long to wait for a batch to fill. Default: not at all.
    linger: Option<Period>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct BreakerOptions {
    /// Failures in a row that open the breaker. Default: 5.
    failures: Option<NonZeroU32>,
    /// The wait before the first probe; it doubles, to at most 1m, while probes fail. Default: 5s.
    cooldown: Option<Period>,
    /// Rhai; each value has a breaker of its own. Default: the URL's host.
    key: Option<Text>,
}

fn order_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({ "enum": [true, false, "all"] })
}

pub struct Policy {
    pub(super) concurrency: usize,
    pub(super) order: Order,
    pub(super) batch: Batching,
    pub(super) retry: RetryPolicy,
    pub(super) breaker: BreakerPolicy,
    pub(super) breaker_key: Option<Script>,
    pub(super) many_destinations: bool,
    pub(super) metered: bool,
    /// Messages wait out an outage. Those of a dead-letter sink go to the store instead.
    pub(super) patient: bool,
}

#[derive(Clone, Copy)]
pub struct BreakerPolicy {
    pub failures: u32,
    pub cooldown: Duration,
}

impl DeliveryOptions {
    pub const KEYS: &[&str] = &["concurrency", "ordered", "batch", "retry", "breaker"];

    pub fn is_batched(&self) -> bool {
        self.batch.is_some()
    }

    pub fn compile(self, defaults: SinkDefaults, compiler: &Compiler<'_>) -> Result<Policy, Error> {
        let breaker_key = self.breaker.key.map(|key| compiler.expression(&key)).transpose()?;
        let usual = defaults.batch;
        let batch = self.batch.map_or(usual, |batch| Batching {
            count: batch.count.map_or(usual.count.max(DEFAULT_BATCH), |count| count.get() as usize),
            bytes: batch.bytes.map_or(usual.bytes, |size| size.0),
            linger: batch.linger.map_or(usual.linger, |linger| linger.0),
        });
        Ok(Policy {
            concurrency: self.concurrency.map_or(defaults.concurrency, |count| count.get().into()),
            order: match self.ordered.unwrap_or(Order::ByKey) {
                Order::ByKey if defaults.sequential => Order::All,
                order => order,
            },
            batch,
            retry: self.retry.unwrap_or_default(),
            breaker: BreakerPolicy {
                failures: self.breaker.failures.map_or(5, NonZeroU32::get),
                cooldown: self
                    .breaker
                    .cooldown
                    .map_or(Duration::from_secs(5), |cooldown| cooldown.0),
            },
            many_destinations: defaults.many_destinations || breaker_key.is_some(),
            breaker_key,
            metered: defaults.metered,
            patient: true,
        })
    }

    /// Unless it has a `retry` of its own, a dead-letter sink gets one try.
    pub fn compile_for_dead_letters(
        self,
        defaults: SinkDefaults,
        compiler: &Compiler<'_>,
    ) -> Result<Policy, Error> {
        let patient = self.retry.is_some();
        let options = Self { retry: self.retry.or_else(|| Some(RetryPolicy::once())), ..self };
        Ok(Policy { patient, ..options.compile(defaults, compiler)? })
    }
}
