//! The SSRF address filter: distinguishes public addresses from internal and special-purpose ones.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{Ipv4Net, Ipv6Net};

const fn create_ipv4_net(octets: [u8; 4], prefix_length: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::from_octets(octets), prefix_length)
}

const fn create_ipv6_net(first: u16, second: u16, prefix_length: u8) -> Ipv6Net {
    Ipv6Net::new_assert(
        Ipv6Addr::new(first, second, 0, 0, 0, 0, 0, 0),
        prefix_length,
    )
}

/// The documentation ranges are omitted: they are not routed, and test networks use them.
const INTERNAL_V4: [Ipv4Net; 11] = [
    create_ipv4_net([0, 0, 0, 0], 8),        // this host
    create_ipv4_net([10, 0, 0, 0], 8),       // private
    create_ipv4_net([100, 64, 0, 0], 10),    // carrier-grade NAT, and Alibaba's metadata service
    create_ipv4_net([127, 0, 0, 0], 8),      // loopback
    create_ipv4_net([168, 63, 129, 16], 32), // Azure's host agent
    create_ipv4_net([169, 254, 0, 0], 16),   // link-local, and most metadata services
    create_ipv4_net([172, 16, 0, 0], 12),    // private
    create_ipv4_net([192, 0, 0, 0], 24),     // protocol assignments
    create_ipv4_net([192, 168, 0, 0], 16),   // private
    create_ipv4_net([198, 18, 0, 0], 15),    // benchmarking
    create_ipv4_net([224, 0, 0, 0], 3),      // multicast, reserved and broadcast
];

const GLOBAL_UNICAST: Ipv6Net = create_ipv6_net(0x2000, 0, 3);
/// Includes Teredo.
const PROTOCOL_ASSIGNMENTS: Ipv6Net = create_ipv6_net(0x2001, 0, 23);
const NAT64: Ipv6Net = create_ipv6_net(0x64, 0xff9b, 96);
const SIX_TO_FOUR: Ipv6Net = create_ipv6_net(0x2002, 0, 16);

/// Returns whether `address` is public. An IPv4-mapped, NAT64 or 6to4 address is classified by the
/// IPv4 address that it embeds.
pub fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => !INTERNAL_V4.iter().any(|range| range.contains(&address)),
        IpAddr::V6(address) => {
            let extract_ipv4 =
                |shift: u32| Ipv4Addr::from_bits((address.to_bits() >> shift) as u32);
            if NAT64.contains(&address) {
                is_public(extract_ipv4(0).into())
            } else if SIX_TO_FOUR.contains(&address) {
                is_public(extract_ipv4(80).into())
            } else {
                GLOBAL_UNICAST.contains(&address) && !PROTOCOL_ASSIGNMENTS.contains(&address)
            }
        }
    }
}

/// Returns the public addresses among `addresses`. If all are internal, the error is the first.
pub fn filter_public(addresses: Vec<IpAddr>) -> Result<Vec<IpAddr>, IpAddr> {
    let (public, internal): (Vec<_>, Vec<_>) = addresses.into_iter().partition(|ip| is_public(*ip));
    match internal.first() {
        Some(address) if public.is_empty() => Err(*address),
        _ => Ok(public),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_addresses(list: &str) -> Vec<IpAddr> {
        let fields = list.split_whitespace();
        fields.map(|field| field.parse().unwrap()).collect()
    }

    const INTERNAL: &str = "0.0.0.0 0.1.2.3 10.0.0.1 10.255.255.255 100.64.0.0 100.100.100.200
        127.0.0.1 127.255.0.9 168.63.129.16 169.254.169.254 172.16.0.1 172.31.255.255 192.0.0.192
        192.168.1.1 198.18.0.1 198.19.255.255 224.0.0.1 240.0.0.1 255.255.255.255";
    const PUBLIC: &str = "1.1.1.1 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 128.0.0.1
        168.63.129.17 172.15.255.255 172.32.0.0 192.169.0.1 198.20.0.0 203.0.113.7 223.255.255.255";

    #[test]
    fn embedded_ipv4_address_is_classified_like_plain_ipv4() {
        for (list, expected) in [(INTERNAL, false), (PUBLIC, true)] {
            for address in parse_addresses(list) {
                let IpAddr::V4(ipv4) = address else { panic!() };
                let bits = u128::from(ipv4.to_bits());
                let forms = [
                    address,
                    ipv4.to_ipv6_mapped().into(),
                    Ipv6Addr::from_bits(0x0064_ff9b << 96 | bits).into(),
                    Ipv6Addr::from_bits(0x2002 << 112 | bits << 80 | 1).into(),
                ];
                for form in forms {
                    assert_eq!(is_public(form), expected, "{form}");
                }
            }
        }
    }

    #[test]
    fn ipv6_is_public_only_if_global_unicast() {
        let internal = ":: ::1 ::8.8.8.8 ::ffff:0:a00:1 64:ff9b:1::808:808 100::1 2001::1
            2001:0:4136:e378:8000:63bf:3fff:fdd2 fc00::1 fd00:ec2::254 fe80::1 fec0::1 ff02::1";
        for address in parse_addresses(internal) {
            assert!(!is_public(address), "{address}");
        }
        for address in parse_addresses("2001:4860:4860::8888 2606:4700::1111 2a00:1450::1") {
            assert!(is_public(address), "{address}");
        }
    }

    #[test]
    fn filter_retains_only_public_addresses() {
        let mixed = parse_addresses("127.0.0.1 203.0.113.7 fe80::1");
        assert_eq!(filter_public(mixed), Ok(parse_addresses("203.0.113.7")));
        let internal = parse_addresses("10.0.0.1 ::1");
        assert_eq!(filter_public(internal.clone()), Err(internal[0]));
    }
}
