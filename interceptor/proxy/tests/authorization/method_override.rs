use super::services::{API, create_api_authorizer};
use super::*;

const FORM: &str = "application/x-www-form-urlencoded";
const MULTIPART: &str = "multipart/form-data; boundary=B";
const JSON: &str = "application/json";

fn format_part(header: &str, value: &str) -> String {
    format!("--B\r\n{header}\r\n\r\n{value}\r\n--B--")
}

fn format_field(parameters: &str) -> String {
    format_part(
        &format!("Content-Disposition: form-data; {parameters}"),
        "DELETE",
    )
}

/// Returns the refusal's reason, which must not depend on how the body is split.
fn get_reason(routes: &str, media_type: &str, body: &str) -> Option<Reason> {
    let header = format!("Content-Type: {media_type}");
    let headers = Vec::from_iter((!media_type.is_empty()).then_some(&*header));
    let (message, authorizer) = (
        Message::new("POST /a", API, &headers, body),
        create_api_authorizer("\"bearer\"", routes),
    );
    let bytewise = message.forward_in_chunks(&authorizer, &message.get_origin(), 1);
    assert_eq!(
        bytewise.err().map(|refusal| refusal.reason),
        message.get_refusal_reason(&authorizer)
    );
    message.get_refusal_reason(&authorizer)
}

#[test]
fn body_override_is_refused_only_where_routes_name_methods() {
    for (media_type, body) in [
        (FORM, "_method=DELETE".to_owned()),
        (FORM, "a=1&%5F%4Dethod=DELETE".into()),
        (FORM, "a=1;.method=DELETE".into()),
        (FORM, "_method%00x=DELETE".into()),
        (FORM, "[_method]=DELETE".into()),
        (FORM, format!("{}_method=DELETE", "+%20".repeat(100))),
        ("", "_method=DELETE".into()),
        ("multipart/form-data", "_method=DELETE".into()),
        (MULTIPART, format_field("name=\"_method\"")),
        (MULTIPART, format_field("name=_method")),
        (MULTIPART, format_field("name=\"\\_me\r\nthod\"")),
        (MULTIPART, format_field("name*=utf-8''%5Fmethod")),
        (MULTIPART, format_field("name*0=_me; name*1=thod")),
        (MULTIPART, format_part("CONTENT-ID: _method", "DELETE")),
        (JSON, r#"{"a":[{}],"_method":"DELETE"}"#.into()),
        (
            "application/vnd.api+json",
            "\u{feff}{\"\\u005fMethod\":[\"DELETE\"]}".into(),
        ),
        ("application/json; charset=UTF-16LE", "{}".into()),
    ] {
        for routes in ["routes.deny = 'DELETE /**'", "routes.allow = 'POST /a'"] {
            let reason = get_reason(routes, media_type, &body);
            assert_eq!(reason, Some(Reason::MalformedRequest), "{body}");
        }
        assert_eq!(
            get_reason("routes.deny = '/admin/**'", media_type, &body),
            None
        );
    }
}

#[test]
fn body_passes_if_override_is_only_data() {
    let file = "Content-Disposition: form-data; name=\"payment_method\"; filename=\"a.html\"";
    for (media_type, body) in [
        (
            FORM,
            "payment_method=card&note=_method=DELETE&_methods=1".to_owned(),
        ),
        (
            MULTIPART,
            format_part(file, "<input name=\"_method\"> &_method=DELETE"),
        ),
        (
            JSON,
            r#"{"a":{"_method":"DELETE"},"b":"\",\"_method\":1"}"#.into(),
        ),
        (JSON, "not JSON".into()),
        ("text/plain", "_method=DELETE".into()),
    ] {
        assert_eq!(
            get_reason("routes.deny = 'DELETE /**'", media_type, &body),
            None,
            "{body}"
        );
    }
}

#[test]
fn query_override_is_refused_in_each_spelling() {
    let authorizer = create_api_authorizer("\"bearer\"", "routes.deny = 'DELETE /**'");
    for name in ["_method", ".method", "+_method", "_method%5B%5D"] {
        let message = Message::new(&format!("POST /a?{name}=DELETE"), API, &[], "");
        assert_eq!(
            message.get_refusal_reason(&authorizer),
            Some(Reason::MalformedRequest),
            "{name}"
        );
    }
}
