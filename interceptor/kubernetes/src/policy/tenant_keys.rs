//! The keys that a tenant may use. A key that the engine gains is refused until it is listed here.
//!
//! The engine is root on the node, so no listed key names a path, a command or one of the engine's
//! variables, or changes how the engine connects.

use anyhow::{Context, Result, bail, ensure};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::json_list::list_items;
use super::operator_config::OperatorConfig;
use crate::names::TOKEN_SECRET_PREFIX;

pub(super) const SPEC_KEYS: [&str; 3] = ["serviceAccounts", "service", "allow"];
pub(super) const ALLOW_KEYS: [&str; 4] = ["presets", "hosts", "tcp", "inbound"];
pub(super) const SERVICE_KEYS: &[&str] = &[
    "account",
    "buckets",
    "database",
    "env",
    "error_body",
    "git",
    "git_push",
    "host",
    "hosts",
    "inert_placeholders",
    "inject",
    "placeholder_format",
    "placeholder_prefix",
    "preset",
    "regions",
    "requests_per_minute",
    "role",
    "role_arn",
    "routes",
    "schema",
    "seal",
    "services",
    "stages",
    "token",
    "token_type",
    "user",
    "warehouse",
];
/// The keys beside a broker's token. None can widen the operator's table.
const BROKER_SERVICE_KEYS: [&str; 3] = ["token", "env", "routes"];

/// The token's source. Set either `secret` or `broker`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct TenantToken {
    /// A key of a Secret in this namespace.
    secret: Option<SecretKey>,
    /// Use the operator's service of the same name, which fixes the hosts and the fields.
    #[serde(default)]
    broker: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretKey {
    /// The Secret's name, which must start with "interceptor-token-".
    pub name: String,
    /// The key in the Secret's data.
    pub key: String,
}

/// Returns `table` if it is a map with only `allowed_keys`. `key_path` names it in an error.
pub(super) fn check_keys<'t>(
    table: &'t Value,
    allowed_keys: &[&str],
    key_path: &str,
) -> Result<&'t Map<String, Value>> {
    let table = (table.as_object()).with_context(|| format!("{key_path}: expected a map"))?;
    if let Some(key) = (table.keys()).find(|key| !allowed_keys.contains(&key.as_str())) {
        bail!(
            "{key_path}: the key {key:?} is not allowed; use {}",
            allowed_keys.join(", ")
        );
    }
    Ok(table)
}

/// Returns the engine's table for the tenant's service `name`, and the Secret of its token.
pub(super) fn translate_service(
    name: &str,
    table: &Value,
    config: &OperatorConfig,
) -> Result<(Map<String, Value>, Option<SecretKey>)> {
    let key_path = format!("spec.service.{}", name.escape_debug());
    let tenant_table = check_keys(table, SERVICE_KEYS, &key_path)?;
    // serde's error is not used, because it would quote a misplaced token.
    let token = TenantToken::deserialize(&table["token"]).map(|it| (it.secret, it.broker));
    match token {
        Ok((Some(secret), false)) => {
            let suffix = secret.name.strip_prefix(TOKEN_SECRET_PREFIX);
            ensure!(
                suffix.is_some_and(is_object_name),
                "{key_path}.token.secret.name: expected a Secret's name that starts with \
                 {TOKEN_SECRET_PREFIX}"
            );
            Ok((tenant_table.clone(), Some(secret)))
        }
        Ok((None, true)) => Ok((narrow_broker_service(name, table, config, &key_path)?, None)),
        _ => bail!(
            "{key_path}.token: expected {{secret: {{name: NAME, key: KEY}}}} or {{broker: true}}"
        ),
    }
}

/// Returns the operator's table for the service `name`, with the tenant's variables and denials.
fn narrow_broker_service(
    name: &str,
    table: &Value,
    config: &OperatorConfig,
    key_path: &str,
) -> Result<Map<String, Value>> {
    check_keys(table, &BROKER_SERVICE_KEYS, key_path)
        .context("the operator fixes the hosts and fields of a broker's token")?;
    let mut service = config.broker_services.get(name).cloned().with_context(|| {
        let names = Vec::from_iter(config.broker_services.keys());
        format!("{key_path}: the operator has no broker service of this name, only {names:?}")
    })?;
    if let Some(env) = table.get("env") {
        service.insert("env".into(), env.clone());
    }
    if let Some(routes) = table.get("routes") {
        check_keys(routes, &["deny"], &format!("{key_path}.routes"))?;
        let operator_routes = service.entry("routes").or_insert(json!({}));
        let denials = [operator_routes.get("deny"), routes.get("deny")].map(list_items);
        operator_routes["deny"] = denials.concat().into();
    }
    Ok(service)
}

/// Returns whether `text` has only the characters of a Kubernetes object's name, and so is literal
/// in a field selector.
pub fn is_object_name(text: &str) -> bool {
    let is_name_byte = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.');
    (1..=253).contains(&text.len()) && text.bytes().all(is_name_byte)
}
