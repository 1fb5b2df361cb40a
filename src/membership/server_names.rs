//! The names that are known to lead to one address. Plain data.

use std::net::SocketAddr;

use super::keys::MemberKey;
use crate::net::{HostPort, NamedAddress};

pub struct ServerNames {
    pub address: SocketAddr,
    pub of_endpoints: Vec<String>,
    pub of_members: Vec<(MemberKey, String)>,
}

impl ServerNames {
    /// The SNI for a connection that has no name of its own.
    pub fn first(&self) -> Option<&str> {
        let of_members = self.own().chain(&self.of_members).map(|(_, name)| name);
        self.of_endpoints.iter().chain(of_members).next().map(String::as_str)
    }

    /// Whether several members are here, each under a name of its own.
    pub fn is_ambiguous(&self) -> bool {
        let mut members = self.own().map(|(member, _)| member);
        members.next().is_some_and(|first| members.any(|other| other != first))
    }

    /// The address as `endpoint` leads to it. The name is kept only where it may matter, so that one
    /// member is not probed once for each of its names.
    pub fn by(&self, endpoint: &HostPort) -> NamedAddress {
        let name = endpoint.server_name().filter(|_| self.may_be_router());
        NamedAddress { address: self.address, name: name.map(str::to_owned) }
    }

    /// The address with each of the names of the `wanted` members. The result is never empty.
    pub fn by_members(&self, wanted: impl Fn(MemberKey) -> bool) -> Vec<NamedAddress> {
        let names = self.own().filter(|(member, _)| self.may_be_router() && wanted(*member));
        let named: Vec<_> =
            names.map(|(_, name)| NamedAddress { address: self.address, name: Some(name.clone()) }).collect();
        if named.is_empty() { vec![self.address.into()] } else { named }
    }

    fn may_be_router(&self) -> bool {
        self.of_endpoints.len() > 1 || self.is_ambiguous()
    }

    /// Without a name that several advertise, such as a Service's.
    fn own(&self) -> impl Iterator<Item = &(MemberKey, String)> {
        let is_own = |(member, name): &&(MemberKey, String)| {
            self.of_members.iter().all(|other| other.1 != *name || other.0 == *member)
        };
        self.of_members.iter().filter(is_own)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(advertised: &[(u64, &str)]) -> ServerNames {
        let of_members = advertised.iter().map(|(id, name)| (MemberKey::of(1, *id), (*name).to_owned()));
        ServerNames {
            address: "10.0.0.1:2379".parse().unwrap(),
            of_endpoints: Vec::new(),
            of_members: of_members.collect(),
        }
    }

    #[test]
    fn only_several_members_own_names_make_an_address_ambiguous() {
        let headless = names(&[(1, "service"), (1, "a"), (1, "a.svc"), (2, "service")]);
        assert!(!headless.is_ambiguous() && headless.by_members(|_| true)[0].name.is_none());
        assert_eq!(headless.first(), Some("a"));

        let router = names(&[(1, "a"), (2, "b")]);
        assert!(router.is_ambiguous());
        assert_eq!(router.by_members(|responder| responder.member.0 == 2)[0].name.as_deref(), Some("b"));
    }
}
