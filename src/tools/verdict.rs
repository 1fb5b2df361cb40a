//! Sums up the checks of `doctor` and `check`: one finding for each cause, and one line for all of them.

use std::fmt;

use super::report::{Check, Form, Problem, Status};
use crate::telemetry::{Diagnosis, FleetProblem};

const MAX_TITLES: usize = 12;
const MAX_DETAILS: usize = 3;

/// One cause, however many checks met it.
pub struct Finding<'a> {
    /// The worst comes first.
    checks: Vec<(&'a Check, &'a Problem)>,
}

/// The first line of a report.
pub fn verdict(findings: &[Finding<'_>]) -> String {
    let (failures, warnings): (Vec<_>, Vec<_>) = findings.iter().partition(|finding| finding.status() == Status::Fail);
    let others = match failures.len() {
        0 | 1 => String::new(),
        2 => " There is 1 more failure.".to_owned(),
        count => format!(" There are {} more failures.", count - 1),
    };
    if let Some(harm) = failures.iter().find(|failure| !failure.is_blindness() && !failure.is_nothing_seen()) {
        return format!("Broken now: {}.{others}", harm.problem().cause);
    }
    if let Some(blindness) = failures.iter().find(|failure| failure.is_blindness()) {
        return format!("Could not check: {}.{others}", blindness.problem().cause);
    }
    // Some idle pods among working ones are only a warning, unless calls are required of each.
    let is_all_unseen = |finding: &Finding<'_>| finding.checks.iter().any(|(check, _)| check.subject.is_empty());
    let unseen = findings.iter().find(|finding| finding.is_nothing_seen());
    if let Some(unseen) = unseen.filter(|unseen| unseen.status() == Status::Fail || is_all_unseen(unseen)) {
        return format!("Nothing seen yet: {}.", unseen.problem().cause);
    }
    if let Some(down) = warnings.iter().find(|warning| warning.checks.iter().any(|(check, _)| check.is_member_down)) {
        return format!("At risk: {}.", down.problem().cause);
    }
    match warnings.len() {
        0 => "Working. No problem was found.".to_owned(),
        1 => "Working, with 1 warning.".to_owned(),
        count => format!("Working, with {count} warnings."),
    }
}

impl<'a> Finding<'a> {
    /// Failures come first.
    pub fn all_in(checks: &'a [Check]) -> Vec<Self> {
        let mut problems: Vec<_> = checks.iter().filter_map(|check| Some((check, check.problem.as_ref()?))).collect();
        problems.sort_by_key(|(check, _)| (check.status != Status::Fail, check.is_past));
        let mut findings: Vec<Self> = Vec::new();
        for (check, problem) in problems {
            match findings.iter_mut().find(|known| known.problem().reason == problem.reason) {
                Some(known) => known.checks.push((check, problem)),
                None => findings.push(Self { checks: vec![(check, problem)] }),
            }
        }
        findings
    }

    /// Where no table follows, it has the first few checks' details.
    pub fn write(&self, f: &mut fmt::Formatter<'_>, form: Form) -> fmt::Result {
        let titles = distinct(self.checks.iter().map(|(check, _)| check.title()));
        let mut places = titles[..titles.len().min(MAX_TITLES)].join(", ");
        if titles.len() > MAX_TITLES {
            places += &format!(" and {} more", titles.len() - MAX_TITLES);
        }
        let Problem { reason, cause, .. } = self.problem();
        writeln!(f, "{} {reason} ({places})\n  cause: {cause}", self.status().word())?;
        if form == Form::Problems {
            for detail in distinct(self.checks.iter().map(|(check, _)| check.detail.clone())).iter().take(MAX_DETAILS) {
                writeln!(f, "  seen:  {detail}")?;
            }
        }
        for fix in distinct(self.checks.iter().map(|(_, problem)| problem.fix.clone())) {
            writeln!(f, "  fix:   {fix}")?;
        }
        match self.status() {
            Status::Warn if self.is_nothing_seen() => Ok(()),
            Status::Warn if self.checks[0].0.is_past => writeln!(f, "  This is in the past."),
            Status::Warn => writeln!(f, "  This is a risk. No app is seen to be failing from it now."),
            _ => Ok(()),
        }
    }

    fn status(&self) -> Status {
        self.checks[0].0.status
    }

    fn problem(&self) -> &Problem {
        self.checks[0].1
    }

    fn is_nothing_seen(&self) -> bool {
        self.problem().reason == Diagnosis::NothingSeen.cause().label
    }

    /// Whether it says only that something could not be seen.
    fn is_blindness(&self) -> bool {
        let causes = [
            Diagnosis::NoEndpoints.cause(),
            Diagnosis::AdminUnreachable.cause(),
            FleetProblem::Unanswered.cause(),
            FleetProblem::NotVisible.cause(),
        ];
        causes.iter().any(|cause| cause.label == self.problem().reason)
    }
}

fn distinct(texts: impl Iterator<Item = String>) -> Vec<String> {
    let mut seen = std::collections::HashSet::new();
    texts.filter(|text| seen.insert(text.clone())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::telemetry::{ConnectReason, Place};
    use crate::tools::report::Topic;

    #[test]
    fn only_what_is_seen_to_work_is_called_working() {
        let of = |check: Check| verdict(&Finding::all_in(&[check]));
        let unseen = |subject, requires_calls| Check::nothing_seen(Topic::Pod, subject, requires_calls, Place::Pod);
        assert!(of(unseen("", false)).starts_with("Nothing seen yet: "));
        assert_eq!(of(unseen("one/pod", false)), "Working, with 1 warning.");
        assert!(of(unseen("one/pod", true)).starts_with("Nothing seen yet: "));
        let spare = Check::new(Topic::Tcp, "a", "").failing(ConnectReason::Refused.cause()).of_spare_member();
        assert!(of(spare).starts_with("At risk: nothing listens"));
    }

    #[test]
    fn the_verdict_puts_harm_before_blindness_and_counts_causes() {
        let (check, refused) = (|| Check::new(Topic::Tcp, "a", ""), ConnectReason::Refused.cause());
        let blind = || check().failing(Diagnosis::NoEndpoints.cause());
        let of = |checks: &[Check]| verdict(&Finding::all_in(checks));
        assert_eq!(of(&[check().warning(refused), check().warning(refused)]), "Working, with 1 warning.");
        assert!(of(&[blind()]).starts_with("Could not check: no member is known"));
        assert_eq!(
            of(&[blind(), check().failing(refused)]),
            format!("Broken now: {}. There is 1 more failure.", refused.cause)
        );
    }
}
