//! An object of the Kubernetes API, whose deserialization no tenant can make fail.
//!
//! The API server stores JSON that is nested more deeply than `serde_json` accepts. One such object
//! would fail the whole list or watch that contains it, so each part is parsed separately.

use std::borrow::Cow;
use std::collections::BTreeMap;

use kube::Resource;
use kube::api::{ApiResource, DynamicObject, ObjectMeta};
use kube::core::DynamicResourceScope;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

/// A part that is missing or too deeply nested is null.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Object {
    #[serde(deserialize_with = "deserialize_metadata")]
    pub metadata: ObjectMeta,
    #[serde(deserialize_with = "deserialize_or_null")]
    pub spec: Value,
    #[serde(deserialize_with = "deserialize_or_null")]
    pub status: Value,
    /// A Secret's values, in Base64.
    #[serde(deserialize_with = "deserialize_or_null")]
    pub data: Value,
}

fn deserialize_or_null<'de, D: Deserializer<'de>>(input: D) -> Result<Value, D::Error> {
    let raw_value = Box::<RawValue>::deserialize(input)?;
    Ok(serde_json::from_str(raw_value.get()).unwrap_or_default())
}

/// Reads only the fields that the agent uses. `managedFields` can have any depth.
fn deserialize_metadata<'de, D: Deserializer<'de>>(input: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Metadata {
        name: Option<String>,
        namespace: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        generation: Option<i64>,
        annotations: Option<BTreeMap<String, String>>,
    }
    let metadata = Metadata::deserialize(input)?;
    Ok(ObjectMeta {
        name: metadata.name,
        namespace: metadata.namespace,
        uid: metadata.uid,
        resource_version: metadata.resource_version,
        generation: metadata.generation,
        annotations: metadata.annotations,
        ..ObjectMeta::default()
    })
}

impl Resource for Object {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::group(resource)
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::version(resource)
    }

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::kind(resource)
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::plural(resource)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

#[cfg(test)]
mod tests {
    use kube::api::{ObjectList, WatchEvent};

    use super::*;

    #[test]
    fn deeply_nested_object_fails_no_list_or_watch() {
        let nested = format!("{}{}", "[".repeat(5000), "]".repeat(5000));
        let metadata = format!(r#"{{"name": "a", "managedFields": {nested}}}"#);
        let object = format!(r#"{{"metadata": {metadata}, "spec": {nested}, "status": 1}}"#);
        let list = format!(r#"{{"apiVersion": "v1", "kind": "List", "items": [{object}]}}"#);
        let list: ObjectList<Object> = serde_json::from_str(&list).unwrap();
        let event = format!(r#"{{"type": "ADDED", "object": {object}}}"#);
        let WatchEvent::<Object>::Added(added) = serde_json::from_str(&event).unwrap() else {
            panic!("expected an addition");
        };
        for object in [&list.items[0], &added] {
            assert_eq!(object.metadata.name.as_deref(), Some("a"));
            assert_eq!((&object.spec, &object.status), (&Value::Null, &1.into()));
        }
    }
}
