//! A broker that grants Snowflake's token and one stage, or returns an error status.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use interceptor_tests::snowflake::*;
use interceptor_tests::*;
use serde_json::json;

pub const STAGE_HOST: &str = "bucket.s3.amazonaws.com";

pub struct Broker {
    server: MockServer,
    pub stage: MockServer,
    status: Arc<AtomicU16>,
}

impl Broker {
    pub fn start(env: &TestEnv) -> Self {
        let status = Arc::new(AtomicU16::new(200));
        let shared_status = status.clone();
        let stages = [format!("https://{STAGE_HOST}/alice/")];
        let grant = json!({ "token": TOKEN, "expires_in": 3600, "stages": stages });
        Self {
            server: MockServer::tls(env, &["broker.example.com"]).respond_with(move |_| {
                match shared_status.load(Ordering::SeqCst) {
                    200 => json(200, &grant),
                    status => json(status, &json!({})),
                }
            }),
            stage: MockServer::tls(env, &[STAGE_HOST]).respond_with(|_| text(200, "stored")),
            status,
        }
    }

    /// Returns a new sandbox of the subject `alice`, with this broker as its token source.
    pub fn attach_sandbox(&self, env: &TestEnv, engine: &Engine, mock: &Snowflake) -> Sandbox {
        let mut sandbox = Sandbox::new(env);
        let policy = self.write_policy(env, mock);
        engine.attach(&mut sandbox, &policy, &["--subject", "alice"]);
        sandbox
    }

    pub fn write_policy(&self, env: &TestEnv, mock: &Snowflake) -> PathBuf {
        let source = "{ broker = 'https://broker.example.com/token', interval = '200ms' }";
        let service = format!("[service.snowflake]\naccount = '{ACCOUNT}'\ntoken = {source}");
        env.write_policy(&service, &[&mock.server, &self.server, &self.stage])
    }

    pub fn set_status(&self, status: u16) {
        self.status.store(status, Ordering::SeqCst);
    }

    /// Waits for several more requests, so that the engine has processed the current status.
    pub fn wait_for_polls(&self) {
        let expected_count = self.server.requests().len() + 4;
        wait_until("more polls", || {
            self.server.requests().len() >= expected_count
        });
    }
}
