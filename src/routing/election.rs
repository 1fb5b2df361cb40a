//! Which cluster `--endpoints` lead to, when they disagree or some are silent. That is the default cluster.

use std::cmp::Reverse;

use crate::membership::{Answer, ClusterKey};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DefaultCluster {
    WithIds(ClusterKey),
    /// A server that reports no ids, such as kine or etcd's grpc-proxy.
    WithoutIds,
}

/// One endpoint's answer.
#[derive(Clone, Copy)]
pub struct Vote {
    pub cluster: DefaultCluster,
    /// Whether that cluster advertises the endpoint's DNS name. Pod IPs are reused by other clusters; DNS names are not.
    pub by_name: bool,
}

impl DefaultCluster {
    pub fn of(answer: &Answer) -> Self {
        answer.cluster().map_or(Self::WithoutIds, Self::WithIds)
    }

    pub fn key(self) -> Option<ClusterKey> {
        match self {
            Self::WithIds(key) => Some(key),
            Self::WithoutIds => None,
        }
    }
}

/// The cluster that more than half of the `endpoints` lead to.
pub fn majority(votes: &[Vote], endpoints: usize) -> Option<DefaultCluster> {
    votes.iter().map(|vote| vote.cluster).find(|cluster| count(votes, *cluster) * 2 > endpoints)
}

/// With no majority the current cluster stays, unless it answers nowhere and another has an endpoint's name.
pub fn elect(current: Option<DefaultCluster>, votes: &[Vote], endpoints: usize) -> Option<DefaultCluster> {
    if let Some(winner) = majority(votes, endpoints) {
        return Some(winner);
    }
    let strongest = votes.iter().min_by_key(|vote| Reverse((vote.by_name, count(votes, vote.cluster))));
    let Some(current) = current else { return strongest.map(|vote| vote.cluster) };
    match strongest {
        Some(vote) if vote.by_name && count(votes, current) == 0 => Some(vote.cluster),
        _ => Some(current),
    }
}

fn count(votes: &[Vote], cluster: DefaultCluster) -> usize {
    votes.iter().filter(|vote| vote.cluster == cluster).count()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::membership::MemberKey;

    /// Holds an election among three endpoints. A capital letter is a cluster that advertises the endpoint's name.
    fn elected(current: Option<char>, answers: &str) -> Option<char> {
        let id = |letter: char| DefaultCluster::WithIds(MemberKey::of(letter.to_ascii_lowercase().into(), 1).cluster);
        let votes: Vec<_> =
            answers.chars().map(|letter| Vote { cluster: id(letter), by_name: letter.is_uppercase() }).collect();
        char::from_u32(elect(current.map(id), &votes, 3)?.key()?.id.0 as u32)
    }

    #[test]
    fn a_stranger_at_one_address_does_not_take_over_even_while_the_rest_are_down() {
        for answers in ["baa", "ba", "b", ""] {
            assert_eq!(elected(Some('a'), answers), Some('a'), "{answers}");
        }
    }

    #[test]
    fn a_cluster_that_has_most_endpoints_or_their_names_takes_over() {
        for answers in ["bbb", "abb", "B", "cB"] {
            assert_eq!(elected(Some('a'), answers), Some('b'), "{answers}");
        }
        assert_eq!(elected(Some('a'), "Ba"), Some('a'));
    }

    #[test]
    fn at_first_any_answer_will_do() {
        assert_eq!([elected(None, ""), elected(None, "b"), elected(None, "bA")], [None, Some('b'), Some('a')]);
    }
}
