//! `tap`: a line for each call.

use std::error::Error;
use std::io::{self, Write};
use std::time::Instant;

use super::feed::Feed;
use super::{TapSettings, units};
use crate::admin::tap::Message;
use crate::config::Output;
use crate::telemetry::activity::CallRecord;

pub fn tap(settings: &TapSettings) -> Result<(), Box<dyn Error>> {
    let mut feed = Feed::open(&settings.state_dir, &settings.request(false))?;
    let deadline = settings.duration.map(|duration| Instant::now() + duration);
    let mut output = io::stdout().lock();
    let mut written = match settings.output {
        Output::Text => writeln!(
            output,
            "{}",
            row(["TIME", "UID", "MEMBER", "METHOD", "SENT", "RECEIVED", "DURATION", "OUTCOME", "KEY"])
        ),
        Output::Json => Ok(()),
    };
    // A reader that leaves, as `head` does, is no failure.
    while written.is_ok()
        && let Some(message) = feed.next(deadline)?
    {
        let line = match (message, settings.output) {
            (Message::Call(call), _) if !settings.wants_call(&call) => continue,
            (Message::Call(call), Output::Text) => text(&call),
            (Message::Call(call), Output::Json) => serde_json::to_string(&call)?,
            (Message::Lost(count), Output::Text) => format!("{count} calls were lost, because this listener is slow"),
            (Message::Lost(count), Output::Json) => serde_json::json!({"lost": count}).to_string(),
            _ => continue,
        };
        written = writeln!(output, "{line}");
    }
    Ok(())
}

fn text(call: &CallRecord) -> String {
    row([
        call.time.get(11..23).unwrap_or_default(),
        &units::uid(call.subject.uid),
        &call.subject.member,
        &call.method,
        &units::bytes(call.request_bytes as f64),
        &units::bytes(call.response_bytes as f64),
        &units::duration(call.seconds),
        call.denial().or(call.error.as_deref()).unwrap_or(&call.code),
        &units::key(&call.subject),
    ])
}

fn row([time, uid, member, method, sent, received, duration, outcome, key]: [&str; 9]) -> String {
    format!("{time:12} {uid:>5} {member:10} {method:14} {sent:>8} {received:>8} {duration:>8} {outcome:17} {key}")
}
