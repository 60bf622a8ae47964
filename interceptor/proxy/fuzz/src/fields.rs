//! Splits a request into fields as a plain server does, independently of the proxy's parsers.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use http::request::Parts;
use serde_json::Value;

/// Returns the label and the value of each field. Labels are those of the audit log.
pub fn list_fields(head: &Parts, body: &[u8]) -> Vec<(String, String)> {
    let mut fields = Vec::new();
    for (index, segment) in head.uri.path().split('/').enumerate() {
        fields.push(match segment.strip_prefix("bot").filter(|_| index == 1) {
            Some(value) => ("path:/bot{token}/**".into(), value.into()),
            None => ("path".into(), segment.into()),
        });
    }
    let query = head.uri.query().unwrap_or_default();
    fields.extend(list_parameters("query", query.as_bytes()));
    for (name, value) in &head.headers {
        let value = String::from_utf8_lossy(value.as_bytes());
        fields.extend(list_header_fields(name.as_str(), &value));
    }
    match serde_json::from_slice(body) {
        Ok(document) => add_json_fields(&document, "", &mut fields),
        Err(_) => fields.extend(list_parameters("form", body)),
    }
    fields
}

fn list_parameters(kind: &str, text: &[u8]) -> impl Iterator<Item = (String, String)> {
    form_urlencoded::parse(text).flat_map(move |(name, value)| {
        [
            (format!("{kind}:{name}"), value.into_owned()),
            (kind.to_owned(), name.into_owned()),
        ]
    })
}

fn list_header_fields(name: &str, value: &str) -> Vec<(String, String)> {
    let words = Vec::from_iter(value.split_ascii_whitespace());
    match (name, &words[..]) {
        ("cookie", _) => {
            let cookies = value
                .split("; ")
                .map(|it| it.split_once('=').unwrap_or(("", it)));
            Vec::from_iter(cookies.map(|(name, value)| (format!("cookie:{name}"), value.into())))
        }
        ("authorization", [scheme, encoded]) if scheme.eq_ignore_ascii_case("basic") => {
            let pair = BASE64_STANDARD.decode(encoded).unwrap_or_default();
            let pair = String::from_utf8_lossy(&pair);
            Vec::from_iter(
                (pair.splitn(2, ':')).map(|it| ("basic:authorization".into(), it.into())),
            )
        }
        ("authorization", [_, token]) => vec![(format!("header:{name}"), (*token).into())],
        _ => vec![(format!("header:{name}"), value.into())],
    }
}

fn add_json_fields(value: &Value, path: &str, fields: &mut Vec<(String, String)>) {
    match value {
        Value::Object(members) => {
            for (key, member) in members {
                fields.push(("json".into(), key.clone()));
                add_json_fields(member, &format!("{path}.{key}"), fields);
            }
        }
        Value::String(text) => fields.push((path.replacen('.', "json:", 1), text.clone())),
        _ => fields.push(("json".into(), value.to_string())),
    }
}
