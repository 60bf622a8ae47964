//! Repeated measurements of one quantity, and their units.

use std::fmt;
use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

/// Returns the user and system time of the calling thread, or of this process's ended children.
pub fn read_own_cpu_time(subject: UsageWho) -> Duration {
    let usage = getrusage(subject).unwrap();
    let time = usage.user_time() + usage.system_time();
    Duration::from_micros(time.num_microseconds().cast_unsigned())
}

pub fn to_micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

pub fn to_millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// At least one measurement, in ascending order.
pub struct Samples(Vec<f64>);

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        Self(values)
    }
}

impl Samples {
    pub fn quantile(&self, fraction: f64) -> f64 {
        let index = (self.0.len() - 1) as f64 * fraction;
        let (below, above) = (
            self.0[index.floor() as usize],
            self.0[index.ceil() as usize],
        );
        below + (above - below) * index.fract()
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    pub fn scale_by(&self, factor: f64) -> Self {
        self.0.iter().map(|value| value * factor).collect()
    }
}

impl fmt::Display for Samples {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = count_decimals(self.median());
        write!(formatter, "{:.digits$}", self.median())?;
        if self.0.len() > 1 {
            write!(
                formatter,
                " ± {:.digits$}",
                (self.quantile(1.0) - self.quantile(0.0)) / 2.0
            )?;
        }
        Ok(())
    }
}

/// Formats `value` with about three significant digits.
pub fn format_number(value: f64) -> String {
    format!("{value:.*}", count_decimals(value))
}

/// Returns the number of decimals that gives about three significant digits.
fn count_decimals(value: f64) -> usize {
    usize::from(value < 100.0) + usize::from(value < 10.0)
}
