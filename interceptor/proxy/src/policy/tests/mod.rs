mod documents;
mod fields;
mod postgres;
mod presets;
mod registries;
mod routes;
mod seal;
mod snowflake;
mod token_mint;
mod values;

use proptest::test_runner::{Config, RngSeed};

use super::*;

fn create_seeded_config() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..Config::default()
    }
}

#[track_caller]
fn parse_policy(toml: &str) -> Policy {
    toml.parse().unwrap_or_else(|error| panic!("{error}"))
}

fn get_http_settings(service: &Service) -> &HttpApiSettings {
    match &service.kind {
        ServiceKind::Http(http) => http,
        _ => panic!("{} is no HTTP API", service.name),
    }
}

/// Returns the name of the verdict for `request`, which has the form "METHOD host/path".
fn evaluate_request(routes: &Routes, request: &str) -> &'static str {
    let (method, url) = request.split_once(' ').unwrap();
    let (host, path) = url.split_at(url.find('/').unwrap());
    let host = if host.is_empty() { "a.test" } else { host };
    match routes.evaluate(&method.parse().unwrap(), &host.parse().unwrap(), path) {
        Verdict::Allowed(_) => "allowed",
        Verdict::Denied(_) => "denied",
        Verdict::NoMatch => "unlisted",
        Verdict::Ambiguous(_) => "ambiguous",
    }
}

/// Asserts each line of `table`, which has an expected verdict and a request.
#[track_caller]
fn assert_verdicts(routes: &Routes, table: &str) {
    for line in table.lines() {
        let (expected, request) = line.trim().split_once(' ').unwrap();
        assert_eq!(
            evaluate_request(routes, request.trim()),
            expected,
            "{request}"
        );
    }
}
