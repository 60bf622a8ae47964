//! The `rtnetlink(7)` requests for links, routes, tc filters and namespace ids.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
};

use rustix::io::Errno;

use crate::capture::netlink::{NetlinkSocket, encode_attribute, find_attribute, read_bytes};

/// The interface index of `lo` in every network namespace.
pub const LOOPBACK_IFINDEX: u32 = 1;

const CREATE: i32 = libc::NLM_F_ACK | libc::NLM_F_CREATE;
/// The sizes of `ifinfomsg`, `rtmsg`, `tcmsg` and the padded `rtgenmsg`.
const LINK_HEADER_BYTES: usize = 16;
const ROUTE_HEADER_BYTES: usize = 12;
const TC_HEADER_BYTES: usize = 20;
const NETNS_HEADER_BYTES: usize = 4;

const NETNSA_NSID: u16 = 1;
const NETNSA_FD: u16 = 3;
const VETH_INFO_PEER: u16 = 1;
const IFLA_XDP_ATTACHED: u16 = 2;
const FRA_IIFNAME: u16 = 3;
const FR_ACT_TO_TBL: u8 = 1;
const RTNH_F_ONLINK: u32 = 4;
const TCA_BPF_CLASSID: u16 = 3;
const TCA_BPF_FD: u16 = 6;
const TCA_BPF_NAME: u16 = 7;
const TCA_BPF_FLAGS: u16 = 8;
const TCA_BPF_FLAG_ACT_DIRECT: u32 = 1;
const CLSACT_HANDLE: u32 = 0xffff_0000;
const CLSACT_PARENT: u32 = 0xffff_fff1;

const FILTER_HANDLE: u32 = 1;
/// The `tcm_info` of the engine's filters: the first priority, and every protocol.
const FILTER_INFO: u32 = 1 << 16 | (libc::ETH_P_ALL as u16).to_be() as u32;

/// A hook of the `clsact` qdisc. The discriminant is the parent handle of its filters.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Direction {
    Ingress = 0xffff_fff2,
    Egress = 0xffff_fff3,
}

/// The properties of a network interface.
pub struct Link {
    pub index: u32,
    pub name: String,
    /// The driver's name, such as `veth` or `tun`. It is empty for a physical device.
    pub kind: String,
    /// `None` if its frames have no Ethernet header.
    pub mac: Option<[u8; 6]>,
    pub mtu: u32,
    /// True for a port of a bridge, a bond or a VRF.
    pub has_master: bool,
    pub has_xdp_program: bool,
}

impl Link {
    fn parse(message: &[u8]) -> Option<Self> {
        let attributes = message.get(LINK_HEADER_BYTES..)?;
        let find = |attribute_type| find_attribute(attributes, attribute_type);
        let find_nested = |outer_type, inner_type| find_attribute(find(outer_type)?, inner_type);
        let is_ethernet = read_bytes(message, 2)? == libc::ARPHRD_ETHER.to_ne_bytes();
        let kind = find_nested(libc::IFLA_LINKINFO, libc::IFLA_INFO_KIND);
        Some(Self {
            index: u32::from_ne_bytes(read_bytes(message, 4)?),
            name: decode_string(find(libc::IFLA_IFNAME)?),
            kind: decode_string(kind.unwrap_or_default()),
            mac: (find(libc::IFLA_ADDRESS).filter(|_| is_ethernet))
                .and_then(|address| read_bytes(address, 0)),
            mtu: u32::from_ne_bytes(read_bytes(find(libc::IFLA_MTU)?, 0)?),
            has_master: find(libc::IFLA_MASTER).is_some(),
            has_xdp_program: find_nested(libc::IFLA_XDP, IFLA_XDP_ATTACHED)
                .is_some_and(|mode| mode != [0]),
        })
    }
}

/// One end of a new veth pair.
pub struct VethEnd<'a> {
    pub index: u32,
    pub name: &'a str,
}

/// A `NETLINK_ROUTE` socket.
pub struct RouteSocket(NetlinkSocket);

impl RouteSocket {
    /// Opens a socket in the calling thread's network namespace.
    pub fn open() -> io::Result<Self> {
        NetlinkSocket::open(None).map(Self)
    }

    /// Returns the interface `index`, or `None` if there is none.
    pub fn get_link(&self, index: u32) -> io::Result<Option<Link>> {
        self.request_link(&[&encode_link_header(index, 0, 0)])
    }

    /// Returns the interface `name`, or `None` if there is none.
    pub fn find_link(&self, name: &str) -> io::Result<Option<Link>> {
        let name = encode_string(libc::IFLA_IFNAME, name);
        self.request_link(&[&encode_link_header(0, 0, 0), &name])
    }

    /// Returns the interfaces whose driver is `kind`, or all if that is `None`.
    pub fn list_links(&self, kind: Option<&str>) -> io::Result<Vec<Link>> {
        let mut request = encode_link_header(0, 0, 0);
        if let Some(kind) = kind {
            let link_info = encode_string(libc::IFLA_INFO_KIND, kind);
            request.extend(encode_attribute(libc::IFLA_LINKINFO, link_info));
        }
        let replies = (self.0).send_request(libc::RTM_GETLINK, libc::NLM_F_DUMP, &[&request])?;
        let links = replies.iter().filter_map(|it| Link::parse(it));
        // The kernel ignores the filter if that driver is not loaded.
        Ok(Vec::from_iter(
            links.filter(|link| kind.is_none_or(|kind| link.kind == kind)),
        ))
    }

    /// Returns the id of `netns` in this socket's namespace. Assigns one if it has none.
    pub fn assign_netns_id(&self, netns: BorrowedFd) -> io::Result<i32> {
        let header = [0; NETNS_HEADER_BYTES];
        let netns = encode_attribute(NETNSA_FD, netns.as_raw_fd().to_ne_bytes());
        let any_id = encode_attribute(NETNSA_NSID, (-1_i32).to_ne_bytes());
        match self.send(
            libc::RTM_NEWNSID,
            libc::NLM_F_ACK,
            &[&header, &netns, &any_id],
        ) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            result => result?,
        }
        let replies =
            (self.0).send_request(libc::RTM_GETNSID, libc::NLM_F_ACK, &[&header, &netns])?;
        Ok((replies.first().and_then(|it| parse_netns_id(it))).ok_or(Errno::BADMSG)?)
    }

    fn request_link(&self, request: &[&[u8]]) -> io::Result<Option<Link>> {
        match (self.0).send_request(libc::RTM_GETLINK, libc::NLM_F_ACK, request) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
            replies => {
                let link = replies?.first().and_then(|reply| Link::parse(reply));
                Ok(Some(link.ok_or(Errno::BADMSG)?))
            }
        }
    }

    /// Sets the interface flags in `mask` to their values in `flags`.
    pub fn set_link_flags(&self, index: u32, flags: i32, mask: i32) -> io::Result<()> {
        let header = encode_link_header(index, flags, mask);
        self.send(libc::RTM_SETLINK, libc::NLM_F_ACK, &[&header])
    }

    /// Creates a veth pair that is down, with `peer` in the namespace `peer_netns`.
    pub fn create_veth(
        &self,
        end: &VethEnd,
        peer: &VethEnd,
        peer_netns: BorrowedFd,
        mtu: u32,
    ) -> io::Result<()> {
        let encode_end = |end: &VethEnd| {
            [
                encode_link_header(end.index, 0, 0),
                encode_string(libc::IFLA_IFNAME, end.name),
                encode_attribute(libc::IFLA_MTU, mtu.to_ne_bytes()),
                // The default allocates queues for each CPU.
                encode_attribute(libc::IFLA_NUM_TX_QUEUES, 1_u32.to_ne_bytes()),
                encode_attribute(libc::IFLA_NUM_RX_QUEUES, 1_u32.to_ne_bytes()),
            ]
            .concat()
        };
        let netns = encode_attribute(libc::IFLA_NET_NS_FD, peer_netns.as_raw_fd().to_ne_bytes());
        let peer = encode_attribute(VETH_INFO_PEER, [encode_end(peer), netns].concat());
        let link_info = [
            encode_string(libc::IFLA_INFO_KIND, "veth"),
            encode_attribute(libc::IFLA_INFO_DATA, peer),
        ];
        let link_info = encode_attribute(libc::IFLA_LINKINFO, link_info.concat());
        let flags = CREATE | libc::NLM_F_EXCL;
        self.send(libc::RTM_NEWLINK, flags, &[&encode_end(end), &link_info])
    }

    /// Adds `address` to the interface `index`.
    pub fn add_address(&self, index: u32, address: [u8; 4], prefix_length: u8) -> io::Result<()> {
        let request: [&[u8]; 3] = [
            &[libc::AF_INET as u8, prefix_length, 0, 0],
            &index.to_ne_bytes(),
            &encode_attribute(libc::IFA_LOCAL, address),
        ];
        self.send(libc::RTM_NEWADDR, CREATE, &request)
    }

    /// Returns the index of the interface through which `destination` is routed, if it has a route.
    pub fn get_route_interface(&self, destination: [u8; 4]) -> Option<u32> {
        let header = encode_route_header(32, 0, 0, 0, 0);
        let request: [&[u8]; 2] = [&header, &encode_attribute(libc::RTA_DST, destination)];
        let replies = (self.0).send_request(libc::RTM_GETROUTE, libc::NLM_F_ACK, &request);
        let reply = replies.ok()?.pop()?;
        let index = find_attribute(reply.get(ROUTE_HEADER_BYTES..)?, libc::RTA_OIF)?;
        read_bytes(index, 0).map(u32::from_ne_bytes)
    }

    /// Adds a default route through the interface `index`, with `gateway` assumed to be on its link.
    pub fn add_default_route(&self, index: u32, gateway: [u8; 4]) -> io::Result<()> {
        let (table, scope) = (libc::RT_TABLE_MAIN, libc::RT_SCOPE_UNIVERSE);
        let request: [&[u8]; 3] = [
            &encode_route_header(0, table, scope, libc::RTN_UNICAST, RTNH_F_ONLINK),
            &encode_attribute(libc::RTA_GATEWAY, gateway),
            &encode_attribute(libc::RTA_OIF, index.to_ne_bytes()),
        ];
        self.send(libc::RTM_NEWROUTE, CREATE, &request)
    }

    /// Makes every destination local for the packets that arrive on the interface `name`.
    pub fn add_local_route(&self, name: &str) -> io::Result<()> {
        const TABLE: u8 = 100;
        let route: [&[u8]; 2] = [
            &encode_route_header(0, TABLE, libc::RT_SCOPE_HOST, libc::RTN_LOCAL, 0),
            &encode_attribute(libc::RTA_OIF, LOOPBACK_IFINDEX.to_ne_bytes()),
        ];
        self.send(libc::RTM_NEWROUTE, CREATE, &route)?;
        // A `fib_rule_hdr` has the layout of an `rtmsg`, with the action in place of the type.
        let rule: [&[u8]; 2] = [
            &encode_route_header(0, TABLE, 0, FR_ACT_TO_TBL, 0),
            &encode_string(FRA_IIFNAME, name),
        ];
        self.send(libc::RTM_NEWRULE, CREATE, &rule)
    }

    /// Adds the `clsact` qdisc to the interface `index`, unless it has it.
    pub fn add_clsact(&self, index: u32) -> io::Result<()> {
        let header = encode_tc_header(index, CLSACT_HANDLE, CLSACT_PARENT, 0);
        let kind = encode_string(libc::TCA_KIND, "clsact");
        self.send(libc::RTM_NEWQDISC, CREATE, &[&header, &kind])
    }

    /// Removes the filter that [`Self::set_filter`] has attached to a hook.
    pub fn remove_filter(&self, index: u32, direction: Direction) -> io::Result<()> {
        let header = encode_tc_header(index, 0, direction as u32, FILTER_INFO);
        self.send(libc::RTM_DELTFILTER, libc::NLM_F_ACK, &[&header])
    }

    /// Attaches `program` as the first filter of a hook, or replaces that filter atomically. The
    /// filter outlives this process.
    pub fn set_filter(
        &self,
        (index, direction): (u32, Direction),
        program: BorrowedFd,
        name: &str,
        class_id: u16,
    ) -> io::Result<()> {
        let options = [
            encode_attribute(TCA_BPF_FD, program.as_raw_fd().to_ne_bytes()),
            encode_string(TCA_BPF_NAME, name),
            encode_attribute(TCA_BPF_FLAGS, TCA_BPF_FLAG_ACT_DIRECT.to_ne_bytes()),
            encode_attribute(TCA_BPF_CLASSID, u32::from(class_id).to_ne_bytes()),
        ];
        let request: [&[u8]; 3] = [
            &encode_tc_header(index, FILTER_HANDLE, direction as u32, FILTER_INFO),
            &encode_string(libc::TCA_KIND, "bpf"),
            &encode_attribute(libc::TCA_OPTIONS, options.concat()),
        ];
        self.send(libc::RTM_NEWTFILTER, CREATE, &request)
    }

    /// Returns the name of each eBPF filter of a hook, and the kind of each other filter.
    pub fn list_filters(&self, index: u32, direction: Direction) -> io::Result<Vec<String>> {
        let header = encode_tc_header(index, 0, direction as u32, 0);
        let replies = (self.0).send_request(libc::RTM_GETTFILTER, libc::NLM_F_DUMP, &[&header])?;
        let parse_name = |reply: &Vec<u8>| {
            let attributes = reply.get(TC_HEADER_BYTES..)?;
            // Each priority also has an entry that is not a filter, and has no options.
            let options = find_attribute(attributes, libc::TCA_OPTIONS)?;
            let kind = decode_string(find_attribute(attributes, libc::TCA_KIND)?);
            let name = find_attribute(options, TCA_BPF_NAME).filter(|_| kind == "bpf");
            Some(name.map_or(kind, decode_string))
        };
        Ok(replies.iter().filter_map(parse_name).collect())
    }

    fn send(&self, message_type: u16, flags: i32, request: &[&[u8]]) -> io::Result<()> {
        self.0.send_request(message_type, flags, request).map(drop)
    }
}

/// Returns the namespace id in the `RTM_NEWNSID` or `RTM_DELNSID` message `body`.
pub fn parse_netns_id(body: &[u8]) -> Option<i32> {
    let id = find_attribute(body.get(NETNS_HEADER_BYTES..)?, NETNSA_NSID)?;
    read_bytes(id, 0).map(i32::from_ne_bytes)
}

fn encode_link_header(index: u32, flags: i32, mask: i32) -> Vec<u8> {
    let words = [0, index, flags.cast_unsigned(), mask.cast_unsigned()];
    words.map(u32::to_ne_bytes).concat()
}

fn encode_route_header(prefix_length: u8, table: u8, scope: u8, kind: u8, flags: u32) -> Vec<u8> {
    let family = libc::AF_INET as u8;
    let fields = [family, prefix_length, 0, 0, table, 0, scope, kind];
    [&fields[..], &flags.to_ne_bytes()].concat()
}

fn encode_tc_header(index: u32, handle: u32, parent: u32, info: u32) -> Vec<u8> {
    let words = [0, index, handle, parent, info];
    words.map(u32::to_ne_bytes).concat()
}

fn encode_string(attribute_type: u16, text: &str) -> Vec<u8> {
    encode_attribute(attribute_type, [text.as_bytes(), &[0]].concat())
}

fn decode_string(value: &[u8]) -> String {
    String::from_utf8_lossy(value.strip_suffix(&[0]).unwrap_or(value)).into_owned()
}
