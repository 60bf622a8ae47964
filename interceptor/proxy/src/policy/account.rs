//! Parses a Snowflake account from an identifier, a host name or a URL.

use std::fmt;
use std::str::FromStr;

use crate::base::host::{Address, HTTPS_PORT, Host, LooseUrl};
use crate::base::value::ValueError;
use crate::base::value::impl_serde_via_str;

const DOMAIN: &str = ".snowflakecomputing.com";
const CHINA_DOMAIN: &str = ".snowflakecomputing.cn";
const WEB_INTERFACE: &str = "app.snowflake.com";

/// A Snowflake account. Its host is always under a Snowflake domain. Accounts that differ only in
/// `_` and `-` are equal.
#[derive(Clone, Debug, Eq)]
pub struct Account {
    configured: Host,
    hyphenated: Host,
}
impl_serde_via_str!(Account);

impl Account {
    /// Returns the upstream host, with `_` replaced by `-`. Snowflake serves every account under
    /// that form.
    pub fn host(&self) -> &Host {
        &self.hyphenated
    }

    /// Returns the hosts that drivers derive from [`Self::identifier`]. Some drivers keep
    /// underscores.
    pub fn hosts(&self) -> impl Iterator<Item = &Host> {
        let other = Some(&self.configured).filter(|configured| **configured != self.hyphenated);
        std::iter::once(&self.hyphenated).chain(other)
    }

    /// Returns whether `host` is this account's host, treating `_` as `-`.
    pub fn matches_host(&self, host: &Host) -> bool {
        let (expected, other) = (self.hyphenated.as_str(), host.as_str());
        let normalize_byte = |byte| if byte == b'_' { b'-' } else { byte };
        expected == other
            || (expected.len() == other.len()
                && expected.bytes().eq(other.bytes().map(normalize_byte)))
    }

    /// Returns the value for a driver's `account` parameter.
    pub fn identifier(&self) -> &str {
        strip_snowflake_domain(&self.configured).unwrap_or_default()
    }

    /// Returns whether `account_name`, a login's `ACCOUNT_NAME`, identifies this account. Some
    /// drivers omit the region.
    pub fn matches_account_name(&self, account_name: &str) -> bool {
        let name = account_name.to_ascii_lowercase().replace('_', "-");
        let rest = strip_snowflake_domain(&self.hyphenated)
            .and_then(|identifier| identifier.strip_prefix(&name));
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    }

    /// Returns the account of `host`, or `None` if `host` is not under a Snowflake domain.
    pub fn from_host(host: &Host) -> Option<Self> {
        strip_snowflake_domain(host)?;
        Some(Self {
            configured: host.clone(),
            hyphenated: host.as_str().replace('_', "-").parse().ok()?,
        })
    }

    fn from_identifier(identifier: &str) -> Option<Self> {
        let public = identifier.strip_suffix(".privatelink");
        let labels: Vec<_> = public.unwrap_or(identifier).split('.').collect();
        let region = match labels[1..] {
            [] => "",
            [region] if public.is_some() => region,
            [region] if region.contains('-') && region.ends_with(char::is_numeric) => region,
            [region, "aws" | "azure" | "gcp"] | ["fhplus" | "dod", region, "aws"] => region,
            _ => return None,
        };
        let in_china = region.starts_with("cn-");
        let domain = if in_china { CHINA_DOMAIN } else { DOMAIN };
        Self::from_host(&format!("{identifier}{domain}").parse().ok()?)
    }

    /// The web interface's path is `/organization/account` or `/region/locator`.
    fn from_web_interface(path: &str) -> Option<Self> {
        let path = path.to_ascii_lowercase();
        let mut parts = path.strip_prefix('/')?.split(['/', '?', '#']);
        Self::from_identifier(&match (parts.next()?, parts.next()?) {
            ("", _) | (_, "") => return None,
            ("us-west-2", locator) => locator.to_owned(),
            (region, locator) if region.contains(['-', '.']) => format!("{locator}.{region}"),
            (organization, account) => format!("{organization}-{account}"),
        })
    }
}

fn strip_snowflake_domain(host: &Host) -> Option<&str> {
    let host = host.as_str();
    host.strip_suffix(DOMAIN)
        .or_else(|| host.strip_suffix(CHINA_DOMAIN))
}

impl FromStr for Account {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let url = LooseUrl::split(text);
        let account = match url.address::<Host>() {
            Ok(Address { host, port })
                if url.is_https() && port.is_none_or(|port| port == HTTPS_PORT) =>
            {
                if host.as_str() == WEB_INTERFACE {
                    Self::from_web_interface(url.rest)
                } else if port.is_none() && url.rest.is_empty() {
                    Self::from_host(&host).or_else(|| Self::from_identifier(host.as_str()))
                } else {
                    Self::from_host(&host)
                }
            }
            _ => None,
        };
        account.ok_or(ValueError::new(
            "expected a Snowflake account: myorg-myaccount (with a hyphen), \
             xy12345.us-east-2.aws, or an https URL under snowflakecomputing.com",
        ))
    }
}

impl PartialEq for Account {
    fn eq(&self, other: &Self) -> bool {
        self.hyphenated == other.hyphenated
    }
}

impl fmt::Display for Account {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.configured.fmt(formatter)
    }
}
