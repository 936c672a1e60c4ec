//! A circuit breaker for each destination that is in trouble. A healthy one has no entry.

use std::collections::BTreeMap;
use std::time::Duration;

use compact_str::CompactString;

use super::policy::BreakerPolicy;
use crate::clock::Time;

const MAX_COOLDOWN: Duration = Duration::from_secs(60);
/// Doubles with each refusal before the breaker opens, so that a blip does not use them all at once.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
/// No destination may stop its sink for longer than this with one `Retry-After`.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);
/// A destination that nothing has been sent to for this long is no longer of interest.
const FORGET_AFTER: Duration = Duration::from_secs(2 * 3600);
const MAX_REPORTED: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gate {
    Free,
    /// One message may try.
    Probe,
    Probing,
    Shut {
        until: Time,
    },
}

#[derive(Clone, Debug)]
pub struct Outage {
    pub destination: CompactString,
    pub since: Time,
    pub error: String,
    pub breaker_open: bool,
}

pub struct Breakers {
    sink: std::sync::Arc<str>,
    troubled: BTreeMap<CompactString, Breaker>,
    episodes: u64,
}

struct Breaker {
    /// Numbers this run of failures. A success ends it.
    episode: u64,
    since: Time,
    error: String,
    failures: u32,
    state: State,
    shut_until: Time,
    /// The part of `shut_until` that the destination asked for, which no success cuts short.
    asked_until: Time,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Closed,
    Open { cooldown: Duration },
    Probing { cooldown: Duration },
}

/// What a flight that delivered nothing says about its destination.
pub struct Trouble<'a> {
    pub error: &'a str,
    /// How many failures to count: one for a refusal, else one for each message's first.
    pub failures: u32,
    /// The destination was unavailable, as opposed to failing these messages.
    pub refused: bool,
    pub was_probe: bool,
}

impl Breakers {
    pub fn new(sink: std::sync::Arc<str>) -> Self {
        Self { sink, troubled: BTreeMap::new(), episodes: 0 }
    }

    pub fn gate(&self, destination: &str, now: Time) -> Gate {
        let Some(breaker) = self.troubled.get(destination) else { return Gate::Free };
        let until = breaker.shut_until.max(breaker.asked_until);
        match breaker.state {
            State::Probing { .. } => Gate::Probing,
            _ if now < until => Gate::Shut { until },
            State::Open { .. } => Gate::Probe,
            State::Closed => Gate::Free,
        }
    }

    /// The destinations that nothing may be sent to now, and until when.
    pub fn shut(&self, now: Time) -> impl Iterator<Item = (&str, Time)> {
        self.troubled.keys().filter_map(move |destination| match self.gate(destination, now) {
            Gate::Shut { until } => Some((destination.as_str(), until)),
            _ => None,
        })
    }

    pub fn is_open(&self, destination: &str) -> bool {
        self.troubled.get(destination).is_some_and(|breaker| breaker.state != State::Closed)
    }

    pub fn open_count(&self) -> usize {
        self.troubled.values().filter(|breaker| breaker.state != State::Closed).count()
    }

    pub fn error(&self, destination: &str) -> Option<&str> {
        self.troubled.get(destination).map(|breaker| breaker.error.as_str())
    }

    pub fn episode(&self, destination: &str) -> u64 {
        self.troubled.get(destination).map_or(0, |breaker| breaker.episode)
    }

    pub fn begin_probe(&mut self, destination: &str) {
        if let Some(breaker) = self.troubled.get_mut(destination)
            && let State::Open { cooldown } = breaker.state
        {
            breaker.state = State::Probing { cooldown };
        }
    }

    /// The probe said nothing either way, so another may go.
    pub fn void_probe(&mut self, destination: &str) {
        if let Some(breaker) = self.troubled.get_mut(destination)
            && let State::Probing { cooldown } = breaker.state
        {
            breaker.state = State::Open { cooldown };
        }
    }

    pub fn succeeded(&mut self, destination: &str, now: Time) {
        let Some(breaker) = self.troubled.remove(destination) else { return };
        if breaker.asked_until > now {
            let entry = self.entry(destination, now);
            (entry.asked_until, entry.error) = (breaker.asked_until, breaker.error);
        }
        if breaker.state != State::Closed {
            tracing::info!(sink = %self.sink, destination, "breaker closed");
        }
    }

    pub fn failed(
        &mut self,
        destination: &str,
        trouble: &Trouble<'_>,
        policy: BreakerPolicy,
        now: Time,
    ) {
        let sink = std::sync::Arc::clone(&self.sink);
        let breaker = self.entry(destination, now);
        breaker.error = crate::secret::mask(trouble.error).into_owned();
        breaker.failures = breaker.failures.saturating_add(trouble.failures);
        match breaker.state {
            State::Closed if breaker.failures >= policy.failures => {
                tracing::warn!(%sink, destination, error = breaker.error, "breaker opened");
                breaker.open(policy.cooldown, now);
            }
            State::Closed if trouble.refused => {
                let pause = FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(breaker.failures));
                breaker.shut_until = now + pause.min(policy.cooldown);
            }
            State::Probing { cooldown } if trouble.was_probe => {
                breaker
                    .open(cooldown.saturating_mul(2).min(MAX_COOLDOWN).max(policy.cooldown), now);
            }
            _ => {}
        }
    }

    pub fn honour_retry_after(&mut self, destination: &str, wait: Duration, now: Time) {
        let breaker = self.entry(destination, now);
        breaker.asked_until = breaker.asked_until.max(now + wait.min(MAX_RETRY_AFTER));
    }

    pub fn reset(&mut self) {
        self.troubled.clear();
    }

    /// The destinations that are failing now, open breakers first.
    pub fn outages(&self) -> Vec<Outage> {
        let mut failing: Vec<_> =
            self.troubled.iter().filter(|(_, breaker)| breaker.failures > 0).collect();
        failing.sort_by_key(|(_, breaker)| (breaker.state == State::Closed, breaker.since));
        let describe = |(destination, breaker): (&CompactString, &Breaker)| Outage {
            destination: destination.clone(),
            since: breaker.since,
            error: breaker.error.clone(),
            breaker_open: breaker.state != State::Closed,
        };
        failing.into_iter().take(MAX_REPORTED).map(describe).collect()
    }

    fn entry(&mut self, destination: &str, now: Time) -> &mut Breaker {
        if !self.troubled.contains_key(destination) {
            self.episodes += 1;
            if self.episodes.is_multiple_of(1024) {
                self.troubled.retain(|_, breaker| {
                    now < breaker.shut_until.max(breaker.since) + FORGET_AFTER
                });
            }
        }
        self.troubled.entry(destination.into()).or_insert(Breaker {
            episode: self.episodes,
            since: now,
            error: String::new(),
            failures: 0,
            state: State::Closed,
            shut_until: now,
            asked_until: now,
        })
    }
}

impl Breaker {
    fn open(&mut self, cooldown: Duration, now: Time) {
        (self.state, self.shut_until) = (State::Open { cooldown }, now + cooldown);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POLICY: BreakerPolicy = BreakerPolicy { failures: 2, cooldown: Duration::from_secs(20) };

    fn fail(breakers: &mut Breakers, second: i64, was_probe: bool) -> Gate {
        let trouble = Trouble { error: "down", failures: 1, refused: false, was_probe };
        breakers.failed("a", &trouble, POLICY, at(second));
        breakers.gate("a", at(second))
    }

    fn at(second: i64) -> Time {
        Time::from_millis(second * 1000)
    }

    #[test]
    fn the_cooldown_grows_to_a_minute_and_a_success_ends_it() {
        let mut breakers = Breakers::new("sink".into());
        assert_eq!(fail(&mut breakers, 0, false), Gate::Free);
        assert_eq!(fail(&mut breakers, 0, false), Gate::Shut { until: at(20) });
        assert_eq!(breakers.gate("b", at(0)), Gate::Free);
        for (second, until) in [(20, 60), (60, 120), (120, 180)] {
            assert_eq!(breakers.gate("a", at(second)), Gate::Probe);
            breakers.begin_probe("a");
            assert_eq!(fail(&mut breakers, second, true), Gate::Shut { until: at(until) });
        }
        breakers.succeeded("a", at(121));
        assert_eq!(breakers.gate("a", at(121)), Gate::Free);
    }

    #[test]
    fn a_success_in_flight_does_not_cancel_retry_after() {
        let mut breakers = Breakers::new("sink".into());
        breakers.honour_retry_after("a", Duration::from_secs(30), at(0));
        breakers.succeeded("a", at(1));
        assert_eq!(breakers.gate("a", at(1)), Gate::Shut { until: at(30) });
    }
}
