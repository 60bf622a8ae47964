use serde_json::{Value, json};

use super::*;

/// Sets the JSON `pointer` of a valid bundle to `value`. Returns the error, or "accepted".
fn validate_modified(
    pointer: &str,
    value: Value,
    modify_host: impl FnOnce(&mut HostContext<'_>),
) -> String {
    let mut config = json!({
        "process": { "capabilities": { "bounding": ["CAP_CHOWN"], "ambient": null } },
        "mounts": [{ "destination": "/sys/fs/cgroup", "type": "cgroup", "options": ["ro"] }],
        "annotations": {},
        "vm": null,
        "linux": {
            "namespaces": [{ "type": "pid" }, { "type": "mount" }, { "type": "network" }],
            "devices": [{ "path": "/dev/fuse", "type": "c", "major": 10, "minor": 229 }],
            "resources": { "devices": [
                { "allow": false, "access": "rwm" },
                { "allow": true, "type": "c", "access": "m" },
            ] },
        },
    });
    *config.pointer_mut(pointer).unwrap() = value;
    let mut host = HostContext {
        programs: vec!["/usr/sbin/runc".into()],
        shares_host_network: false,
        state_dir: Path::new("/usr/share"),
        mounts: MountTable::read().unwrap(),
    };
    modify_host(&mut host);
    let bundle: Bundle = serde_json::from_value(config).unwrap();
    bundle
        .validate(&host)
        .map_or_else(|error| error.to_string(), |()| "accepted".into())
}

fn bind_mount(source: &str) -> Value {
    json!({ "destination": "/x", "source": source, "options": ["rbind", "ro"] })
}

#[test]
fn validate_reports_each_violation_with_remedy() {
    let cases = [
        ("/vm", json!(null), "accepted"),
        ("/mounts/0", bind_mount("/etc"), "accepted"),
        ("/process/capabilities", json!({}), "accepted"),
        ("/process/capabilities", json!(null), "list them"),
        (
            "/process/capabilities/bounding/0",
            json!("CAP_NET_RAW"),
            "--cap-drop NET_RAW",
        ),
        (
            "/process/capabilities/ambient",
            json!(["sys_admin"]),
            "--cap-drop SYS_ADMIN",
        ),
        (
            "/process/capabilities/ambient",
            json!(["CAP_SYS_PTRACE"]),
            "--cap-drop SYS_PTRACE",
        ),
        (
            "/linux/namespaces/0",
            json!({ "type": "ipc" }),
            "drop --pid",
        ),
        (
            "/linux/namespaces/0",
            json!({ "type": "pid", "path": "/p" }),
            "drop --pid",
        ),
        (
            "/linux/namespaces/1",
            json!({ "type": "ipc" }),
            "mount namespace",
        ),
        ("/linux/devices/0/minor", json!(200), "drop that --device"),
        ("/linux/devices/0/minor", json!(232), "drop that --device"),
        (
            "/linux/resources/devices/0/allow",
            json!(true),
            "--privileged",
        ),
        ("/mounts/0/options", json!(["rw"]), "read-only"),
        (
            "/mounts/0",
            bind_mount("/proc/sys"),
            "exposes the host's /proc",
        ),
        (
            "/mounts/0",
            bind_mount("/usr"),
            "exposes the host's /usr/share",
        ),
        (
            "/annotations",
            json!({ "run.oci.handler": "krun" }),
            "use runc or crun",
        ),
        ("/vm", json!({}), "virtual machine"),
    ];
    for (pointer, value, expected) in cases {
        let message = validate_modified(pointer, value, |_| {});
        assert!(message.contains(expected), "{pointer}: {message}");
    }
}

#[test]
fn validate_rejects_unsupported_runtime_and_host_network() {
    let gvisor = validate_modified("/vm", json!(null), |host| {
        host.programs.push("/bin/runsc".into())
    });
    assert!(
        gvisor.contains("runsc has its own network stack"),
        "{gvisor}"
    );
    let shared = validate_modified("/vm", json!(null), |host| host.shares_host_network = true);
    assert!(shared.contains("--network host"), "{shared}");
}
