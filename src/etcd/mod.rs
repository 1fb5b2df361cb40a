//! All that is known about etcd's API: its methods, messages, member lists and errors.

pub mod errors;
pub mod json;
mod member;
mod member_list;
pub mod messages;
mod method;
mod operation;
mod responder;

pub use member::{ClusterId, Member, MemberId};
pub use member_list::{ClientUrls, ListFormat, MemberList};
pub use method::Method;
pub use operation::{Api, Operation, v2_key};
pub use responder::Responder;
