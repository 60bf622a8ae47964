//! Generates the CustomResourceDefinition from the JSON Schema of the engine's policy.

use interceptor_proxy::policy::Document;
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use super::json_list::list_items;
use super::tenant_keys::{ALLOW_KEYS, SERVICE_KEYS, TenantToken};
use crate::names::{API_GROUP, API_VERSION, POLICY_KIND, POLICY_PLURAL};

/// Without it the API server drops an unknown key, so a misspelt `deny` would allow everything.
const PRESERVE_UNKNOWN: &str = "x-kubernetes-preserve-unknown-fields";

/// Returns the definition of SandboxPolicy.
pub fn build_crd() -> Value {
    let condition = |field| format!(".status.conditions[?(@.type==\"Valid\")].{field}");
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": { "name": format!("{POLICY_PLURAL}.{API_GROUP}") },
        "spec": {
            "group": API_GROUP,
            "scope": "Namespaced",
            "names": { "kind": POLICY_KIND, "plural": POLICY_PLURAL },
            "versions": [{
                "name": API_VERSION,
                "served": true,
                "storage": true,
                "subresources": { "status": {} },
                "additionalPrinterColumns": [
                    { "name": "Valid", "type": "string", "jsonPath": condition("status") },
                    { "name": "Message", "type": "string", "jsonPath": condition("message") },
                ],
                "schema": { "openAPIV3Schema": {
                    "type": "object",
                    "description": "What a pod may reach, and with which tokens.",
                    "required": ["spec"],
                    "properties": {
                        "spec": build_spec_schema(),
                        "status": { "type": "object", PRESERVE_UNKNOWN: true },
                    },
                } },
            }],
        },
    })
}

fn build_spec_schema() -> Value {
    let mut spec = generate_schema::<Document>();
    retain_properties(&mut spec, &["service", "allow"]);
    retain_properties(&mut spec["properties"]["allow"], &ALLOW_KEYS);
    let service = &mut spec["properties"]["service"]["additionalProperties"];
    retain_properties(service, SERVICE_KEYS);
    service["properties"]["token"] = generate_schema::<TenantToken>();
    spec["properties"]["serviceAccounts"] = json!({
        "description": "The service accounts of this namespace whose pods may use this policy.",
        "type": "array",
        "items": { "type": "string" },
    });
    spec["required"] = json!(["serviceAccounts"]);
    spec
}

fn retain_properties(schema: &mut Value, keys: &[&str]) {
    let properties = schema["properties"].as_object_mut();
    let properties = properties.expect("the schema is that of a struct");
    properties.retain(|key, _| keys.contains(&key.as_str()));
}

fn generate_schema<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::default().with(|it| it.inline_subschemas = true);
    let schema = settings.into_generator().into_root_schema_for::<T>();
    to_structural_schema(schema.as_value())
}

/// Converts a JSON Schema with no references to the subset that Kubernetes accepts. A value that
/// can have several types gets none, and only the agent validates it.
fn to_structural_schema(schema: &Value) -> Value {
    let alternatives = list_items(schema.get("anyOf").or(schema.get("oneOf"))).iter();
    let alternatives = Vec::from_iter(alternatives.filter(|it| it["type"] != "null"));
    let types = Vec::from_iter(
        list_items(schema.get("type"))
            .iter()
            .filter(|it| *it != "null"),
    );
    let mut result = match (&alternatives[..], &types[..]) {
        ([alternative], []) => to_structural_schema(alternative),
        ([], [name]) if *name == "array" => {
            json!({ "type": name, "items": to_structural_schema(&schema["items"]) })
        }
        ([], [name]) if *name == "object" => to_structural_object(schema),
        ([], [name]) => json!({ "type": name }),
        _ => json!({ PRESERVE_UNKNOWN: true }),
    };
    if let Some(description) = schema.get("description") {
        result["description"] = description.clone();
    }
    result
}

fn to_structural_object(schema: &Value) -> Value {
    let values = &schema["additionalProperties"];
    if values.is_object() {
        return json!({ "type": "object", "additionalProperties": to_structural_schema(values) });
    }
    let properties = schema["properties"].as_object().into_iter().flatten();
    let properties = properties.map(|(key, value)| (key.clone(), to_structural_schema(value)));
    json!({ "type": "object", PRESERVE_UNKNOWN: true, "properties": Map::from_iter(properties) })
}
