//! curl and Node, as clients of a bearer-token service on a fault-injecting server.

use std::fs;
use std::future::ready;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use interceptor_tests::api::{self, HOST, TOKEN};
use interceptor_tests::faults::FaultInjector;
use interceptor_tests::*;
use serde_json::{Value, json};

use crate::comparison::{Observation, Outcome, Route};
use crate::environment::Environment;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HttpClient {
    CurlHttp1,
    CurlHttp2,
    NodeFetch,
    NodeHttp2,
}

impl HttpClient {
    pub fn is_http2(self) -> bool {
        matches!(self, Self::CurlHttp2 | Self::NodeHttp2)
    }

    pub fn is_node(self) -> bool {
        matches!(self, Self::NodeFetch | Self::NodeHttp2)
    }
}

/// How a client sends its requests.
#[derive(Clone, Copy, Debug)]
pub struct ClientSettings {
    pub client: HttpClient,
    /// The size of a POST's body. `None` sends a GET.
    pub body_bytes: Option<usize>,
    /// The time between two requests.
    pub interval: Duration,
    pub curl_options: &'static [&'static str],
}

impl ClientSettings {
    /// Returns settings with no interval and no further options.
    pub fn new(client: HttpClient, body_bytes: Option<usize>) -> Self {
        Self {
            client,
            body_bytes,
            interval: Duration::ZERO,
            curl_options: &[],
        }
    }
}

/// The server, and a sandbox that reaches it by one route.
pub struct HttpFixture<'e> {
    env: &'e TestEnv,
    pub environment: Environment<'e>,
    pub injector: FaultInjector,
    delivered_paths: Arc<Mutex<Vec<String>>>,
    _server: MockServer,
}

impl<'e> HttpFixture<'e> {
    /// Starts the server, and on the engine's route an engine whose policy ends with `limits`.
    pub fn start(env: &'e TestEnv, route: Route, limits: &str) -> Self {
        let injector = FaultInjector::default();
        let delivered_paths = Arc::<Mutex<Vec<String>>>::default();
        let paths = delivered_paths.clone();
        let server = injector.start_server(env, HOST, move |request: Request<Bytes>| {
            let path = request.uri().path();
            paths.lock().unwrap().push(path.to_owned());
            let body = match request.headers()["authorization"] == format!("Bearer {TOKEN}") {
                true => format_response(path, request.body().len()),
                false => "invalid token".to_owned(),
            };
            ready(Response::new(body.into()))
        });
        let environment = match route {
            Route::Direct => Environment::without_engine(env, HOST, json!({"API_KEY": TOKEN})),
            Route::Engine => {
                Environment::with_engine(env, &api::write_policy(env, limits, &[&server]))
            }
        };
        let script = include_str!("../../drivers/http_client.mjs");
        env.write("http_client.mjs", script);
        Self {
            env,
            environment,
            injector,
            delivered_paths,
            _server: server,
        }
    }

    /// Returns the command of one client process that requests each of `paths`.
    pub fn build_command(&self, settings: ClientSettings, paths: &[String]) -> Command {
        let sandbox = &self.environment.sandbox;
        let body_file = (settings.body_bytes).map(|size| self.env.write("body", vec![b'x'; size]));
        let interval_ms = settings.interval.as_millis();
        let mut command;
        if settings.client.is_node() {
            command = sandbox.command("node");
            command.arg(self.env.path("http_client.mjs"));
            command.args(settings.client.is_http2().then_some("--http2"));
            command.arg(format!("--interval-ms={interval_ms}"));
            command.args(body_file.map(|file| format!("--body-file={}", file.display())));
        } else {
            command = sandbox.command("curl");
            command.args(["--silent", "--remote-name-all", "--write-out", "%{json}\n"]);
            command.args(["--oauth2-bearer", sandbox.env("API_KEY")]);
            command.arg(match settings.client {
                HttpClient::CurlHttp2 => "--http2",
                _ => "--http1.1",
            });
            if let Some(file) = body_file {
                command.args(["--data-binary", &format!("@{}", file.display())]);
            }
            if let Some(requests_per_hour) = 3_600_000_u128.checked_div(interval_ms) {
                command.args(["--rate", &format!("{requests_per_hour}/h")]);
            }
            command.args(settings.curl_options);
        }
        command.args(paths.iter().map(|path| format!("https://{HOST}{path}")));
        command
    }

    /// Runs one client process, and returns what happened to each of `paths`.
    pub fn send_requests(&self, settings: ClientSettings, paths: &[String]) -> Vec<Observation> {
        let output = self.build_command(settings, paths).run_to_exit();
        // curl 7.88 writes `"http_code":000`, which isn't valid JSON.
        let reports: Vec<Value> = (output.stdout.replace(":000,", ":0,").lines())
            .map(|line| serde_json::from_str(line).expect(line))
            .collect();
        let observe_request = |path: &String| {
            let url = format!("https://{HOST}{path}");
            let Some(report) = reports.iter().rfind(|report| report["url"] == url) else {
                panic!("the client reported nothing for {url}: {output:?}");
            };
            Observation {
                label: path.clone(),
                outcome: self.parse_outcome(report, path, settings),
                delivery_count: self.count_deliveries(path),
            }
        };
        paths.iter().map(observe_request).collect()
    }

    /// Returns how many complete requests for `path` the server has received.
    pub fn count_deliveries(&self, path: &str) -> usize {
        let paths = self.delivered_paths.lock().unwrap();
        paths.iter().filter(|other| *other == path).count()
    }

    fn parse_outcome(&self, report: &Value, path: &str, settings: ClientSettings) -> Outcome {
        if let Some(message) = report["errormsg"].as_str() {
            return Outcome::Failed(message.to_owned());
        }
        let file = self.environment.sandbox.home().join(&path[1..]);
        let body = fs::read_to_string(file).unwrap_or_default();
        if report["http_code"] != 200 {
            Outcome::Failed(format!("status {}: {body}", report["http_code"]))
        } else if body == format_response(path, settings.body_bytes.unwrap_or(0)) {
            Outcome::Completed
        } else {
            Outcome::Corrupted(body)
        }
    }
}

fn format_response(path: &str, body_bytes: usize) -> String {
    format!("received {body_bytes} bytes for {path}\n")
}
