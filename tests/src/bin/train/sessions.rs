//! Snowflake sessions, as a driver runs them: a login, queries, result chunks and a logout.

use http::Uri;
use interceptor_tests::snowflake::sql::{CHUNK_KEY, CHUNK_KEY_HEADER};
use interceptor_tests::snowflake::{STORAGE_HOST, Snowflake, gzip};
use interceptor_tests::{Client, Sandbox};
use serde_json::{Value, json};

use crate::Training;
use crate::content::{Generator, SQL};

const ACCOUNT: &str = "fleet-reporting";
const QUERIES_PER_SESSION: usize = 8;

pub fn run_sessions(training: &mut Training) {
    let mock = Snowflake::for_account(training.env, ACCOUNT);
    let policy = mock.write_policy(training.env, "");
    let sandbox = training.engine.create_sandbox(&policy);
    let mut generator = Generator::default();
    for index in 0..training.scale_count(250) {
        let mut driver = Driver::log_in(&sandbox, index % 3 != 2);
        for _ in 0..QUERIES_PER_SESSION {
            driver.run_query(&generator.generate_text(SQL, 20..1500));
        }
        if index % 10 == 0 {
            let result = driver.run_query("SELECT * FROM CHUNKS(20, 3, 40)");
            download_chunks(&sandbox, &result);
        }
        driver.post_json("/session?delete=true", &json!({}));
    }
}

struct Driver {
    client: Client,
    authorization: String,
    uses_gzip: bool,
}

impl Driver {
    fn log_in(sandbox: &Sandbox, uses_gzip: bool) -> Self {
        let mut driver = Self {
            client: sandbox.http1(&format!("{ACCOUNT}.snowflakecomputing.com")),
            authorization: r#"Snowflake Token="None""#.into(),
            uses_gzip,
        };
        let login = json!({"data": {
            "CLIENT_APP_ID": "PythonConnector",
            "CLIENT_ENVIRONMENT": {"APPLICATION": "fleet-report", "OS": "Linux", "TRACING": 30},
            "ACCOUNT_NAME": ACCOUNT,
            "AUTHENTICATOR": "OAUTH",
            "TOKEN": sandbox.env("SNOWFLAKE_TOKEN"),
        }});
        let session = driver.post_json("/session/v1/login-request?warehouse=FLEET_WH", &login);
        driver.authorization = format!("Snowflake Token={}", session["token"]);
        driver
    }

    fn run_query(&mut self, sql: &str) -> Value {
        let query = json!({"sqlText": sql, "asyncExec": false, "sequenceId": 1});
        self.post_json("/queries/v1/query-request?requestId=5d1c0f6e", &query)
    }

    /// Posts `body` to `target`, and returns the `data` of the response.
    fn post_json(&mut self, target: &str, body: &Value) -> Value {
        let mut headers = vec![
            ("authorization", self.authorization.as_str()),
            ("accept", "application/snowflake"),
            ("content-type", "application/json"),
        ];
        let mut body = body.to_string().into_bytes();
        if self.uses_gzip {
            headers.extend([("content-encoding", "gzip"), ("accept-encoding", "gzip")]);
            body = gzip(&body);
        }
        let response = self.client.call("POST", target, &headers, body);
        let mut document: Value = match response.header("content-encoding") {
            Some(_) => {
                serde_json::from_reader(flate2::read::GzDecoder::new(&*response.body)).unwrap()
            }
            None => response.json(),
        };
        assert_eq!(document["success"], true, "{target}: {document}");
        document["data"].take()
    }
}

fn download_chunks(sandbox: &Sandbox, result: &Value) {
    let mut client = sandbox.http1(STORAGE_HOST);
    for chunk in result["chunks"].as_array().unwrap() {
        let url: Uri = chunk["url"].as_str().unwrap().parse().unwrap();
        let target = url.path_and_query().unwrap().as_str();
        let headers = [(CHUNK_KEY_HEADER, CHUNK_KEY), ("accept-encoding", "gzip")];
        assert_eq!(client.call("GET", target, &headers, "").status, 200);
    }
}
