//! Receives the `rtnetlink(7)` notifications of all sandboxes' network namespaces on one socket.
//!
//! With `NETLINK_LISTEN_ALL_NSID`, a socket gets those of each namespace that has an id in its own.
//! An id needs no descriptor, and does not keep its namespace alive.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    io::{self, IoSliceMut},
    os::fd::{AsRawFd, BorrowedFd, OwnedFd},
};

use anyhow::{Context, Result, ensure};
use interceptor_proxy::base::async_fd::register_readable;
use nix::{
    errno::Errno,
    sys::socket::{ControlMessageOwned, MsgFlags, recvmsg},
};
use parking_lot::Mutex;
use rustix::net::{
    AddressFamily, SocketFlags, SocketType, bind, netlink::SocketAddrNetlink, socket_with,
};
use tokio::io::{Interest, unix::AsyncFd};

use super::cgroup::socket_options;
use super::interface::rtnetlink::{RouteSocket, parse_netns_id};
use super::netlink::{MAX_REPLY_BYTES, read_bytes, take_message};

const GROUPS: [u32; 5] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_TC,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_NSID,
];
/// The offset of the interface index in `ifinfomsg`, `ifaddrmsg` and `tcmsg`.
const IFINDEX_OFFSET: usize = 4;

/// A namespace's id and an interface index. `None` is the engine's namespace, or every interface.
type Scope = (Option<i32>, Option<u32>);

/// Reports the sandboxes whose interfaces or tc filters change, or lose an address.
pub struct LinkWatcher {
    notifications: AsyncFd<OwnedFd>,
    requests: RouteSocket,
    /// False without `CAP_NET_BROADCAST`.
    has_all_namespaces: bool,
    table: Mutex<ScopeTable>,
}

#[derive(Default)]
struct ScopeTable {
    by_scope: BTreeSet<(Scope, String)>,
    by_sandbox: HashMap<String, Scope>,
}

impl ScopeTable {
    /// Returns the ids of the sandboxes whose scopes are from `first` to `last`.
    fn list_sandbox_ids(&self, first: Scope, last: Scope) -> impl Iterator<Item = String> {
        let entries = self.by_scope.range((first, String::new())..);
        (entries.take_while(move |(scope, _)| *scope <= last)).map(|(_, id)| id.clone())
    }

    /// Returns the ids of the sandboxes that a notification from the namespace `netns_id` concerns.
    fn find_affected(&self, netns_id: Option<i32>, message_type: u16, body: &[u8]) -> Vec<String> {
        match message_type {
            // A namespace loses its id before its interfaces are removed.
            libc::RTM_DELNSID => parse_netns_id(body).map_or_else(Vec::new, |id| {
                (self.list_sandbox_ids((Some(id), None), (Some(id), Some(u32::MAX)))).collect()
            }),
            // Each router advertisement renews an address.
            libc::RTM_NEWNSID | libc::RTM_NEWADDR => Vec::new(),
            _ => {
                let ifindex = read_bytes(body, IFINDEX_OFFSET).map(u32::from_ne_bytes);
                // The engine's namespace may have an id too, which its notifications then carry.
                let scopes = [(netns_id, None), (netns_id, ifindex), (None, ifindex)];
                let list = |scope| self.list_sandbox_ids(scope, scope);
                scopes.into_iter().flat_map(list).collect()
            }
        }
    }
}

impl LinkWatcher {
    /// Creates a watcher. Must be called within a Tokio runtime.
    pub fn new() -> Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, None)?;
        let group_mask = GROUPS.iter().map(|group| 1 << (group - 1)).sum();
        bind(&socket, &SocketAddrNetlink::new(0, group_mask))
            .context("can't subscribe to the changes of network interfaces")?;
        Ok(Self {
            has_all_namespaces: socket_options::enable_listen_all_nsid(&socket).is_ok(),
            notifications: register_readable(socket)?,
            requests: RouteSocket::open()?,
            table: Mutex::default(),
        })
    }

    /// Watches the interface `ifindex` of `netns`, replacing any previous watch for `sandbox_id`.
    /// `None` is the engine's namespace, or every interface.
    pub fn watch(
        &self,
        sandbox_id: &str,
        netns: Option<BorrowedFd>,
        ifindex: Option<u32>,
    ) -> Result<()> {
        self.unwatch(sandbox_id);
        ensure!(
            netns.is_none() || self.has_all_namespaces,
            "the engine needs CAP_NET_BROADCAST to watch another network namespace"
        );
        // The lock also keeps requests from interleaving.
        let mut table = self.table.lock();
        let netns_id = netns.map(|netns| self.requests.assign_netns_id(netns));
        let scope = (netns_id.transpose()?, ifindex);
        table.by_scope.insert((scope, sandbox_id.to_owned()));
        table.by_sandbox.insert(sandbox_id.to_owned(), scope);
        Ok(())
    }

    /// Removes the watch of `sandbox_id`, if it has one.
    pub fn unwatch(&self, sandbox_id: &str) {
        let mut table = self.table.lock();
        if let Some((sandbox_id, scope)) = table.by_sandbox.remove_entry(sandbox_id) {
            table.by_scope.remove(&(scope, sandbox_id));
        }
    }

    /// Waits for a notification, and returns the ids of the sandboxes that it concerns. After a
    /// loss of notifications, returns all ids.
    pub async fn wait_for_change(&self) -> Result<HashSet<String>> {
        let interest = Interest::READABLE | Interest::ERROR;
        let read = |socket: &OwnedFd| self.read_notification(socket);
        Ok(self.notifications.async_io(interest, read).await?)
    }

    fn read_notification(&self, socket: &OwnedFd) -> io::Result<HashSet<String>> {
        let (mut buffer, mut control) = ([0; MAX_REPLY_BYTES], nix::cmsg_space!(i32));
        let mut slices = [IoSliceMut::new(&mut buffer)];
        let flags = MsgFlags::empty();
        let result = recvmsg::<()>(socket.as_raw_fd(), &mut slices, Some(&mut control), flags);
        let table = self.table.lock();
        let datagram = match result {
            Ok(datagram) if !datagram.flags.contains(MsgFlags::MSG_TRUNC) => datagram,
            Ok(_) | Err(Errno::ENOBUFS) => {
                // Until its queue is empty, the socket drops notifications and reports no error.
                while rustix::io::read(socket, &mut [0; 1]).is_ok() {}
                return Ok(table.by_sandbox.keys().cloned().collect());
            }
            Err(errno) => return Err(errno.into()),
        };
        let netns_id = datagram.cmsgs()?.find_map(|message| match message {
            ControlMessageOwned::Unknown(it) => read_bytes(&it.data_bytes, 0),
            _ => None,
        });
        let (netns_id, length) = (netns_id.map(i32::from_ne_bytes), datagram.bytes);
        let (mut messages, mut sandbox_ids) = (&buffer[..length], HashSet::new());
        while let Some((message_type, body)) = take_message(&mut messages) {
            sandbox_ids.extend(table.find_affected(netns_id, message_type, body));
        }
        Ok(sandbox_ids)
    }
}
