//! How each format's reader hands over the members of a list.

use crate::etcd::Member;

/// Called with each member in turn. Returns that member's new client URLs.
pub type Editor<'a> = dyn FnMut(Member) -> Vec<String> + 'a;
