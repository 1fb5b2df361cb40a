//! A line of the access log. It is a stored format: byte for byte the JSON of the call's [`CallRecord`].
//!
//! Every call pays for its line, so the line is written straight from the call. Making the record and serialising
//! it costs several times as much.
//!
//! [`CallRecord`]: super::activity::CallRecord

use std::io::{self, Write};
use std::time::{SystemTime, UNIX_EPOCH};

use super::activity::{SeenCall, key_text};
use super::printable;
use crate::etcd::Scope;
use crate::etcd::access::{Access, KeyText};
use crate::protocol::Call;

/// A key of up to this length is shown whole.
const SHORT_KEY: usize = 255;

#[derive(Default)]
pub struct LineWriter {
    /// The last line's time, in Unix milliseconds and as text. On a busy sidecar, most lines share it.
    millis: Option<u128>,
    time: Vec<u8>,
}

impl LineWriter {
    pub fn append(&mut self, out: &mut Vec<u8>, seen: &SeenCall<'_>) {
        self.write(out, seen).expect("a line is only text and numbers");
    }

    fn write(&mut self, out: &mut Vec<u8>, seen: &SeenCall<'_>) -> io::Result<()> {
        let call = seen.call;
        out.extend_from_slice(br#"{"time":""#);
        out.extend_from_slice(self.time_text(seen.time)?);
        field(out, r#"","uid":"#, &seen.uid)?;
        out.extend_from_slice(br#","member":"#);
        text(out, seen.member.as_bytes(), || printable(seen.member))?;
        key_and_scope(out, seen)?;
        label(out, r#","api":"#, call.operation.api().label());
        label(out, r#","method":"#, call.operation.label());
        field(out, r#","request_bytes":"#, &call.request_bytes)?;
        field(out, r#","response_bytes":"#, &call.response_bytes)?;
        field(out, r#","seconds":"#, &call.duration.as_secs_f64())?;
        field(out, r#","long_lived":"#, &seen.is_long_lived)?;
        code_and_error(out, call)?;
        if let Some(access) = &call.access {
            operations_and_verdict(out, access)?;
        }
        if let Some(state) = seen.state() {
            field(out, r#","state":"#, &state)?;
        }
        out.extend_from_slice(b"}\n");
        Ok(())
    }

    fn time_text(&mut self, time: SystemTime) -> io::Result<&[u8]> {
        let millis = Some(time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis());
        if millis != self.millis {
            self.millis = millis;
            self.time.clear();
            write!(self.time, "{}", humantime::format_rfc3339_millis(time))?;
        }
        Ok(&self.time)
    }
}

fn key_and_scope(out: &mut Vec<u8>, seen: &SeenCall<'_>) -> io::Result<()> {
    out.extend_from_slice(br#","key":"#);
    // Most calls are for one short key, which needs no `Key` to be allocated.
    if seen.call.key.is_none()
        && let Some(need) = seen.first_keyed_need()
        && need.range_end.0.is_empty()
        && need.key.0.len() <= SHORT_KEY
    {
        text(out, &need.key.0, || printable(&need.key.0))?;
        out.extend_from_slice(br#","scope":"key""#);
        return Ok(());
    }
    let key = seen.key();
    match &key {
        None => out.extend_from_slice(b"null"),
        Some(key) if key.is_cut() => serde_json::to_writer(&mut *out, &key_text(key))?,
        Some(key) => text(out, &key.bytes, || key_text(key))?,
    }
    field(out, r#","scope":"#, &key.map_or(Scope::default(), |key| key.scope))
}

/// A code's name needs no escapes.
fn code_and_error(out: &mut Vec<u8>, call: &Call) -> io::Result<()> {
    out.extend_from_slice(br#","code":""#);
    write!(out, "{}", call.code)?;
    out.extend_from_slice(br#"","error":"#);
    match call.error {
        Some(error) => serde_json::to_writer(out, error.cause().label)?,
        None if call.code.is_error() => write!(out, "\"{}\"", call.code)?,
        None => out.extend_from_slice(b"null"),
    }
    Ok(())
}

/// A right's name needs no escapes.
fn operations_and_verdict(out: &mut Vec<u8>, access: &Access) -> io::Result<()> {
    out.extend_from_slice(br#","operations":["#);
    for (index, need) in access.operations.iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        out.extend_from_slice(br#"{"op":""#);
        write!(out, "{}", need.op)?;
        out.push(b'"');
        key_unless_empty(out, r#","key":"#, &need.key)?;
        key_unless_empty(out, r#","range_end":"#, &need.range_end)?;
        out.push(b'}');
    }
    label(out, r#"],"verdict":"#, access.verdict.label());
    Ok(())
}

#[inline(always)]
fn key_unless_empty(out: &mut Vec<u8>, lead: &str, key: &KeyText) -> io::Result<()> {
    if key.0.is_empty() {
        return Ok(());
    }
    out.extend_from_slice(lead.as_bytes());
    text(out, &key.0, || key)
}

/// For the sidecar's own labels, which need no escapes.
#[inline(always)]
fn label(out: &mut Vec<u8>, lead: &str, label: &'static str) {
    out.extend_from_slice(lead.as_bytes());
    quoted(out, label.as_bytes());
}

/// Inlined, like the two above, so that copying `lead` takes a few moves and no call.
#[inline(always)]
fn field<T: serde::Serialize + ?Sized>(out: &mut Vec<u8>, lead: &str, value: &T) -> io::Result<()> {
    out.extend_from_slice(lead.as_bytes());
    Ok(serde_json::to_writer(out, value)?)
}

/// Writes `bytes` as a JSON string. If any of them may need an escape, it writes what `escaped` gives instead.
fn text<T: serde::Serialize>(out: &mut Vec<u8>, bytes: &[u8], escaped: impl FnOnce() -> T) -> io::Result<()> {
    if !is_plain(bytes) {
        return Ok(serde_json::to_writer(out, &escaped())?);
    }
    quoted(out, bytes);
    Ok(())
}

fn quoted(out: &mut Vec<u8>, bytes: &[u8]) {
    out.push(b'"');
    out.extend_from_slice(bytes);
    out.push(b'"');
}

fn is_plain(bytes: &[u8]) -> bool {
    // With no early exit, the compiler checks a whole block at once.
    fn all_plain(block: &[u8]) -> bool {
        let mut is_plain = true;
        for byte in block {
            is_plain &= (b' '..=b'~').contains(byte) & (*byte != b'"') & (*byte != b'\\');
        }
        is_plain
    }
    match bytes.last_chunk::<16>() {
        Some(last) => all_plain(last) && bytes.as_chunks::<16>().0.iter().all(|block| all_plain(block)),
        None => all_plain(bytes),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use fastrand::Rng;

    use super::*;
    use crate::etcd::access::{Need, Right, Verdict, prefix_end};
    use crate::etcd::errors::EtcdError;
    use crate::etcd::{Key, Method, Operation};
    use crate::protocol::{Code, Phase};
    use crate::telemetry::activity::CallRecord;

    fn line(writer: &mut LineWriter, seen: &SeenCall<'_>) -> String {
        let mut out = Vec::new();
        writer.append(&mut out, seen);
        String::from_utf8(out).unwrap()
    }

    fn any_bytes(rng: &mut Rng) -> Vec<u8> {
        let mut bytes = vec![b'k'; rng.choice([0, 1, 20, 255, 256, 300]).unwrap()];
        for _ in 0..rng.usize(..3) {
            match rng.choice(["é", "\u{202e}", "\u{301}", "\"", "\\", "'", ""]).unwrap() {
                "" => bytes.push(rng.u8(..)),
                odd => bytes.extend(odd.bytes()),
            }
            bytes.resize(bytes.len() + rng.choice([0, 20]).unwrap(), b'/');
        }
        bytes
    }

    fn any_need(rng: &mut Rng) -> Need {
        if rng.u8(..4) == 0 {
            let rights: Vec<_> = Right::all().chain([Right::Unknown]).collect();
            return Need::keyless(rng.choice(rights).unwrap());
        }
        let key = if rng.u8(..8) == 0 { vec![0] } else { any_bytes(rng) };
        let ends = [Vec::new(), vec![0], prefix_end(&key).unwrap_or_default(), any_bytes(rng)];
        Need::new(rng.choice(Right::KEYED).unwrap(), &key, &rng.choice(ends).unwrap())
    }

    fn any_call(rng: &mut Rng) -> Call {
        let method = rng.choice(Method::ALL).copied();
        let operations = [
            Operation::Grpc(method),
            Operation::Grpc(None),
            Operation::Json(method),
            Operation::of(b"GET", b"/v2/keys/a", false),
            Operation::of(b"GET", b"/health", false),
        ];
        let error = rng.choice(EtcdError::ALL).copied().filter(|_| rng.bool());
        let duration = Duration::from_nanos(rng.u64(..) >> rng.u32(..64));
        let mut call = Call::inner(rng.choice(operations).unwrap(), error, duration);
        call.code = if rng.bool() { Code::Grpc(rng.u8(..20)) } else { Code::Http(rng.u16(100..600)) };
        call.phase = rng.choice([Phase::Whole, Phase::Opened, Phase::Closed]).unwrap();
        call.request_bytes = rng.u64(..) >> rng.u32(..64);
        call.response_bytes = rng.u64(..) >> rng.u32(..64);
        if rng.bool() {
            let need = any_need(rng);
            call.key = Some(Key::new(&need.key.0, Some(&need.range_end.0)).into());
        }
        if rng.u8(..8) > 0 {
            let operations = (0..rng.usize(..4)).map(|_| any_need(rng)).collect();
            let verdict = rng.choice([Verdict::Allowed, Verdict::Denied, Verdict::WouldDeny]).unwrap();
            call.access = Some(Access { operations, verdict }.into());
        }
        call
    }

    #[test]
    fn any_calls_line_is_what_tap_gives() {
        let mut rng = Rng::with_seed(2379);
        let mut writer = LineWriter::default();
        let mut time = UNIX_EPOCH + Duration::from_secs(1_800_000_000);
        for _ in 0..5000 {
            // The clock may also be set back.
            time += Duration::from_micros(rng.choice([0, 300, 1000, 1_000_000]).unwrap());
            time -= Duration::from_micros(rng.choice([0, 0, 0, 700]).unwrap());
            let call = any_call(&mut rng);
            let member = String::from_utf8_lossy(&any_bytes(&mut rng)).into_owned();
            let uid = rng.bool().then(|| rng.u32(..));
            let seen = SeenCall { call: &call, time, uid, member: &member, is_long_lived: rng.bool() };
            assert_eq!(line(&mut writer, &seen), serde_json::to_string(&CallRecord::new(&seen)).unwrap() + "\n");
        }
    }

    #[test]
    fn the_stored_format_stays() {
        let operations = vec![Need::prefix(Right::Read, b"/a/"), Need::new(Right::Write, b"/\"\0", b"")];
        let mut call = Call::inner(Operation::Grpc(Some(Method::Txn)), None, Duration::from_micros(1500));
        call.access = Some(Access { operations, verdict: Verdict::WouldDeny }.into());
        call.phase = Phase::Closed;
        let time = UNIX_EPOCH + Duration::from_millis(1_800_000_000_042);
        let seen = SeenCall { call: &call, time, uid: Some(1000), member: "etcd-0", is_long_lived: false };
        let expected = concat!(
            r#"{"time":"2027-01-15T08:00:00.042Z","uid":1000,"member":"etcd-0","key":"/a/","scope":"prefix","#,
            r#""api":"grpc","method":"Txn","request_bytes":0,"response_bytes":0,"seconds":0.0015,"long_lived":false,"#,
            r#""code":"OK","error":null,"operations":[{"op":"read","key":"/a/","range_end":"/a0"},"#,
            r#"{"op":"write","key":"/\"\\x00"}],"verdict":"would_deny","state":"closed"}"#,
            "\n"
        );
        assert_eq!(line(&mut LineWriter::default(), &seen), expected);
    }
}
