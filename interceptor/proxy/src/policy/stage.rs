//! The cloud storage URL prefixes that a Snowflake stage may use.

use std::fmt;
use std::str::FromStr;

use crate::base::host::{Endpoint, HTTPS_PORT, Host, LooseUrl};
use crate::base::path::{DecodedPath, percent_decode, split_segments, validate_unambiguous};
use crate::base::value::ValueError;
use crate::base::value::impl_serde_via_str;

/// An HTTPS URL prefix. It matches whole path segments.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StagePrefix {
    endpoint: Endpoint,
    /// Not percent-decoded. Starts and ends with `/`.
    path: String,
}
impl_serde_via_str!(StagePrefix);

impl StagePrefix {
    /// Returns the storage host and port.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Returns whether `endpoint` and `raw_path` are under this prefix. Case and repeated slashes
    /// are significant, as in object names. An encoded `/` is accepted only after the prefix, where
    /// both decodings stay under it.
    pub fn matches(&self, endpoint: &Endpoint, raw_path: &str) -> bool {
        let mut request_segments = raw_path.split('/').skip(1);
        *endpoint == self.endpoint
            && DecodedPath::parse(raw_path).is_ok()
            && split_segments(&self.path).all(|expected| {
                request_segments.next().map(percent_decode) == Some(percent_decode(expected))
            })
    }

    /// Returns whether `other` is this prefix or is under it.
    pub fn contains(&self, other: &Self) -> bool {
        self.matches(&other.endpoint, &other.path)
    }

    /// Returns false if the host is shared by all buckets and the path does not select one.
    fn identifies_bucket(&self) -> bool {
        let labels: Vec<_> = self.endpoint.host.as_str().split('.').collect();
        let path: Vec<_> = split_segments(&self.path).collect();
        let is_s3 = |label: &str| label == "s3" || label.starts_with("s3-");
        match labels[..] {
            [first, ref rest @ .., "amazonaws", "com"]
            | [first, ref rest @ .., "amazonaws", "com", "cn"] => {
                let is_private_link = first == "bucket" && rest.contains(&"vpce");
                let is_bucket_in_host = !is_private_link && rest.iter().copied().any(is_s3);
                is_bucket_in_host || !path.is_empty()
            }
            [.., _, "storage", "googleapis", "com"] => true,
            [.., "googleapis", "com"] | ["storage", "cloud", "google", "com"] => match path[..] {
                // In the Google Cloud Storage JSON API, the bucket follows a `b` segment.
                ["storage" | "upload" | "download" | "batch", ..] => {
                    path.windows(2).any(|pair| pair[0] == "b")
                }
                _ => !path.is_empty(),
            },
            _ => true,
        }
    }
}

impl FromStr for StagePrefix {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let url = LooseUrl::split(text);
        if !url.is_https() {
            return Err(ValueError::new(
                "expected an https URL, such as https://bucket.s3.us-west-2.amazonaws.com/prefix/",
            ));
        }
        let path = format!("{}/", url.rest.trim_end_matches('/'));
        if path.contains(['?', '#', '*']) || path.contains("//") {
            return Err(ValueError::new(
                "a stage URL must not contain a query, fragment, wildcard or repeated slash",
            ));
        }
        validate_unambiguous(&path).map_err(|error| ValueError::new(error.to_string()))?;
        let endpoint = url.address::<Host>()?.to_endpoint(HTTPS_PORT);
        let prefix = Self { endpoint, path };
        if !prefix.identifies_bucket() {
            return Err(ValueError::new(
                "this host is shared by all buckets; add the bucket name to the path",
            ));
        }
        Ok(prefix)
    }
}

impl fmt::Display for StagePrefix {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "https://{}{}", self.endpoint, self.path)
    }
}
