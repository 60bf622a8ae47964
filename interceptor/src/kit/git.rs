//! Generates a git configuration that sends the placeholder and never prompts.

use super::builder::KitBuilder;
use interceptor_proxy::policy::{AuthField, BasicField, HttpApiSettings, Placeholder};

/// Adds `gitconfig` and its variables, unless `services` is empty.
pub(super) fn add_git_config(
    builder: &mut KitBuilder,
    services: &[(&HttpApiSettings, &Placeholder)],
) {
    if services.is_empty() {
        return;
    }
    // This file replaces the system configuration, so git still reads the user's after it.
    let mut config = String::from("[include]\n\tpath = /etc/gitconfig\n");
    for (service, placeholder) in services {
        let Some((section, settings)) = format_auth_settings(service, placeholder.as_str()) else {
            continue;
        };
        for endpoint in &service.hosts {
            let port = Some(endpoint.port).filter(|&port| port != 443);
            let port = port.map(|port| format!(":{port}")).unwrap_or_default();
            config += &format!(
                "[{section} \"https://{}{port}\"]\n{settings}",
                endpoint.host
            );
            // The sandbox has no SSH key, so an SSH remote is reached over HTTPS.
            let host = &endpoint.host;
            config += &format!(
                "[url \"https://{host}{port}/\"]\n\
                 \tinsteadOf = git@{host}:\n\tinsteadOf = ssh://git@{host}/\n"
            );
        }
    }
    let path = builder.add_file("gitconfig", config);
    builder.set_env("GIT_CONFIG_SYSTEM", path);
    builder.set_env("GIT_TERMINAL_PROMPT", "0");
}

/// Returns the section name and settings that send `placeholder`. Prefers Basic, git's native
/// authentication, to an extra header.
fn format_auth_settings(
    service: &HttpApiSettings,
    placeholder: &str,
) -> Option<(&'static str, String)> {
    let basic = service.inject.iter().find_map(|injection| match injection {
        AuthField::Basic(BasicField::User) => Some((placeholder, "")),
        AuthField::Basic(_) => Some(("x-access-token", placeholder)),
        _ => None,
    });
    if let Some((user, password)) = basic {
        // An empty `helper` resets the list, so that no earlier helper supplies credentials first.
        let helper = format!("!f() {{ echo username={user}; echo password={password}; }}; f");
        return Some((
            "credential",
            format!("\thelper =\n\thelper = \"{helper}\"\n"),
        ));
    }
    service.inject.iter().find_map(|injection| match injection {
        AuthField::Header { name, scheme } => {
            let scheme = scheme
                .as_ref()
                .map(|scheme| format!("{scheme} "))
                .unwrap_or_default();
            Some((
                "http",
                format!("\textraHeader = \"{name}: {scheme}{placeholder}\"\n"),
            ))
        }
        _ => None,
    })
}
