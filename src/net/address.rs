//! Hosts and ports, as flags, member lists and proxy requests spell them.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use http::uri::Authority;

const ETCD_PORT: u16 = 2379;

/// Why a flag's or an annotation's value cannot be parsed. It leaves the value out, since a URL may hold a password.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadValue {
    #[error("expected {0}")]
    Expected(&'static str),
    #[error("only http:// proxies can be captured")]
    ProxyScheme,
}

/// A DNS name in lower case, or an IP address without brackets, and a port.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct HostPort {
    pub host: String,
    pub port: u16,
}

impl HostPort {
    /// Reads an `--endpoints` entry. The scheme is ignored: members are always dialled with TLS.
    pub fn endpoint(text: &str) -> Result<Self, BadValue> {
        let text = text.trim();
        let authority = split_url(text).map_or(text, |(_, authority)| authority);
        Self::from_authority(authority, ETCD_PORT).ok_or(BadValue::Expected("HOST:PORT or https://HOST:PORT"))
    }

    /// Reads the host and port of an `http` or `https` URL.
    pub fn from_url(url: &str) -> Option<Self> {
        let (default_port, authority) = split_url(url)?;
        Self::from_authority(authority, default_port)
    }

    pub fn from_authority(text: &str, default_port: u16) -> Option<Self> {
        let text = text.rsplit('@').next()?;
        let authority: Authority = text.parse().ok()?;
        let port = match text.strip_prefix(authority.host())? {
            "" => default_port,
            rest => port(rest.strip_prefix(':')?).ok()?,
        };
        let is_ipv6 = |host: &&str| host.split('%').next().is_some_and(|ip| ip.parse::<Ipv6Addr>().is_ok());
        let bracketed = authority.host().strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let host = bracketed.filter(is_ipv6).unwrap_or(authority.host()).to_ascii_lowercase();
        (!host.is_empty() && !host.contains(['[', ']'])).then_some(Self { host, port })
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.host.parse().ok().map(|ip: IpAddr| ip.to_canonical())
    }

    /// The host, if it can be sent as SNI.
    pub fn server_name(&self) -> Option<&str> {
        (self.ip().is_none() && !self.is_local()).then_some(&self.host)
    }

    /// Whether the host means "this machine", whoever reads it.
    pub fn is_local(&self) -> bool {
        self.ip().map_or(self.host == "localhost", is_local)
    }
}

/// Whether the address means "this machine", whoever reads it.
pub fn is_local(ip: IpAddr) -> bool {
    ip.is_loopback() || ip.is_unspecified()
}

/// The name, and the same without what follows `.svc`. Certificates in Kubernetes usually leave that suffix out.
pub fn with_short_form(name: &str) -> impl Iterator<Item = &str> {
    [name].into_iter().chain(name.rfind(".svc.").map(|at| &name[..at + ".svc".len()]))
}

impl From<SocketAddr> for HostPort {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_string(), port: address.port() }
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

/// A socket address, with the SNI to send if a router at that address picks the server by name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NamedAddress {
    pub address: SocketAddr,
    pub name: Option<String>,
}

impl From<SocketAddr> for NamedAddress {
    fn from(address: SocketAddr) -> Self {
        Self { address, name: None }
    }
}

/// An HTTP proxy. Credentials in its URL are dropped on reading.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProxyAddress(pub HostPort);

impl ProxyAddress {
    pub fn parse(text: &str) -> Result<Self, BadValue> {
        let text = text.trim();
        let rest = match text.split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => rest,
            Some(_) => return Err(BadValue::ProxyScheme),
            None => text,
        };
        // A password may hold any character, so the host starts after the last `@`.
        let authority = rest.rsplit('@').next().unwrap_or(rest).trim_end_matches('/');
        HostPort::from_authority(authority, 80).map(Self).ok_or(BadValue::Expected("http://HOST:PORT"))
    }
}

pub fn port(text: &str) -> Result<u16, BadValue> {
    match text.trim().parse() {
        Ok(port @ 1..) => Ok(port),
        _ => Err(BadValue::Expected("a port from 1 to 65535")),
    }
}

/// The scheme's default port, and the authority.
fn split_url(url: &str) -> Option<(u16, &str)> {
    let (scheme, rest) = url.split_once("://")?;
    let default_port = match scheme.to_ascii_lowercase().as_str() {
        "http" => 80,
        "https" => 443,
        _ => return None,
    };
    Some((default_port, rest.split(['/', '?', '#']).next()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoints_are_read_in_every_form_that_etcdctl_takes() {
        for (text, expected) in [
            ("https://Etcd-0.ns.svc:12379/", "etcd-0.ns.svc:12379"),
            (" http://10.0.0.1:2379", "10.0.0.1:2379"),
            ("etcd", "etcd:2379"),
            ("[fd00::1]:4001", "[fd00::1]:4001"),
        ] {
            assert_eq!(HostPort::endpoint(text).unwrap().to_string(), expected);
        }
        for text in
            ["", "etcd:0", "etcd:99999", "etcd:x", "unix:///run/etcd", "a b", "fd00::1", "a[b]", "[etcd]:1", "[::1]]"]
        {
            assert!(HostPort::endpoint(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_proxy_keeps_no_credentials() {
        let named = ProxyAddress::parse("http://user:p@ss/w@proxy.corp:3128/").unwrap();
        assert_eq!(named.0.to_string(), "proxy.corp:3128");
        assert!(ProxyAddress::parse("socks5://proxy:1080").is_err());
    }
}
