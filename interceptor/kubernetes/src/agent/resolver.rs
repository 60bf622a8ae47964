//! Builds a pod's policy from its SandboxPolicy, and the Secrets and Services that it names.

use anyhow::{Context, Result, ensure};
use k8s_openapi::ByteString;
use serde::Deserialize;
use serde_json::{Value, json};

use super::pod::Pod;
use super::watch::{Kind, ObjectWatches};
use crate::names::POLICY_ANNOTATION;
use crate::policy::OperatorConfig;
use crate::policy::{PolicyTemplate, SecretKey, is_object_name, set_token};
use crate::probe_rules::ProbePorts;

/// The state in which a pod's sandbox should be.
#[derive(PartialEq)]
pub struct ResolvedPolicy {
    /// The engine's policy, with its tokens.
    pub policy: Value,
    pub probe_ports: ProbePorts,
    /// The problems that leave the rest of the policy in effect.
    pub warnings: Vec<String>,
}

impl ResolvedPolicy {
    /// Returns a policy that allows only the node's probes of `pod`.
    pub fn deny_all(pod: &Pod) -> Self {
        Self::with_probe_ports(json!({}), &[], pod)
    }

    /// Returns the current policy of `pod`. An error means that the pod must have no access.
    pub async fn resolve(
        pod: &Pod,
        config: &OperatorConfig,
        watches: &mut ObjectWatches,
    ) -> Result<Self> {
        let name = (pod.policy_name.as_deref()).filter(|name| is_object_name(name));
        let name = name.with_context(|| {
            format!("the pod's annotation {POLICY_ANNOTATION} must name a SandboxPolicy")
        })?;
        let namespace = &pod.namespace;
        let object = watches
            .get_object(Kind::SandboxPolicy, namespace, name)
            .await?;
        let template = PolicyTemplate::parse(&object.spec, namespace, config)
            .with_context(|| format!("the SandboxPolicy {name} is invalid"))?;
        ensure!(
            template.service_accounts.contains(&pod.service_account),
            "the SandboxPolicy {name} does not list the service account {}",
            pod.service_account
        );

        let mut resolved = Self::with_probe_ports(template.policy, &template.inbound, pod);
        for (service_name, secret) in &template.secrets {
            let token = read_token(secret, namespace, watches).await?;
            set_token(&mut resolved.policy, service_name, &token);
        }
        for service in &template.cluster_services {
            let object = watches.get_object(Kind::Service, &service.namespace, &service.name);
            let result = object
                .await
                .and_then(|object| service.add_connect_targets(&mut resolved.policy, &object.spec));
            if let Err(error) = result {
                let warning = format!("the Service {} is unreachable: {error}", service.name);
                resolved.warnings.push(warning);
            }
        }
        Ok(resolved)
    }

    /// Opens the probe ports of `pod` in `policy`. Those not in `inbound` are for the node alone.
    fn with_probe_ports(mut policy: Value, inbound: &[u16], pod: &Pod) -> Self {
        let probe_ports = pod.probe_ports.iter().copied();
        policy["allow"]["inbound"] = inbound.iter().copied().chain(probe_ports.clone()).collect();
        Self {
            policy,
            probe_ports: (probe_ports.map(|port| (port, !inbound.contains(&port)))).collect(),
            warnings: Vec::new(),
        }
    }
}

/// Returns the token, without the byte order mark or the line ending of the file that it came from.
async fn read_token(
    SecretKey { name, key }: &SecretKey,
    namespace: &str,
    watches: &mut ObjectWatches,
) -> Result<String> {
    let secret = watches.get_object(Kind::Secret, namespace, name).await?;
    let bytes = ByteString::deserialize(&secret.data[key]).ok();
    let bytes = bytes.with_context(|| format!("the Secret {name} has no key {key:?}"))?;
    let text = str::from_utf8(&bytes.0).ok();
    let text =
        text.with_context(|| format!("the key {key:?} of the Secret {name} is not UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').trim().to_owned())
}
