//! Lists and aborts, through `sock_diag(7)`, the IP sockets that exist before a cgroup is attached.
//!
//! The kernel lists a socket once it is bound or connected, with the id of the cgroup in which it
//! was created.

use std::{
    collections::HashSet,
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::Path,
};

use anyhow::Result;
use rustix::{io::Errno, net::netlink};

use super::hierarchy::{Cgroup, ignore_gone};
use super::netns::{CURRENT_NETNS_PATH, run_in_netns};
use crate::capture::netlink::{NetlinkSocket, find_attribute, read_bytes};

const LIST_REQUEST: (u16, i32) = (20, libc::NLM_F_DUMP);
const DESTROY_REQUEST: (u16, i32) = (21, libc::NLM_F_ACK);
const INET_DIAG_CGROUP_ID: u16 = 21;
const ANY_STATE: u32 = u32::MAX;
/// `ESTABLISHED`, `SYN_SENT`, `SYN_RECV`, `FIN_WAIT1`, `CLOSE_WAIT`, `LAST_ACK` and `CLOSING`.
const SENDING_STATES: u32 = 1 << 1 | 1 << 2 | 1 << 3 | 1 << 4 | 1 << 8 | 1 << 9 | 1 << 11;
/// The sizes of `inet_diag_sockid` and `inet_diag_msg`.
const SOCKET_ID_BYTES: usize = 48;
const DIAG_MESSAGE_BYTES: usize = 72;

/// Returns the inode numbers of the TCP and UDP sockets that were created outside `cgroup`.
/// Searches the engine's network namespace and the namespaces of `threads`.
pub(super) fn list_external_sockets(cgroup: &Cgroup, threads: &[u32]) -> Result<HashSet<u64>> {
    let subtree_ids = cgroup.list_subtree_ids()?;
    let mut inodes = HashSet::new();
    for client in SockDiagClient::open_per_netns(threads)? {
        for protocol in [libc::IPPROTO_TCP, libc::IPPROTO_UDP] {
            let sockets = client.list_sockets(protocol, ANY_STATE)?.into_iter();
            let external = sockets.filter(|socket| !subtree_ids.contains(&socket.cgroup_id));
            inodes.extend(external.map(|socket| u64::from(socket.inode)));
        }
    }
    Ok(inodes)
}

/// Aborts the TCP connections of `cgroup`, which discards their queued data.
pub(super) fn abort_connections(cgroup: &Cgroup) -> Result<()> {
    let threads = cgroup.list_thread_ids()?;
    if threads.is_empty() {
        return Ok(());
    }
    let subtree_ids = cgroup.list_subtree_ids()?;
    for client in SockDiagClient::open_per_netns(&threads)? {
        for socket in client.list_sockets(libc::IPPROTO_TCP, SENDING_STATES)? {
            if subtree_ids.contains(&socket.cgroup_id) {
                client.abort_socket(&socket)?;
            }
        }
    }
    Ok(())
}

struct SocketInfo {
    family: u8,
    id: [u8; SOCKET_ID_BYTES],
    inode: u32,
    /// The cgroup in which the socket was created, or 0 for a closed connection (`TIME_WAIT`).
    cgroup_id: u64,
}

impl SocketInfo {
    fn parse(message: &[u8]) -> Option<Self> {
        let cgroup_id = find_attribute(message.get(DIAG_MESSAGE_BYTES..)?, INET_DIAG_CGROUP_ID);
        Some(Self {
            family: *message.first()?,
            id: read_bytes(message, 4)?,
            inode: u32::from_ne_bytes(read_bytes(message, DIAG_MESSAGE_BYTES - 4)?),
            cgroup_id: (cgroup_id.and_then(|id| read_bytes(id, 0))).map_or(0, u64::from_ne_bytes),
        })
    }
}

/// A `NETLINK_SOCK_DIAG` socket, which queries the network namespace in which it was opened.
struct SockDiagClient(NetlinkSocket);

impl SockDiagClient {
    /// Opens one client in the engine's network namespace, and one in each other namespace that
    /// contains one of `threads`.
    fn open_per_netns(threads: &[u32]) -> Result<Vec<Self>> {
        let mut seen_netns_inodes = HashSet::from([fs::metadata(CURRENT_NETNS_PATH)?.ino()]);
        let mut maps = vec![Self::open()?];
        for thread in threads {
            let path = Path::new("/proc").join(thread.to_string()).join("ns/net");
            if let Some(namespace) = ignore_gone(File::open(path))?
                && seen_netns_inodes.insert(namespace.metadata()?.ino())
            {
                maps.push(run_in_netns(&namespace, Self::open)?);
            }
        }
        Ok(maps)
    }

    fn open() -> Result<Self> {
        Ok(Self(NetlinkSocket::open(Some(netlink::SOCK_DIAG))?))
    }

    fn list_sockets(&self, protocol: i32, states: u32) -> io::Result<Vec<SocketInfo>> {
        let mut sockets = Vec::new();
        for family in [libc::AF_INET, libc::AF_INET6] {
            sockets.extend(self.send_request(
                LIST_REQUEST,
                family as u8,
                protocol,
                states,
                &[0; SOCKET_ID_BYTES],
            )?);
        }
        Ok(sockets)
    }

    fn abort_socket(&self, socket: &SocketInfo) -> io::Result<()> {
        let tcp = libc::IPPROTO_TCP;
        match self.send_request(DESTROY_REQUEST, socket.family, tcp, ANY_STATE, &socket.id) {
            // The connection was closed after it was listed.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESTALE)) => {
                Ok(())
            }
            result => result.map(drop),
        }
    }

    /// Sends an `inet_diag_req_v2`, and returns the sockets in its replies.
    fn send_request(
        &self,
        (message_type, flags): (u16, i32),
        family: u8,
        protocol: i32,
        states: u32,
        id: &[u8; SOCKET_ID_BYTES],
    ) -> io::Result<Vec<SocketInfo>> {
        let request: [&[u8]; 3] = [&[family, protocol as u8, 0, 0], &states.to_ne_bytes(), id];
        let replies = self.0.send_request(message_type, flags, &request)?;
        let parse = |reply: &Vec<u8>| SocketInfo::parse(reply).ok_or(Errno::BADMSG.into());
        replies.iter().map(parse).collect()
    }
}
