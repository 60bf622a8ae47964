//! A kit that has no owner is usable by any user.

use interceptor_tests::snowflake::{Driver, Snowflake};
use interceptor_tests::*;
use serde_json::json;

#[test]
fn snowflake_clients_read_kit_without_owner() {
    let env = TestEnv::new();
    let mock = Snowflake::start(&env);
    let engine = Engine::start(&env);
    let mut sandbox = Sandbox::new(&env);
    let mut attach = engine.cli(&[
        "attach",
        "--netns",
        sandbox.netns().unwrap().to_str().unwrap(),
    ]);
    attach.arg("--cgroup").arg(sandbox.cgroup().path());
    attach.arg("--policy").arg(mock.write_policy(&env, ""));
    sandbox.set_env(&attach.assert_success().json()["env"]);

    let query = "SELECT CURRENT_USER()";
    for driver in [Driver::Python3, Driver::Python4, Driver::Python5] {
        let output = driver.command(&env, &sandbox, &[query]).assert_success();
        assert_eq!(output.json(), json!(["ALICE"]), "{driver:?}");
    }
    let mut snow = sandbox.command(programs::bin("snow", "snow"));
    let rows = snow
        .args(["sql", "--format", "json", "--query", query])
        .assert_success();
    assert_eq!(rows.json(), json!([{ "C1": "ALICE" }]));
}
