use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;

const EXAMPLE: &str = r#"[service.snowflake]
account = "acme-analytics"
token = { file = "alice.token" }

[service.billing]
hosts = ["billing.example.com"]
inject = { header = "X-Api-Key" }
env = "BILLING_KEY"
token = { env = "CARGO_PKG_NAME" }

[allow]
hosts = ["downloads.example.com"]
tcp = ["db.example.com:5432"]
inbound = [3000]

[upstream]
ca_file = "corp-ca.pem"
connect_to = { "billing.example.com" = "127.0.0.1:8443" }
private = ["acme_1.privatelink.snowflakecomputing.com"]
"#;
const SECRET: &str = "ghp_9fK2mQ7xLp4Zr8TvW1nB6cYd3HsJ5uEa0GiO";

fn parse(text: &str) -> Result<Document, PolicyError> {
    Document::parse(text, Path::new("/etc/p/policy.toml"))
}

fn load_from_api(json: Value) -> Result<Policy, String> {
    let document: Document = serde_json::from_value(json).map_err(|error| error.to_string())?;
    Policy::new(&document).map_err(|error| error.to_string())
}

#[track_caller]
fn get_error_message(toml: &str) -> String {
    toml.parse::<Policy>().expect_err(toml).to_string()
}

#[test]
fn example_policy_parses_to_expected_values() {
    let policy = Policy::new(&parse(EXAMPLE).unwrap()).unwrap();
    let variables: Vec<_> = policy
        .services
        .iter()
        .flat_map(|service| &service.env)
        .collect();
    assert_eq!(
        variables,
        ["BILLING_KEY", "SNOWFLAKE_TOKEN", "SNOWFLAKE_PASSWORD"]
    );
    assert_eq!(
        policy.list_secret_files(),
        [Path::new("/etc/p/alice.token")]
    );
    assert_eq!(
        policy.list_trusted_files(),
        [Path::new("/etc/p/corp-ca.pem")]
    );
    assert_eq!(policy.allow.tcp[0].port, 5432);
    assert_eq!(policy.limits, Limits::default());

    let billing = &get_http_settings(&policy.services[0]).hosts[0];
    let private = "acme-1.privatelink.snowflakecomputing.com".parse().unwrap();
    assert_eq!(
        policy.upstream.find_connect_target(billing),
        "127.0.0.1:8443".parse().ok()
    );
    assert_eq!(
        policy.upstream.find_connect_target(&policy.allow.tcp[0]),
        None
    );
    assert!(policy.upstream.allows_private_address(&private));
    assert!(!policy.upstream.allows_private_address(&billing.host));
}

#[test]
fn file_formatting_does_not_change_document() {
    let read = |bytes: &[u8]| {
        let document = Document::read(bytes, "/project/policy.toml".as_ref(), None);
        document.map(|document| document.to_stored_json(true))
    };
    let expected = read(EXAMPLE.as_bytes()).unwrap();
    for variant in [
        format!("\u{feff}{EXAMPLE}"),
        EXAMPLE.replace('\n', "\r\n"),
        EXAMPLE.replace('\n', " \t\n  "),
        EXAMPLE.trim_end().to_owned(),
        EXAMPLE.replace("= \"", "= \" ").replace("\" }", " \" }"),
        EXAMPLE.replace(
            "[\"billing.example.com\"]",
            "'HTTPS://Billing.Example.com/'",
        ),
        EXAMPLE.replace(
            "acme-analytics",
            "https://ACME-analytics.snowflakecomputing.com/",
        ),
    ] {
        assert_eq!(read(variant.as_bytes()).unwrap(), expected, "{variant}");
    }
    let utf16: Vec<u8> = EXAMPLE.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(
        read(&utf16)
            .unwrap_err()
            .to_string()
            .contains("save it as UTF-8")
    );
}

#[test]
fn token_value_is_stored_only_with_keep_values() {
    let sent = parse(EXAMPLE).unwrap().to_api_json().unwrap();
    assert_eq!(
        sent["service"]["billing"]["token"],
        json!({ "value": env!("CARGO_PKG_NAME") })
    );
    let received: Document = serde_json::from_value(sent.clone()).unwrap();
    assert_eq!(received.to_stored_json(true), sent);
    let restored = load_from_api(received.to_stored_json(false)).unwrap();
    assert!(matches!(
        restored.services[0].token,
        TokenSource::NotPersisted
    ));
}

#[test]
fn stored_policy_accepts_only_newly_reserved_variables() {
    let create_document = |variable: &str| -> Document {
        let service = json!({ "env": [variable], "token": { "lost": true } });
        serde_json::from_value(json!({ "service": { "github": service } })).unwrap()
    };
    for variable in ["USER", "SNOWFLAKE_ROLE", "SNOWFLAKE_SCHEMA", "PIP_CERT"] {
        let document = create_document(variable);
        assert!(Policy::new(&document).is_err(), "{variable}");
        let policy = Policy::from_stored(&document).unwrap();
        assert_eq!(policy.services[0].env, [variable]);
    }
    for variable in ["PATH", "SSL_CERT_FILE", "A=B"] {
        assert!(
            Policy::from_stored(&create_document(variable)).is_err(),
            "{variable}"
        );
    }
}

#[test]
fn api_policy_rejects_relative_paths() {
    let token = json!({ "service": { "github": { "token": { "file": "t" } } } });
    for policy in [token, json!({ "upstream": { "ca_file": "ca.pem" } })] {
        assert!(load_from_api(policy).unwrap_err().contains("absolute"));
    }
}

#[test]
fn error_includes_line_key_and_hint() {
    for (from, to, expected) in [
        (
            "account",
            "acount",
            "policy:2: service.snowflake.acount: unknown key; did you mean `account`?",
        ),
        (
            "[allow]",
            "[Allow]",
            "policy:11: Allow: unknown key; did you mean `allow`?",
        ),
        (
            "service.billing",
            "services.billing",
            "policy:5: services: unknown key; did you mean `service`?",
        ),
        (
            "{ file",
            "{ fiel",
            "policy:3: service.snowflake.token.fiel: unknown key; did you mean `file`?",
        ),
        (
            "{ header",
            "{ headers",
            "policy:7: service.billing.inject.headers: unknown key; did you mean `header`?",
        ),
        (
            "[3000]",
            "[\n3000,\n70000]",
            "policy:16: allow.inbound[1]: expected a port number",
        ),
        (
            "alice.token",
            "~/alice.token",
            "policy:3: service.snowflake.token: `~` is not expanded",
        ),
        (
            "[3000]",
            &format!("{:?}", Vec::from_iter(1..=65)),
            "policy:14: allow.inbound[64]: list at most 64",
        ),
        (":5432", "", "policy:13: allow.tcp[0]: add the port"),
        ("\"BILLING_KEY\"", "“KEY”", "use straight quotes"),
        (
            "ca_file",
            "private = []\nca_file",
            "policy:20: not valid TOML: duplicate key",
        ),
        (
            "[upstream]",
            "[limits]\nstreams = 0\n[upstream]",
            "policy:17: limits.streams: expected a number from 1",
        ),
    ] {
        let message = get_error_message(&EXAMPLE.replace(from, to));
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn invalid_or_conflicting_policy_is_rejected() {
    let github = "[service.github]\ntoken.env = 'T'\n";
    let snowflake = "[service.snowflake]\naccount = 'a-b'\ntoken.env = 'T'\n";
    let custom = "[service.own]\nhosts = 'a.test'\ntoken.env = 'T'\n";
    let placeholder = format!("placeholder = '{}'\n", "p".repeat(72));
    for (start, rest, expected) in [
        (
            github,
            "[service.two]\npreset = 'github'\nenv = 'X'\ntoken.env = 'T'",
            "also in service `github`",
        ),
        (
            github,
            "[allow]\ntcp = 'GitHub.com:443'",
            "belongs to service `github`",
        ),
        (
            github,
            "[allow]\nhosts = 'github.com'",
            "belongs to service `github`",
        ),
        (
            snowflake,
            "[allow]\ntcp = 'a_b.snowflakecomputing.com:443'",
            "belongs to service `snowflake`",
        ),
        (
            "",
            "[allow]\nhosts = 'a.test'\ntcp = 'a.test:443'",
            "both inspected and passed through",
        ),
        (
            "",
            "[allow]\nhosts = ['a.test', { host = 'a.test', routes.deny = '/a' }]",
            "listed twice",
        ),
        (
            "",
            "[allow]\nhosts = 'https://a.test/simple/'",
            "a host without a path",
        ),
        ("", "[allow]\nhosts = '*'", "must be the first label"),
        (
            github,
            "[service.slack]\ntoken.env = 'T'\nenv = 'GITHUB_TOKEN'",
            "the same variable",
        ),
        (
            github,
            &format!("{placeholder}{snowflake}{placeholder}"),
            "must be unique",
        ),
        (github, "env = 'SSL_CERT_FILE'", "is reserved"),
        (github, "role = 'R'", "only [service.snowflake]"),
        (
            github,
            "hosts = 'http://github.com'",
            "never sent over plain HTTP",
        ),
        (
            github,
            "hosts = 'a-b.snowflakecomputing.com'",
            "use [service.snowflake]",
        ),
        (github, "routes.allow = []", "an empty list is ambiguous"),
        (github, "routes.deny = 'POTS /a'", "did you mean `post`?"),
        (
            github,
            "routes.deny = 'POST repos/a'",
            "a host that isn't listed",
        ),
        (github, "routes.deny = '/repos/{owner}'", "write `*`"),
        (github, "routes.deny = '/a?b=c'", "not a query"),
        (
            snowflake,
            "inert_placeholders = true",
            "not supported for Snowflake",
        ),
        (
            snowflake,
            "stages = 'https://storage.googleapis.com/'",
            "shared by all buckets",
        ),
        (custom, "", "`inject` is missing"),
        (custom, "inject = 'baerer'", "did you mean `bearer`?"),
        (custom, "inject.json = 'key'", "requires one `route`"),
        (
            custom,
            "inject = { json = 'key', route = 'POST /**' }",
            "requires one `route`",
        ),
        (
            custom,
            "inject = { header = 'A', query = 'b' }",
            "exactly one of",
        ),
        (custom, "inject.header = 'Host'", "can't carry a token"),
        (
            "",
            "[service.githb]\ntoken.env = 'T'",
            "did you mean [service.github]?",
        ),
        (
            "",
            "[service.snowflake]\ntoken.env = 'T'",
            "`account` is missing",
        ),
        (
            "",
            "[service.github]\ntoken.value = 'v'",
            "only by the control API",
        ),
    ] {
        let message = get_error_message(&format!("{start}{rest}"));
        assert!(message.contains(expected), "{rest}: {message}");
    }
    parse_policy(&format!(
        "{github}[allow]\ntcp = 'github.com:22'\nhosts = '*.github.com'"
    ));
}

#[test]
fn error_never_quotes_misplaced_token() {
    let keys = "token token.value token.env token.timeout token.oauth token.broker.x token.lost \
                inject inject.basic git placeholder account token_type preset routes routes.deny \
                error_body hosts stages";
    let values = [
        "'§'",
        "§",
        "'§",
        "['§', 1]",
        "{ § = 1 }",
        "{ value = § }",
        "'https://u:§@a/'",
    ];
    let lines = keys
        .split(' ')
        .flat_map(|key| values.map(|value| format!("{key} = {value}")));
    let others = [
        "§",
        "§ = 1",
        "[§]",
        "[limits]\nstreams = '§'",
        "[allow]\ninbound = '§'",
    ];
    for line in lines.chain(others.map(String::from)) {
        let sets_token = line.starts_with("token ") || line.starts_with("token.");
        let token = if sets_token {
            ""
        } else {
            "token.env = 'UNSET'"
        };
        let text = format!("[service.github]\n{token}\n{line}").replace('§', SECRET);
        let file_result = parse(&text)
            .map_err(Into::into)
            .and_then(Document::to_api_json);
        let api_error = toml::from_str(&text)
            .ok()
            .and_then(|json| load_from_api(json).err());
        let messages = format!("{:?} {api_error:?}", file_result.unwrap_err()).to_lowercase();
        assert!(
            !messages.contains(&SECRET[4..12].to_lowercase()),
            "{messages}"
        );
    }
}

proptest! {
    #![proptest_config(create_seeded_config())]

    #[test]
    fn mutated_policy_is_rejected_or_round_trips(
        start in 0..EXAMPLE.len(),
        length in 0..8_usize,
        replacement in r#"[\[\]{}"'=,.:/*\n a1é-]{0,3}"#,
    ) {
        let mut text = EXAMPLE.to_owned();
        text.replace_range(start..EXAMPLE.len().min(start + length), &replacement);
        match parse(&text).and_then(|document| Ok((Policy::new(&document)?, document))) {
            Ok((policy, document)) => {
                let restored = load_from_api(document.to_stored_json(true)).unwrap();
                prop_assert_eq!(format!("{restored:?}"), format!("{policy:?}"));
            }
            Err(error) => prop_assert!(error.to_string().starts_with("/etc/p/policy.toml")),
        }
    }
}
