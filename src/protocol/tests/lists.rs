//! Member lists: only the client URLs change.

use std::io::{Read, Write};

use super::member_list;
use crate::etcd::{ListFormat, Member, MemberList};
use crate::protocol::grpc;
use crate::protocol::list_body::{Encoding, ListBody, MAX_LIST, TOO_LARGE};

fn rewritten(format: ListFormat, encoding: Encoding, body: &[u8]) -> (Vec<Member>, Vec<u8>) {
    let (list, MemberList { members, .. }) = ListBody::parse(format, encoding, body).unwrap();
    let urls = members
        .iter()
        .map(|member| member.client_urls.iter().map(|url| url.replace("https://c", "http://C")).collect());
    let body = list.rewritten(&urls.collect());
    (members, body)
}

fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn json_and_text_keep_their_spacing_order_and_unknown_fields() {
    for (format, body, ids) in [
        (
            ListFormat::Json,
            r#"{"header":{"member_id":"1"},  "members":[{"ID":"18446744073709551615", "x":1.50, "clientURLs":[ "https://c:1", "https://c:2" ],"peerURLs":["https://p"]},{"ID":"2"}]}"#,
            &[u64::MAX][..],
        ),
        (
            ListFormat::Json,
            "{\"members\":[{\"clientURLs\":[\"https://c\"],\"ID\":3}],\"member\":{\"ID\":4,\"clientURLs\":[\"https://c4\"]}}\n",
            &[4, 3],
        ),
        (ListFormat::Json, r#"{"id":"ff","name":"https://n","clientURLs":["https://c:1"]}"#, &[255]),
        (ListFormat::Json, r#"{"id":"ff","clientURLs":null}"#, &[]),
        (ListFormat::Text, "https://c1:2379, https://c2:2379\n", &[0, 0]),
    ] {
        let (members, output) = rewritten(format, Encoding::Identity, body.as_bytes());
        assert_eq!(String::from_utf8(output).unwrap(), body.replace("https://c", "http://C"));
        assert_eq!(members.iter().map(|member| member.id.0).collect::<Vec<_>>(), ids);
    }
}

#[test]
fn a_compressed_list_is_compressed_again() {
    let [before, after] = ["https://c:2379", "http://C:2379"].map(|url| member_list(&[url.into()]));
    let (_, output) = rewritten(ListFormat::Grpc, Encoding::Gzip, &grpc::frame(true, &gzip(&before[5..])));
    let (compressed, message, _) = grpc::split_message(&output).unwrap();
    let mut plain = Vec::new();
    flate2::read::GzDecoder::new(message).read_to_end(&mut plain).unwrap();
    assert!(compressed && plain == after[5..]);

    // A stream may name an encoding and still send a message without it.
    assert_eq!(rewritten(ListFormat::Grpc, Encoding::Gzip, &before).1, after);
}

#[test]
fn a_small_body_that_inflates_past_the_limit_is_refused() {
    assert_eq!(
        ListBody::parse(ListFormat::Json, Encoding::Gzip, &gzip(&vec![b' '; MAX_LIST + 1])).err(),
        Some(TOO_LARGE)
    );
}

#[test]
fn a_list_of_more_than_256_urls_is_refused() {
    let parses = |count| {
        ListBody::parse(ListFormat::Grpc, Encoding::Identity, &member_list(&vec!["http://a".into(); count])).is_ok()
    };
    assert_eq!([256, 257].map(parses), [true, false]);
}
