//! Builds the `interceptor allow` command that permits what a run was refused.

use std::path::Path;

use crate::cli::approval::PolicyFile;
use crate::cli::policy_edit::{Addition, edit_policy};
use interceptor_proxy::audit::escape_for_terminal;
use interceptor_proxy::base::host::{Address, Host};
use interceptor_proxy::policy::{Policy, Preset};

/// Returns a shell command that adds `remedies` to `policy_file`, or `None` if none is missing.
/// Each is tried first, so that the command succeeds.
pub fn format_allow_command(policy_file: &PolicyFile, remedies: &[Addition]) -> Option<String> {
    let PolicyFile { path, text, .. } = policy_file;
    let path_argument = quote_for_shell(path.to_str().filter(|_| path.is_file())?)?;
    let (mut text, mut lines) = (text.clone(), Vec::new());
    for addition in select_additions(&policy_file.validated.policy, remedies) {
        let arguments = addition.to_arguments();
        // A host that starts with a hyphen would be read as an option.
        let is_option = arguments.last().is_some_and(|it| it.starts_with('-'));
        let words: Option<Vec<_>> = arguments.iter().map(|it| quote_for_shell(it)).collect();
        if let Some(words) = words.filter(|_| !is_option)
            && let Ok((edited, _)) = edit_policy(&text, path, &[addition])
            && edited != text
        {
            text = edited;
            lines.push(words.join(" "));
        }
    }
    let arguments = (!lines.is_empty()).then(|| lines.join(" \\\n    "))?;
    Some(format!(
        "  sudo interceptor allow --policy {path_argument} \\\n    {arguments}"
    ))
}

/// Merges the remedy for a refused lookup, which is its whole host, with those for the connections
/// that followed it.
fn select_additions(policy: &Policy, remedies: &[Addition]) -> Vec<Addition> {
    let is_looked_up = |address: &str| remedies.contains(&Addition::for_host(address.into()));
    let selected = remedies.iter().filter_map(|remedy| match remedy {
        // No client causes this remedy by accident: the sandbox has a loopback of its own.
        _ if get_connected_address(remedy).is_some_and(|it| it.host.is_loopback()) => None,
        Addition::Host { address, route } if route.is_some() => {
            (!is_looked_up(address)).then(|| remedy.clone())
        }
        Addition::Host { address, .. } => {
            let host: Host = address.parse().ok()?;
            let ports = remedies.iter().filter_map(get_connected_address);
            let ports = Vec::from_iter(ports.filter(|it| it.host == host).map(|it| it.port));
            let has_only_other_ports = !ports.is_empty() && !ports.contains(&None);
            let is_tunnel = policy.allow.tcp.iter().any(|it| it.host == host);
            // `allow` may have added the host during the run.
            (!has_only_other_ports && !is_tunnel && !allows_host(policy, &host))
                .then(|| find_registry_preset(&host).unwrap_or_else(|| remedy.clone()))
        }
        _ => Some(remedy.clone()),
    });
    selected.collect()
}

/// Returns the destination of the request or the tunnel that `remedy` allows.
fn get_connected_address(remedy: &Addition) -> Option<Address<Host>> {
    match remedy {
        Addition::Host { address, route } if route.is_some() => address.parse().ok(),
        Addition::Tcp(address) => address.parse().ok(),
        _ => None,
    }
}

fn allows_host(policy: &Policy, host: &Host) -> bool {
    (policy.allow.hosts.iter()).any(|entry| entry.pattern.matches(host))
}

/// A preset allows only downloads, and has the registry's other hosts too.
fn find_registry_preset(host: &Host) -> Option<Addition> {
    let presets = Preset::list_registries().iter();
    let mut additions = presets.map(|preset| Addition::Preset(preset.name.into()));
    additions.find(|addition| {
        edit_policy("", Path::new("/"), std::slice::from_ref(addition))
            .is_ok_and(|(_, validated)| allows_host(&validated.policy, host))
    })
}

/// Returns `word` as one argument for a shell, or `None` if a terminal can't display it exactly.
fn quote_for_shell(word: &str) -> Option<String> {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || "-_./:".contains(it);
    // In fish, a backslash is an escape inside single quotes too.
    if word.contains('\\') || escape_for_terminal(word, usize::MAX) != word {
        return None;
    }
    Some(match word.chars().all(is_plain) {
        true => word.to_owned(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    })
}
