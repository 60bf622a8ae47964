//! The engine's CPU time and peak memory for each feature, as its input grows tenfold.

mod aws;
mod handles;
mod project;
mod transfers;

use std::cell::RefCell;

use bytes::Bytes;
use interceptor_tests::{BufferedResponse, Client, Engine, Process, Sandbox};

use crate::cases::Case;
use crate::harness::BenchHarness;
use crate::report::{MAX_LINEAR_GROWTH, Row, format_steps, to_measurements};
use crate::samples::to_micros;

const MIB: f64 = (1 << 20) as f64;

/// An input's size, and the number of operations on it in one run.
type Step = (usize, usize);

/// Each run moves 20 MB.
const BYTE_STEPS: [Step; 3] = [(100_000, 200), (1_000_000, 20), (10_000_000, 2)];
const BYTE_STEPS_TEXT: &str = "0.1 / 1 / 10 MB";

/// Performs an operation the given number of times, and checks each result.
type Workload<'a> = Box<dyn FnMut(usize) + 'a>;

pub fn measure(harness: &BenchHarness) -> Vec<Row> {
    let mut rows = handles::measure(harness);
    rows.extend(aws::measure(harness));
    rows.extend(transfers::measure(harness));
    rows.push(project::measure(harness));
    rows
}

/// Returns the row for the workloads that `prepare` creates on a new engine, one for each size.
fn measure_feature<'a>(
    harness: &BenchHarness,
    title: &str,
    steps: [Step; 3],
    prepare: impl Fn(&Engine, usize) -> Workload<'a>,
) -> Row {
    let mut metered = harness.start_engine(1);
    metered.engine.wait_for_proxy_updates();
    metered.engine.process().reset_peak_memory();
    let idle_memory = read_peak_memory(metered.engine.process());

    // The sizes ascend, so an earlier peak masks no later one. This is also the warm-up.
    let mut peaks = Vec::new();
    let workloads = steps.map(|(size, count)| {
        let mut workload = prepare(&metered.engine, size);
        workload(count.div_ceil(10));
        peaks.push((read_peak_memory(metered.engine.process()) - idle_memory).max(0.0));
        (RefCell::new(workload), count)
    });
    let costs = harness.interleave(&workloads, |(workload, count)| {
        let start_time = metered.read_cpu_time();
        workload.borrow_mut()(*count);
        to_micros(metered.read_cpu_time() - start_time) / *count as f64
    });
    create_row(&format!("{title} (µs)"), costs, &peaks)
}

fn create_row(title: &str, costs: Vec<Vec<f64>>, peaks: &[f64]) -> Row {
    let steps: Vec<_> = costs.into_iter().map(to_measurements).collect();
    Row::from_steps(title, &steps, MAX_LINEAR_GROWTH)
        .with_note(&format!("{} MiB", format_steps(peaks)))
}

/// Returns the peak resident memory of `process` and its proxy in MiB, less their mapped files.
fn read_peak_memory(process: &Process) -> f64 {
    let [peak, files] = ["VmHWM", "RssFile"].map(|field| process.read_memory_bytes(field));
    peak.saturating_sub(files) as f64 / MIB
}

/// A sandbox with a kept-alive connection to the host of a case.
struct Connection {
    client: Client,
    sandbox: Sandbox,
}

impl Connection {
    fn open(sandbox: Sandbox, host: &str) -> Self {
        let client = sandbox.http1(host);
        Self { client, sandbox }
    }

    /// Sends the request of `case` with the bearer token `credential`, or else the placeholder.
    fn send_case(
        &mut self,
        harness: &BenchHarness,
        case: &Case,
        credential: Option<&str>,
    ) -> BufferedResponse {
        harness.origin.set_case(case);
        let credential = credential.unwrap_or_else(|| self.sandbox.env("API_KEY"));
        let bearer = format!("Bearer {credential}");
        let headers = [case.headers, &[("authorization", &*bearer)]].concat();
        let body = case.body(credential);
        let method = if body.is_some() { "POST" } else { "GET" };
        self.send(method, case.path, &headers, body.unwrap_or_default())
    }

    /// Sends a request, and asserts that the response has status 200.
    fn send(
        &mut self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: Bytes,
    ) -> BufferedResponse {
        let reply = self.client.call(method, path, headers, body);
        assert!(
            reply.status == 200,
            "{} {:.500}",
            reply.status,
            reply.text()
        );
        reply
    }
}
