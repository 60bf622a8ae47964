use std::collections::BTreeSet;

use interceptor_proxy::policy::Document;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use super::tenant_keys::SERVICE_KEYS;
use super::*;

/// The engine's keys that a tenant must not use.
const DENIED_KEYS: [&str; 20] = [
    "limits",
    "run",
    "service.placeholder",
    "service.token.auth_file",
    "service.token.broker",
    "service.token.client_credentials",
    "service.token.command",
    "service.token.dotenv",
    "service.token.env",
    "service.token.file",
    "service.token.github_app",
    "service.token.google_service_account",
    "service.token.interval",
    "service.token.key",
    "service.token.key_pair",
    "service.token.oauth",
    "service.token.passphrase_file",
    "service.token.timeout",
    "service.token.value",
    "upstream",
];
/// The keys inside allowed keys, by prefix. The agent passes them on unchecked, so one that a tenant
/// must not use needs a check in `tenant_keys`. Their paths are those of URLs.
const ALLOWED_NESTED_KEYS: [(&str, &[&str]); 5] = [
    ("allow.hosts.", &["host", "routes"]),
    ("allow.hosts.routes.", &["allow", "deny"]),
    (
        "service.inject.",
        &[
            "basic", "cookie", "form", "header", "json", "path", "query", "route", "scheme",
        ],
    ),
    ("service.routes.", &["allow", "deny"]),
    (
        "service.seal.",
        &["cookie", "header", "hosts", "json", "query", "route"],
    ),
];
const BROKER_URL: &str = "https://broker.shared.svc/token";

fn create_config() -> OperatorConfig {
    let config = json!({
        "clusterDomain": "cluster.local",
        "sharedNamespaces": ["shared"],
        "brokerServices": { "billing": {
            "token": { "broker": BROKER_URL },
            "hosts": "billing.example.com",
            "inject": "bearer",
            "routes": { "allow": "GET /**", "deny": "GET /admin/**" },
        } },
    });
    OperatorConfig::parse(&config.to_string()).unwrap()
}

fn parse_spec(mut spec: Value) -> Result<PolicyTemplate> {
    spec["serviceAccounts"] = json!(["app"]);
    PolicyTemplate::parse(&spec, "team", &create_config())
}

#[track_caller]
fn assert_refused(spec: Value, expected: &str) {
    let message = format!("{:#}", parse_spec(spec).err().unwrap());
    assert!(message.contains(expected), "{message}");
    assert!(!message.contains("misplaced"), "{message}");
}

#[test]
fn tenant_cannot_use_operator_keys_or_host_token_sources() {
    for token in [
        json!({ "file": "/misplaced" }),
        json!({ "env": "misplaced" }),
        json!({ "command": ["misplaced"] }),
        json!({ "broker": "/run/misplaced.sock" }),
        json!({ "value": "misplaced" }),
        json!({ "secret": { "name": "interceptor-token-a", "key": "a" }, "file": "/misplaced" }),
        json!({ "secret": { "name": "interceptor-token-a", "key": "a" }, "broker": true }),
        json!("misplaced"),
        json!(null),
    ] {
        let spec = json!({ "service": { "github": { "token": token } } });
        assert_refused(spec, "spec.service.github.token: expected");
    }
    for name in ["misplaced", "interceptor-token-a,type=b"] {
        let token = json!({ "secret": { "name": name, "key": "a" } });
        let spec = json!({ "service": { "github": { "token": token } } });
        assert_refused(spec, "starts with interceptor-token-");
    }
}

#[test]
fn tenant_can_only_narrow_a_broker_service() {
    let create_spec = |name: &str, key: &str, value: Value| json!({ "service": { name: { "token": { "broker": true }, key: value } } });
    for (key, value) in [
        ("hosts", json!("other.example.com")),
        ("inject", json!({ "query": "echo" })),
        ("preset", json!("github")),
        ("seal", json!([])),
        ("routes", json!({ "allow": "/**" })),
    ] {
        assert_refused(create_spec("billing", key, value), "is not allowed");
    }
    assert_refused(create_spec("other", "env", json!("A")), "no broker service");

    let template = parse_spec(create_spec("billing", "routes", json!({ "deny": "/x" }))).unwrap();
    let service = &template.policy["service"]["billing"];
    assert_eq!(service["token"], json!({ "broker": BROKER_URL }));
    assert_eq!(
        template.policy["upstream"]["private"],
        json!(["broker.shared.svc"])
    );
    let expected = json!({ "allow": "GET /**", "deny": ["GET /admin/**", "/x"] });
    assert_eq!(service["routes"], expected);
}

#[test]
fn tenant_service_cannot_share_a_broker_host() {
    let create_spec = |host: &str| {
        let token = json!({ "secret": { "name": "interceptor-token-a", "key": "a" } });
        let service = json!({ "hosts": host, "inject": { "query": "key" }, "token": token });
        json!({ "service": { "billing": { "token": { "broker": true } }, "own": service } })
    };
    assert!(parse_spec(create_spec("other.example.com")).is_ok());
    assert_refused(create_spec("billing.example.com"), "can't share the host");
}

#[test]
fn tenant_cannot_reach_a_broker() {
    let token = json!({ "secret": { "name": "interceptor-token-a", "key": "a" } });
    let hosts = "broker.shared.svc.cluster.local";
    let service = json!({ "hosts": hosts, "inject": "bearer", "token": token });
    for spec in [
        json!({ "allow": { "hosts": "*.shared.svc" } }),
        json!({ "allow": { "hosts": "Broker.shared.svc:8443" } }),
        json!({ "allow": { "tcp": "broker.shared.svc:443" } }),
        json!({ "service": { "own": service } }),
    ] {
        assert_refused(spec, "which is a broker");
    }
    assert!(parse_spec(json!({ "allow": { "hosts": "other.shared.svc" } })).is_ok());
}

#[test]
fn tenant_postgres_service_needs_a_host_that_is_no_broker() {
    let token = json!({ "secret": { "name": "interceptor-token-a", "key": "a" } });
    let create_spec =
        |host: Value| json!({ "service": { "postgres": { "host": host, "token": token } } });
    assert_refused(create_spec(Value::Null), "postgres: `host` is missing");
    let spec = create_spec(json!("broker.shared.svc:443"));
    assert_refused(spec, "which is a broker");
    let template = parse_spec(create_spec(json!("db"))).unwrap();
    assert_eq!(template.cluster_services[0].name, "db");
}

#[test]
fn tenant_aws_role_is_assumed_only_with_the_tenants_keys() {
    let create_spec = |token: Value| {
        let role_arn = "arn:aws:iam::111122223333:role/node";
        let service = json!({ "role_arn": role_arn, "regions": "us-west-2", "services": "sts", "token": token });
        json!({ "service": { "aws": service } })
    };
    for token in [Value::Null, json!({ "env": "AWS_SECRET_ACCESS_KEY" })] {
        assert_refused(create_spec(token), "spec.service.aws.token: expected");
    }
    let spec = create_spec(json!({ "broker": true }));
    assert_refused(spec, "the operator fixes");
    let token = json!({ "secret": { "name": "interceptor-token-a", "key": "a" } });
    let template = parse_spec(create_spec(token)).unwrap();
    let expected = json!({ "value": VALIDATION_TOKEN });
    assert_eq!(template.policy["service"]["aws"]["token"], expected);
    assert_eq!(template.policy["upstream"], json!({ "private": [] }));
}

/// Adds the dotted path of each key in `schema` to `paths`, except those inside a denied key.
fn collect_key_paths(schema: &Value, prefix: &str, paths: &mut BTreeSet<String>) {
    for (key, value) in schema["properties"].as_object().into_iter().flatten() {
        let path = format!("{prefix}{key}");
        if !DENIED_KEYS.contains(&path.as_str()) {
            collect_key_paths(value, &format!("{path}."), paths);
        }
        paths.insert(path);
    }
    for keyword in ["additionalProperties", "items", "allOf", "anyOf", "oneOf"] {
        for subschema in json_list::list_items(schema.get(keyword)) {
            collect_key_paths(subschema, prefix, paths);
        }
    }
}

#[test]
fn each_policy_key_is_allowed_or_denied_explicitly() {
    let settings = SchemaSettings::default().with(|it| it.inline_subschemas = true);
    let schema = settings.into_generator().into_root_schema_for::<Document>();
    let mut paths = BTreeSet::from(["serviceAccounts".to_owned()]);
    collect_key_paths(schema.as_value(), "", &mut paths);

    let groups = [
        ("", &SPEC_KEYS[..]),
        ("allow.", &ALLOW_KEYS),
        ("service.", SERVICE_KEYS),
        ("", &DENIED_KEYS),
    ];
    let groups = groups.iter().chain(&ALLOWED_NESTED_KEYS);
    let listed =
        groups.flat_map(|(prefix, keys)| keys.iter().map(move |it| format!("{prefix}{it}")));
    let listed = BTreeSet::from_iter(listed);
    let difference = Vec::from_iter(paths.symmetric_difference(&listed));
    assert!(
        difference.is_empty(),
        "{difference:?} must be both in the policy and in a list of allowed or denied keys; allow a \
         key only if it names no host path, engine variable, command, upstream or node identity"
    );
}

#[test]
fn each_denied_key_is_refused() {
    for path in DENIED_KEYS {
        let path = path.replace("service.", "service.api.");
        let spec = (path.rsplit('.')).fold(json!("misplaced"), |value, key| json!({ key: value }));
        match path.starts_with("service.api.token.") {
            true => assert_refused(spec, "spec.service.api.token: expected"),
            false => assert_refused(spec, "is not allowed"),
        }
    }
}

#[test]
fn oversized_spec_is_refused() {
    for (count, expected) in [(33, "the limit is 32"), (9000, "the limit is 65536")] {
        let hosts = Value::from_iter((0..count).map(|index| format!("web-{index}")));
        assert_refused(json!({ "allow": { "hosts": hosts } }), expected);
    }
}

#[test]
fn service_is_allowed_by_each_name_at_its_cluster_ip() {
    let routes = json!({ "allow": "GET /**" });
    let hosts = json!([{ "host": "Web", "routes": routes }, "*.example.com"]);
    let allow = json!({ "hosts": hosts, "tcp": "db.shared.svc.cluster.local:5432" });
    let mut template = parse_spec(json!({ "allow": allow })).unwrap();
    let names = [
        "web.team",
        "web.team.svc",
        "web.team.svc.cluster.local",
        "web",
    ];
    let mut expected = Vec::from(names.map(|host| json!({ "host": host, "routes": routes })));
    expected.push(json!("*.example.com"));
    assert_eq!(template.policy["allow"]["hosts"], json!(expected));
    assert_eq!(template.policy["allow"]["tcp"][0], "db.shared:5432");

    let [_, web] = &template.cluster_services[..] else {
        panic!("{:?}", template.cluster_services);
    };
    for spec in [
        json!({ "clusterIP": "None" }),
        json!({ "clusterIP": "10.96.0.7" }),
        json!({ "externalName": "localhost" }),
    ] {
        assert!(
            web.add_connect_targets(&mut template.policy, &spec)
                .is_err()
        );
    }
    let ports = json!([{ "protocol": "TCP", "port": 80 }, { "protocol": "UDP", "port": 81 }]);
    let spec = json!({ "clusterIP": "10.96.0.7", "ports": ports, "selector": { "app": "web" } });
    (web.add_connect_targets(&mut template.policy, &spec)).unwrap();
    let expected = names.map(|host| (format!("{host}:80"), json!("10.96.0.7:80")));
    let expected = Value::from_iter(expected);
    assert_eq!(template.policy["upstream"]["connect_to"], expected);
    validate_policy(&template.policy).unwrap();
}

#[test]
fn service_of_another_namespace_is_refused() {
    let spec = json!({ "allow": { "hosts": "api.kube-system.svc" } });
    assert_refused(spec, "sharedNamespaces");
}

#[test]
fn chart_has_the_generated_crd() {
    let chart = concat!(env!("CARGO_MANIFEST_DIR"), "/../../packaging/chart");
    let committed = std::fs::read_to_string(format!("{chart}/crds/sandboxpolicy.json")).unwrap();
    assert!(
        serde_json::from_str::<Value>(&committed).unwrap() == build_crd(),
        "write the output of `interceptor-kubernetes crd` to packaging/chart/crds/sandboxpolicy.json"
    );
}
