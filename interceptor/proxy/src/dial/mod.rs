//! Opens the engine's own connections: to upstreams, brokers and token endpoints.

mod address_filter;
mod client_certificate;
mod connect;
mod error;
mod http_proxy;
mod records;
mod resolve;
mod sibling;
mod trust;
mod verifier;

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::HeaderValue;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

pub use address_filter::is_public;
pub(crate) use client_certificate::CLIENT_CERTIFICATE_CAUSE;
pub use error::DialError;
use error::DialErrorKind;
pub use http_proxy::{HttpProxy, parse_url_endpoint};
pub(crate) use records::RecordCache;
use resolve::Resolver;
pub use resolve::set_lookup_hook;
pub use sibling::{ContainerSockets, SocketSource};
pub use trust::load_system_roots;
use trust::{Trust, TrustStores};

use crate::base::host::{Endpoint, Host};
use crate::base::rate_limiter::RateLimiter;
use crate::base::stream::Readahead;
use crate::policy::Upstream;
use crate::scan::SecretMatcher;

/// For the lookup and the connection together, and again for the TLS handshake.
const DIAL_TIMEOUT: Duration = Duration::from_secs(15);

/// A network with a proxy often has no resolver for outside names, and may not say so.
const PROXIED_LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

/// The outbound settings and caches that all sandboxes of a process share.
pub struct Egress {
    proxy: Option<HttpProxy>,
    /// For the proxy's own name, which must not queue behind outside names that never resolve.
    proxy_resolver: Resolver,
    proxy_warnings: RateLimiter,
    proxy_login_matcher: Option<Arc<SecretMatcher>>,
    trust_stores: TrustStores,
}

impl Egress {
    pub fn new(proxy: Option<HttpProxy>) -> Arc<Self> {
        let login = proxy.as_ref().and_then(HttpProxy::login);
        Arc::new(Self {
            proxy_login_matcher: login.map(|it| Arc::new(SecretMatcher::new([it.as_bytes()]))),
            proxy,
            proxy_resolver: Resolver::default(),
            proxy_warnings: RateLimiter::new(1),
            trust_stores: TrustStores::default(),
        })
    }
}

/// The name of PostgreSQL's protocol in ALPN.
pub(crate) const POSTGRES_ALPN: &[u8] = b"postgresql";

/// The protocols to offer a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Alpn {
    Http1,
    Http2OrHttp1,
    Postgres,
}

impl Alpn {
    fn protocols(self) -> Vec<Vec<u8>> {
        match self {
            Self::Http1 => vec![b"http/1.1".to_vec()],
            Self::Http2OrHttp1 => vec![b"h2".to_vec(), b"http/1.1".to_vec()],
            Self::Postgres => vec![POSTGRES_ALPN.to_vec()],
        }
    }
}

/// The peer of a connection for plain HTTP/1.
pub(crate) enum Peer {
    /// The server itself, directly or through a tunnel.
    Server,
    /// The HTTP proxy. Each request needs an absolute URL, and this `Proxy-Authorization`.
    Proxy { authorization: Option<HeaderValue> },
}

/// Opens one sandbox's connections. It shares no TLS session and no lookup with another.
pub struct Dialer {
    egress: Arc<Egress>,
    upstream: Upstream,
    trust: Arc<Trust>,
    resolver: Resolver,
    connector: OnceLock<TlsConnector>,
    container_sockets: OnceLock<SocketSource>,
}

impl Dialer {
    /// Returns a dialer with the `upstream` settings. `ca_pem` is the content of their `ca_file`.
    pub fn new(
        egress: &Arc<Egress>,
        upstream: &Upstream,
        ca_pem: Option<Arc<str>>,
    ) -> anyhow::Result<Arc<Self>> {
        let trust = egress.trust_stores.get_or_create(ca_pem)?;
        Ok(Arc::new(Self::with_trust(egress, upstream, trust)))
    }

    /// Returns the `ca_pem` that it was created with.
    pub fn ca_pem(&self) -> Option<Arc<str>> {
        self.trust.ca_pem.clone()
    }

    /// Returns a dialer with the same settings and its own lookup quota.
    pub fn with_new_resolver(&self) -> Self {
        Self::with_trust(&self.egress, &self.upstream, self.trust.clone())
    }

    fn with_trust(egress: &Arc<Egress>, upstream: &Upstream, trust: Arc<Trust>) -> Self {
        Self {
            egress: egress.clone(),
            upstream: upstream.clone(),
            trust,
            resolver: Resolver::default(),
            connector: OnceLock::new(),
            container_sockets: OnceLock::new(),
        }
    }

    pub async fn connect_tcp(&self, endpoint: &Endpoint) -> Result<TcpStream, DialError> {
        let result = run_with_timeout(endpoint, self.connect(endpoint)).await;
        result.inspect_err(|error| self.log_proxy_error(error))
    }

    /// Like [`Self::connect_tcp`], for plain HTTP/1. If the HTTP proxy allows no tunnel to that
    /// port, it returns a connection to the proxy itself.
    pub(crate) async fn connect_plain_http(
        &self,
        endpoint: &Endpoint,
    ) -> Result<(TcpStream, Peer), DialError> {
        let connecting = async {
            match (self.connect(endpoint).await, &self.egress.proxy) {
                // A proxy replaces `Host` with the URL's host, so `connect_to` needs a tunnel.
                (Err(DialErrorKind::TunnelRefused(400..500)), Some(proxy))
                    if self.upstream.find_connect_target(endpoint).is_none() =>
                {
                    let authorization = proxy
                        .login()
                        .and_then(|login| HeaderValue::try_from(["Basic ", login].concat()).ok());
                    let stream = self.connect_to_proxy(proxy).await?;
                    Ok((stream, Peer::Proxy { authorization }))
                }
                (result, _) => Ok((result?, Peer::Server)),
            }
        };
        let result = run_with_timeout(endpoint, connecting).await;
        result.inspect_err(|error| self.log_proxy_error(error))
    }

    /// Logs and returns the error for a request to `endpoint` that the HTTP proxy answered with 407.
    pub(crate) fn report_login_error(&self, endpoint: &Endpoint) -> Option<DialError> {
        let error = DialError::new(endpoint, self.egress.proxy.as_ref()?.create_login_error());
        self.log_proxy_error(&error);
        Some(error)
    }

    /// Returns a matcher for the HTTP proxy's login, if there is one.
    pub(crate) fn get_proxy_login_matcher(&self) -> Option<Arc<SecretMatcher>> {
        self.egress.proxy_login_matcher.clone()
    }

    /// Refusals and audit events don't mention the proxy, so its errors are logged here.
    fn log_proxy_error(&self, error: &DialError) {
        if error.is_proxy_error() && self.egress.proxy_warnings.try_acquire() {
            tracing::warn!("{error}");
        }
    }

    /// Lets [`Self::connect_sibling`] reach siblings through sockets from `source`.
    pub(crate) fn set_container_sockets(&self, source: SocketSource) {
        self.container_sockets.get_or_init(|| source);
    }

    /// Connects to `endpoint` if it names a sibling of the sandbox's container. The caller must
    /// send no credential on the connection.
    pub(crate) async fn connect_sibling(
        &self,
        endpoint: &Endpoint,
    ) -> Result<Option<TcpStream>, DialError> {
        let source = self.container_sockets.get();
        let Some(source) = source.filter(|_| self.upstream.find_connect_target(endpoint).is_none())
        else {
            return Ok(None);
        };
        let connecting = Box::pin(async {
            let stream = sibling::connect_sibling(source, endpoint).await;
            stream.transpose().map_err(DialErrorKind::Connect)
        });
        run_with_timeout(endpoint, connecting).await
    }

    /// Connects to the host's loopback `endpoint`, with no lookup, redirect or HTTP proxy.
    pub(crate) async fn connect_loopback(
        &self,
        endpoint: &Endpoint,
    ) -> Result<TcpStream, DialError> {
        let addresses = endpoint.host.list_loopback_addresses();
        let connecting = connect::connect_happy_eyeballs(&addresses, endpoint.port);
        run_with_timeout(endpoint, async {
            connecting.await.map_err(DialErrorKind::Connect)
        })
        .await
    }

    /// The certificate must be valid for `endpoint`, wherever `connect_to` sends the connection.
    pub async fn connect_tls(
        &self,
        endpoint: &Endpoint,
        alpn: Alpn,
    ) -> Result<TlsStream<Readahead<TcpStream>>, DialError> {
        let stream = self.connect_tcp(endpoint).await?;
        self.start_tls(endpoint, alpn, stream).await
    }

    /// Like [`Self::connect_tls`], on the `stream` that [`Self::connect_tcp`] has returned.
    pub(crate) async fn start_tls(
        &self,
        endpoint: &Endpoint,
        alpn: Alpn,
        stream: TcpStream,
    ) -> Result<TlsStream<Readahead<TcpStream>>, DialError> {
        run_with_timeout(endpoint, self.handshake(&endpoint.host, alpn, stream)).await
    }

    /// Like [`Self::connect_tls`]. Also returns whether the server asked for a client certificate,
    /// which in TLS 1.3 it can still reject after the handshake.
    pub(crate) async fn connect_tls_with_details(
        &self,
        endpoint: &Endpoint,
        alpn: Alpn,
    ) -> Result<(TlsStream<Readahead<TcpStream>>, bool), DialError> {
        let (result, has_certificate_request) =
            client_certificate::detect_request(self.connect_tls(endpoint, alpn)).await;
        Ok((result?, has_certificate_request))
    }

    async fn connect_to_proxy(&self, proxy: &HttpProxy) -> Result<TcpStream, DialErrorKind> {
        let connecting = async {
            let addresses = self.egress.proxy_resolver.resolve(proxy.host()).await?;
            connect::connect_happy_eyeballs(&addresses, proxy.port()).await
        };
        connecting.await.map_err(DialErrorKind::Proxy)
    }

    async fn connect(&self, endpoint: &Endpoint) -> Result<TcpStream, DialErrorKind> {
        let redirected = self.upstream.find_connect_target(endpoint);
        let requires_public_address =
            redirected.is_none() && !self.upstream.allows_private_address(&endpoint.host);
        let target = redirected.as_ref().unwrap_or(endpoint);

        if let Some(proxy) = &self.egress.proxy
            && proxy.is_used_for(&target.host)
        {
            if requires_public_address {
                self.refuse_if_known_private(&target.host).await?;
            }
            let mut stream = self.connect_to_proxy(proxy).await?;
            proxy.open_tunnel(&mut stream, target).await?;
            return Ok(stream);
        }

        let addresses = self.resolver.resolve(&target.host).await;
        let mut addresses = addresses.map_err(DialErrorKind::Lookup)?;
        if requires_public_address {
            addresses =
                address_filter::filter_public(addresses).map_err(DialErrorKind::PrivateAddress)?;
        }
        let stream = connect::connect_happy_eyeballs(&addresses, target.port).await;
        stream.map_err(DialErrorKind::Connect)
    }

    /// This is best effort, because the proxy resolves the name again.
    async fn refuse_if_known_private(&self, host: &Host) -> Result<(), DialErrorKind> {
        let lookup = timeout(PROXIED_LOOKUP_TIMEOUT, self.resolver.resolve(host)).await;
        let addresses: Vec<IpAddr> = lookup.into_iter().flatten().flatten().collect();
        match addresses
            .into_iter()
            .find(|ip| !address_filter::is_public(*ip))
        {
            Some(address) => Err(DialErrorKind::PrivateAddress(address)),
            None => Ok(()),
        }
    }

    async fn handshake(
        &self,
        host: &Host,
        alpn: Alpn,
        stream: TcpStream,
    ) -> Result<TlsStream<Readahead<TcpStream>>, DialErrorKind> {
        let name = match host.ip() {
            Some(address) => ServerName::from(address),
            None => ServerName::try_from(host.as_str().to_owned())
                .map_err(|error| DialErrorKind::Tls(std::io::Error::other(error)))?,
        };
        let connector = match self.connector.get() {
            Some(connector) => connector,
            None => {
                let connector = self
                    .trust
                    .create_connector()
                    .await
                    .map_err(DialErrorKind::Tls)?;
                self.connector.get_or_init(|| connector)
            }
        };
        let handshake = connector
            .with_alpn(alpn.protocols())
            .connect(name, Readahead::new(stream));
        (handshake.await).map_err(|error| {
            DialErrorKind::from_handshake(error, client_certificate::has_request())
        })
    }
}

async fn run_with_timeout<T>(
    endpoint: &Endpoint,
    step: impl Future<Output = Result<T, DialErrorKind>>,
) -> Result<T, DialError> {
    let result = timeout(DIAL_TIMEOUT, step)
        .await
        .unwrap_or(Err(DialErrorKind::TimedOut));
    result
        .map_err(|fault| DialError::new(endpoint, fault))
        .inspect_err(|error| tracing::debug!("{error}"))
}
