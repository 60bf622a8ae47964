//! The URL of a broker or a token endpoint.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use url::Url;

/// An https:// URL with no user name or password in it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct HttpsUrl(#[schemars(with = "String")] pub Url);

impl TryFrom<String> for HttpsUrl {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match Url::parse(text.trim()) {
            Ok(url) if !url.username().is_empty() || url.password().is_some() => {
                Err("the URL must not hold a user name or password: put secrets in a file")
            }
            Ok(url) if url.scheme() == "https" => Ok(Self(url)),
            _ => Err(
                "expected an absolute https:// URL, because tokens are sent over this connection",
            ),
        }
    }
}

impl From<HttpsUrl> for String {
    fn from(url: HttpsUrl) -> Self {
        url.0.into()
    }
}
