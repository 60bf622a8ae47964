//! Normalized host names, endpoints and wildcard patterns.

use std::borrow::Borrow;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;
use std::sync::Arc;

use super::value::ValueError;
use super::value::impl_serde_via_str;

/// The default port of `https` URLs.
pub const HTTPS_PORT: u16 = 443;
/// The default port of `http` URLs.
pub(crate) const HTTP_PORT: u16 = 80;

/// A lower-case DNS name with no trailing dot, or an IP address with no brackets.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Host(Arc<str>);
impl_serde_via_str!(Host);

impl Host {
    /// Returns the normalized name or address.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the IP address, or `None` for a DNS name.
    pub fn ip(&self) -> Option<IpAddr> {
        self.0.parse().ok()
    }

    /// Returns whether this is `localhost` or a loopback address.
    pub fn is_loopback(&self) -> bool {
        !self.list_loopback_addresses().is_empty()
    }

    /// Returns the loopback addresses that this host names. `localhost` names one of each family.
    pub fn list_loopback_addresses(&self) -> Vec<IpAddr> {
        match self.as_str() {
            "localhost" => vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()],
            _ => Vec::from_iter(self.ip().filter(IpAddr::is_loopback)),
        }
    }
}

impl From<IpAddr> for Host {
    fn from(address: IpAddr) -> Self {
        Self(address.to_canonical().to_string().into())
    }
}

impl FromStr for Host {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let bracketed = text
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'));
        let address = match bracketed {
            Some(inner) => inner.parse::<Ipv6Addr>().map(IpAddr::from),
            None => text.parse(),
        };
        if let Ok(address) = address {
            return Ok(address.into());
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        if name.contains('*') {
            return Err(ValueError::new("expected an exact host, not a wildcard"));
        }
        if !name.is_ascii() {
            return Err(ValueError::new(
                "write an international host name in its xn-- form",
            ));
        }
        if name.len() > 253 || !name.split('.').all(is_label) || ends_in_number(&name) {
            return Err(ValueError::new(
                "expected one host name, like api.example.com",
            ));
        }
        Ok(Self(name.into()))
    }
}

fn is_label(label: &str) -> bool {
    (1..=63).contains(&label.len()) && label.bytes().all(is_name_byte)
}

/// Returns whether `byte` is an ASCII letter, a digit, `-` or `_`.
pub(crate) fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_')
}

/// Returns whether the last label of `name` is numeric. Resolvers parse `127.1` and `0x7f000001` as
/// addresses, so they are not valid names.
fn ends_in_number(name: &str) -> bool {
    let last = name.rsplit('.').next().unwrap_or(name);
    match last.strip_prefix("0x") {
        Some(hex) => hex.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => last.bytes().all(|byte| byte.is_ascii_digit()),
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.0)
    }
}

impl Borrow<str> for Host {
    fn borrow(&self) -> &str {
        &self.0
    }
}

/// A host and a port. Port 443 is the default when parsed, and is omitted when displayed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Endpoint {
    pub host: Host,
    pub port: u16,
}
impl_serde_via_str!(Endpoint);

impl Endpoint {
    /// Returns `host:port`, also for port 443. An IPv6 address is in brackets.
    pub(crate) fn format_with_port(&self) -> String {
        let (host, port) = (&self.host, Some(self.port));
        Address { host, port }.to_string()
    }
}

impl FromStr for Endpoint {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        text.parse()
            .map(|address: Address<Host>| address.to_endpoint(HTTPS_PORT))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = Address {
            host: &self.host,
            port: Some(self.port).filter(|port| *port != HTTPS_PORT),
        };
        address.fmt(formatter)
    }
}

/// An exact host or a wildcard.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum HostPattern {
    /// Matches only this host.
    Exact(Host),
    /// `*.example.com`: names at any depth below the domain, but not the domain itself.
    Subdomains(Host),
}

impl HostPattern {
    /// Returns whether `host` matches this pattern.
    pub fn matches(&self, host: &Host) -> bool {
        match self {
            Self::Exact(exact) => exact == host,
            Self::Subdomains(domain) => {
                let labels = host.as_str().strip_suffix(domain.as_str());
                labels.is_some_and(|labels| labels.ends_with('.'))
            }
        }
    }

    /// Returns a sort key. Of two patterns that match one host, the more specific has the lower
    /// rank.
    pub fn specificity_rank(&self) -> usize {
        match self {
            Self::Exact(_) => 0,
            Self::Subdomains(domain) => usize::MAX - domain.as_str().len(),
        }
    }
}

impl FromStr for HostPattern {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let domain = text.strip_prefix("*.");
        let wildcard_error = ValueError::new(
            "a wildcard must be the first label of a domain name, as in *.example.com",
        );
        if domain.unwrap_or(text).contains('*') {
            return Err(wildcard_error);
        }
        match domain.map(Host::from_str).transpose()? {
            Some(domain) if domain.ip().is_some() => Err(wildcard_error),
            Some(domain) => Ok(Self::Subdomains(domain)),
            None => text.parse().map(Self::Exact),
        }
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exact(host) => write!(formatter, "{host}"),
            Self::Subdomains(domain) => write!(formatter, "*.{domain}"),
        }
    }
}

/// A host or pattern with an optional port, parsed from `host`, `host:port` or a URL without a
/// path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address<H> {
    pub host: H,
    pub port: Option<u16>,
}
impl_serde_via_str!(Address<Host>);
impl_serde_via_str!(Address<HostPattern>);

impl Address<Host> {
    /// Returns the endpoint, with the port `default` if this address has none.
    pub fn to_endpoint(&self, default: u16) -> Endpoint {
        Endpoint {
            host: self.host.clone(),
            port: self.port.unwrap_or(default),
        }
    }
}

impl<H: FromStr<Err = ValueError>> FromStr for Address<H> {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let url = LooseUrl::split(text);
        if !matches!(url.rest, "" | "/") {
            return Err(ValueError::new(
                "expected a host without a path; use `routes` to restrict paths",
            ));
        }
        url.address()
    }
}

impl<H: fmt::Display> fmt::Display for Address<H> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = self.host.to_string();
        match self.port {
            None => formatter.write_str(&host),
            Some(port) if host.contains(':') => write!(formatter, "[{host}]:{port}"),
            Some(port) => write!(formatter, "{host}:{port}"),
        }
    }
}

/// A URL whose scheme may be missing and whose host may be a wildcard, which URL parsers reject.
pub(crate) struct LooseUrl<'a> {
    pub scheme: Option<&'a str>,
    authority: &'a str,
    /// The path, query and fragment.
    pub rest: &'a str,
}

impl<'a> LooseUrl<'a> {
    /// Splits `text` into scheme, authority and remainder, without validation.
    pub fn split(text: &'a str) -> Self {
        let (scheme, text) = match text.trim().split_once("://") {
            Some((scheme, rest)) if !scheme.contains(['/', '?', '#']) => (Some(scheme), rest),
            _ => (None, text.trim()),
        };
        let (authority, rest) = text.split_at(text.find(['/', '?', '#']).unwrap_or(text.len()));
        Self {
            scheme,
            authority,
            rest,
        }
    }

    /// Returns whether the scheme is `https` or absent.
    pub fn is_https(&self) -> bool {
        self.scheme
            .is_none_or(|scheme| scheme.eq_ignore_ascii_case("https"))
    }

    /// Parses the authority. Without an explicit port, the scheme's default applies.
    pub fn address<H: FromStr<Err = ValueError>>(&self) -> Result<Address<H>, ValueError> {
        if self.authority.contains('@') {
            return Err(ValueError::new(
                "the URL must not contain a user name or password",
            ));
        }
        let (host, port) = match self.authority.rsplit_once(':') {
            Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
                let port = port.parse().ok().filter(|port| *port != 0);
                let port = port.ok_or(ValueError::new("a port is a number from 1 to 65535"))?;
                (host, Some(port))
            }
            _ => (self.authority, None),
        };
        let default_port = match self.scheme.map(str::to_ascii_lowercase).as_deref() {
            Some("https" | "wss") => Some(HTTPS_PORT),
            Some("http" | "ws") => Some(HTTP_PORT),
            Some(_) if port.is_none() => {
                return Err(ValueError::new("write this as host:port, with no scheme"));
            }
            _ => None,
        };
        Ok(Address {
            host: host.parse()?,
            port: port.or(default_port),
        })
    }
}
