//! Updates and failures of the agent, the engine and containerd.

use interceptor_tests::*;

use crate::fixture::{CALL_API, Fixture, TOKEN};

/// Returns the node's process ids of the agent and of its engine.
fn get_process_ids(fixture: &Fixture<'_>) -> (String, String) {
    let container = fixture.run_kubectl(&format!(
        "-n {} get pods -o jsonpath={{.items[0].status.containerStatuses[0].containerID}}",
        Cluster::AGENT_NAMESPACE
    ));
    let container = container.trim_start_matches("containerd://");
    let agent_id = fixture.run_script(&format!(
        "cat /run/containerd/io.containerd.runtime.v2.task/k8s.io/{container}/init.pid"
    ));
    let children = fixture.run_script(&format!(
        "for id in $(cat /proc/{agent_id}/task/{agent_id}/children); do
            if grep -qa serve /proc/$id/cmdline; then echo $id; fi
        done"
    ));
    (agent_id, children.trim().to_owned())
}

pub fn check_rolling_update(fixture: &Fixture<'_>) {
    let agent_pods = format!("-n {} get pods -o name", Cluster::AGENT_NAMESPACE);
    let old_pod = fixture.run_kubectl(&agent_pods);
    let script = format!(
        "until [ -e /tmp/stop ]; do {CALL_API}/loop 2>&1; echo; sleep 0.1; done; {CALL_API}/loop"
    );
    let mut caller = (fixture.kubectl("exec --quiet alice -- sh -c").arg(script)).spawn_captured();
    caller.wait_for_output("ok");
    fixture.run_script(&format!(
        "helm upgrade interceptor ./chart --namespace={} --reuse-values --set=limits.leaves=64",
        Cluster::AGENT_NAMESPACE
    ));
    fixture.wait_for_agent();
    fixture.poll_until("the old agent to exit", || {
        !fixture.run_kubectl(&agent_pods).contains(&old_pod)
    });
    fixture.run_in_pod("alice", "touch /tmp/stop");
    let output = caller.wait();
    let is_success = output.status.success() && output.stdout.lines().all(|line| line == "ok");
    assert!(is_success, "{output:?}");
}

pub fn check_agent_and_engine_down(fixture: &Fixture<'_>) {
    let (agent_id, engine_id) = get_process_ids(fixture);
    fixture.run_script(&format!("kill -STOP {agent_id}; kill -KILL {engine_id}"));
    let mut pod = Cluster::create_pod("unserved", Some("alice"));
    pod["spec"]["restartPolicy"] = "Never".into();
    fixture.apply(&[pod]);
    fixture.wait_for_event("unserved", "agent was down or too slow");
    fixture.wait_for_kubectl("get pod unserved", "StartError");
    assert_eq!(fixture.call_api("alice"), None);
    assert!(!fixture.can_fetch("alice", &format!("http://{}:8080/", fixture.web_address)));

    fixture.run_script(&format!("kill -CONT {agent_id}"));
    fixture.wait_for_token("alice", TOKEN);
}

pub fn check_slow_engine(fixture: &Fixture<'_>) {
    let (_, engine_id) = get_process_ids(fixture);
    fixture.run_script(&format!("kill -STOP {engine_id}"));
    fixture.apply(&[Cluster::create_pod("delayed", Some("alice"))]);
    fixture.wait_for_event("delayed", "Error: ");
    let started = fixture.run_kubectl("get pod delayed -o jsonpath={..started}");
    assert_ne!(started, "true");
    fixture.run_script(&format!("kill -CONT {engine_id}"));
    fixture.wait_for_token("delayed", TOKEN);
}

pub fn check_containerd_restart(fixture: &Fixture<'_>) {
    fixture.restart_containerd();
    fixture.apply(&[Cluster::create_pod("later", Some("alice"))]);
    fixture.wait_for_token("later", TOKEN);
    fixture.wait_for_token("alice", TOKEN);
    assert!(!fixture.can_fetch("later", &format!("http://{}:8080/", fixture.web_address)));
}

pub fn check_pod_deletion(fixture: &Fixture<'_>) {
    let uid = fixture.run_kubectl("get pod bob -o jsonpath={.metadata.uid}");
    let list_sandboxes = || fixture.call_engine("/v1/sandboxes");
    assert!(list_sandboxes().contains(&uid));
    fixture.run_kubectl("delete pod bob");
    fixture.poll_until("the sandbox to end", || !list_sandboxes().contains(&uid));
}

pub fn check_uninstallation(fixture: &Fixture<'_>) {
    let namespace = Cluster::AGENT_NAMESPACE;
    fixture.run_script(&format!(
        "helm uninstall interceptor --namespace={namespace}
        kubectl --namespace={namespace} delete pods --all"
    ));
    let web_url = format!("http://{}:8080/", fixture.web_address);
    fixture.poll_until("the control request", || fixture.can_fetch("web", &web_url));
    assert_eq!(
        fixture.run_in_pod("alice", "echo running").stdout,
        "running\n"
    );
    assert!(!fixture.can_fetch("alice", &web_url));
    assert_eq!(fixture.call_api("alice"), None);
}
