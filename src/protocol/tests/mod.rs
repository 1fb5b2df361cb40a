//! The observers, driven through their one interface.

mod against_h2;
mod gate;
mod gated;
mod harness;
mod http1;
mod http2;
mod lists;
mod messages;
mod own_tls;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::{Event, grpc};
use crate::etcd::messages::Member;
use harness::Script;

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(2379), failure_persistence: None, ..Config::default() }
}

/// Sizes for [`harness::Harness::play`].
fn splits() -> impl Strategy<Value = Vec<usize>> {
    vec(prop_oneof![0..12_usize, 0..300_usize], 1..12)
}

/// A script with some bytes overwritten.
fn damaged(script: Script) -> impl Strategy<Value = Script> {
    vec(any::<(prop::sample::Index, prop::sample::Index, u8)>(), 0..4).prop_map(move |faults| {
        let mut script = script.clone();
        for (step, position, byte) in faults {
            *position.get_mut(&mut step.get_mut(&mut script).1) = byte;
        }
        script
    })
}

/// Each finished call, as its method and code.
fn calls(events: &[Event]) -> Vec<String> {
    let call = |event: &Event| match event {
        Event::Finished(call) => Some(format!("{} {}", call.operation.label(), call.code)),
        _ => None,
    };
    events.iter().filter_map(call).collect()
}

/// A gRPC MemberList reply from member 7 of cluster 9, with a field that this project does not know.
fn member_list(urls: &[String]) -> Vec<u8> {
    let mut message = vec![0x0a, 4, 0x08, 9, 0x10, 7];
    for (id, url) in (1..).zip(urls) {
        let member = Member {
            id,
            name: format!("https://name-{id}"),
            peer_urls: vec!["https://peer:2380".into()],
            client_urls: vec![url.clone()],
            is_learner: false,
        };
        let with_unknown = [prost::Message::encode_to_vec(&member), vec![0x78, 1]].concat();
        prost::encoding::bytes::encode(2, &with_unknown, &mut message);
    }
    grpc::frame(false, &message)
}
