//! Which cluster `--endpoints` lead to, when they disagree or some are silent.

use std::cmp::Reverse;

use crate::cluster::ClusterKey;

/// One endpoint's answer.
#[derive(Clone, Copy)]
pub struct Vote {
    pub cluster: ClusterKey,
    /// Whether that cluster advertises the endpoint's DNS name. A stranger can inherit an address, but not that.
    pub by_name: bool,
}

/// The cluster that more than half of the `endpoints` lead to.
pub fn majority(votes: &[Vote], endpoints: usize) -> Option<ClusterKey> {
    votes.iter().map(|vote| vote.cluster).find(|cluster| count(votes, *cluster) * 2 > endpoints)
}

pub fn elect(current: Option<ClusterKey>, votes: &[Vote], endpoints: usize) -> Option<ClusterKey> {
    let strongest = |votes_for: &dyn Fn(&&Vote) -> bool| {
        let eligible = votes.iter().filter(votes_for);
        eligible.min_by_key(|vote| Reverse((vote.by_name, count(votes, vote.cluster)))).map(|vote| vote.cluster)
    };
    majority(votes, endpoints).or_else(|| match current {
        Some(current) if count(votes, current) > 0 => Some(current),
        Some(current) => strongest(&|vote| vote.by_name).or(Some(current)),
        None => strongest(&|_| true),
    })
}

fn count(votes: &[Vote], cluster: ClusterKey) -> usize {
    votes.iter().filter(|vote| vote.cluster == cluster).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of three endpoints. A capital letter advertises the endpoint's name.
    fn home(current: Option<char>, answers: &str) -> Option<char> {
        let id = |letter: char| ClusterKey { twin: letter.to_ascii_lowercase() as u16, ..ClusterKey::NONE };
        let votes: Vec<_> =
            answers.chars().map(|letter| Vote { cluster: id(letter), by_name: letter.is_uppercase() }).collect();
        elect(current.map(id), &votes, 3).and_then(|key| char::from_u32(key.twin.into()))
    }

    #[test]
    fn a_stranger_at_one_address_does_not_take_over_even_while_the_rest_are_down() {
        for answers in ["baa", "ba", "b", ""] {
            assert_eq!(home(Some('a'), answers), Some('a'), "{answers}");
        }
    }

    #[test]
    fn a_cluster_that_has_most_endpoints_or_their_names_takes_over() {
        for answers in ["bbb", "abb", "B", "cB"] {
            assert_eq!(home(Some('a'), answers), Some('b'), "{answers}");
        }
        assert_eq!(home(Some('a'), "Ba"), Some('a'));
    }

    #[test]
    fn at_first_any_answer_will_do() {
        assert_eq!([home(None, ""), home(None, "b"), home(None, "bA")], [None, Some('b'), Some('a')]);
    }
}
