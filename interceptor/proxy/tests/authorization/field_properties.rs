//! For any request to a shared host, a secret is sent only in the fields that the permit names,
//! and a server decodes it to the token.

use std::cell::RefCell;
use std::collections::BTreeSet;

use percent_encoding::percent_decode_str;
use proptest::prelude::*;
use proptest::sample::select;

use super::fields::FORM;
use super::properties::create_seeded_config;
use super::services::API;
use super::shared_host::create_shared_authorizer;
use super::*;

/// The fields of `api` and of `other`, by their labels.
const FIELDS: [(&str, &str); 8] = [
    ("query:a", SECRET),
    ("cookie:a", SECRET),
    ("form:fa", SECRET),
    ("header:x-a", SECRET),
    ("query:o", OTHER_SECRET),
    ("cookie:o", OTHER_SECRET),
    ("form:fo", OTHER_SECRET),
    ("path:/o{token}/**", OTHER_SECRET),
];

/// Generates parameters joined by `separator`. Most are valid, so that many requests pass.
fn generate_parameters(
    prefix: &'static str,
    separator: &'static str,
) -> impl Strategy<Value = String> {
    let fragments = vec![
        "<P>", "<O>", "a", "o", "A", "f", "=", "=", "&", ";", ",", "\"", "%", "%26", "[", "+",
    ];
    let parameter = prop_oneof![
        3 => Just(format!("{prefix}a=<P>")),
        3 => Just(format!("{prefix}o=<O>")),
        2 => Just("n=1".to_owned()),
        3 => prop::collection::vec(select(fragments), 1..5).prop_map(|it| it.concat()),
    ];
    prop::collection::vec(parameter, 0..3).prop_map(move |it| it.join(separator))
}

/// Returns the label and the decoded value of each field, as a plain server reads `sent`.
fn list_fields(sent: &Message) -> Vec<(String, String)> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let mut fields = vec![("header:x-a".to_owned(), sent.get_header("x-a").to_owned())];
    for (index, segment) in sent.head.uri.path().split('/').enumerate() {
        fields.push(match segment.strip_prefix('o').filter(|_| index == 1) {
            Some(value) => ("path:/o{token}/**".into(), decode(value)),
            None => ("path".into(), decode(segment)),
        });
    }
    for (kind, text, separator) in [
        ("query", sent.head.uri.query().unwrap_or_default(), "&"),
        ("form", str::from_utf8(&sent.body).unwrap(), "&"),
        ("cookie", sent.get_header("cookie"), ";"),
    ] {
        for pair in text.split(separator).map(str::trim) {
            let (name, value) = pair.split_once('=').unwrap_or(("", pair));
            fields.push((format!("{kind}:{}", decode(name)), decode(value)));
            fields.push((kind.to_owned(), decode(name)));
        }
    }
    fields
}

#[test]
fn secrets_are_sent_only_in_own_fields_on_shared_host() {
    let authorizer = create_shared_authorizer(
        "[{ query = 'a' }, { cookie = 'a' }, { form = 'fa', route = 'POST /*/send' }, { header = 'X-A' }]",
        "[{ query = 'o' }, { cookie = 'o' }, { form = 'fo', route = 'POST /*/send' }, { path = '/o{token}/**' }]",
    );
    let requests = (
        select(vec![
            "/o<O>/send",
            "/x/send",
            "/x/send",
            "/x/store",
            "/o<P>/send",
            "/o<O>/../send",
        ]),
        generate_parameters("", "&"),
        generate_parameters("", "; "),
        select(vec!["<P>", "<P>", "", "", "<O>"]),
        generate_parameters("f", "&"),
    );
    let injected_labels = RefCell::new(BTreeSet::new());
    let config = ProptestConfig {
        cases: 3000,
        ..create_seeded_config()
    };
    proptest!(config, |((path, query, cookies, header, form) in requests)| {
        let headers = [FORM, &format!("Cookie: {cookies}"), &format!("X-A: {header}")];
        let line = format!("POST {path}?{}", query.replace('"', "%22"));
        let request = Message::new(&line, API, &headers, &form);
        let Ok(sent) = request.forward(&authorizer) else { return Ok(()) };
        let text = sent.format_text();
        prop_assert!(!text.contains(PLACEHOLDER) && !text.contains(OTHER_PLACEHOLDER), "{}", text);
        let mut labels = BTreeSet::new();
        for (label, value) in list_fields(&sent) {
            let is_on_route = path.ends_with("/send") || !label.starts_with("form:");
            match FIELDS.iter().find(|(known, _)| *known == label && is_on_route) {
                Some(_) if value.is_empty() => {}
                Some((_, token)) => {
                    prop_assert_eq!(&value, token, "{}", text);
                    prop_assert!(labels.insert(label), "{}", text);
                }
                None => prop_assert!(!value.contains(SECRET) && !value.contains("7:Z"), "{}", text),
            }
        }
        injected_labels.borrow_mut().extend(labels);
    });
    assert_eq!(
        injected_labels.borrow().len(),
        FIELDS.len(),
        "{injected_labels:?}"
    );
}
