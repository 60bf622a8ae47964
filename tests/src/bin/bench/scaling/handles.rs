//! Sealing a reply, and using a handle.

use interceptor_tests::Engine;
use serde_json::{Value, json};

use super::{BYTE_STEPS, BYTE_STEPS_TEXT, Connection, Step, Workload, measure_feature};
use crate::cases::{self, Case, JSON, Payload};
use crate::harness::BenchHarness;
use crate::origin::API_HOST;
use crate::report::Row;

/// The start of every credential that the upstream issues.
const ISSUED_PREFIX: &str = "issued-Vb8Kd2Qn";
const SEAL_SETTING: &str = "seal = [{ route = 'POST /login', json = 'tokens.*' }]";
const CREDENTIAL_STEPS: [Step; 3] = [(10, 100), (100, 10), (1000, 2)];
const LIVE_HANDLE_STEPS: [Step; 3] = [(100, 200), (1000, 200), (10_000, 200)];

pub fn measure(harness: &BenchHarness) -> Vec<Row> {
    let title = format!("Sealing one credential in a reply of {BYTE_STEPS_TEXT}");
    let by_size = measure_feature(harness, &title, BYTE_STEPS, |engine, size| {
        let mut issuer = Issuer::new(harness, engine);
        let padding = cases::generate_records(size);
        Box::new(move |count| (0..count).for_each(|_| drop(issuer.log_in(1, &padding))))
    });
    let title = "Sealing a reply of 10 / 100 / 1,000 credentials";
    let by_count = measure_feature(harness, title, CREDENTIAL_STEPS, |engine, token_count| {
        let mut issuer = Issuer::new(harness, engine);
        Box::new(move |count| (0..count).for_each(|_| drop(issuer.log_in(token_count, "[]"))))
    });
    let title = "Sealing a handle and using another, with 100 / 1,000 / 10,000 live";
    let by_live_count = measure_feature(harness, title, LIVE_HANDLE_STEPS, |engine, size| {
        prepare_live_handles(Issuer::new(harness, engine), size)
    });
    vec![by_size, by_count, by_live_count]
}

fn prepare_live_handles<'a>(mut issuer: Issuer<'a>, handle_count: usize) -> Workload<'a> {
    const BATCH_SIZE: usize = 100;
    let batches = (0..handle_count / BATCH_SIZE).flat_map(|_| issuer.log_in(BATCH_SIZE, "[]"));
    let mut handles = batches.collect::<Vec<_>>().into_iter().cycle();
    let case = Case {
        expected_credential: Some(ISSUED_PREFIX),
        ..cases::api_get("/profile", "{}".into())
    };
    Box::new(move |count| {
        for handle in handles.by_ref().take(count) {
            issuer.log_in(1, "[]");
            (issuer.connection).send_case(issuer.harness, &case, Some(&handle));
        }
    })
}

/// A client of a login route that returns new credentials each time.
struct Issuer<'a> {
    harness: &'a BenchHarness<'a>,
    connection: Connection,
    issued_count: usize,
}

impl<'a> Issuer<'a> {
    fn new(harness: &'a BenchHarness, engine: &Engine) -> Self {
        let sandbox = engine.create_sandbox(&harness.write_policy(SEAL_SETTING));
        Self {
            harness,
            connection: Connection::open(sandbox, API_HOST),
            issued_count: 0,
        }
    }

    /// Returns the handles in a reply with `token_count` credentials and the JSON value `padding`.
    fn log_in(&mut self, token_count: usize, padding: &str) -> Vec<String> {
        let numbers = self.issued_count..self.issued_count + token_count;
        self.issued_count = numbers.end;
        let tokens = Value::from_iter(numbers.map(|number| {
            let digits =
                (number as u128 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
            format!("{ISSUED_PREFIX}{digits:032x}")
        }));
        let case = Case {
            headers: JSON,
            payload: Payload::Exact(json!({ "user": "alice" }).to_string().into()),
            reply_headers: JSON,
            ..cases::api_get(
                "/login",
                format!(r#"{{"tokens":{tokens},"items":{padding}}}"#).into(),
            )
        };
        let reply = self.connection.send_case(self.harness, &case, None).body;
        let sealed = reply.strip_suffix(format!(r#","items":{padding}}}"#).as_bytes());
        let sealed = sealed.and_then(|it| it.strip_prefix(br#"{"tokens":"#));
        let handles: Vec<String> =
            serde_json::from_slice(sealed.expect("a corrupt reply")).unwrap();
        assert_eq!(handles.len(), token_count);
        assert!(!handles.iter().any(|handle| handle.contains(ISSUED_PREFIX)));
        handles
    }
}
