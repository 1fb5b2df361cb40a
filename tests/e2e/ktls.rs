//! The paths on which the kernel encrypts. `--ktls on` makes each fail where it cannot.

use std::io::{ErrorKind, Read, Write};

use crate::data_path::{self, MIB};
use crate::lab::{Lab, Sidecar, TLS12, TLS13, connect, exchange, sh};
use crate::{held_replies, key_usage, tls_errors};

const ON: &str = "--ktls=on";
/// Together they are more than what counts as bulk.
const SMALL_CALLS: usize = 150;
const SMALL_CALL: usize = 8000;

#[tokio::test]
async fn in_l4_only_the_start_of_a_large_payload_passes_through_user_space() {
    let (spliced, copied) = data_path::large_values_arrive_exactly("--ktls=on --mode=l4").await;
    assert!(spliced > 12 * MIB && copied < spliced / 10, "{spliced} spliced, {copied} copied");
}

#[tokio::test]
async fn in_l7_only_heads_and_small_frames_pass_through_user_space() {
    let (spliced, copied) = data_path::large_values_arrive_exactly("--ktls=on --mode=l7").await;
    assert!(spliced > 11 * MIB && copied < spliced / 10, "{spliced} spliced, {copied} copied");
}

#[test]
fn every_cipher_carries_exact_bytes() {
    data_path::every_cipher_carries_exact_bytes(ON);
}

#[test]
fn tickets_resume_sessions() {
    data_path::tickets_resume_sessions(ON);
}

#[test]
fn close_notify_is_a_half_close_both_ways() {
    data_path::half_close_works_both_ways(ON);
}

#[test]
fn spliced_bytes_do_not_overtake_held_ones() {
    held_replies::held_bytes_keep_their_place(ON);
}

#[test]
fn alerts_are_counted() {
    tls_errors::alerts_are_counted(ON);
}

#[test]
fn tampering_is_noticed() {
    tls_errors::tampering_is_noticed(ON);
}

#[test]
fn a_key_update_is_followed_or_where_the_kernel_cannot_is_counted() {
    let lab = Lab::new();
    let server = lab.tls_server(TLS13, data_path::echo_with_key_updates);
    let sidecar = lab.sidecar(ON);
    if kernel_changes_keys() {
        data_path::assert_echoed(&server, b"other", MIB);
        // That app may have sent everything before the first update came. This one sends after each.
        let (mut app, mut echoed) = (connect(&server), [0; 5]);
        for word in [b"other", b"again", b"still"] {
            app.write_all(word).and_then(|()| app.read_exact(&mut echoed)).unwrap();
            assert_eq!(&echoed, word);
        }
        sh("grep -E 'TlsRxRekeyOk\\s+[1-9]' /proc/net/tls_stat; grep -E 'TlsTxRekeyOk\\s+[1-9]' /proc/net/tls_stat")
            .ok();
        sidecar.expect("tls_errors_total", 0);
    } else {
        assert_eq!(exchange(&server, b"hello").unwrap_err().kind(), ErrorKind::ConnectionReset);
        sidecar.expect("tls_errors_total reason=key_update_unsupported", 1);
    }
}

#[test]
fn a_key_update_is_sent_near_the_usage_limit_or_where_the_kernel_cannot_it_closes_between_calls() {
    if !kernel_changes_keys() {
        return key_usage::closed_between_calls(TLS13, ON);
    }
    let lab = Lab::new();
    let server = lab.tls_server(TLS13, |stream| data_path::echo(stream, false));
    let sidecar = key_usage::with_lowered_limit(ON);
    let updates = || sh("awk '/TlsTxRekeyOk/ {print $2}' /proc/net/tls_stat").ok().parse::<u32>().unwrap();
    let before = updates();
    data_path::assert_echoed(&server, b"other", 4 * MIB);
    assert!((3..=4).contains(&(updates() - before)));
    sidecar.expect("tls_errors_total", 0);
}

#[test]
fn with_tls_1_2_no_explicit_nonce_is_used_twice() {
    let lab = Lab::new();
    let (sender, nonces) = std::sync::mpsc::channel();
    let server = lab.tls_server(TLS12, move |stream| {
        // rustls may have read the first record along with the handshake's last, which has sequence number 0.
        stream.read_exact(&mut [0; 5]).and_then(|()| stream.write_all(b"!")).unwrap();
        let next_nonce = |_| {
            let mut head = [0; 5];
            stream.sock.read_exact(&mut head).unwrap();
            let mut record = vec![0; u16::from_be_bytes([head[3], head[4]]).into()];
            stream.sock.read_exact(&mut record).unwrap();
            stream.write_all(b"!").unwrap();
            u64::from_be_bytes(*record.first_chunk().unwrap())
        };
        sender.send((2..=9).map(next_nonce).collect::<Vec<_>>()).unwrap();
    });
    let _sidecar = lab.sidecar(ON);
    for _ in 0..4 {
        let mut app = connect(&server);
        (1..=9).for_each(|_| app.write_all(b"hello").and_then(|()| app.read_exact(&mut [0])).unwrap());
        // One starting value XOR the sequence number never repeats, and the handshake used that same rule.
        let starts: Vec<_> = (2..).zip(nonces.recv().unwrap()).map(|(sequence, nonce)| sequence ^ nonce).collect();
        assert_eq!(starts, [starts[0]; 8]);
    }
}

#[test]
fn a_spent_key_resets() {
    if !kernel_changes_keys() {
        key_usage::reset_at_the_limit(TLS13, ON);
    }
}

#[test]
fn small_calls_count_as_their_blocks() {
    key_usage::small_calls_count_as_their_blocks(TLS13, ON);
}

#[test]
fn auto_measures_both_paths_at_the_first_bulk_and_follows_its_figures() {
    let lab = Lab::new();
    let server = lab.tls_server(TLS13, |stream| data_path::echo(stream, false));
    let sidecar = lab.sidecar("");
    sidecar.expect("ktls_enabled", kernel_changes_keys().into());
    let before = handovers();
    make_small_calls(&server);
    assert_eq!(handovers(), before);
    sidecar.expect("bulk_path_chosen", 0);

    data_path::assert_echoed(&server, b"other", 6 * MIB);
    if !kernel_changes_keys() {
        assert_eq!(handovers(), before);
        return;
    }
    wait_for_trial(&sidecar);
    let copy = sidecar.metrics().sum("bulk_cpu_seconds path=copy");
    let splice = sidecar.metrics().sum("bulk_cpu_seconds path=splice");
    assert!(copy > 0.0 && splice > 0.0 && handovers() > before);
    let is_cheaper = splice <= 0.9 * copy;
    sidecar.expect("bulk_path_chosen path=splice", is_cheaper.into());
    let choice = if is_cheaper { "and in use for bulk transfers" } else { "and not in use" };
    let report = sh("etcd-sidecar doctor --verbose || true").ok();
    let words = Vec::from_iter(report.split_whitespace()).join(" ");
    assert!(words.contains(&format!("{choice}: a MiB takes")), "{report}");
    // The trial's own bytes are no app's.
    sidecar.expect("bytes_total direction=sent", (SMALL_CALLS * SMALL_CALL + 5 + 6 * MIB) as u64);

    let before = handovers();
    data_path::assert_echoed(&server, b"other", 6 * MIB);
    assert_eq!(handovers() > before, is_cheaper);
}

#[test]
fn auto_hands_over_only_bulk_and_only_if_it_chose_splice_and_loses_no_byte() {
    if !kernel_changes_keys() {
        return;
    }
    for chooses_splice in [false, true] {
        let lab = Lab::new();
        let servers =
            [false, true].map(|updates| lab.tls_server(TLS13, move |stream| data_path::echo(stream, updates)));
        sh("etcd-sidecar init").ok();
        let sidecar = Sidecar::run_as(2379, &format!("env LAB_CHOOSES_SPLICE={chooses_splice}"), "");
        data_path::assert_echoed(&servers[0], b"other", 6 * MIB);
        wait_for_trial(&sidecar);
        sidecar.expect("bulk_path_chosen path=splice", chooses_splice.into());

        for server in &servers {
            let before = handovers();
            make_small_calls(server);
            assert_eq!(handovers(), before);
            // Both directions are loaded at once, and the server's tags prove every record's number.
            for _ in 0..3 {
                data_path::assert_echoed(server, b"other", 6 * MIB);
            }
            assert_eq!(handovers() > before, chooses_splice);
        }
        sidecar.expect_that("bytes_total path=splice", |bytes| (bytes > 0.0) == chooses_splice);
        sidecar.expect("tls_errors_total", 0);
    }
}

#[tokio::test]
async fn auto_carries_etcds_large_values_exactly_while_it_measures() {
    data_path::large_values_arrive_exactly("--mode=l7").await;
}

#[test]
fn member_lists_are_still_rewritten() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = lab.sidecar(ON);
    sidecar.expect("ktls_enabled", 1);
    for list in
        ["etcdctl --endpoints $M0 --dial-timeout 60s --command-timeout 60s member list", "curl -fsS $M0/v2/members"]
    {
        assert!(sh(list).ok().contains("http://10.79.0.10:2379"));
    }
}

#[test]
fn an_apps_own_tls_is_ended_in_the_kernel_and_spliced() {
    let sidecar = crate::app_tls::large_values_and_lists_arrive_whole(&Lab::new(), ON);
    sidecar.expect_that("bytes_total path=splice", |bytes| bytes > MIB as f64);
}

fn make_small_calls(server: &str) {
    let mut app = connect(server);
    let mut message = [b'o'; SMALL_CALL];
    for _ in 0..SMALL_CALLS {
        app.write_all(&message).and_then(|()| app.read_exact(&mut message)).unwrap();
    }
}

#[track_caller]
fn wait_for_trial(sidecar: &Sidecar) {
    sidecar.wait_for("kernel TLS is");
    assert!(sidecar.output().contains("of CPU with it"), "{}", sidecar.output());
}

/// How many sockets have given their sending key to the kernel.
fn handovers() -> u64 {
    sh("awk '/^TlsTxSw/ {print $2}' /proc/net/tls_stat").ok().parse().unwrap()
}

fn kernel_changes_keys() -> bool {
    std::fs::read_to_string("/proc/thread-self/net/tls_stat").unwrap().contains("Rekey")
}
