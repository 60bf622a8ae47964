//! The result URLs that Snowflake has issued to one sandbox, for a bounded time and in bounded
//! memory.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_lc_rs::digest::{Context, SHA256};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

use crate::base::host::Endpoint;

const MAX_URLS: usize = 65_536;
const MAX_ENDPOINTS: usize = 64;

/// Signed URLs are long, so only their digests are kept.
type Digest = [u8; 16];

/// A digest, then its expiry in milliseconds since the Unix epoch, big-endian.
const SAVED_URL_BYTES: usize = size_of::<Digest>() + size_of::<u64>();

/// The stored form of [`ResultUrls`]. It holds no URL, so it grants no access to the storage host.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct SavedResultUrls {
    /// Base64 of entries of `SAVED_URL_BYTES`, oldest first.
    urls: Arc<str>,
    /// Newest first.
    hosts: Vec<(String, SystemTime)>,
}

/// A set of URLs, each with an expiry time. When it is full, the oldest is evicted.
#[derive(Default)]
pub(super) struct ResultUrls {
    expiry_by_digest: HashMap<Digest, SystemTime>,
    insertion_order: VecDeque<Digest>,
    /// Newest first.
    endpoints: VecDeque<(Endpoint, SystemTime)>,
}

impl ResultUrls {
    pub fn insert(&mut self, endpoint: Endpoint, path_and_query: &str, expiry: SystemTime) {
        self.insert_digest(compute_digest(&endpoint, path_and_query), expiry);
        self.insert_endpoint(endpoint, expiry);
    }

    /// Adds the URLs of `saved`. An entry that can't be parsed is skipped.
    pub fn extend(&mut self, saved: &SavedResultUrls) {
        let bytes = BASE64_STANDARD.decode(&*saved.urls).unwrap_or_default();
        let entries = bytes.chunks_exact(SAVED_URL_BYTES).filter_map(|entry| {
            let (digest, expiry) = entry.split_first_chunk()?;
            let since_epoch = Duration::from_millis(u64::from_be_bytes(expiry.try_into().ok()?));
            Some((*digest, SystemTime::UNIX_EPOCH.checked_add(since_epoch)?))
        });
        entries.for_each(|(digest, expiry)| self.insert_digest(digest, expiry));
        for (endpoint, expiry) in saved.hosts.iter().rev() {
            if let Ok(endpoint) = endpoint.parse() {
                self.insert_endpoint(endpoint, *expiry);
            }
        }
    }

    /// Returns whether the URL is in the set and has not expired.
    pub fn contains(&self, endpoint: &Endpoint, path_and_query: &str) -> bool {
        let expiry = (self.expiry_by_digest).get(&compute_digest(endpoint, path_and_query));
        expiry.is_some_and(|expiry| *expiry > SystemTime::now())
    }

    /// Returns the number of URLs, including expired ones that have not been evicted.
    pub fn count(&self) -> usize {
        self.insertion_order.len()
    }

    /// Returns the endpoints whose newest URL has not expired.
    pub fn list_endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        let unexpired = (self.endpoints.iter()).filter(|(_, expiry)| *expiry > SystemTime::now());
        unexpired.map(|(endpoint, _)| endpoint)
    }

    /// Returns the stored form of the URLs that have not expired.
    pub fn save(&self) -> SavedResultUrls {
        let now = SystemTime::now();
        let mut bytes = Vec::with_capacity(self.count() * SAVED_URL_BYTES);
        for digest in &self.insertion_order {
            let expiry = self.expiry_by_digest[digest];
            if expiry > now {
                let since_epoch = expiry.duration_since(SystemTime::UNIX_EPOCH);
                let milliseconds = u64::try_from(since_epoch.unwrap_or_default().as_millis());
                bytes.extend_from_slice(digest);
                bytes.extend_from_slice(&milliseconds.unwrap_or(u64::MAX).to_be_bytes());
            }
        }
        let hosts =
            (self.endpoints.iter()).map(|(endpoint, expiry)| (endpoint.to_string(), *expiry));
        SavedResultUrls {
            urls: BASE64_STANDARD.encode(bytes).into(),
            hosts: hosts.collect(),
        }
    }

    fn insert_digest(&mut self, digest: Digest, expiry: SystemTime) {
        let now = SystemTime::now();
        while let Some(oldest) = self.insertion_order.front()
            && (self.count() >= MAX_URLS || self.expiry_by_digest[oldest] <= now)
        {
            self.expiry_by_digest.remove(oldest);
            self.insertion_order.pop_front();
        }
        if self.expiry_by_digest.insert(digest, expiry).is_none() {
            self.insertion_order.push_back(digest);
        }
    }

    fn insert_endpoint(&mut self, endpoint: Endpoint, expiry: SystemTime) {
        self.endpoints.retain(|(other, _)| *other != endpoint);
        self.endpoints.truncate(MAX_ENDPOINTS - 1);
        self.endpoints.push_front((endpoint, expiry));
    }
}

fn compute_digest(endpoint: &Endpoint, path_and_query: &str) -> Digest {
    let mut context = Context::new(&SHA256);
    context.update(endpoint.to_string().as_bytes());
    context.update(&normalize_escapes(path_and_query));
    let mut digest = Digest::default();
    digest.copy_from_slice(&context.finish().as_ref()[..size_of::<Digest>()]);
    digest
}

/// HTTP clients rewrite percent escapes in ways that RFC 3986 defines as equivalent.
fn normalize_escapes(path_and_query: &str) -> Vec<u8> {
    let mut parts = path_and_query.split('%');
    let mut text = parts.next().unwrap_or_default().as_bytes().to_vec();
    for part in parts {
        let escape = (part.split_at_checked(2))
            .filter(|(hex, _)| hex.bytes().all(|digit| digit.is_ascii_hexdigit()));
        let (hex, rest) = escape.unwrap_or(("", part));
        match u8::from_str_radix(hex, 16) {
            Ok(byte) if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) => text.push(byte),
            _ => text.extend(format!("%{}", hex.to_ascii_uppercase()).bytes()),
        }
        text.extend(rest.bytes());
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_endpoint() -> Endpoint {
        "results.example.com".parse().unwrap()
    }

    fn get_future_time() -> SystemTime {
        SystemTime::now() + Duration::from_secs(3600)
    }

    #[test]
    fn only_equivalent_url_matches() {
        let mut urls = ResultUrls::default();
        urls.insert(get_endpoint(), "/r/0?sig=a%2fb%7E", get_future_time());
        assert!(urls.contains(&get_endpoint(), "/r/0?sig=a%2Fb~"));
        for other in [
            "/r/0?sig=a/b~",
            "/r/0?sig=a%2Fb~&x=1",
            "/r/1?sig=a%2Fb~",
            "/r/0",
        ] {
            assert!(!urls.contains(&get_endpoint(), other), "{other}");
        }
        assert!(!urls.contains(&"other.example.com".parse().unwrap(), "/r/0?sig=a%2Fb~"));
    }

    #[test]
    fn saved_form_has_only_unexpired_urls() {
        let (mut urls, mut restored) = (ResultUrls::default(), ResultUrls::default());
        urls.insert(get_endpoint(), "/valid", get_future_time());
        urls.insert(get_endpoint(), "/expired", SystemTime::now());
        urls.insert(get_endpoint(), "/also-valid", get_future_time());
        restored.extend(&urls.save());
        let is_present = ["/valid", "/expired", "/also-valid", "/unknown"]
            .map(|target| restored.contains(&get_endpoint(), target));
        assert_eq!(is_present, [true, false, true, false]);
        assert!(restored.list_endpoints().eq([&get_endpoint()]));
    }

    #[test]
    fn urls_expire_and_are_bounded() {
        let mut urls = ResultUrls::default();
        urls.insert(get_endpoint(), "/expired", SystemTime::now());
        assert!(!urls.contains(&get_endpoint(), "/expired"));
        assert_eq!(urls.list_endpoints().count(), 0);
        for index in 0..=MAX_URLS {
            urls.insert(get_endpoint(), &format!("/{index}"), get_future_time());
        }
        assert!(!urls.contains(&get_endpoint(), "/0"));
        assert!(urls.contains(&get_endpoint(), "/1"));
        assert_eq!(urls.count(), MAX_URLS);
    }
}
