//! The `createRuntime` hook of the runtime handler. If it fails, the container does not start.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use interceptor::capture::cgroup::Cgroup;
use interceptor::container::StartingContainer;
use interceptor::control::Client;
use interceptor::registry::state_directory::KITS_DIRECTORY;
use interceptor::registry::types::Placement;

use crate::names::{STATE_DIRECTORY, get_sandbox_id};

/// containerd sets these annotations. The handler passes none of the pod's own through.
const CONTAINER_TYPE_ANNOTATION: &str = "io.kubernetes.cri.container-type";
const POD_UID_ANNOTATION: &str = "io.kubernetes.cri.sandbox-uid";

/// Validates the container on stdin, and attaches its pod unless an earlier container has.
pub async fn run() -> Result<()> {
    let container = StartingContainer::read_from_stdin()?;
    let bundle = &container.bundle;
    // The pause container runs only the runtime's own code.
    if bundle.get_annotation(CONTAINER_TYPE_ANNOTATION) == Some("sandbox") {
        return Ok(());
    }
    let uid = (bundle.get_annotation(POD_UID_ANNOTATION))
        .with_context(|| format!("the container has no annotation {POD_UID_ANNOTATION}"))?;
    let id = get_sandbox_id(uid)?;
    let state_directory = Path::new(STATE_DIRECTORY);
    container
        .validate(state_directory)
        .context("change the pod's securityContext or volumes")?;
    let kit = state_directory.join(KITS_DIRECTORY).join(id.as_str());
    ensure!(
        bundle.has_mount_source(&kit),
        "the container has no kit, because this node's agent was down or too slow when the \
         container was created"
    );

    // Unlike the container's own path, the pause container's is valid for the pod's lifetime, so a
    // restarted engine can open it.
    let netns = bundle.get_joined_netns_path();
    let netns = netns.context("the container does not join a pod's network namespace")?;
    let container_cgroup = Cgroup::from_pid(container.pid)?;
    let placement = Placement {
        cgroup: Some(find_pod_cgroup(container_cgroup.path(), uid)?.to_owned()),
        netns: Some(netns.to_owned()),
        ..Placement::default()
    };
    let engine = Client::new(state_directory);
    engine.attach_prepared(&id, &placement).await?;
    container.install_trust_anchor(&kit);
    Ok(())
}

/// Returns the ancestor of `container_cgroup` that kubelet created for the pod `uid`.
fn find_pod_cgroup<'p>(container_cgroup: &'p Path, uid: &str) -> Result<&'p Path> {
    let cgroupfs_name = format!("pod{uid}");
    let systemd_suffix = format!("-pod{}.slice", uid.replace('-', "_"));
    let is_pod_cgroup = |path: &&Path| {
        let name = path.file_name().and_then(|name| name.to_str());
        name.is_some_and(|name| name == cgroupfs_name || name.ends_with(&systemd_suffix))
    };
    let pod_cgroup = container_cgroup.ancestors().find(is_pod_cgroup);
    pod_cgroup.with_context(|| {
        format!(
            "the cgroup {} is not in a cgroup of the pod {uid}; set kubelet's cgroupsPerQOS, and \
             use one cgroup driver in kubelet and containerd",
            container_cgroup.display()
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pod_cgroup_is_found_under_both_drivers() {
        for (pod, container) in [
            ("unified/kubepods/besteffort/pod12-ab", "c0ffee"),
            ("kubepods/pod12-ab", "c0ffee"),
            (
                "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod12_ab.slice",
                "cri-containerd-c0ffee.scope",
            ),
            (
                "kubepods.slice/kubepods-pod12_ab.slice",
                "cri-containerd-c0ffee.scope/container",
            ),
        ] {
            let pod = Path::new("/sys/fs/cgroup").join(pod);
            let container = pod.join(container);
            assert_eq!(find_pod_cgroup(&container, "12-ab").unwrap(), pod);
            assert!(find_pod_cgroup(&container, "2-ab").is_err());
        }
    }

    #[test]
    fn container_outside_pod_cgroup_is_refused() {
        let cgroup = "/sys/fs/cgroup/system.slice/kubepods-pod12_ab.slice:cri-containerd:c0ffee";
        assert!(find_pod_cgroup(Path::new(cgroup), "12-ab").is_err());
    }
}
