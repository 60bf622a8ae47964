use super::*;

fn format_service(name: &str, account: &str) -> String {
    format!("[service.{name}]\npreset = 'Snowflake'\naccount = '{account}'\ntoken.env = 'T'\n")
}

#[test]
fn default_service_is_named_snowflake_or_first_by_name() {
    for (name, default_name, expected_env) in [
        (
            "SNOWFLAKE",
            "snowflake",
            [
                &["EU_TOKEN"][..],
                &["SNOWFLAKE_TOKEN", "SNOWFLAKE_PASSWORD"],
            ],
        ),
        (
            "us",
            "eu",
            [
                &["SNOWFLAKE_TOKEN", "EU_TOKEN", "SNOWFLAKE_PASSWORD"],
                &["US_TOKEN"],
            ],
        ),
    ] {
        let policy = parse_policy(&(format_service(name, "a-b") + &format_service("eu", "a-c")));
        let default = policy.find_default_snowflake_service().unwrap();
        assert_eq!(&*default.name, default_name);
        let mut services: Vec<_> = policy.services.iter().collect();
        services.sort_by_key(|service| &service.name);
        for (service, env) in services.into_iter().zip(expected_env) {
            assert!(matches!(service.kind, ServiceKind::Snowflake(_)));
            assert_eq!(service.env, env);
        }
    }
}

#[test]
fn password_variable_stays_with_service_that_lists_it() {
    let other = format_service("us", "a-c") + "env = 'SNOWFLAKE_PASSWORD'";
    let policy = parse_policy(&(format_service("snowflake", "a-b") + &other));
    assert_eq!(policy.services[0].env, ["SNOWFLAKE_TOKEN"]);
    assert_eq!(policy.services[1].env, ["SNOWFLAKE_PASSWORD"]);
}

#[test]
fn conflicting_snowflake_services_are_rejected() {
    let first = format_service("a", "acme-my-account");
    for (second, expected) in [
        (
            format_service("b", "ACME-MY_ACCOUNT"),
            "also in service `a`",
        ),
        (format_service("default", "a-b"), "reserved for the default"),
        (
            format_service("b", "a-b") + "env = 'SNOWFLAKE_TOKEN'",
            "the same variable",
        ),
        (
            format_service("b", "a-b") + "hosts = 'a.test'",
            "are built in",
        ),
        (
            format_service("b", "a-b").replace("Snowflake", "snowflak"),
            "did you mean `snowflake`?",
        ),
        (
            format_service("snowflake", "a-b").replace("Snowflake", "github"),
            "are built in",
        ),
    ] {
        let error = format!("{first}{second}").parse::<Policy>().unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}
