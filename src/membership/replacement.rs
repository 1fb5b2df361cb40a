//! Whether a cluster that no longer answers is gone for good, or only down.
//!
//! It is gone if a new cluster that is no twin advertises most of its URLs, or if other clusters answer at all of its
//! addresses. Having most of its member names counts too, at one of its addresses or after a long silence.

use std::time::Duration;

use crate::etcd::Member;

/// Two clusters may well have the same names, so names alone decide only after this long.
const NAMESAKE_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// What is known of a cluster that answers at none of its addresses.
pub struct Silence<'a> {
    pub members: &'a [Member],
    pub duration: Duration,
    pub addresses: usize,
    /// At how many of them another cluster answers.
    pub taken: usize,
}

/// A cluster that has answered since the silence began.
#[derive(Clone, Copy)]
pub struct Successor<'a> {
    pub members: &'a [Member],
    pub is_twin: bool,
}

impl Silence<'_> {
    pub fn is_final(&self, successors: &[Successor<'_>]) -> bool {
        self.taken > 0 && self.taken == self.addresses
            // With no list to compare, time is all there is to go by.
            || self.members.is_empty() && self.duration >= NAMESAKE_TIMEOUT
            || successors.iter().any(|successor| self.is_replaced_by(*successor))
    }

    fn is_replaced_by(&self, Successor { members: list, is_twin }: Successor<'_>) -> bool {
        let most = |holds: &dyn Fn(&Member) -> bool| {
            self.members.iter().filter(|member| holds(member)).count() * 2 > self.members.len()
        };
        let endpoints: Vec<_> = list.iter().flat_map(Member::endpoints).filter(|url| !url.is_local()).collect();
        // Twins always have the same peer URLs, so for them that proves nothing.
        !is_twin && most(&|member| member.endpoints().iter().any(|endpoint| endpoints.contains(endpoint)))
            || (self.taken > 0 || self.duration >= NAMESAKE_TIMEOUT)
                && most(&|member| list.iter().any(|other| other.name == member.name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(name: &str, host: &str) -> Successor<'static> {
        let member = |n: u8| Member {
            name: format!("{name}-{n}"),
            client_urls: vec![format!("https://{host}-{n}:2379"), "https://localhost:2379".into()],
            ..Member::default()
        };
        Successor { members: Vec::from_iter((0..3).map(member)).leak(), is_twin: false }
    }

    fn silence(taken: usize, duration: Duration) -> Silence<'static> {
        Silence { members: list("etcd", "old").members, duration, addresses: 3, taken }
    }

    #[test]
    fn a_cluster_at_the_same_urls_replaces_it_at_once() {
        assert!(silence(0, Duration::ZERO).is_final(&[list("other", "old")]));
    }

    #[test]
    fn a_twin_does_not_replace_it_by_its_urls() {
        assert!(!silence(0, NAMESAKE_TIMEOUT / 2).is_final(&[Successor { is_twin: true, ..list("etcd", "old") }]));
    }

    #[test]
    fn a_cluster_with_no_list_outlasts_a_short_outage() {
        let is_final = |duration| Silence { members: &[], ..silence(0, duration) }.is_final(&[list("etcd", "old")]);
        assert!(!is_final(NAMESAKE_TIMEOUT / 2) && is_final(NAMESAKE_TIMEOUT));
    }

    #[test]
    fn a_namesake_replaces_it_only_with_an_address_or_after_a_long_time() {
        let namesake = [list("etcd", "new")];
        assert!(!silence(0, NAMESAKE_TIMEOUT / 2).is_final(&namesake));
        assert!(silence(1, Duration::ZERO).is_final(&namesake) && silence(0, NAMESAKE_TIMEOUT).is_final(&namesake));
    }

    #[test]
    fn an_outage_is_never_final_until_every_address_is_taken() {
        let stranger = [list("other", "new")];
        assert!(!silence(2, NAMESAKE_TIMEOUT * 100).is_final(&stranger));
        assert!(silence(3, Duration::ZERO).is_final(&[]));
    }
}
