//! How each format's reader hands over the members of a list.

use crate::etcd::Member;

/// Is shown each member in turn, and answers with its new client URLs.
pub type Editor<'a> = dyn FnMut(Member) -> Vec<String> + 'a;
