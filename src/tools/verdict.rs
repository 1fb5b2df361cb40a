//! Sums up the checks of `doctor` and `check`: one finding for each cause, and one line for all of them.

use std::fmt;

use super::report::{Check, Problem, Status};
use crate::telemetry::{Diagnosis, FleetProblem};

const MAX_TITLES: usize = 12;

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
    match (failures.iter().find(|failure| !failure.is_blindness()), failures.first(), warnings.len()) {
        (Some(harm), ..) => format!("Broken now: {}.{others}", harm.problem().cause),
        (_, Some(blindness), _) => format!("Could not check: {}.{others}", blindness.problem().cause),
        (.., 0) => "Working. No problem was found.".to_owned(),
        (.., 1) => "Working, with 1 warning.".to_owned(),
        (.., count) => format!("Working, with {count} warnings."),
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

    fn status(&self) -> Status {
        self.checks[0].0.status
    }

    fn problem(&self) -> &Problem {
        self.checks[0].1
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

impl fmt::Display for Finding<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let titles = distinct(self.checks.iter().map(|(check, _)| check.title()));
        let more =
            titles.get(MAX_TITLES).map(|_| format!(" and {} more", titles.len() - MAX_TITLES)).unwrap_or_default();
        let (Problem { reason, cause, .. }, titles) =
            (self.problem(), titles[..titles.len().min(MAX_TITLES)].join(", "));
        writeln!(f, "{} {reason} ({titles}{more})\n  cause: {cause}", self.status().word())?;
        for fix in distinct(self.checks.iter().map(|(_, problem)| problem.fix.clone())) {
            writeln!(f, "  fix:   {fix}")?;
        }
        match self.status() {
            Status::Warn if self.checks[0].0.is_past => writeln!(f, "  This is in the past."),
            Status::Warn => writeln!(f, "  This is a risk. No app is seen to be failing from it now."),
            _ => Ok(()),
        }
    }
}

fn distinct(texts: impl Iterator<Item = String>) -> Vec<String> {
    let mut seen = std::collections::HashSet::new();
    texts.filter(|text| seen.insert(text.clone())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::telemetry::ConnectReason;
    use crate::tools::report::Topic;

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
