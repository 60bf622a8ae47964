//! What a policy gives a pod, and its live changes.

use interceptor_tests::*;
use serde_json::{Value, json};

use crate::fixture::{CALL_API, Fixture, SECRET_NAME, TOKEN, create_alice_spec};

pub fn check_each_container_type(fixture: &Fixture<'_>) {
    let web_url = format!("http://{}:8080/", fixture.web_address);
    let script = format!("curl -sf {web_url} || {CALL_API}/ephemeral");
    let arguments = format!(
        "debug alice --profile=baseline --image={}",
        Node::CLIENT_IMAGE
    );
    (fixture
        .kubectl(&arguments)
        .args(["--", "sh", "-c", &script]))
    .assert_success();
    for path in ["/init", "/ephemeral"] {
        let find_request = || {
            fixture
                .api
                .requests()
                .into_iter()
                .find(|it| it.path() == path)
        };
        let request = wait_for(path, find_request);
        assert_eq!(
            request.header("authorization"),
            Some(&*format!("Bearer {TOKEN}"))
        );
    }
    assert_eq!(fixture.call_api("alice"), Some(format!("Bearer {TOKEN}")));
    let event = fixture
        .audit()
        .wait_for(|event| event["decision"] == "injected");
    assert_eq!(event["subject"], "system:serviceaccount:default:alice");

    let exposed = fixture
        .run_in_pod("alice", "env; cat /run/interceptor-kit/*")
        .stdout;
    assert!(exposed.contains("API_TOKEN=placeholder_") && !exposed.contains(TOKEN));
    fixture.poll_until("the control request", || fixture.can_fetch("web", &web_url));
    assert!(!fixture.can_fetch("alice", &web_url));

    let metrics = fixture.run_script(&format!("curl -sf {}:9464/metrics", Cluster::NODE_ADDRESS));
    assert!(metrics.contains("interceptor_sandboxes"), "{metrics}");
    let account = format!(
        "system:serviceaccount:{}:interceptor",
        Cluster::AGENT_NAMESPACE
    );
    (fixture.kubectl(&format!("get secrets -n kube-system --as={account}"))).assert_failure();
}

pub fn check_broker_token(fixture: &Fixture<'_>) {
    assert_eq!(
        fixture.call_api("bob").unwrap(),
        "Bearer brokered-token-0123456789"
    );
    let request = fixture.broker.requests()[0].json();
    assert_eq!(request["subject"], "system:serviceaccount:default:bob");
}

pub fn check_service_names(fixture: &Fixture<'_>) {
    // kube-proxy adds the endpoint in the background.
    for host in ["web", "web.default", "web.default.svc.cluster.local"] {
        fixture.poll_until(host, || {
            fixture.can_fetch("alice", &format!("http://{host}/"))
        });
    }
    assert!(!fixture.can_fetch("bob", "http://web/"));
    let audit = fixture.audit();
    let is_lookup =
        |event: &Value, pod: &str| event["kind"] == "lookup" && event["labels"]["pod"] == pod;
    audit.wait_for(|event| is_lookup(event, "bob") && event["host"] == "web");
    let mut lookups = audit.events();
    lookups.retain(|event| is_lookup(event, "alice") || is_lookup(event, "bob"));
    assert!(
        lookups.iter().all(|event| event["host"] == "web"),
        "{lookups:?}"
    );
}

pub fn check_probe_ports(fixture: &Fixture<'_>) {
    let address = fixture.run_kubectl("get pod alice -o jsonpath={.status.podIP}");
    let url = format!("http://{address}:8080/");
    assert_eq!(fixture.run_script(&format!("curl -sf {url}")), "hello\n");
    assert!(!fixture.can_fetch("web", &url));

    let mut spec = create_alice_spec();
    spec["allow"]["inbound"] = json!([8080]);
    fixture.set_alice_spec(spec);
    fixture.poll_until("the port to open", || fixture.can_fetch("web", &url));
    fixture.set_alice_spec(create_alice_spec());
    fixture.poll_until("the port to close", || !fixture.can_fetch("web", &url));
    assert_eq!(fixture.run_script(&format!("curl -sf {url}")), "hello\n");
}

pub fn check_secret_changes(fixture: &Fixture<'_>) {
    let second_token = "alices-second-token-0123456789";
    fixture.apply(&[Cluster::create_secret(SECRET_NAME, second_token)]);
    fixture.wait_for_token("alice", second_token);

    fixture.run_kubectl(&format!("delete secret {SECRET_NAME}"));
    fixture.wait_for_event(
        "alice",
        &format!("the Secret default/{SECRET_NAME} does not exist"),
    );
    fixture.assert_blocked("alice");
    fixture.apply(&[Cluster::create_secret(SECRET_NAME, TOKEN)]);
    fixture.wait_for_token("alice", TOKEN);
}

pub fn check_invalid_policy(fixture: &Fixture<'_>) {
    let mut spec = create_alice_spec();
    spec["upstream"] = json!({ "private": ["internal.example.com"] });
    fixture.set_alice_spec(spec);
    let expected = "the key \"upstream\" is not allowed";
    fixture.wait_for_kubectl("get sandboxpolicy alice", expected);
    fixture.wait_for_event("alice", expected);
    fixture.assert_blocked("alice");

    let nested = (0..200).fold(json!(1), |inner, _| json!([inner]));
    fixture.apply(&Cluster::create_account_and_policy(
        "nested",
        json!({ "x": nested }),
    ));
    fixture.wait_for_kubectl("get sandboxpolicy nested", "False");

    fixture.set_alice_spec(create_alice_spec());
    fixture.run_kubectl("wait --for=condition=Valid --timeout=3m sandboxpolicy/alice");
    fixture.wait_for_token("alice", TOKEN);
}
