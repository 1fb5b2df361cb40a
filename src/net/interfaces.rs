//! This network namespace's own addresses.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use nix::net::if_::{InterfaceFlags, if_nametoindex};

/// It may wait for a lock that the whole node shares, so the relay's thread must not call it.
pub fn own_addresses() -> io::Result<Vec<IpAddr>> {
    let interfaces = nix::ifaddrs::getifaddrs()
        .map_err(|error| io::Error::other(format!("cannot list the network interfaces ({error})")))?;
    let addresses = interfaces.filter_map(|interface| {
        let address = interface.address?;
        let v4 = address.as_sockaddr_in().map(|address| address.ip().into());
        v4.or(address.as_sockaddr_in6().map(|address| address.ip().into()))
    });
    Ok(addresses.collect())
}

/// The interfaces that have an IP address, except loopback. It may wait as [`own_addresses`] does.
pub fn interface_indexes() -> io::Result<BTreeSet<u32>> {
    let mut indexes = BTreeSet::new();
    for interface in nix::ifaddrs::getifaddrs()? {
        let Some(address) = interface.address else { continue };
        let is_ip = address.as_sockaddr_in().is_some() || address.as_sockaddr_in6().is_some();
        if is_ip && !interface.flags.contains(InterfaceFlags::IFF_LOOPBACK) {
            indexes.extend(if_nametoindex(interface.interface_name.as_str()).ok());
        }
    }
    Ok(indexes)
}

/// The loopback address of each family that is among `own`, which is where REDIRECT delivers.
pub fn loopbacks(own: &[IpAddr]) -> Vec<IpAddr> {
    let v6 = Some(Ipv6Addr::LOCALHOST.into()).filter(|ip| own.contains(ip));
    [Ipv4Addr::LOCALHOST.into()].into_iter().chain(v6).collect()
}
