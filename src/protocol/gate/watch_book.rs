//! The watches of one Watch stream, each judged by itself.
//!
//! Clients match replies to create requests by their order, and drop a reply's fragments when another reply comes
//! between them. So the sidecar never answers out of turn. It has etcd refuse or cancel the watch, and then changes the
//! reason in etcd's reply.

use std::collections::VecDeque;

use prost::Message;

use super::judge::{Judge, Ruling, WatchPlace};
use crate::etcd::access::{Access, Need};
use crate::etcd::messages::{WatchCreateRequest, WatchId, WatchReply, WatchRequest, watch_request};
use crate::etcd::needs::{self, Request, Unreadable};
use crate::etcd::{Operation, WatchStart};

/// The id in the reply for a watch that was not created.
const NO_WATCH: i64 = -1;

pub struct WatchBook {
    operation: Operation,
    /// The create requests that have no reply yet.
    asked: VecDeque<Asked>,
    /// Sorted by id.
    open: Vec<(i64, Watch)>,
    /// How many replies are awaited that must be changed.
    awaited: usize,
    /// About how much memory the watches take.
    size: usize,
    /// Set once a request has gone on that could not be read, as it may in an audit. Its watch is not known.
    has_unread_request: bool,
}

enum Asked {
    Allowed(Watch),
    /// With the reason.
    Denied(String),
}

struct Watch {
    needs: Vec<Need>,
    /// `None` once it is being cancelled.
    place: Option<WatchPlace>,
    /// The reason, if a new policy is cancelling it.
    revoked: Option<String>,
}

/// What becomes of a request or a reply.
#[derive(Debug, PartialEq, Eq)]
pub enum Fate {
    Pass,
    Replace(Vec<u8>),
    /// The whole stream is denied, with this message.
    EndStream(String),
}

/// What the stream's owner must do after a call of the book's.
#[derive(Default)]
pub struct Chores {
    /// Lines for the access log.
    pub verdicts: Vec<Access>,
    /// Requests to send to the member.
    pub cancels: Vec<Vec<u8>>,
}

impl WatchBook {
    pub fn new(operation: Operation) -> Self {
        Self { operation, asked: VecDeque::new(), open: Vec::new(), awaited: 0, size: 0, has_unread_request: false }
    }

    pub fn request(&mut self, request: Result<Request, Unreadable>, judge: &dyn Judge, chores: &mut Chores) -> Fate {
        let request = match request {
            Ok(request) => request,
            // It may or may not be a create request, so later replies could not be matched.
            Err(problem) => return self.deny_unread(problem, judge, chores),
        };
        // etcd takes requests in order, so this watch is gone before the next one is created.
        if let Some(position) = request.cancels.and_then(|id| self.position(id).ok()) {
            self.open[position].1.place = None;
        }
        if request.needs.is_empty() {
            return Fate::Pass;
        }
        let (ruling, place) = judge.rule_on_watch(self.operation, &request.needs);
        chores.verdicts.push(Access { operations: request.needs.clone(), verdict: ruling.verdict() });
        if let Ruling::Denied(reason) = ruling {
            self.size += reason.len();
            self.awaited += 1;
            self.asked.push_back(Asked::Denied(reason));
            return Fate::Replace(hopeless_request());
        }
        if judge.has_policy() {
            let watch = Watch { needs: request.needs, place: Some(place), revoked: None };
            self.size += watch.size();
            self.asked.push_back(Asked::Allowed(watch));
        }
        Fate::Pass
    }

    pub fn reply(&mut self, reply: &WatchStart, judge: &dyn Judge, chores: &mut Chores) -> Fate {
        if reply.created {
            return self.created(reply, judge, chores);
        }
        let Some(position) = self.position(reply.id).ok().filter(|_| reply.canceled) else { return Fate::Pass };
        let (_, watch) = self.open.remove(position);
        self.size -= watch.size();
        let Some(reason) = watch.revoked else { return Fate::Pass };
        self.awaited -= 1;
        Fate::Replace(cancellation(reply, reply.id, reason))
    }

    /// After a change of policy, cancels the watches that it denies.
    pub fn check_again(&mut self, judge: &dyn Judge, chores: &mut Chores) -> Fate {
        if self.has_unread_request && judge.is_enforcing() {
            return self.deny_unread(Unreadable("an earlier request on this stream could not be read"), judge, chores);
        }
        for position in 0..self.open.len() {
            self.check_one(position, judge, chores);
        }
        Fate::Pass
    }

    /// Whether one of the next replies must be changed.
    pub fn awaits_reply(&self) -> bool {
        self.awaited > 0
    }

    pub fn size(&self) -> usize {
        self.size
    }

    fn created(&mut self, reply: &WatchStart, judge: &dyn Judge, chores: &mut Chores) -> Fate {
        let asked = self.asked.pop_front();
        if self.asked.is_empty() {
            self.asked = VecDeque::new();
        }
        match asked {
            Some(Asked::Denied(reason)) => {
                self.size -= reason.len();
                self.awaited -= 1;
                if reply.canceled {
                    return Fate::Replace(cancellation(reply, NO_WATCH, reason));
                }
                // A server that is not etcd may watch the empty range's key.
                return Fate::EndStream(reason);
            }
            Some(Asked::Allowed(watch)) => match self.position(reply.id) {
                Err(position) if !reply.canceled => {
                    // Most streams have one watch, and thousands of streams may be open.
                    self.open.reserve_exact(self.open.is_empty().into());
                    self.open.insert(position, (reply.id, watch));
                    // The policy may have changed since it was asked for.
                    self.check_one(position, judge, chores);
                }
                _ => self.size -= watch.size(),
            },
            None => {}
        }
        Fate::Pass
    }

    fn check_one(&mut self, position: usize, judge: &dyn Judge, chores: &mut Chores) {
        let (id, watch) = &mut self.open[position];
        if watch.revoked.is_some() || !judge.is_enforcing() || judge.allows(self.operation, &watch.needs) {
            return;
        }
        let ruling = judge.rule(self.operation, &watch.needs);
        chores.verdicts.push(Access { operations: watch.needs.clone(), verdict: ruling.verdict() });
        if let Ruling::Denied(reason) = ruling {
            watch.revoked = Some(reason);
            watch.place = None;
            self.awaited += 1;
            let cancel = watch_request::Request::CancelRequest(WatchId { watch_id: *id });
            chores.cancels.push(WatchRequest { request: Some(cancel) }.encode_to_vec());
        }
    }

    fn deny_unread(&mut self, problem: Unreadable, judge: &dyn Judge, chores: &mut Chores) -> Fate {
        let operations = needs::unknown();
        let ruling = judge.rule(self.operation, &operations);
        chores.verdicts.push(Access { operations, verdict: ruling.verdict() });
        self.has_unread_request = true;
        match ruling {
            Ruling::Denied(reason) => Fate::EndStream(format!("{reason}: {problem}")),
            Ruling::Allowed | Ruling::WouldDeny => Fate::Pass,
        }
    }

    fn position(&self, id: i64) -> Result<usize, usize> {
        self.open.binary_search_by_key(&id, |(own, _)| *own)
    }
}

impl Watch {
    fn size(&self) -> usize {
        size_of::<Self>() + self.needs.iter().map(Need::size).sum::<usize>()
    }
}

/// etcd refuses a range that ends before it starts. The end must not be a zero byte, which means every later key.
fn hopeless_request() -> Vec<u8> {
    WatchRequest::create(WatchCreateRequest { key: vec![0xff], range_end: vec![1], ..Default::default() })
        .encode_to_vec()
}

fn cancellation(original: &WatchStart, watch_id: i64, cancel_reason: String) -> Vec<u8> {
    let WatchStart { header, created, .. } = *original;
    WatchReply { header, watch_id, created, canceled: true, cancel_reason, ..Default::default() }.encode_to_vec()
}
