//! The policy line in the refusal of a stage covers the account's later stages, and no others.

use super::*;

fn assert_advice_covers_later_stages(cloud: Cloud) {
    let env = TestEnv::new();
    let (mock, engine) = (Snowflake::start(&env), Engine::start(&env));
    let store = start_object_store(&env, &Cloud::HOSTS);
    let write_policy = |line: &str| {
        let service = format_service_table(&env, ACCOUNT, &format!("{APP_SETTINGS}{line}"));
        env.write_policy(&service, &[&mock.server, &store])
    };
    // Returns the policy line in the audit event of a PUT to `stage`, which must be refused.
    let get_advice = |policy: &Path, stage| {
        mock.set_stage(stage);
        let sandbox = engine.create_sandbox(policy);
        let reply = RawDriver::logged_in(&sandbox).query("PUT file:///report.csv @stage");
        reply.assert_refused("route_not_allowed");
        let event = (engine.audit()).wait_for(|event| {
            event["sandbox"] == sandbox.id() && event["reason"] == "route_not_allowed"
        });
        let line = event["remedy"].as_str()?;
        Some(
            line.strip_prefix("[service.snowflake] ")
                .unwrap()
                .to_owned(),
        )
    };
    let empty_policy = write_policy("");
    let advice = get_advice(&empty_policy, cloud.describe_stage("ab12", 0));
    let policy = write_policy(&advice.unwrap());

    for (index, driver) in [Driver::Python4, Driver::Python5].into_iter().enumerate() {
        mock.set_stage(cloud.describe_stage("ab12", 1 + index));
        let sandbox = engine.create_sandbox(&policy);
        let mut command = driver.command(&env, &sandbox, &["put-and-get", "data-frame"]);
        assert_eq!(
            command.assert_success().json(),
            json!(["a,b\n1,2\n", true]),
            "{driver:?}"
        );
    }
    mock.set_stage(cloud.describe_stage("ab12", 3));
    let upload_count = store.requests().len();
    let mut snowpark = create_app_command(&env, &policy, "snowflake-apps", "snowpark_upload.py");
    assert_eq!(snowpark.assert_success().stdout, "ALICE UPLOADED\n");
    assert!(store.requests().len() >= upload_count + 2);

    // The advice doesn't cover another account's stage, and an external stage gets none.
    get_advice(&policy, cloud.describe_stage("zz99", 0));
    let mut external_stage = cloud.describe_stage("ab12", 0);
    external_stage["location"] = json!("theirs/exports/stages/1/");
    external_stage["storageAccount"] = json!("theirs");
    assert_eq!(get_advice(&empty_policy, external_stage), None);
}

#[test]
fn advice_covers_later_stages_on_aws() {
    assert_advice_covers_later_stages(Cloud::Aws);
}

#[test]
fn advice_covers_later_stages_on_azure() {
    assert_advice_covers_later_stages(Cloud::Azure);
}

#[test]
fn advice_covers_later_stages_on_google_cloud() {
    assert_advice_covers_later_stages(Cloud::Google);
}
