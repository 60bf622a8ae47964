//! Fetches DNS records that `getaddrinfo` can't return, and caches them for one sandbox.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hickory_proto::op::{Message, MessageType, Query, ResponseCode};
use hickory_proto::rr::{Name, RData, RecordType};
use parking_lot::Mutex;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::resolve::run_lookup_hook;
use crate::base::host::Host;
use crate::base::scheduler;

/// A name is fetched at most once in this time, whatever its TTL, so that the sandbox can't
/// signal to its name server through the rate of its queries.
const ANSWER_LIFETIME: Duration = Duration::from_secs(30);
const FAILURE_LIFETIME: Duration = Duration::from_secs(5);
const MAX_CACHED_ANSWERS: usize = 64;
const MAX_RESPONSE_BYTES: usize = 16 * 1024;
const SERVER_TIMEOUT: Duration = Duration::from_secs(2);
/// The limit of the C library's resolver.
const MAX_NAME_SERVERS: usize = 3;
const DNS_PORT: u16 = 53;

/// The records of one name and type. `None` if no name server answered.
pub(crate) type Records = Option<Arc<[RData]>>;

/// Each answer with its expiry time.
type Answers = HashMap<(Host, RecordType), (Records, Instant)>;

/// One sandbox's answers.
#[derive(Default)]
pub(crate) struct RecordCache {
    answers: Arc<Mutex<Answers>>,
    /// Held during a fetch, so that a sandbox occupies one thread at most.
    fetch_lock: Arc<tokio::sync::Mutex<()>>,
}

impl RecordCache {
    /// Returns the records of `record_type` for `name`. The query has no other input.
    pub async fn get_or_fetch(&self, name: &Host, record_type: RecordType) -> Records {
        let key = (name.clone(), record_type);
        if let Some(records) = self.get_cached(&key) {
            return records;
        }
        let guard = self.fetch_lock.clone().lock_owned().await;
        if let Some(records) = self.get_cached(&key) {
            return records;
        }
        // An eviction would let the sandbox cause a fetch at any time.
        if self.answers.lock().len() >= MAX_CACHED_ANSWERS {
            return None;
        }
        let answers = self.answers.clone();
        // The thread owns the lock and stores the answer, so that cancellation skips neither.
        let fetch = scheduler::spawn_blocking(move || {
            let records = fetch_records(&key.0, record_type);
            let lifetime = (records.as_ref()).map_or(FAILURE_LIFETIME, |_| ANSWER_LIFETIME);
            (answers.lock()).insert(key, (records.clone(), Instant::now() + lifetime));
            drop(guard);
            records
        });
        fetch.await.ok()?
    }

    fn get_cached(&self, key: &(Host, RecordType)) -> Option<Records> {
        let (mut answers, now) = (self.answers.lock(), Instant::now());
        answers.retain(|_, (_, expires_at)| *expires_at > now);
        answers.get(key).map(|(records, _)| records.clone())
    }
}

fn fetch_records(name: &Host, record_type: RecordType) -> Records {
    run_lookup_hook();
    let mut query = Message::query();
    let name = Name::from_ascii(format!("{name}.")).ok()?;
    query.add_query(Query::query(name, record_type));
    query.metadata.recursion_desired = true;
    let configuration = std::fs::read("/etc/resolv.conf").unwrap_or_default();
    let servers = parse_name_servers(&String::from_utf8_lossy(&configuration));
    let response = servers.into_iter().find_map(|server| {
        let response = exchange(SocketAddr::new(server, DNS_PORT), &query).ok()?;
        let code = response.metadata.response_code;
        matches!(code, ResponseCode::NoError | ResponseCode::NXDomain).then_some(response)
    })?;
    // The filter also drops the CNAME records that lead to the answer.
    let records = response.answers.into_iter().map(|record| record.data);
    Some((records.filter(|data| data.record_type() == record_type)).collect())
}

/// Returns the name servers in the text of a `resolv.conf`, or the default one.
fn parse_name_servers(configuration: &str) -> Vec<IpAddr> {
    let servers = configuration.lines().filter_map(|line| {
        let address = line.strip_prefix("nameserver")?.split_whitespace().next()?;
        address.parse().ok()
    });
    let servers = Vec::from_iter(servers.take(MAX_NAME_SERVERS));
    match servers.is_empty() {
        true => vec![Ipv4Addr::LOCALHOST.into()],
        false => servers,
    }
}

/// Sends `query` to `server` over UDP, and again over TCP if the response is truncated.
fn exchange(server: SocketAddr, query: &Message) -> io::Result<Message> {
    let bytes = query.to_vec().map_err(io::Error::other)?;
    let mut buffer = vec![0; MAX_RESPONSE_BYTES];
    let socket = connect_udp(server)?;
    socket.set_read_timeout(Some(SERVER_TIMEOUT))?;
    socket.send(&bytes)?;
    let length = socket.recv(&mut buffer)?;
    // The TC bit. A truncated message may not parse.
    if buffer[2] & 0x02 == 0 {
        return parse_response(&buffer[..length], query);
    }
    let mut stream = TcpStream::connect_timeout(&server, SERVER_TIMEOUT)?;
    stream.set_read_timeout(Some(SERVER_TIMEOUT))?;
    stream.write_all(&[&(bytes.len() as u16).to_be_bytes(), &bytes[..]].concat())?;
    let mut length = [0; 2];
    stream.read_exact(&mut length)?;
    let response = buffer.get_mut(..u16::from_be_bytes(length).into());
    let response = response.ok_or(ErrorKind::InvalidData)?;
    stream.read_exact(response)?;
    parse_response(response, query)
}

/// The proxy may not call `bind`, which the standard library's constructor does.
fn connect_udp(server: SocketAddr) -> io::Result<UdpSocket> {
    let family = match server {
        SocketAddr::V4(_) => AddressFamily::INET,
        SocketAddr::V6(_) => AddressFamily::INET6,
    };
    let socket = rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    rustix::net::connect(&socket, &server)?;
    Ok(socket.into())
}

fn parse_response(bytes: &[u8], query: &Message) -> io::Result<Message> {
    let response = Message::from_vec(bytes).map_err(io::Error::other)?;
    let is_match = response.metadata.message_type == MessageType::Response
        && response.metadata.id == query.metadata.id
        && response.queries == query.queries;
    Ok(is_match.then_some(response).ok_or(ErrorKind::InvalidData)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn name_servers_are_parsed_with_loopback_default() {
        let text = "# nameserver 192.0.2.1\nsearch a\nnameserver\t192.0.2.2 # b\r\nnameserver ::1";
        let expected: [IpAddr; 2] = ["192.0.2.2", "::1"].map(|it| it.parse().unwrap());
        assert_eq!(parse_name_servers(text), expected);
        assert_eq!(parse_name_servers(""), [Ipv4Addr::LOCALHOST]);
    }
}
