//! Why a rule is wider than what the log shows.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    Patroni,
    Kubernetes,
    Leased,
    Contended,
    Watched,
    LeaseHolder,
    Generated,
    Folder,
    Range,
    Depth,
    TooLong,
    TooMany,
}

/// The two ways in which one right may be wider. With neither, it is just what was seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Widening {
    /// Why the right is there, if no call used it.
    pub right: Option<Reason>,
    /// Why it is for more keys.
    pub keys: Option<Reason>,
}

impl Reason {
    pub fn text(self) -> &'static str {
        match self {
            Self::Patroni => "the calls are Patroni's, and any of its members may have to lead the cluster",
            Self::Kubernetes => {
                "the calls are kube-apiserver's, which stores any kind of object and compacts the history"
            }
            Self::Leased => "delete, since the holder of a leased key may give it up before the lease ends",
            Self::Contended => "watch, since a lock that was free may have to be waited for",
            Self::Watched => "read, since a watcher that falls behind must read the keys again",
            Self::LeaseHolder => "the holder of a lease may have to renew it, look it up or revoke it",
            Self::Generated => "a key ends in a name, an address or an id that will differ next time",
            Self::Folder => "the app used several keys in this folder",
            Self::Range => "the app used a range of keys, which a rule cannot name",
            Self::Depth => "--depth has cut the keys",
            Self::TooLong => "a key is longer than 512 bytes",
            Self::TooMany => "there were too many keys to list",
        }
    }
}

impl Widening {
    /// For two needs that have come to the same right and keys. It keeps the better-founded one.
    pub fn merge(&mut self, other: Self) {
        if other.count() < self.count() {
            *self = other;
        }
    }

    pub fn reasons(self) -> impl Iterator<Item = Reason> {
        self.right.into_iter().chain(self.keys)
    }

    fn count(self) -> usize {
        self.reasons().count()
    }
}
