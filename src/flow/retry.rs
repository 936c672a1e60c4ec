//! How often to try again, and after how long.

use std::num::NonZeroU32;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::units::Period;

/// `retry:` beside a sink or a stage.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RetryOptions {
    /// Tries in all, the first included. Default: 5.
    attempts: Option<NonZeroU32>,
    /// The first wait. Default: 1s.
    backoff: Option<Period>,
    /// Each wait is this many times the last. Default: 2.
    multiplier: Option<f64>,
    /// The longest wait. Default: 1m.
    max_backoff: Option<Period>,
    /// The waits, listed, for one retry each. Replaces the four options above.
    levels: Option<Vec<Period>>,
    /// Dead-letters a message that has waited this long, outage or not.
    max_age: Option<Period>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "RetryOptions")]
#[schemars(with = "RetryOptions")]
pub struct RetryPolicy {
    pub attempts: u32,
    pub max_age: Option<Duration>,
    waits: Waits,
}

#[derive(Clone, Debug)]
enum Waits {
    Growing { first: Duration, multiplier: f64, longest: Duration },
    Levels(Vec<Duration>),
}

const FIRST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(60);

impl Default for RetryPolicy {
    fn default() -> Self {
        let waits = Waits::Growing { first: FIRST_WAIT, multiplier: 2.0, longest: LONGEST_WAIT };
        Self { attempts: 5, max_age: None, waits }
    }
}

impl TryFrom<RetryOptions> for RetryPolicy {
    type Error = &'static str;

    fn try_from(options: RetryOptions) -> Result<Self, Self::Error> {
        let RetryOptions { attempts, backoff, multiplier, max_backoff, levels, max_age } = options;
        let max_age = max_age.map(|age| age.0);
        if let Some(levels) = levels {
            if attempts.is_some()
                || backoff.is_some()
                || multiplier.is_some()
                || max_backoff.is_some()
            {
                return Err(
                    "`levels` replaces `attempts`, `backoff`, `multiplier` and `max_backoff`",
                );
            }
            let attempts = u32::try_from(levels.len() + 1).unwrap_or(u32::MAX);
            return Ok(Self {
                attempts,
                max_age,
                waits: Waits::Levels(levels.iter().map(|l| l.0).collect()),
            });
        }
        let multiplier = Some(multiplier.unwrap_or(2.0)).filter(|&factor| factor >= 1.0);
        let first = backoff.map_or(FIRST_WAIT, |wait| wait.0);
        let waits = Waits::Growing {
            first,
            multiplier: multiplier.ok_or("`multiplier` must be at least 1")?,
            longest: max_backoff.map_or(LONGEST_WAIT.max(first), |wait| wait.0),
        };
        Ok(Self {
            attempts: attempts.map_or(Self::default().attempts, NonZeroU32::get),
            max_age,
            waits,
        })
    }
}

impl RetryPolicy {
    pub fn once() -> Self {
        Self { attempts: 1, ..Self::default() }
    }

    /// The wait after the `spent`th attempt. `jitter`, from 0 to 1, adds up to a fifth to a growing
    /// wait; levels are kept exactly.
    pub fn wait(&self, spent: u32, jitter: f64) -> Duration {
        let retries = spent.saturating_sub(1);
        match &self.waits {
            Waits::Levels(levels) => {
                *levels.get(retries as usize).or(levels.last()).unwrap_or(&FIRST_WAIT)
            }
            Waits::Growing { first, multiplier, longest } => {
                let seconds =
                    first.as_secs_f64() * multiplier.powf(retries.into()) * (1.0 + jitter / 5.0);
                Duration::try_from_secs_f64(seconds).map_or(*longest, |wait| wait.min(*longest))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::yaml;

    fn waits(options: &str) -> Result<Vec<u64>, yaml::Error> {
        let policy: RetryPolicy = yaml::from_node(&yaml::parse(options)?, &Default::default())?;
        Ok((1..policy.attempts).map(|spent| policy.wait(spent, 0.0).as_secs()).collect())
    }

    #[test]
    fn waits_double_up_to_the_cap_or_follow_the_levels() {
        assert_eq!(waits("{}").unwrap(), [1, 2, 4, 8]);
        assert_eq!(waits("{ attempts: 4, backoff: 20s }").unwrap(), [20, 40, 60]);
        assert_eq!(waits("levels: [1s, 5s, 10m]").unwrap(), [1, 5, 600]);
        assert_eq!(waits("attempts: 5000").unwrap().last(), Some(&60));
        assert!(waits("{ levels: [1s], attempts: 9 }").unwrap_err().message.contains("replaces"));
    }
}
