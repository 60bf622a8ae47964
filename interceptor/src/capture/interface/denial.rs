//! Describes a frame that the programs denied, for the audit log.

use interceptor_common::{
    DenialEvent,
    guest::{DENIED_ETHER_TYPE, DENIED_IP_HEADER},
};

/// Returns what the guest attempted, such as `UDP to 192.0.2.1:443`.
pub fn describe_denial(event: &DenialEvent) -> String {
    const ICMP: u32 = libc::IPPROTO_ICMP as u32;
    const UDP: u32 = libc::IPPROTO_UDP as u32;
    const IPV6: u32 = DENIED_ETHER_TYPE + libc::ETH_P_IPV6 as u32;
    const VLAN: u32 = DENIED_ETHER_TYPE + libc::ETH_P_8021Q as u32;
    let destination = event.destination.to_socket_addr();
    let ip = destination.ip();
    match event.protocol {
        ICMP => format!("ICMP to {ip}"),
        UDP => format!("UDP to {destination}"),
        DENIED_IP_HEADER => format!("a fragment or IP options to {ip}"),
        IPV6 => "an IPv6 packet".to_owned(),
        VLAN => "a frame with a VLAN tag".to_owned(),
        code @ DENIED_ETHER_TYPE.. => {
            format!("a frame with EtherType {:#06x}", code - DENIED_ETHER_TYPE)
        }
        protocol => format!("IP protocol {protocol} to {ip}"),
    }
}
