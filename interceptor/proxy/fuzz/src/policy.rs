//! Any file is a policy or an error, and a policy survives being saved.

use std::path::Path;

use interceptor_proxy::policy::{Document, Policy};
use interceptor_proxy::service::Authorizer;

pub fn check(input: &[u8]) -> bool {
    let document = Document::parse(
        &String::from_utf8_lossy(input),
        Path::new("/fuzz/policy.toml"),
    );
    let loaded = document.and_then(|document| Ok((Policy::new(&document)?, document)));
    let (policy, document) = match loaded {
        Ok(loaded) => loaded,
        Err(error) => {
            assert!(!error.to_string().is_empty());
            return false;
        }
    };
    let saved = document.to_stored_json(true);
    let reread: Document = serde_json::from_value(saved.clone()).expect("a saved policy is read");
    assert_eq!(reread.to_stored_json(true), saved);
    let again = Policy::new(&reread).expect("a saved policy is still valid");
    let [before, after] = [policy, again].map(Authorizer::offline);
    assert!(before.unwrap().list_hosts().eq(after.unwrap().list_hosts()));
    true
}
