//! A request that is authorized goes to the host that it named. After the real injector has run,
//! it has no placeholder, and has each secret only in fields that its permit names.
//!
//! The input is an HTTP/1.1 request. `$S`, `$A` and `$G` stand for three services' placeholders, and
//! `$s`, `$a` and `$g` for all but their first letter, so that the fuzzer can escape that letter.

use std::sync::LazyLock;

use bytes::Bytes;
use http::request::Parts;
use interceptor_proxy::authz::{Permit, Secret, apply_permit, head::get_host};
use interceptor_proxy::base::origin::Origin;
use interceptor_proxy::scan::{Framing, HoldBack, ScanProgress, StreamScanner};
use interceptor_proxy::service::{Authorization, AuthorizedRequest, Authorizer};

use crate::fields::list_fields;
use crate::reference::reveals;
use crate::request::parse_request;

/// Each service's name and its letter in the input.
const SERVICES: [(&str, char); 3] = [("snowflake", 'S'), ("api", 'A'), ("gateway", 'G')];

static AUTHORIZER: LazyLock<Authorizer> = LazyLock::new(|| {
    Authorizer::offline(
        include_str!("../seeds/policy/services.toml")
            .parse()
            .unwrap(),
    )
    .unwrap()
});

fn placeholder(service: &str) -> &'static str {
    AUTHORIZER.placeholders().placeholders()[service].as_str()
}

pub fn check(input: &[u8]) -> bool {
    let Some((mut head, body)) = parse(input) else {
        return false;
    };
    let Some(host) = get_host(&head) else {
        return false;
    };
    let origin = Origin::tls(host, 443);
    let Some(request) = authorize_request(&origin, &head, &body) else {
        return false;
    };
    let permit = request.permit();
    assert_eq!(permit.upstream(), &origin.endpoint);
    assert!(permit.injections().is_empty() || permit.scope().service_index().is_some());
    let secrets = SERVICES.map(|(service, _)| {
        let reference = AUTHORIZER.get_secret_ref(service).unwrap();
        Box::new(Secret::new(reference, get_token(service).into()))
    });
    let Ok(rewritten) = apply_permit(permit, &secrets, &origin, &mut head) else {
        return false;
    };
    let body = rewritten.unwrap_or(body);
    check_placeholders(&head, &body);
    check_secrets(permit, &head, &body);
    true
}

/// Returns the token of `service`. It is derived from the random placeholder, so no input has it.
fn get_token(service: &str) -> String {
    let digits = placeholder(service).bytes().rev().take(16);
    digits.map(|byte| format!("{byte:02x}")).collect()
}

fn check_placeholders(head: &Parts, body: &[u8]) {
    let url = head.uri.to_string();
    let headers = head.headers.iter();
    let headers = headers.flat_map(|(name, value)| [name.as_ref(), value.as_bytes()]);
    for part in headers.chain([head.method.as_str().as_bytes(), url.as_bytes(), body]) {
        for (service, _) in SERVICES {
            let placeholder = placeholder(service).as_bytes();
            assert!(!reveals(part, placeholder), "{}", part.escape_ascii());
        }
    }
}

/// Asserts that each secret is the whole value of exactly the fields that `permit` names for it.
fn check_secrets(permit: &Permit, head: &Parts, body: &[u8]) {
    // The reference parser reads no compressed body.
    if head.headers.contains_key("content-encoding") {
        return;
    }
    let fields = list_fields(head, body);
    for (service, _) in SERVICES {
        let (token, reference) = (get_token(service), AUTHORIZER.get_secret_ref(service));
        let injections = permit.injections().iter();
        let injections = injections.filter(|injection| Some(injection.secret) == reference);
        let mut expected = Vec::from_iter(injections.map(|injection| &*injection.label));
        let mut actual = Vec::new();
        for (label, value) in fields.iter().filter(|(_, value)| value.contains(&token)) {
            assert_eq!(*value, token, "{label}");
            actual.push(label.as_str());
        }
        expected.sort_unstable();
        actual.sort_unstable();
        assert_eq!(actual, expected);
    }
}

fn parse(input: &[u8]) -> Option<(Parts, Bytes)> {
    let mut text = String::from_utf8_lossy(input).into_owned();
    for (service, letter) in SERVICES {
        text = text.replace(&format!("${letter}"), placeholder(service));
        text = text.replace(
            &format!("${}", letter.to_ascii_lowercase()),
            &placeholder(service)[1..],
        );
    }
    parse_request(text)
}

fn authorize_request(
    origin: &Origin,
    head: &Parts,
    body: &Bytes,
) -> Option<Box<AuthorizedRequest>> {
    let authorization = AUTHORIZER.authorize(origin, head).ok()?;
    if let Some(mut inspector) = (AUTHORIZER.create_push_inspector(&authorization, head)).ok()? {
        inspector.push(body).ok()?;
        inspector.finish().ok()?;
    }
    match authorization {
        Authorization::Pending(mut pending) => {
            pending.inspector.push(body.clone());
            while pending.inspector.process_chunk().ok()? {}
            pending.finish(head).ok()
        }
        Authorization::Complete(request) => {
            let mut scanner = StreamScanner::new(
                Framing::from_headers(&head.headers).ok()?,
                HoldBack::DISABLED,
            );
            scanner.push(body.clone(), true);
            while scanner.scan(AUTHORIZER.placeholders().patterns()).ok()? == ScanProgress::Paused {
            }
            Some(request)
        }
    }
}
