//! An app's own handshakes, by the shape of their records.

use super::harness::{Script, assert_splits_agree, assert_unchanged};
use crate::protocol::Side::{self, App, Member};
use crate::protocol::{Event, Notice, Observer, Protocol};

/// Each record is its sender, its type, its length, and the value of all its bytes.
fn is_refused(records: &[&[(Side, u8, u16, u8)]]) -> bool {
    let record = |(from, kind, length, byte): (Side, u8, u16, u8)| {
        (from, [&[kind, 3, 3], &length.to_be_bytes()[..], &vec![byte; length.into()]].concat())
    };
    let script: Script = records.concat().into_iter().map(record).collect();
    let transcript = assert_splits_agree(|| Observer::new(Protocol::Tls, false), &script, &[1, 2, 3]).unwrap();
    assert_unchanged(&script, &transcript);
    transcript.events == [Event::Notice(Notice::AppTlsRefused)]
}

#[test]
fn only_an_alert_in_answer_to_the_apps_certificate_is_a_refusal() {
    let hellos = &[(App, 22, 300, 0), (Member, 22, 90, 0), (Member, 20, 1, 1), (Member, 23, 700, 0)][..];
    let (finished, alert) = (&[(App, 20, 1, 1), (App, 23, 53, 0)][..], &[(Member, 23, 19, 0)][..]);
    assert!(is_refused(&[hellos, finished, &[(App, 23, 80, 0)], alert]));
    assert!(is_refused(&[&hellos[..3], hellos, finished, alert]), "after a retried hello");
    assert!(is_refused(&[&hellos[..2], &[(App, 22, 7, 0), (Member, 21, 2, 42)]]), "in TLS 1.2");

    assert!(!is_refused(&[hellos, finished, &[(Member, 23, 200, 0)], alert]), "a reply, and then the close");
    assert!(!is_refused(&[hellos, finished, &[(App, 23, 19, 0)], alert]), "the app closes first");
    assert!(!is_refused(&[&hellos[..1], &[(Member, 21, 2, 70)]]), "a health check's ancient hello");
}
