//! The HTTP proxy that some networks put between the engine and the internet.

use std::io;
use std::net::IpAddr;

use anyhow::{Context, bail, ensure};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use ipnet::IpNet;
use percent_encoding::percent_decode_str;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use url::Url;
use zeroize::Zeroizing;

use super::error::DialErrorKind;
use crate::base::host::{Endpoint, Host};
use serde::{Deserialize, Serialize};

const MAX_REPLY_BYTES: usize = 16 * 1024;

/// Returns the host and port of an operator's `url`.
pub fn parse_url_endpoint(url: &Url) -> Option<Endpoint> {
    let host = url.host_str()?.trim_matches(['[', ']']).parse().ok()?;
    let port = url.port_or_known_default()?;
    Some(Endpoint { host, port })
}

/// Returns the Basic value for the login in `url` or `file_login`.
fn encode_login(
    url: &Url,
    file_login: Option<Zeroizing<String>>,
) -> anyhow::Result<Option<String>> {
    let pair = match (file_login, url.username()) {
        (None, "") => return Ok(None),
        (None, user) => {
            let encoded = format!("{user}:{}", url.password().unwrap_or(""));
            Zeroizing::new(
                percent_decode_str(&encoded)
                    .decode_utf8_lossy()
                    .into_owned(),
            )
        }
        (Some(pair), "") => pair,
        (Some(_), _) => bail!("give the proxy's password in --proxy-auth-file alone"),
    };
    ensure!(
        pair.contains(':'),
        "--proxy-auth-file must hold USER:PASSWORD"
    );
    Ok(Some(STANDARD.encode(pair.as_bytes())))
}

fn parse_url(text: &str) -> Option<(Url, Endpoint)> {
    let scheme = if text.contains("://") { "" } else { "http://" };
    let url = Url::parse(&format!("{scheme}{text}")).ok()?;
    let endpoint = parse_url_endpoint(&url)?;
    (url.scheme() == "http").then_some((url, endpoint))
}

#[derive(Clone, Serialize, Deserialize)]
enum Exception {
    Everything,
    Network(IpAddr, u8),
    /// The name and all names under it.
    Domain(Host),
}

impl Exception {
    fn parse(entry: &str) -> anyhow::Result<Self> {
        if entry == "*" {
            return Ok(Self::Everything);
        }
        if let Ok(network) = entry.parse().or(entry.parse::<IpAddr>().map(IpNet::from)) {
            return Ok(Self::Network(IpNet::addr(&network), network.prefix_len()));
        }
        let name = entry.trim_start_matches(['*', '.']).parse().ok();
        name.map(Self::Domain).with_context(|| {
            format!("--no-proxy takes domains, addresses and networks with no port, not {entry:?}")
        })
    }

    fn matches(&self, host: &Host) -> bool {
        match self {
            Self::Everything => true,
            Self::Network(address, prefix_length) => {
                (IpNet::new(*address, *prefix_length).ok().zip(host.ip()))
                    .is_some_and(|(network, ip)| network.contains(&ip))
            }
            Self::Domain(domain) => (host.as_str().strip_suffix(domain.as_str()))
                .is_some_and(|rest| rest.is_empty() || rest.ends_with('.')),
        }
    }
}

/// The address of a proxy, its login, and the hosts that bypass it.
#[derive(Clone, Serialize, Deserialize)]
pub struct HttpProxy {
    endpoint: Endpoint,
    /// The Basic value.
    login: Option<String>,
    exceptions: Vec<Exception>,
}

impl HttpProxy {
    /// Parses the values of `--proxy`, `--proxy-auth-file` (its content) and `--no-proxy`.
    pub fn new(
        url: &str,
        file_login: Option<Zeroizing<String>>,
        no_proxy: &str,
    ) -> anyhow::Result<Self> {
        let (url, endpoint) = parse_url(url.trim())
            .context("--proxy takes an http:// URL, such as http://proxy.example.com:3128")?;
        let entries = no_proxy.split([',', ' ']).filter(|entry| !entry.is_empty());
        Ok(Self {
            endpoint,
            login: encode_login(&url, file_login)?,
            exceptions: entries
                .map(Exception::parse)
                .collect::<anyhow::Result<_>>()?,
        })
    }

    pub(super) fn host(&self) -> &Host {
        &self.endpoint.host
    }

    /// Loopback is never proxied: it would mean the proxy's own machine.
    pub(super) fn is_used_for(&self, host: &Host) -> bool {
        let local = host.as_str() == "localhost" || host.ip().is_some_and(|ip| ip.is_loopback());
        !local && !self.exceptions.iter().any(|entry| entry.matches(host))
    }

    pub(super) fn port(&self) -> u16 {
        self.endpoint.port
    }

    /// Returns the Basic value of the login, without its scheme.
    pub(super) fn login(&self) -> Option<&str> {
        self.login.as_deref()
    }

    /// Makes `stream`, which is connected to the proxy, a tunnel to `target`.
    pub(super) async fn open_tunnel(
        &self,
        stream: &mut TcpStream,
        target: &Endpoint,
    ) -> Result<(), DialErrorKind> {
        let exchange = async {
            (stream.write_all(self.format_request(target).as_bytes())).await?;
            read_status(stream).await
        };
        match exchange.await.map_err(DialErrorKind::Proxy)? {
            200..300 => Ok(()),
            407 => Err(self.create_login_error()),
            status => Err(DialErrorKind::TunnelRefused(status)),
        }
    }

    /// Returns the error for the proxy's status 407.
    pub(super) fn create_login_error(&self) -> DialErrorKind {
        DialErrorKind::Proxy(io::Error::other(match self.login {
            Some(_) => "it refused the user and password (407)",
            None => "it wants a password (407): set --proxy-auth-file",
        }))
    }

    fn format_request(&self, target: &Endpoint) -> Zeroizing<String> {
        let authority = target.format_with_port();
        let head = format!("CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n");
        Zeroizing::new(match &self.login {
            Some(login) => [&head, "Proxy-Authorization: Basic ", login, "\r\n\r\n"].concat(),
            None => head + "\r\n",
        })
    }
}

/// Reads a byte at a time, because what follows the head is the server's: SSH speaks first.
async fn read_status(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<u16> {
    let mut head = Vec::new();
    while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") && head.len() < MAX_REPLY_BYTES {
        head.push(stream.read_u8().await?);
    }
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut reply = httparse::Response::new(&mut headers);
    let complete = reply.parse(&head).is_ok_and(|status| status.is_complete());
    let status = reply.code.filter(|_| complete);
    status.ok_or_else(|| io::Error::other("its reply is not HTTP"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(proxy: &str, no_proxy: &str) -> anyhow::Result<HttpProxy> {
        HttpProxy::new(proxy, None, no_proxy)
    }

    #[test]
    fn exceptions_match_whole_labels_and_networks() {
        let proxy = load(
            "proxy:3128",
            ".Corp.example, *.lab.example,10.0.0.0/8,fd00::1",
        )
        .unwrap();
        let direct = "corp.example a.b.corp.example x.lab.example 10.1.2.3 fd00::1 127.0.0.1";
        for host in direct.split(' ') {
            assert!(!proxy.is_used_for(&host.parse().unwrap()), "{host}");
        }
        for host in ["notcorp.example", "corp.example.com", "11.0.0.1", "fd00::2"] {
            assert!(proxy.is_used_for(&host.parse().unwrap()), "{host}");
        }
    }

    #[test]
    fn request_has_port_and_decoded_login() {
        let proxy = load("http://ann:p%40ss@proxy:3128", "").unwrap();
        let request = proxy.format_request(&"api.example.com".parse().unwrap());
        assert!(request.starts_with("CONNECT api.example.com:443 HTTP/1.1\r\n"));
        assert!(request.ends_with(&format!("Basic {}\r\n\r\n", STANDARD.encode("ann:p@ss"))));
    }

    #[test]
    fn invalid_url_is_not_quoted() {
        let error = load("socks5://ann:hunter2@proxy", "").err().unwrap();
        assert!(!format!("{error:#}").contains("hunter2"));
    }

    #[tokio::test]
    async fn read_status_leaves_server_bytes_in_stream() {
        let mut stream = &b"HTTP/1.1 200 OK\r\nVia: x\r\n\r\nSSH-2.0\r\n"[..];
        assert_eq!(read_status(&mut stream).await.unwrap(), 200);
        assert_eq!(stream, b"SSH-2.0\r\n");
        assert!(read_status(&mut &[b'a'; 20_000][..]).await.is_err());
    }
}
