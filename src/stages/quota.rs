//! `quota`.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use foldhash::HashMap;
use jiff::ToSpan;
use schemars::JsonSchema;
use serde::Deserialize;

use super::StageOptions;
use crate::clock::Time;
use crate::flow::state::Slot;
use crate::flow::{Batch, Conveyor, Demand, Next, Node, Outlet, Site, Stage, StageKind};
use crate::message::Message;
use crate::message::json::Scanner;
use crate::script::{self, Compiler, Escape, Script, Stop, Template};
use crate::store::{self, QueueId, Table};
use crate::units::{Zone, parse_duration};
use crate::yaml::{Error, Text};

/// A message that comes again within this time of its period's end is still not charged again.
const CHARGE_REMEMBERED: Duration = Duration::from_secs(3600);
/// So that ten charges of 0.1 fit a limit of 1.
const ROUNDING: f64 = 1e-9;

/// Takes each message's `cost` from its key's allowance, atomically and once per `meta.id`. A message that
/// would go over is discarded as `quota`. A charge is not given back if the message fails later.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct QuotaOptions {
    /// Rhai. Default: one allowance for all messages.
    key: Option<Text>,
    /// Template giving the allowance.
    limit: Text,
    /// `day`, `month`, or a duration that starts with the key's first charge.
    per: Per,
    /// Rhai giving a number. Default: 1.
    cost: Option<Text>,
    /// In which days and months begin. Default: UTC.
    #[serde(default)]
    timezone: Zone,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
enum Per {
    Day,
    Month,
    Every(Duration),
}

impl TryFrom<String> for Per {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.as_str() {
            "day" => Ok(Self::Day),
            "month" => Ok(Self::Month),
            _ => parse_duration(&text)
                .map(Self::Every)
                .map_err(|_| format!("`{text}` is not `day`, `month` or a duration")),
        }
    }
}

fn amount(number: f64) -> Result<f64, String> {
    if number >= 0.0 {
        Ok(number)
    } else {
        Err(format!("expected a number that is not negative, got {number}"))
    }
}

fn parse_limit(text: &str) -> Result<f64, String> {
    amount(text.trim().parse().map_err(|_| format!("`{text}` is not a number"))?)
}

impl StageOptions for QuotaOptions {
    fn compile(self, compiler: &Compiler<'_>) -> Result<StageKind, Error> {
        let script = |text: Option<Text>| text.map(|text| compiler.expression(&text)).transpose();
        let limit = compiler.parsed_template(&self.limit, Escape::None, parse_limit)?;
        Ok(StageKind::Node(Arc::new(Quota {
            key: script(self.key)?,
            limit,
            cost: script(self.cost)?,
            per: self.per,
            zone: self.timezone,
        })))
    }
}

struct Quota {
    key: Option<Script>,
    limit: Template,
    cost: Option<Script>,
    per: Per,
    zone: Zone,
}

struct Charge {
    /// The state's keys: for how much has been used, and for this message having been charged.
    account: Bytes,
    receipt: Bytes,
    cost: f64,
    limit: f64,
}

impl Quota {
    fn charge(&self, message: &Message, scanner: &mut Scanner) -> Result<Charge, Stop> {
        let key = self
            .key
            .as_ref()
            .map(|key| key.get(message, scanner, script::to_bytes))
            .transpose()?
            .unwrap_or_default();
        let cost = self
            .cost
            .as_ref()
            .map(|cost| cost.get(message, scanner, |cost| amount(script::to_number(cost)?)));
        Ok(Charge {
            account: [b"a", &key[..]].concat().into(),
            receipt: [b"r", message.meta.id().as_bytes(), b"\xFF", &key[..]].concat().into(),
            cost: cost.transpose()?.unwrap_or(1.0),
            limit: self.limit.parse(message, scanner, parse_limit)?,
        })
    }

    /// The end of a period that starts now, or has started.
    fn period_end(&self, now: Time) -> Time {
        let today = now.in_zone(&self.zone.0).date();
        let next = match self.per {
            Per::Every(duration) => return now + duration,
            Per::Day => today.checked_add(1.day()),
            Per::Month => today.first_of_month().checked_add(1.month()),
        };
        let start = next.and_then(|date| date.to_zoned_datetime(self.zone.0.clone()));
        start.map_or(Time(i64::MAX - 1), |start| Time(start.timestamp().as_microsecond()))
    }
}

/// Says of each charge whether it went through.
fn settle(
    table: &mut Table<'_>,
    charges: &[Charge],
    now: Time,
    period_end: Time,
) -> Result<Vec<bool>, store::Error> {
    let (mut accounts, mut opened) = (HashMap::default(), Vec::new());
    let mut charge = |Charge { account, receipt, cost, limit }: &Charge| {
        let receipt = Slot::<()>::read(table, receipt.clone(), now)?;
        if receipt.live.is_some() {
            return Ok(true);
        }
        let index = *accounts.entry(account.clone()).or_insert(opened.len());
        if index == opened.len() {
            let mut slot = Slot::<f64>::read(table, account.clone(), now)?;
            opened.push((slot.live.take().unwrap_or((0.0, period_end)), slot));
        }
        let ((used, until), _) = &mut opened[index];
        let fits = *used + cost <= limit + ROUNDING;
        if fits {
            *used += cost;
            receipt.write(table, &(), *until + CHARGE_REMEMBERED)?;
        }
        Ok(fits)
    };
    let results = charges.iter().map(&mut charge).collect::<Result<_, store::Error>>()?;
    opened.into_iter().try_for_each(|((used, until), slot)| slot.write(table, &used, until))?;
    Ok(results)
}

impl Stage for Quota {
    fn wire(self: Arc<Self>, mut site: Site<'_>) -> Next {
        Arc::new(QuotaNode { stage: self, conveyor: Conveyor::at(&mut site), outlet: site.outlet })
    }
}

struct QuotaNode {
    stage: Arc<Quota>,
    conveyor: Arc<Conveyor>,
    outlet: Outlet,
}

#[async_trait]
impl Node for QuotaNode {
    async fn room(&self, demand: Demand) -> usize {
        self.conveyor.room(demand).await
    }

    fn push(&self, batch: Batch) {
        let (outlet, now) = (self.outlet.clone(), self.outlet.context.clock.now());
        let (charges, batch): (Vec<_>, Batch) = outlet
            .sift(batch, |message, scanner| self.stage.charge(message, scanner))
            .into_iter()
            .unzip();
        let (accounts, period_end) =
            (QueueId::state(&outlet.station.path), self.stage.period_end(now));
        let settled = outlet.context.store.transaction(move |tables| {
            tables.edit(&accounts, |table| settle(table, &charges, now, period_end))
        });
        self.conveyor.carry(batch.len(), async move {
            let mut kept = Batch::with_capacity(batch.len());
            for (envelope, fits) in batch.into_iter().zip(settled.await.unwrap_or_default()) {
                if fits { kept.push(envelope) } else { outlet.discard(envelope, "quota") }
            }
            kept
        });
    }
}
