//! The chart on a real cluster. Starting one is slow, so one test runs each scenario in turn.

mod admission;
mod failures;
mod fixture;
mod policies;

use std::time::Instant;

use fixture::Fixture;
use interceptor_tests::TestEnv;

#[test]
fn chart_protects_pods_and_fails_closed() {
    let (env, start) = (TestEnv::new(), Instant::now());
    let fixture = Fixture::start(&env);
    let run_scenario = |name: &str, scenario: fn(&Fixture<'_>)| {
        eprintln!("{:.0?}: {name}", start.elapsed());
        scenario(&fixture);
    };
    run_scenario("admission", admission::check_pod_admission);
    run_scenario("containers", policies::check_each_container_type);
    run_scenario("refusals", admission::check_node_refusals);
    run_scenario("broker", policies::check_broker_token);
    run_scenario("services", policies::check_service_names);
    run_scenario("probes", policies::check_probe_ports);
    run_scenario("secrets", policies::check_secret_changes);
    run_scenario("invalid policy", policies::check_invalid_policy);
    run_scenario("rolling update", failures::check_rolling_update);
    run_scenario(
        "agent and engine down",
        failures::check_agent_and_engine_down,
    );
    run_scenario("slow engine", failures::check_slow_engine);
    run_scenario("containerd restart", failures::check_containerd_restart);
    run_scenario("pod deletion", failures::check_pod_deletion);
    run_scenario("uninstallation", failures::check_uninstallation);
}
