//! Connects to a sibling: another container on one of the Docker networks of the sandbox's own.
//!
//! Whoever can start a container chooses Docker's names. So they apply only to tunnels and to plain
//! HTTP, which never carry a credential.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::Duration;

use futures_util::future::BoxFuture;
use hickory_proto::op::{Message, Query};
use hickory_proto::rr::{Name, RData, RecordType};
use tokio::net::{TcpSocket, TcpStream, UdpSocket};
use tokio::time::timeout;

use super::connect::set_socket_options;
use crate::base::host::{Endpoint, Host};

/// Docker answers for a container at once, but forwards any other name.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
/// The largest response to a query without EDNS.
const MAX_RESPONSE_BYTES: usize = 512;

/// Two non-blocking sockets in the network namespace of a sandbox's container.
pub struct ContainerSockets {
    /// UDP, connected to Docker's resolver.
    pub resolver: OwnedFd,
    /// TCP, not connected. It reaches only directly connected networks.
    pub stream: OwnedFd,
}

/// Returns new sockets, or `None` if the sandbox is not in a container.
pub type SocketSource = Box<dyn Fn() -> BoxFuture<'static, Option<ContainerSockets>> + Send + Sync>;

/// Connects to `endpoint`. Returns `None` if its host is not a sibling.
pub(super) async fn connect_sibling(
    create_sockets: &SocketSource,
    endpoint: &Endpoint,
) -> Option<io::Result<TcpStream>> {
    if !is_sibling_name(&endpoint.host) {
        return None;
    }
    let lookup = async {
        let sockets = create_sockets().await?;
        let address = resolve_name(sockets.resolver, &endpoint.host).await?;
        Some((sockets.stream, address))
    };
    let (socket, address) = timeout(LOOKUP_TIMEOUT, lookup).await.ok()??;
    let socket = TcpSocket::from_std_stream(socket.into());
    match socket
        .connect(SocketAddr::from((address, endpoint.port)))
        .await
    {
        // Docker forwarded the name, and the answer is outside the container's networks.
        Err(error) if error.kind() == ErrorKind::NetworkUnreachable => None,
        result => Some(result.and_then(set_socket_options)),
    }
}

/// Only a name with one label can be a sibling's, so that no alias captures a public name.
fn is_sibling_name(host: &Host) -> bool {
    !host.as_str().contains(['.', ':']) && !host.is_loopback()
}

fn is_sibling_address(address: &Ipv4Addr) -> bool {
    !(address.is_loopback() || address.is_link_local() || address.is_unspecified())
}

async fn resolve_name(socket: OwnedFd, host: &Host) -> Option<Ipv4Addr> {
    let socket = UdpSocket::from_std(socket.into()).ok()?;
    let mut query = Message::query();
    let name = Name::from_ascii(format!("{host}.")).ok()?;
    query.add_query(Query::query(name, RecordType::A));
    socket.send(&query.to_vec().ok()?).await.ok()?;
    let mut buffer = vec![0; MAX_RESPONSE_BYTES];
    // Without a resolver, the socket gets an ICMP error, which doesn't make it readable.
    let interest = tokio::io::Interest::READABLE | tokio::io::Interest::ERROR;
    let receive = || Ok(rustix::io::read(&socket, &mut buffer[..])?);
    let length = socket.async_io(interest, receive).await.ok()?;
    let response = Message::from_vec(&buffer[..length]).ok()?;
    let mut addresses = response.answers.iter().filter_map(|it| match &it.data {
        RData::A(address) => Some(address.0),
        _ => None,
    });
    addresses.find(is_sibling_address)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sibling_name_has_one_label() {
        for (host, expected) in [
            ("db", true),
            ("shop-db_1", true),
            ("pypi.org", false),
            ("localhost", false),
            ("10.0.0.1", false),
            ("[fd00::1]", false),
        ] {
            assert_eq!(is_sibling_name(&host.parse().unwrap()), expected, "{host}");
        }
    }

    #[test]
    fn sibling_address_excludes_loopback_and_link_local() {
        for (address, expected) in [
            ("172.18.0.2", true),
            ("127.0.0.11", false),
            ("0.0.0.0", false),
            ("169.254.169.254", false),
        ] {
            let is_accepted = is_sibling_address(&address.parse().unwrap());
            assert_eq!(is_accepted, expected, "{address}");
        }
    }
}
