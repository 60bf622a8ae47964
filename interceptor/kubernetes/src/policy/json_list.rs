//! Lists in the JSON form of a policy.

use serde_json::Value;

/// Returns the items of `value`. In a policy, one value can stand for a list of one.
pub(super) fn list_items(value: Option<&Value>) -> &[Value] {
    match value {
        Some(Value::Array(items)) => items,
        None | Some(Value::Null) => &[],
        Some(item) => std::slice::from_ref(item),
    }
}
