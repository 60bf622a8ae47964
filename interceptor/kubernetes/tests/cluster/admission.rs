//! The pods that the API server or the node refuses.

use interceptor_tests::*;
use serde_json::{Value, json};

use crate::fixture::{Fixture, SECRET_NAME};

/// Returns a protected pod whose spec has `value` at `key`.
fn create_pod_with(name: &str, key: &str, value: Value) -> Value {
    let mut pod = Cluster::create_pod(name, Some("alice"));
    pod["spec"][key] = value;
    pod
}

/// Returns one pod for each way to read the Secret `secret`.
fn create_secret_readers(secret: &str) -> [Value; 4] {
    let create_containers = |key: &str, item: Value| json!([{ "name": "reader", "image": Node::CLIENT_IMAGE, key: [item] }]);
    let reference = json!({ "name": secret });
    let variable =
        json!({ "name": "A", "valueFrom": { "secretKeyRef": { "name": secret, "key": "a" } } });
    let projection = json!({ "sources": [{ "secret": reference }] });
    [
        (
            "volume",
            "volumes",
            json!([{ "name": "a", "secret": { "secretName": secret } }]),
        ),
        (
            "projected",
            "volumes",
            json!([{ "name": "a", "projected": projection }]),
        ),
        ("variable", "containers", create_containers("env", variable)),
        (
            "init",
            "initContainers",
            create_containers("envFrom", json!({ "secretRef": reference })),
        ),
    ]
    .map(|(name, key, value)| create_pod_with(name, key, value))
}

pub fn check_pod_admission(fixture: &Fixture<'_>) {
    let send_pods = |pods: &[Value]| fixture.send_objects("create --dry-run=server", pods);
    let metadata = json!({ "name": "gvisor" });
    let gvisor = json!({ "apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": metadata, "handler": "runsc" });
    fixture.apply(&[gvisor]);
    let mut unannotated = Cluster::create_pod("a", Some("alice"));
    unannotated["metadata"]["annotations"] = json!({});
    let host_volume = json!([{ "name": "a", "hostPath": { "path": "/var/lib" } }]);
    for (pod, expected) in [
        (
            create_pod_with("a", "runtimeClassName", Value::Null),
            "needs runtimeClassName",
        ),
        (
            create_pod_with("a", "runtimeClassName", json!("gvisor")),
            "gVisor and Kata",
        ),
        (create_pod_with("a", "volumes", host_volume), "hostPath"),
        (unannotated, "needs the annotation"),
    ] {
        // The API server loads a new admission policy in the background.
        fixture.poll_until(expected, || {
            send_pods(std::slice::from_ref(&pod))
                .stderr
                .contains(expected)
        });
    }

    let control = send_pods(&create_secret_readers("other"));
    assert!(control.status.success(), "{control:?}");
    let output = send_pods(&create_secret_readers(SECRET_NAME));
    assert_eq!(
        output.stderr.matches("interceptor-token-").count(),
        4,
        "{output:?}"
    );

    let mut command = fixture.kubectl("annotate pod web interceptor.local/policy=alice");
    assert!(command.assert_failure().stderr.contains("can't change"));
}

pub fn check_node_refusals(fixture: &Fixture<'_>) {
    let mut raw = create_pod_with("raw", "restartPolicy", json!("Never"));
    raw["spec"]["containers"][0]["securityContext"] =
        json!({ "capabilities": { "add": ["NET_RAW"] } });
    fixture.apply(&[
        raw,
        create_pod_with("intruder", "serviceAccountName", json!("bob")),
    ]);
    fixture.run_kubectl(&format!(
        "debug bob --profile=netadmin --container=netadmin --image={}",
        Node::CLIENT_IMAGE
    ));
    fixture.wait_for_event("raw", "the capability NET_RAW");
    fixture.wait_for_event("bob", "the capability NET_ADMIN");
    fixture.wait_for_event("intruder", "does not list the service account bob");
    fixture.wait_for_kubectl("get pod intruder", "CreateContainerError");
    fixture.run_kubectl("delete --wait=false pod raw intruder");
}
