//! A service's `requests_per_minute`, and what `list` and the metrics show of a sandbox's use.

use interceptor_tests::api::HOST;
use interceptor_tests::*;

use crate::{get_cpu_seconds, read_metric};

#[test]
fn request_rate_limit_returns_retry_after_and_survives_update() {
    let env = TestEnv::new();
    let server = MockServer::tls(&env, &[HOST, "example.org"]).respond_with(|_| text(200, "hello"));
    let engine = Engine::start(&env);
    let write_policy = |limit: &str| {
        let extra_toml =
            format!("{limit}\nroutes.deny = ['* /denied']\n[allow]\nhosts = ['example.org']");
        api::write_policy(&env, &extra_toml, &[&server])
    };
    let policy = write_policy("requests_per_minute = 1");
    let [sandbox, neighbor] = [(); 2].map(|()| engine.create_sandbox(&policy));
    let update_policy = |limit| {
        engine.update_policy(&sandbox, &write_policy(limit));
    };

    api::get(&sandbox, "/denied").assert_refused("route_not_allowed");
    assert_eq!(api::get(&sandbox, "/").status, 200);
    let refused = api::get(&sandbox, "/");
    refused.assert_refused("limit_exceeded");
    assert_eq!(refused.status, 429);
    assert!(
        refused.text().contains("requests_per_minute = 1"),
        "{refused:?}"
    );
    let seconds: u32 = refused.header("retry-after").unwrap().parse().unwrap();
    assert!((1..=60).contains(&seconds), "{seconds}");
    assert_eq!(server.requests().len(), 1);
    assert_eq!(sandbox.http1("example.org").get("/").status, 200);
    assert_eq!(api::get(&neighbor, "/").status, 200);

    update_policy("");
    assert_eq!(api::get(&sandbox, "/").status, 200);
    update_policy("requests_per_minute = 1");
    assert_eq!(api::get(&sandbox, "/").status, 429);
    update_policy("requests_per_minute = 600");
    wait_until("the budget to refill", || {
        api::get(&sandbox, "/").status == 200
    });
}

#[test]
fn list_shows_cpu_seconds_and_metrics_count_refreshes() {
    let env = TestEnv::new();
    let server = api::start_server(&env);
    let engine = Engine::start(&env);
    let get_refresh_count =
        || read_metric(&engine, r#"credential_refreshes_total{result="success"}"#);
    assert_eq!(get_refresh_count(), 0);
    let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
    assert!(get_refresh_count() > 0);

    wait_until("10 ms of CPU time", || {
        assert_eq!(api::get(&sandbox, "/").status, 200);
        get_cpu_seconds(&engine, &sandbox) > 0.01
    });
    let table = engine.cli(&["list"]).assert_success().stdout;
    let last_column = Vec::from_iter(table.lines().filter_map(|line| line.rsplit(' ').next()));
    assert_eq!(last_column[0], "CPU_SECONDS");
    assert!(last_column[1].parse::<f64>().unwrap() >= 0.01, "{table}");
}
