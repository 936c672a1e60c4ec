//! The one source of time, so that tests can run hours in milliseconds.

use std::fmt;
use std::ops::Add;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Microseconds since the Unix epoch. Milliseconds would round a timer early.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub i64);

impl Time {
    pub fn from_millis(millis: i64) -> Self {
        Self(millis.saturating_mul(1000))
    }

    pub fn millis(self) -> i64 {
        self.0.div_euclid(1000)
    }

    pub fn in_zone(self, zone: &jiff::tz::TimeZone) -> jiff::ZonedDateTime {
        jiff::Timestamp::from_microsecond(self.0)
            .unwrap_or(jiff::Timestamp::MAX)
            .to_zoned_datetime(zone.clone())
    }

    /// Zero if `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0).try_into().unwrap_or(0))
    }

    /// Reads a Unix time in seconds or milliseconds. As seconds, the dividing line is in the year
    /// 5138; as milliseconds, in 1973.
    pub fn from_unix(number: f64) -> Self {
        let micros_per_unit = if number.abs() < 1e11 { 1e6 } else { 1e3 };
        Self((number * micros_per_unit).ceil() as i64)
    }

    /// Reads RFC 3339, or Unix seconds or milliseconds.
    pub fn parse(text: &str) -> Result<Self, String> {
        if let Some(number) = text.parse().ok().filter(|number: &f64| number.is_finite()) {
            return Ok(Self::from_unix(number));
        }
        text.parse::<jiff::Timestamp>().map(|time| Self(time.as_microsecond())).map_err(|_| {
            format!(
                "`{text}` is not a time: write RFC 3339 with a zone (2030-01-31T17:00:00Z), \
                 or Unix seconds or milliseconds"
            )
        })
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_micros().try_into().unwrap_or(i64::MAX)))
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = jiff::Timestamp::from_microsecond(self.0).unwrap_or(jiff::Timestamp::MAX);
        write!(f, "{time:.3}")
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Clock {
    System,
    /// The clock of `humpyard test`.
    Stopwatch(&'static Stopwatch),
    /// Follows tokio's clock, which can be paused.
    #[cfg(test)]
    Virtual {
        origin: tokio::time::Instant,
        at_origin: Time,
    },
}

/// Follows tokio's paused clock, but only while it is told to. Tokio's own has to move on for anyone to
/// learn that all tasks are idle.
#[derive(Debug)]
pub struct Stopwatch(parking_lot::Mutex<(Time, Option<tokio::time::Instant>)>);

impl Stopwatch {
    /// Its few bytes are never freed, which lets a [`Clock`] be copied.
    pub fn stopped_at(time: Time) -> &'static Self {
        Box::leak(Box::new(Self((time, None).into())))
    }

    pub async fn run_for(&self, duration: Duration) {
        self.0.lock().1 = Some(tokio::time::Instant::now());
        tokio::time::sleep(duration).await;
        let (shown, started) = &mut *self.0.lock();
        (*shown, *started) = (*shown + duration, None);
    }

    fn now(&self) -> Time {
        let (shown, started) = *self.0.lock();
        shown + started.map(|started| started.elapsed()).unwrap_or_default()
    }
}

impl Clock {
    #[cfg(test)]
    pub fn starting_at(at_origin: Time) -> Self {
        Self::Virtual { origin: tokio::time::Instant::now(), at_origin }
    }

    pub fn now(&self) -> Time {
        match self {
            #[expect(clippy::disallowed_methods, reason = "this is the clock")]
            Self::System => Time(jiff::Timestamp::now().as_microsecond()),
            Self::Stopwatch(stopwatch) => stopwatch.now(),
            #[cfg(test)]
            Self::Virtual { origin, at_origin } => *at_origin + origin.elapsed(),
        }
    }

    /// From 0 to 1, to spread waits out. A pipeline's tests get none, so that they can name exact times.
    pub fn jitter(&self) -> f64 {
        if matches!(self, Self::Stopwatch(_)) { 0.0 } else { fastrand::f64() }
    }

    /// Returns once `now() >= time`, or never for `None`.
    pub async fn reach(&self, time: Option<Time>) {
        // Timers run on monotonic time, which a suspend or a clock step leaves behind.
        const RECHECK: Duration = Duration::from_secs(10);
        let Some(time) = time else { return std::future::pending().await };
        loop {
            let left = time.since(self.now());
            if left.is_zero() {
                return;
            }
            tokio::time::sleep(if matches!(self, Self::System) { left.min(RECHECK) } else { left })
                .await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_three_spellings_of_a_time_agree() {
        for text in ["2023-11-14T23:13:20+01:00", "1700000000", "1700000000000"] {
            assert_eq!(Time::parse(text), Ok(Time::from_millis(1_700_000_000_000)));
        }
    }

    #[test]
    fn a_time_without_a_zone_is_refused() {
        assert!(Time::parse("2030-01-31T17:00:00").unwrap_err().contains("with a zone"));
    }
}
