//! Builds the command's environment from an allowlist of the caller's variables, the `--env`
//! arguments and the kit's variables.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};

use anyhow::{Context, Result, bail, ensure};
use secrecy::ExposeSecret;

use super::args::Args;
use super::search_path::build_search_path;
use crate::isolation::{MountPlan, User};
use interceptor_proxy::base::aws_keys::KEY_VARIABLES;
use interceptor_proxy::policy::{Policy, TokenSource, read_env_token};

/// Environment variables, by name.
pub type Environment = BTreeMap<OsString, OsString>;

/// Locale and terminal settings. Variables whose names start with `LC_` are inherited too.
const INHERITED_VARIABLES: [&str; 6] = ["COLORTERM", "LANG", "LANGUAGE", "NO_COLOR", "TERM", "TZ"];

/// Returns the command's environment, without the kit's variables. Fails if it would contain a
/// token that `policy` reads from an environment variable.
pub fn build_environment(
    args: &Args,
    policy: &Policy,
    user: &User,
    mount_plan: &MountPlan,
) -> Result<Environment> {
    let is_inherited = |name: &str| INHERITED_VARIABLES.contains(&name) || name.starts_with("LC_");
    let mut environment: Environment = env::vars_os()
        .filter(|(name, _)| name.to_str().is_some_and(is_inherited))
        .collect();
    environment.extend([
        ("HOME".into(), user.home().into()),
        ("USER".into(), user.name.as_str().into()),
        ("LOGNAME".into(), user.name.as_str().into()),
    ]);
    for argument in &args.variables {
        let (name, value) = parse_env_argument(argument);
        let value = value.map(OsString::from).or_else(|| env::var_os(name));
        let value = value.with_context(|| {
            format!("--env {name} is not set; sudo passes it on only with --preserve-env={name}")
        })?;
        environment.insert(name.into(), value);
    }
    let program = args.command.first().context("name the command to run")?;
    let explicit_path = environment.get(OsStr::new("PATH"));
    let search_path = build_search_path(program, explicit_path, user, mount_plan)?;
    environment.insert("PATH".into(), search_path);
    for service in &policy.services {
        if let TokenSource::Env(variable) = &service.token {
            ensure_token_absent(&environment, variable)?;
            // AWS's session token is read together with the secret access key.
            let [_, secret_key, session_token] = KEY_VARIABLES;
            if variable == secret_key && env::var_os(session_token).is_some() {
                ensure_token_absent(&environment, session_token)?;
            }
        }
    }
    Ok(environment)
}

/// Adds the variables in `kit` to `environment`. Fails if `env_arguments` sets one of them.
pub fn add_kit_variables(
    environment: &mut Environment,
    kit: BTreeMap<String, String>,
    env_arguments: &[String],
) -> Result<()> {
    let mut names = env_arguments
        .iter()
        .map(|argument| parse_env_argument(argument).0);
    if let Some(name) = names.find(|name| kit.contains_key(*name)) {
        bail!("the sandbox needs its own {name}; drop --env {name}");
    }
    environment.extend(
        kit.into_iter()
            .map(|(name, value)| (name.into(), value.into())),
    );
    Ok(())
}

/// Splits `NAME[=VALUE]` into the name and the optional value.
fn parse_env_argument(argument: &str) -> (&str, Option<&str>) {
    argument
        .split_once('=')
        .map_or((argument, None), |(name, value)| (name, Some(value)))
}

fn ensure_token_absent(environment: &Environment, variable: &str) -> Result<()> {
    let token = read_env_token(variable)?;
    let token = token.expose_secret().trim();
    for (name, value) in environment {
        ensure!(
            name != variable && (token.is_empty() || !value.to_string_lossy().contains(token)),
            "the variable {0} contains a token, which must stay outside the sandbox; drop \
             --env {0}",
            name.display()
        );
    }
    Ok(())
}
