//! Sends a case through a proxy with h2load, and checks the responses.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use interceptor_tests::CommandExt;

use crate::cases::{Case, Payload};
use crate::harness::BenchHarness;
use crate::proxy::ProxyUnderTest;
use crate::samples::Samples;

const MAX_REQUESTS: usize = 500_000;
/// Under the default limit of 1,000 handshakes a second.
const CONNECTION_INTERVAL: &str = "2ms";
/// Under the default limit of 512 connections, should the proxy fall behind.
const MAX_CONNECTIONS: usize = 400;

pub struct Load<'a> {
    pub proxy: &'a ProxyUnderTest,
    case: &'a Case,
    body: Option<PathBuf>,
    requests: usize,
    reply_length: usize,
    /// The CPU time for opening the connections and one request on each, and that many requests.
    /// It is subtracted, so that handshakes don't count against a slow proxy's short runs.
    baseline: (Duration, usize),
}

pub struct Outcome {
    pub cpu_per_request: Duration,
    pub per_second: f64,
}

impl<'a> Load<'a> {
    /// A load of one request on each connection and stream.
    pub fn minimal(harness: &BenchHarness, proxy: &'a ProxyUnderTest, case: &'a Case) -> Self {
        harness.origin.set_case(case);
        let body = case.body(proxy.credential(case.host));
        Self {
            proxy,
            case,
            body: body.map(|body| harness.env.write(harness.env.unique_name("body"), body)),
            requests: case.connections * case.streams.unwrap_or(1),
            reply_length: case.reply.len(),
            baseline: (Duration::ZERO, 0),
        }
    }

    /// Compares one response byte for byte, warms up, and sizes the load to last about `duration`.
    pub fn with_duration(
        duration: Duration,
        harness: &BenchHarness,
        proxy: &'a ProxyUnderTest,
        case: &'a Case,
    ) -> Self {
        let mut load = Self::minimal(harness, proxy, case);
        load.reply_length = load.verify_response(harness);
        let max_requests = if case.reconnects {
            MAX_CONNECTIONS
        } else {
            MAX_REQUESTS
        };
        let min_requests = load.requests;
        if !case.reconnects {
            load.run();
            load.baseline = (
                load.run().cpu_per_request * min_requests as u32,
                min_requests,
            );
        }
        // Short trials are mostly handshakes, so they grow until one takes a quarter of the time.
        loop {
            load.requests *= 3;
            let target_requests = (load.run().per_second * duration.as_secs_f64()) as usize;
            if load.requests * 4 >= target_requests.min(max_requests) {
                let floor = min_requests * count_min_requests_per_stream(case);
                load.requests = target_requests.max(floor).min(max_requests);
                return load;
            }
        }
    }

    fn headers(&self) -> impl Iterator<Item = String> {
        let credential = self.proxy.credential(self.case.host);
        let is_login = matches!(self.case.payload, Payload::Login { .. });
        let bearer = (!is_login).then(|| format!("authorization: Bearer {credential}"));
        let case_headers = self
            .case
            .headers
            .iter()
            .map(|(name, value)| format!("{name}: {value}"));
        case_headers
            .chain(bearer)
            .map(|header| format!("-H{header}"))
    }

    fn url(&self) -> String {
        format!("https://{}{}", self.case.host, self.case.path)
    }

    /// Checks one response, and returns the length of its body.
    fn verify_response(&self, harness: &BenchHarness) -> usize {
        let mut arguments: Vec<_> = self
            .headers()
            .chain([self.url(), "--http1.1".into()])
            .collect();
        if let Some(body) = &self.body {
            arguments.extend([
                "-HExpect:".into(),
                "--data-binary".into(),
                format!("@{}", body.display()),
            ]);
        }
        if let Some(address) = self.proxy.address {
            let ca = harness.env.path("test-ca.pem").display().to_string();
            arguments.extend([
                "--connect-to".into(),
                format!("::{address}"),
                "--cacert".into(),
                ca,
            ]);
        }
        let reply =
            (self.proxy.sandbox).curl(&arguments.iter().map(String::as_str).collect::<Vec<_>>());
        let kind = self.proxy.kind;
        let is_expected = match self.case.payload {
            // The engine replaces the session's tokens with handles.
            Payload::Login { .. } => reply.text().contains(r#""token":"handle_"#),
            _ => reply.body == self.case.reply,
        };
        assert!(
            reply.status == 200 && is_expected,
            "{kind}: {} {:.500}",
            reply.status,
            reply.text()
        );
        reply.body.len()
    }

    fn command(&self) -> Command {
        let mut command = self.proxy.sandbox.command("h2load");
        // h2load verifies nothing, and would only spend time reading the kit's bundle.
        command.env_remove("SSL_CERT_FILE");
        command.args(self.headers()).arg(self.url());
        command.arg(format!("-n{}", self.requests));
        command.args(["--tls13-ciphers=TLS_AES_128_GCM_SHA256", "--groups=X25519"]);
        command.arg(
            self.case
                .streams
                .map_or("--h1".into(), |streams| format!("-m{streams}")),
        );
        if self.case.reconnects {
            command.arg(format!("-c{}", self.requests));
            command.args(["-r1", "--rate-period", CONNECTION_INTERVAL]);
        } else {
            command.arg(format!("-c{}", self.case.connections));
        }
        command.args(
            self.body
                .iter()
                .map(|body| format!("--data={}", body.display())),
        );
        command.args(
            self.proxy
                .address
                .map(|address| format!("--connect-to={address}")),
        );
        command
    }

    pub fn run(&self) -> Outcome {
        self.run_checked(self.command())
    }

    /// Returns each request's latency in microseconds.
    pub fn measure_latencies(&self) -> Samples {
        let log = self.proxy.sandbox.home().join("latencies");
        let mut command = self.command();
        command.arg("--log-file").arg(&log);
        self.run_checked(command);
        let lines = fs::read_to_string(&log).unwrap();
        fs::remove_file(log).unwrap();
        lines
            .lines()
            .map(|line| line.rsplit('\t').next().unwrap().parse().unwrap())
            .collect()
    }

    fn run_checked(&self, mut command: Command) -> Outcome {
        let (cpu, output) = self.proxy.measure_cpu(|| command.assert_success());
        let (kind, requests) = (self.proxy.kind, self.requests);
        for expected in [
            format!(" {requests} succeeded, 0 failed"),
            format!("status codes: {requests} 2xx"),
            format!("({}) data", requests * self.reply_length),
        ] {
            assert!(
                output.stdout.contains(&expected),
                "{kind}: no {expected:?} in {output:?}"
            );
        }
        let (before_rate, _) = output.stdout.split_once(" req/s").unwrap();
        Outcome {
            cpu_per_request: cpu.saturating_sub(self.baseline.0)
                / (requests - self.baseline.1) as u32,
            per_second: before_rate.rsplit(' ').next().unwrap().parse().unwrap(),
        }
    }
}

/// Returns how many requests make a connection's handshakes a small part of its CPU time, so that
/// noise in the subtracted baseline stays small too.
fn count_min_requests_per_stream(case: &Case) -> usize {
    const MIN_STREAM_BYTES: usize = 16 << 20;
    let request_bytes = case.reply.len() + case.body("").map_or(0, |body| body.len());
    (MIN_STREAM_BYTES / request_bytes).clamp(3, 150)
}

impl Drop for Load<'_> {
    fn drop(&mut self) {
        if let Some(body) = &self.body {
            let _ = fs::remove_file(body);
        }
    }
}
