//! The rows of the results table: each build's figure, its ratio and its target.

use std::fmt;

use crate::proxy::ProxyKind;
use crate::samples::{Samples, format_number};

pub const TABLE_HEADER: &str = "\
| Scenario | Work | Baseline | Release build | Ratio | Target | Packaged build | Ratio | Target |
|---|---|--:|--:|--:|---|--:|--:|---|
";

/// The largest growth in cost, for ten times the input, that counts as linear. It allows for noise.
pub const MAX_LINEAR_GROWTH: f64 = 12.0;

pub type Measurements = Vec<(ProxyKind, Samples)>;

#[derive(Clone, Copy)]
enum Target {
    MinRatio(f64),
    MaxRatio(f64),
    MaxValue(f64),
}

/// One build's columns of a row.
#[derive(Default)]
struct BuildResult {
    figure: String,
    value: f64,
    ratio: Option<f64>,
    target: Option<Target>,
}

impl BuildResult {
    fn from_samples(samples: &Samples) -> Self {
        Self {
            figure: samples.to_string(),
            value: samples.median(),
            ..Self::default()
        }
    }
}

impl fmt::Display for BuildResult {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let target = self.target.map(|target| {
            let (is_met, text) = match target {
                Target::MinRatio(min) => (self.ratio >= Some(min), format!("≥ {min}×")),
                Target::MaxRatio(max) => (self.ratio <= Some(max), format!("≤ {max}×")),
                Target::MaxValue(max) => (self.value <= max, format!("≤ {max}")),
            };
            format!("{text}: {}", if is_met { "met" } else { "**missed**" })
        });
        let ratio = self.ratio.map(|ratio| format!("{ratio:.2}×"));
        let [ratio, target] = [ratio, target].map(Option::unwrap_or_default);
        write!(formatter, " {} | {ratio} | {target} |", self.figure)
    }
}

pub struct Row {
    title: String,
    baseline: String,
    /// In the order of [`ProxyKind::BUILDS`].
    results: [Option<BuildResult>; 2],
}

/// Returns the samples of `kind`, if it was measured.
pub fn find_samples(measurements: &Measurements, kind: ProxyKind) -> Option<&Samples> {
    let found = measurements.iter().find(|(other, _)| *other == kind);
    found.map(|(_, samples)| samples)
}

/// Returns `samples` as the measurements of a scenario that has one engine.
pub fn to_measurements(samples: impl IntoIterator<Item = f64>) -> Measurements {
    vec![(ProxyKind::Interceptor, Samples::from_iter(samples))]
}

impl Row {
    /// Returns a row with the figures of the engines in `measurements`.
    pub fn new(title: impl Into<String>, measurements: &Measurements) -> Self {
        Self {
            title: title.into(),
            baseline: String::new(),
            results: ProxyKind::BUILDS
                .map(|build| find_samples(measurements, build).map(BuildResult::from_samples)),
        }
    }

    /// Returns a row for a scenario that has one engine.
    pub fn from_samples(title: impl Into<String>, samples: impl IntoIterator<Item = f64>) -> Self {
        Self::new(title, &to_measurements(samples))
    }

    /// Returns a row for each peer in `measurements`, with the peer's figure divided by each
    /// build's. `min_ratios` has each build's target, which applies to nginx and PgBouncer.
    pub fn compare_with_peers(
        title: &str,
        measurements: &Measurements,
        min_ratios: Option<[f64; 2]>,
    ) -> Vec<Self> {
        let peers = measurements.iter().filter(|(kind, _)| !kind.is_engine());
        let rows = peers.map(|(peer, samples)| {
            let mut row = Self::new(title, measurements);
            row.baseline = format!("{peer}: {samples}");
            let min_ratios =
                min_ratios.filter(|_| matches!(peer, ProxyKind::Nginx | ProxyKind::Pgbouncer));
            for (index, result) in row.results.iter_mut().enumerate() {
                let Some(result) = result else { continue };
                result.ratio = Some(samples.median() / result.value);
                result.target = min_ratios.map(|ratios| Target::MinRatio(ratios[index]));
            }
            row
        });
        let mut rows: Vec<_> = rows.collect();
        if rows.is_empty() {
            rows.push(Self::new(title, measurements));
        }
        rows
    }

    /// Returns a row with a figure for each of `steps`. Its ratio is the largest growth from one
    /// step to the next, and its target is `max_ratio`.
    pub fn from_steps(title: impl Into<String>, steps: &[Measurements], max_ratio: f64) -> Self {
        let results = ProxyKind::BUILDS.map(|build| {
            let medians = steps
                .iter()
                .map(|step| find_samples(step, build).map(Samples::median));
            let medians = medians.collect::<Option<Vec<_>>>()?;
            let ratios = medians.windows(2).map(|pair| pair[1] / pair[0]);
            Some(BuildResult {
                figure: format_steps(&medians),
                value: *medians.last()?,
                ratio: ratios.reduce(f64::max),
                target: Some(Target::MaxRatio(max_ratio)),
            })
        });
        Self {
            title: title.into(),
            baseline: String::new(),
            results,
        }
    }

    /// Sets the target that each build's figure is at most `max_ratio` times that of `baseline`.
    pub fn with_baseline(mut self, name: &str, baseline: &Samples, max_ratio: f64) -> Self {
        self.baseline = format!("{name}: {baseline}");
        for result in self.results.iter_mut().flatten() {
            result.ratio = Some(result.value / baseline.median());
            result.target = Some(Target::MaxRatio(max_ratio));
        }
        self
    }

    /// Sets the target that each build's figure is at most `max_value`.
    pub fn with_max_value(mut self, max_value: f64) -> Self {
        for result in self.results.iter_mut().flatten() {
            result.target = Some(Target::MaxValue(max_value));
        }
        self
    }

    /// Adds `note` as a second line of the figure, in a scenario that has one engine.
    pub fn with_note(mut self, note: &str) -> Self {
        if let Some(result) = &mut self.results[0] {
            result.figure += &format!("<br>{note}");
        }
        self
    }

    /// Fills the packaged build's columns from `row`, which was measured with that engine alone.
    pub fn set_packaged_result(&mut self, row: Self) {
        assert_eq!(self.title, row.title);
        let [result, _] = row.results;
        self.results[1] = result;
    }

    /// Returns the row as a line of the table, without a line feed.
    pub fn format_line(&self, scenario_name: &str) -> String {
        let [release, packaged] = self
            .results
            .each_ref()
            .map(|result| (result.as_ref().unwrap_or(&BuildResult::default())).to_string());
        let (title, baseline) = (&self.title, &self.baseline);
        format!("| `{scenario_name}` | {title} | {baseline} |{release}{packaged}")
    }
}

/// Formats `values` as in `1.20 / 11.8 / 120`.
pub fn format_steps(values: &[f64]) -> String {
    let numbers: Vec<_> = values.iter().copied().map(format_number).collect();
    numbers.join(" / ")
}

#[test]
fn peer_row_has_ratio_and_target_of_each_build() {
    let measurements = [
        (ProxyKind::Interceptor, [30.0, 20.0, 24.0]),
        (ProxyKind::Packaged, [21.0; 3]),
        (ProxyKind::Nginx, [30.0; 3]),
    ];
    let measurements = measurements.map(|(kind, runs)| (kind, Samples::from_iter(runs)));
    let rows = Row::compare_with_peers("CPU", &measurements.into(), Some([1.25, 1.5]));
    assert_eq!(
        rows[0].format_line("call"),
        "| `call` | CPU | nginx: 30.0 ± 0.0 | 24.0 ± 5.0 | 1.25× | ≥ 1.25×: met \
         | 21.0 ± 0.0 | 1.43× | ≥ 1.5×: **missed** |"
    );
}

#[test]
fn step_row_reports_largest_growth() {
    let create_row = |values: [f64; 3]| {
        Row::from_steps("CPU", &values.map(|value| to_measurements([value])), 12.0)
    };
    let mut row = create_row([1.0, 20.0, 100.0]);
    row.set_packaged_result(create_row([1.0, 2.0, 20.0]));
    assert_eq!(
        row.format_line("scaling"),
        "| `scaling` | CPU |  | 1.00 / 20.0 / 100 | 20.00× | ≤ 12×: **missed** \
         | 1.00 / 2.00 / 20.0 | 10.00× | ≤ 12×: met |"
    );
}
