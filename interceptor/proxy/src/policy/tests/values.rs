use crate::base::host::{Endpoint, HostPattern};
use proptest::prelude::*;

use super::*;

#[test]
fn endpoint_is_normalized() {
    for (input, expected) in [
        ("API.Example.com.", "api.example.com"),
        (" HTTPS://api.example.com/ ", "api.example.com"),
        ("my_host.example.com:8443", "my_host.example.com:8443"),
        ("http://example.com", "example.com:80"),
        ("[2001:DB8:0::1]:22", "[2001:db8::1]:22"),
        ("[::ffff:192.0.2.1]", "192.0.2.1"),
    ] {
        let endpoint: Endpoint = input.parse().unwrap();
        assert_eq!(endpoint.to_string(), expected);
    }
    for invalid in [
        "", "a..b", "a b", "a:0", "a:70000", "127.1", "0x7f", "u:p@a", "a/v1", "*.a", "é.a",
    ] {
        assert!(invalid.parse::<Endpoint>().is_err(), "{invalid}");
    }
}

#[test]
fn wildcard_matches_only_subdomains() {
    let pattern: HostPattern = "*.Example.com".parse().unwrap();
    let matches = |host: &str| pattern.matches(&host.parse().unwrap());
    assert!(matches("a.example.com") && matches("a.b.example.com"));
    assert!(!matches("example.com") && !matches("badexample.com") && !matches("a.example.com.x"));
}

#[test]
fn account_parses_from_identifier_or_url() {
    for (input, host) in [
        ("Acme-Analytics", "acme-analytics.snowflakecomputing.com"),
        ("ACME-MY_ACCOUNT", "acme-my-account.snowflakecomputing.com"),
        (
            "xy1.west-europe.privatelink",
            "xy1.west-europe.privatelink.snowflakecomputing.com",
        ),
        ("xy1.us-east-1", "xy1.us-east-1.snowflakecomputing.com"),
        (
            "xy1.us-east-2.aws",
            "xy1.us-east-2.aws.snowflakecomputing.com",
        ),
        ("a-b.privatelink", "a-b.privatelink.snowflakecomputing.com"),
        (
            "xy1.cn-northwest-1.aws",
            "xy1.cn-northwest-1.aws.snowflakecomputing.cn",
        ),
        (
            "https://A-B.snowflakecomputing.com:443/console#/",
            "a-b.snowflakecomputing.com",
        ),
        (
            "https://app.snowflake.com/org/acct/#/home",
            "org-acct.snowflakecomputing.com",
        ),
        (
            "app.snowflake.com/us-east-2.aws/xy1",
            "xy1.us-east-2.aws.snowflakecomputing.com",
        ),
    ] {
        let account: Account = input.parse().unwrap();
        assert_eq!(account.host().as_str(), host);
        assert_eq!(account.to_string().parse(), Ok(account));
    }
}

#[test]
fn account_rejects_non_snowflake_hosts() {
    for invalid in [
        "",
        "evil.com",
        "evil.example.com",
        "https://evil",
        "192.0.2.1",
        "snowflakecomputing.com",
        "evilsnowflakecomputing.com",
        "a.snowflakecomputing.com.evil.com",
        "https://a.snowflakecomputing.com@evil.com",
        "https://evil.com/a.snowflakecomputing.com",
        "https://evil.com#.snowflakecomputing.com",
        "https://evil.com\\.snowflakecomputing.com",
        "http://a.snowflakecomputing.com",
        "a.snowflakecomputing.com:8443",
        "https://app.snowflake.com/",
    ] {
        assert!(invalid.parse::<Account>().is_err(), "{invalid}");
    }
}

#[test]
fn account_matches_driver_account_names() {
    let account: Account = "my_acct.us-east-2.aws".parse().unwrap();
    assert_eq!(account.hosts().count(), 2);
    for name in ["MY_ACCT", "my-acct", "my_acct.us-east-2.aws"] {
        assert!(account.matches_account_name(name), "{name}");
    }
    for name in ["", "my", "my_acct2", "my_acct.eu-west-1"] {
        assert!(!account.matches_account_name(name), "{name}");
    }
}

#[test]
fn stage_prefix_matches_whole_segments() {
    let stage: StagePrefix = "https://storage.googleapis.com/bucket/st".parse().unwrap();
    let covers = |path| stage.matches(stage.endpoint(), path);
    for path in ["/bucket/st", "/bucket/st/a/b.csv", "/bucket/st/a%2Fb"] {
        assert!(covers(path), "{path}");
    }
    for path in [
        "/bucket",
        "/bucket/stage",
        "/bucket/ST/a",
        "/bucket//st/a",
        "/bucket%2Fst/a",
        "/bucket/st/../../other/a",
        "/bucket/st/..%2F..%2Fother",
    ] {
        assert!(!covers(path), "{path}");
    }
    assert!(!stage.matches(&"other.test".parse().unwrap(), "/bucket/st/a"));
}

#[test]
fn stage_on_shared_host_requires_bucket() {
    for (url, is_one_bucket) in [
        ("storage.googleapis.com", false),
        ("storage.googleapis.com/upload/storage/v1/b", false),
        ("storage.me-central2.rep.googleapis.com", false),
        ("s3.amazonaws.com/", false),
        ("s3-us-west-2.amazonaws.com", false),
        ("s3.dualstack.us-west-2.amazonaws.com", false),
        ("s3.cn-north-1.amazonaws.com.cn", false),
        ("bucket.vpce-1.s3.us-east-1.vpce.amazonaws.com", false),
        ("storage.googleapis.com/upload/storage/v1/b/mine", true),
        ("mine.storage.googleapis.com", true),
        ("s3.amazonaws.com/mine", true),
        ("s3-mine.s3.us-west-2.amazonaws.com", true),
        ("mine.blob.core.windows.net", true),
    ] {
        assert_eq!(url.parse::<StagePrefix>().is_ok(), is_one_bucket, "{url}");
    }
}

#[test]
fn placeholder_is_random_with_prefix() {
    let [first, second] = ["ghp_"; 2].map(Placeholder::random);
    assert_ne!(first, second);
    assert!(first.as_str().starts_with("ghp_"));
    assert_eq!(first.as_str().parse(), Ok(first));
}

proptest! {
    #![proptest_config(create_seeded_config())]

    #[test]
    fn display_and_parse_round_trip(
        text in r"(https://|http://)?(\[::1\]|[aB_1.-]{1,6})(\.snowflakecomputing\.com)?(:[0-9]{1,3})?(/[a%2F./]{0,5})?",
    ) {
        if let Ok(endpoint) = text.parse::<Endpoint>() {
            prop_assert_eq!(endpoint.to_string().parse(), Ok(endpoint));
        }
        if let Ok(stage) = text.parse::<StagePrefix>() {
            prop_assert_eq!(stage.to_string().parse(), Ok(stage));
        }
        if let Ok(account) = text.parse::<Account>() {
            prop_assert!(account.host().as_str().ends_with(".snowflakecomputing.com"));
            prop_assert_eq!(account.to_string().parse(), Ok(account));
        }
    }
}
