//! Detects from TLS record headers that the member rejected an app's own handshake.

use super::{Flow, Notice, Report, Side, Sides, Tape};

const HEADER: usize = 5;
const CHANGE_CIPHER_SPEC: u8 = 20;
const ALERT: u8 = 21;
const HANDSHAKE: u8 = 22;
const ENCRYPTED: u8 = 23;
/// In TLS 1.3: two bytes, the real type and a tag.
const ENCRYPTED_ALERT_LENGTH: usize = 19;
/// A handshake has a dozen.
const MAX_RECORDS: u8 = 64;

#[derive(Default)]
pub struct OwnTls {
    readers: Sides<Reader>,
    /// The app has sent an encrypted record, which in TLS 1.3 answers the request for its certificate.
    app_has_finished: bool,
    records: u8,
    is_over: bool,
}

#[derive(Default)]
struct Reader {
    /// A header, and for a plain alert its two bytes.
    start: Vec<u8>,
    skip: usize,
}

impl OwnTls {
    pub fn feed(&mut self, from: Side, tape: &mut Tape<'_>, report: &mut Report) -> Flow {
        while !self.is_over && !tape.rest().is_empty() {
            let reader = &mut self.readers[from];
            reader.skip -= tape.pass(reader.skip).len();
            reader.start.extend(tape.pass(1));
            let (kind, length, description) = match reader.start[..] {
                [ALERT, _, _, 0, 2] | [ALERT, _, _, 0, 2, _] => continue,
                [kind, _, _, high, low] => (kind, usize::from(u16::from_be_bytes([high, low])), None),
                [kind, _, _, _, _, _, description] => (kind, 2, Some(description)),
                _ => continue,
            };
            reader.skip = HEADER + length - reader.start.len();
            reader.start.clear();
            if self.is_refusal(from, kind, length, description) {
                report.notice(Notice::AppTlsRefused);
            }
        }
        tape.pass_rest()
    }

    pub fn opaque(&self) -> usize {
        if self.is_over { usize::MAX } else { 0 }
    }

    fn is_refusal(&mut self, from: Side, kind: u8, length: usize, description: Option<u8>) -> bool {
        let is_encrypted_alert = (kind, length) == (ENCRYPTED, ENCRYPTED_ALERT_LENGTH);
        let is_verdict = from == Side::Member && self.app_has_finished;
        self.records += 1;
        self.is_over = !matches!(kind, CHANGE_CIPHER_SPEC | HANDSHAKE | ENCRYPTED)
            || is_encrypted_alert
            || is_verdict
            || self.records == MAX_RECORDS;
        self.app_has_finished |= from == Side::App && kind == ENCRYPTED;
        // handshake_failure, which Go sends for a missing certificate, and the alerts about certificates.
        from == Side::Member && matches!(description, Some(40 | 42..=46 | 48 | 49 | 116))
            || is_verdict && is_encrypted_alert
    }
}
