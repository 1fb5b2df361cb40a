//! The checks of `doctor` and `check`, and the two forms in which they are printed.

use std::fmt;
use std::io::Write;
use std::net::SocketAddr;
use std::process::ExitCode;

use super::verdict::{Finding, verdict};
use crate::config::Output;
use crate::telemetry::{Cause, Diagnosis, Place, printable};

/// Longer text is cut: much of it comes from servers and certificates.
const MAX_TEXT: usize = 500;
/// A longer subject shifts its own line, not the whole table.
const MAX_SUBJECT_COLUMN: usize = 32;

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Check {
    pub status: Status,
    #[serde(rename = "check")]
    pub topic: Topic,
    pub subject: String,
    /// What was dialled, if anything.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<SocketAddr>,
    pub detail: String,
    #[serde(flatten)]
    pub problem: Option<Problem>,
    /// For a warning about something that has stopped.
    #[serde(rename = "past", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_past: bool,
    /// For a warning about a member that is out of service, while apps get by with the others.
    #[serde(rename = "member_down", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_member_down: bool,
}

/// How much the text shows. The JSON always has every check.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Problems,
    EveryCheck,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Topic {
    Sidecar,
    Capture,
    #[serde(rename = "app-tls")]
    AppTls,
    Ktls,
    Proxy,
    Identity,
    Policy,
    Members,
    Dns,
    Tcp,
    Tls,
    Names,
    Status,
    Database,
    Grpc,
    Gateway,
    V2,
    Counted,
    Steering,
    Rotation,
    Webhook,
    Cni,
    Pod,
    Workload,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    NotChecked,
    Warn,
    Fail,
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Problem {
    pub reason: String,
    pub cause: String,
    pub fix: String,
}

struct Text<'a> {
    report: &'a Report,
    form: Form,
}

#[derive(serde::Serialize)]
pub struct Report {
    pub ok: bool,
    verdict: String,
    checks: Vec<Check>,
}

impl Check {
    /// A check with the status `Ok`.
    pub fn new(topic: Topic, subject: &str, detail: impl ToString) -> Self {
        let (subject, detail) = (subject.to_owned(), detail.to_string());
        Self {
            status: Status::Ok,
            topic,
            subject,
            address: None,
            detail,
            problem: None,
            is_past: false,
            is_member_down: false,
        }
    }

    /// For a sidecar through which no call has been answered. An app may have had no reason to call yet.
    pub fn nothing_seen(topic: Topic, subject: &str, requires_calls: bool, place: Place) -> Self {
        let status = if requires_calls { Status::Fail } else { Status::Warn };
        Self::new(topic, subject, "no answer from etcd since the sidecar started").because_in(
            place,
            status,
            Diagnosis::NothingSeen.cause(),
        )
    }

    pub fn not_checked(self) -> Self {
        Self { status: Status::NotChecked, ..self }
    }

    pub fn warning(self, cause: Cause) -> Self {
        self.because(Status::Warn, cause)
    }

    /// A failure of a member that the app does without only warns.
    pub fn of_spare_member(self) -> Self {
        if self.status == Status::Fail { Self { status: Status::Warn, is_member_down: true, ..self } } else { self }
    }

    pub fn failing(self, cause: Cause) -> Self {
        self.because(Status::Fail, cause)
    }

    pub fn because(self, status: Status, cause: Cause) -> Self {
        self.because_in(Place::here(), status, cause)
    }

    /// For a sidecar that may run in another kind of place than this command.
    pub fn because_in(self, place: Place, status: Status, Cause { label, cause, fix }: Cause) -> Self {
        let problem = Problem { reason: label.into(), cause: cause.text_in(place), fix: fix.text_in(place) };
        Self { status, problem: Some(problem), ..self }
    }

    pub fn title(&self) -> String {
        match self.topic {
            Topic::Counted if self.subject == "sidecar" => "seen by the sidecar".to_owned(),
            Topic::Counted => format!("seen at {}", self.subject),
            topic => format!("{topic} {}", self.subject).trim_end().to_owned(),
        }
    }
}

impl Report {
    pub fn new(mut checks: Vec<Check>) -> Self {
        for Check { subject, detail, problem, .. } in &mut checks {
            let words = problem.iter_mut().flat_map(|Problem { reason, cause, fix }| [reason, cause, fix]);
            words.chain([detail]).for_each(|text| *text = shortened(text));
            *subject = shortened(subject);
        }
        Self {
            ok: checks.iter().all(|check| check.status != Status::Fail),
            verdict: verdict(&Finding::all_in(&checks)),
            checks,
        }
    }

    /// Prints the report. The exit status is the same even if standard output is closed.
    pub fn print(&self, output: Output, form: Form) -> serde_json::Result<ExitCode> {
        let text = match output {
            Output::Text => Text { report: self, form }.to_string(),
            Output::Json => serde_json::to_string_pretty(self)?,
        };
        _ = writeln!(std::io::stdout(), "{text}");
        Ok(if self.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn with(&self, status: Status) -> impl Iterator<Item = &Check> {
        self.checks.iter().filter(move |check| check.status == status)
    }

    fn write_table(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.checks.iter().map(|check| {
            let reason = check.problem.as_ref().map(|problem| format!("{}: ", problem.reason)).unwrap_or_default();
            (check.status.word(), check.topic.to_string(), check.subject.as_str(), reason + &check.detail)
        });
        let rows: Vec<_> =
            [("STATUS", "CHECK".to_owned(), "SUBJECT", "DETAIL".to_owned())].into_iter().chain(rows).collect();
        let checks = rows.iter().map(|row| row.1.len()).max().unwrap_or(0);
        let subjects = rows.iter().map(|row| row.2.chars().count()).max().unwrap_or(0).min(MAX_SUBJECT_COLUMN);
        for (status, check, subject, detail) in rows {
            writeln!(f, "{status:11}  {check:checks$}  {subject:subjects$}  {detail}")?;
        }
        Ok(())
    }
}

impl fmt::Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { report, form } = *self;
        writeln!(f, "{}\n", report.verdict)?;
        for finding in Finding::all_in(&report.checks) {
            finding.write(f, form)?;
            writeln!(f)?;
        }
        if form == Form::EveryCheck {
            report.write_table(f)?;
            writeln!(f)?;
        } else if let Some(policy) = report.checks.iter().find(|check| check.topic == Topic::Policy) {
            // A verdict means little without knowing what the app is held to.
            writeln!(f, "policy: {}", policy.detail)?;
        }
        let [failed, warned, passed, unchecked] =
            [Status::Fail, Status::Warn, Status::Ok, Status::NotChecked].map(|status| report.with(status).count());
        write!(f, "{failed} failed, {warned} warned, {passed} passed, {unchecked} not checked")?;
        if form == Form::Problems {
            write!(f, "; --verbose shows each check")?;
        }
        Ok(())
    }
}

impl fmt::Display for Topic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        serde::Serialize::serialize(self, f)
    }
}

impl Status {
    pub fn word(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::NotChecked => "not checked",
            Self::Warn => "WARN",
            Self::Fail => "FAIL",
        }
    }
}

fn shortened(text: &str) -> String {
    let mut shown = printable(text.chars().take(MAX_TEXT).collect::<String>());
    shown.extend(text.chars().nth(MAX_TEXT).map(|_| '…'));
    shown
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::telemetry::ConnectReason;

    #[test]
    fn a_servers_text_stays_on_its_line() {
        let report = Report::new(vec![Check::new(Topic::Tls, "é\nok\x1b[2J\u{202e}", "x".repeat(9000))]);
        let text = Text { report: &report, form: Form::EveryCheck }.to_string();
        assert!(text.contains(r"é\nok\u{1b}[2J\u{202e}"), "{text}");
        assert!(text.lines().count() == 6 && text.len() < 800, "{text}");
    }

    #[test]
    fn only_a_failure_fails_and_a_shared_cause_is_told_once() {
        let (check, refused) = (|subject| Check::new(Topic::Tcp, subject, ""), ConnectReason::Refused.cause());
        assert!(Report::new(vec![check("a").warning(refused), check("b").not_checked()]).ok);
        let report = Report::new(vec![check("a").warning(refused), check("b").failing(refused)]);
        assert!(!report.ok);
        let text = Text { report: &report, form: Form::Problems }.to_string();
        assert!(text.contains("FAIL refused (tcp b, tcp a)"), "{text}");
        assert_eq!(text.matches(&refused.fix.to_string()).count(), 1);
    }
}
