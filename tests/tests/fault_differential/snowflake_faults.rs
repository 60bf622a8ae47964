//! Snowflake's drivers under faults. Snowflake executes a statement once for each `requestId`, so
//! a driver's retry is safe, and an application's retry after a final error is not.

use std::collections::HashMap;
use std::os::unix::fs::{PermissionsExt, chown};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::{Request, Response, Version};
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use interceptor_tests::faults::{Fault, FaultInjector};
use interceptor_tests::snowflake::{ACCOUNT, Driver, HOST, Snowflake, TOKEN, format_service_table};
use interceptor_tests::*;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::comparison::{Observation, Outcome, Route, assert_no_regression, run_on_both_routes};
use crate::environment::Environment;

const QUERY_PATH: &str = "/queries/v1/query-request";
const INSERT_RESULT: &str = "Statement executed successfully.";

/// Every driver must recover from these, in which Snowflake has read the query.
const DROPPED_CONNECTION_FAULTS: [Fault; 2] = [Fault::ResetAfterRequest, Fault::CloseAfterRequest];
const OTHER_FAULTS: [Fault; 6] = [
    Fault::ResetAfterHead,
    Fault::GoawayBeforeRequest,
    Fault::RefuseStream,
    Fault::GoawayAfterRequest,
    Fault::ResetStreamAfterRequest,
    Fault::ResetDuringResponse,
];

/// Returns the statement that schedules `fault` for the next query.
fn format_trigger(fault: Fault) -> String {
    format!("SELECT '{fault:?}'")
}

fn format_insert(fault: Fault) -> String {
    format!("INSERT INTO T VALUES ('{fault:?}')")
}

/// Forwards requests to the mock, and answers a repeated `requestId` with its first response.
struct Relay {
    mock: Snowflake,
    connector: TlsConnector,
    injector: FaultInjector,
    faults: Vec<Fault>,
    queries: Mutex<HashMap<String, Query>>,
}

struct Query {
    sql: String,
    response: Response<Bytes>,
    attempt_count: usize,
}

impl Relay {
    async fn handle_request(self: Arc<Self>, request: Request<Bytes>) -> Response<Bytes> {
        if request.uri().path() != QUERY_PATH {
            return self.forward_request(request).await;
        }
        let request_id = form_urlencoded::parse(request.uri().query().unwrap().as_bytes())
            .find_map(|(name, value)| (name == "requestId").then(|| value.into_owned()))
            .expect("the query has no requestId");
        if let Some(query) = self.queries.lock().unwrap().get_mut(&request_id) {
            query.attempt_count += 1;
            return query.response.clone();
        }
        let response = self.forward_request(request).await;
        let body = self.mock.requests_to(QUERY_PATH).last().unwrap().json();
        let sql = body["sqlText"].as_str().unwrap().to_owned();
        if let Some(&fault) = self.faults.iter().find(|&&it| format_trigger(it) == sql) {
            self.injector.schedule_fault(fault, QUERY_PATH);
        }
        let query = Query {
            sql,
            response: response.clone(),
            attempt_count: 1,
        };
        self.queries.lock().unwrap().insert(request_id, query);
        response
    }

    async fn forward_request(&self, request: Request<Bytes>) -> Response<Bytes> {
        let tcp = TcpStream::connect(self.mock.server.address()).await;
        let tls = self
            .connector
            .connect(HOST.try_into().unwrap(), tcp.unwrap());
        let stream = TokioIo::new(tls.await.unwrap());
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await.unwrap();
        tokio::spawn(connection);
        let mut request = request.map(full);
        *request.version_mut() = Version::HTTP_11;
        let (head, body) = sender.send_request(request).await.unwrap().into_parts();
        Response::from_parts(head, body.collect().await.unwrap().to_bytes())
    }

    /// Returns, for each `requestId` that carried `sql`, how many times it was received.
    fn list_attempt_counts(&self, sql: &str) -> Vec<usize> {
        let queries = self.queries.lock().unwrap();
        let matching = queries.values().filter(|query| query.sql == sql);
        matching.map(|query| query.attempt_count).collect()
    }
}

/// Returns a sandbox with the settings that a kit would give it, and the real token.
fn create_direct_environment<'e>(env: &TestEnv) -> Environment<'e> {
    let home_directory = env.create_unprivileged_dir("snowflake");
    let mut variables = json!({
        "SNOWFLAKE_HOME": home_directory,
        "SF_OCSP_RESPONSE_CACHE_SERVER_ENABLED": "false",
        "SNOWFLAKE_DISABLE_PLATFORM_DETECTION": "true",
    });
    let mut connection = String::from("[default]\n");
    for (key, value) in [
        ("account", ACCOUNT),
        ("host", HOST),
        ("authenticator", "oauth"),
        ("token", TOKEN),
    ] {
        connection += &format!("{key} = {value:?}\n");
        variables[format!("SNOWFLAKE_{}", key.to_uppercase())] = value.into();
    }
    let file = env.write("snowflake/connections.toml", connection);
    chown(&file, Some(NOBODY), Some(NOBODY)).unwrap();
    std::fs::set_permissions(file, PermissionsExt::from_mode(0o600)).unwrap();
    Environment::without_engine(env, HOST, variables)
}

fn parse_outcome(result: &Value) -> Outcome {
    match result["error"].as_str() {
        Some(message) => Outcome::Failed(message.to_owned()),
        None if result == INSERT_RESULT => Outcome::Completed,
        None => Outcome::Corrupted(result.to_string()),
    }
}

/// Runs one session of `driver` with an INSERT for each of `faults`. Returns each INSERT's
/// observation, and how many times Snowflake received it.
fn run_session(
    env: &TestEnv,
    route: Route,
    driver: Driver,
    faults: &[Fault],
) -> (Vec<Observation>, Vec<usize>) {
    let injector = FaultInjector::default();
    let relay = Arc::new(Relay {
        mock: Snowflake::start(env),
        connector: tls_client(&env.ca().pem(), &[]).into(),
        injector: injector.clone(),
        faults: faults.to_vec(),
        queries: Mutex::default(),
    });
    let handler = relay.clone();
    let server = injector.start_server(env, HOST, move |request| {
        handler.clone().handle_request(request)
    });
    let mut environment = match route {
        Route::Direct => create_direct_environment(env),
        Route::Engine => {
            let policy = env.write_policy(&format_service_table(env, ACCOUNT, ""), &[&server]);
            Environment::with_engine(env, &policy)
        }
    };

    let mut command = driver.command(env, &environment.sandbox, &[]);
    for &fault in faults {
        command.args([format_trigger(fault), format_insert(fault)]);
    }
    let results = command.assert_success().json();
    assert!(!injector.has_pending_fault(), "{route:?}: {results}");
    environment.assert_baseline(&injector, "the session");

    let observe_insert = |(index, &fault): (usize, &Fault)| {
        assert_eq!(results[2 * index], format!("{fault:?}"), "{route:?}");
        let attempt_counts = relay.list_attempt_counts(&format_insert(fault));
        let observation = Observation {
            label: format!("{driver:?}-{fault:?}"),
            outcome: parse_outcome(&results[2 * index + 1]),
            delivery_count: attempt_counts.len(),
        };
        (observation, attempt_counts.iter().sum::<usize>())
    };
    faults.iter().enumerate().map(observe_insert).unzip()
}

fn compare_driver(driver: Driver) {
    let mut faults = [&DROPPED_CONNECTION_FAULTS[..], &OTHER_FAULTS].concat();
    faults.retain(|fault| driver == Driver::Python5 || !fault.requires_http2());
    let runs = run_on_both_routes(|env, route| run_session(env, route, driver, &faults));
    assert_no_regression(&runs[0].0, &runs[1].0);
    for (observations, attempt_counts) in &runs {
        for index in 0..DROPPED_CONNECTION_FAULTS.len() {
            let observation = &observations[index];
            assert_eq!(observation.outcome, Outcome::Completed, "{runs:#?}");
            // Two attempts with one `requestId`.
            let counts = (attempt_counts[index], observation.delivery_count);
            assert_eq!(counts, (2, 1), "{runs:#?}");
        }
    }
}

macro_rules! define_driver_tests {
    ($($name:ident: $driver:ident;)*) => {$(
        #[test]
        fn $name() {
            compare_driver(Driver::$driver);
        }
    )*};
}

define_driver_tests! {
    python3_retries_with_same_request_id: Python3;
    python4_retries_with_same_request_id: Python4;
    python5_retries_with_same_request_id: Python5;
    node_retries_with_same_request_id: Node;
    go_retries_with_same_request_id: Go;
}
