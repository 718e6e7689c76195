//! Addresses that the daemon never fetches from, since they hand out the machine's own credentials.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// Cloud metadata services that are not link-local: Alibaba's, Oracle's and Azure's.
const METADATA_V4: [Ipv4Addr; 3] =
    [Ipv4Addr::new(100, 100, 100, 200), Ipv4Addr::new(192, 0, 0, 192), Ipv4Addr::new(168, 63, 129, 16)];

pub fn is_forbidden(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local() || METADATA_V4.contains(&address),
        IpAddr::V6(address) => match address.segments() {
            // Amazon's and Google's.
            [0xfd00, 0xec2, ..] | [0xfd20, 0xce, ..] => true,
            // An IPv4 address inside: mapped, compatible, or translated by NAT64.
            [0, 0, 0, 0, 0, 0 | 0xffff, ..] | [0x64, 0xff9b, ..] => is_forbidden(last_four_bytes(address).into()),
            _ => address.is_unicast_link_local(),
        },
    }
}

fn last_four_bytes(address: Ipv6Addr) -> Ipv4Addr {
    let [.., a, b, c, d] = address.octets();
    Ipv4Addr::new(a, b, c, d)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn link_local_and_metadata_addresses_are_forbidden_in_every_spelling() {
        let forbidden = "169.254.169.254 169.254.0.1 100.100.100.200 168.63.129.16 fe80::1 fd00:ec2::254 fd20:ce::254 \
                         ::ffff:169.254.169.254 ::169.254.169.254 64:ff9b::a9fe:a9fe";
        for address in forbidden.split(' ') {
            assert!(is_forbidden(address.parse().unwrap()), "{address}");
        }
        for address in "127.0.0.1 ::1 10.0.0.1 169.253.0.1 192.0.2.1 fd00::1 2001:db8::1 ::ffff:10.0.0.1".split(' ') {
            assert!(!is_forbidden(address.parse().unwrap()), "{address}");
        }
    }
}
