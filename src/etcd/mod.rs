//! All that is known about etcd's API: its methods, messages, member lists and errors.

pub mod access;
pub mod errors;
mod fields;
pub mod json;
mod member;
mod member_list;
pub mod messages;
mod method;
pub mod needs;
mod operation;
mod reply_start;
mod request_start;
mod responder;

pub use member::{ClusterId, Member, MemberId};
pub use member_list::{ClientUrls, ListFormat, MemberList};
pub use method::Method;
pub use operation::{Api, Operation, v2_key};
pub use reply_start::{Content, ReplyStart, WatchStart};
pub use request_start::{Key, KeyRange, RequestStart, Scope};
pub use responder::Responder;
