//! Checks a history of puts and gets on one key for linearizability.
//!
//! In general that takes a search for an order of the operations. Here the store's log gives the order of the
//! puts, and no two puts have the same value, so each get belongs right after the put whose value it returned.
//! What is left to check is that this order never contradicts the clock.

use std::time::Instant;

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Put(String),
    /// `None` if the key did not exist.
    Get(Option<String>),
}

pub struct Operation {
    pub action: Action,
    pub start: Instant,
    /// `None` for a put that was not acknowledged. It may take effect at any later time, or never.
    pub end: Option<Instant>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Anomaly {
    #[error("the store holds {0}, which no call sent to it")]
    Unsent(String),
    #[error("the store applied {0} twice")]
    Repeated(String),
    #[error("{0:?} was acknowledged, but the store never held that value")]
    NotInLog(Action),
    #[error("{earlier:?} ended before {later:?} began, but the store has them the other way round")]
    Reordered { earlier: Action, later: Action },
}

/// `log` is every value that the key has had, by rising revision.
pub fn check(history: &[Operation], log: &[String]) -> Result<(), Anomaly> {
    for (index, value) in log.iter().enumerate() {
        if log[..index].contains(value) {
            return Err(Anomaly::Repeated(value.clone()));
        }
        if !history.iter().any(|operation| operation.action == Action::Put(value.clone())) {
            return Err(Anomaly::Unsent(value.clone()));
        }
    }
    let mut placed = Vec::new();
    for operation in history {
        match place(&operation.action, log) {
            Some(place) => placed.push((place, operation)),
            None if operation.end.is_none() => {}
            None => return Err(Anomaly::NotInLog(operation.action.clone())),
        }
    }
    for (earlier_place, earlier) in &placed {
        for (later_place, later) in &placed {
            if earlier.end.is_some_and(|end| end < later.start) && later_place < earlier_place {
                return Err(Anomaly::Reordered { earlier: earlier.action.clone(), later: later.action.clone() });
            }
        }
    }
    Ok(())
}

/// Puts get the odd places. The gets of a value share the even place after its put.
fn place(action: &Action, log: &[String]) -> Option<usize> {
    let index = |value| log.iter().position(|logged| logged == value);
    match action {
        Action::Get(None) => Some(0),
        Action::Put(value) => Some(2 * index(value)? + 1),
        Action::Get(Some(value)) => Some(2 * index(value)? + 2),
    }
}

mod tests {
    use std::time::Duration;

    use super::*;

    const NEVER: u64 = u64::MAX;

    #[test]
    fn operations_that_overlap_may_take_effect_in_either_order() {
        let history = [(put("a"), 0, 5), (put("b"), 1, 4), (nothing(), 2, 3), (get("b"), 2, 3)];
        assert_eq!(verdict(&history, &["a", "b"]), Ok(()));
        assert_eq!(verdict(&history, &["b", "a"]), Ok(()));
    }

    #[test]
    fn a_put_that_was_not_acknowledged_may_land_late_or_never() {
        let history = [(put("a"), 0, NEVER), (put("b"), 2, 3), (get("b"), 4, 5)];
        assert_eq!(verdict(&history, &["b"]), Ok(()));
        assert_eq!(verdict(&history, &["b", "a"]), Ok(()));
    }

    #[test]
    fn a_stale_read_is_rejected() {
        let history = [(put("a"), 0, 1), (put("b"), 2, 3), (get("a"), 4, 5)];
        assert_eq!(verdict(&history, &["a", "b"]), reordered(put("b"), get("a")));
        assert_eq!(verdict(&[(put("a"), 0, 1), (nothing(), 2, 3)], &["a"]), reordered(put("a"), nothing()));
    }

    #[test]
    fn reads_that_go_back_in_time_are_rejected() {
        let history = [(put("a"), 0, 1), (put("b"), 2, NEVER), (get("b"), 3, 4), (get("a"), 5, 6)];
        assert_eq!(verdict(&history, &["a", "b"]), reordered(get("b"), get("a")));
    }

    #[test]
    fn a_read_of_a_put_that_has_not_begun_is_rejected() {
        assert_eq!(verdict(&[(get("a"), 0, 1), (put("a"), 2, NEVER)], &["a"]), reordered(get("a"), put("a")));
    }

    #[test]
    fn puts_that_the_store_reordered_are_rejected() {
        assert_eq!(verdict(&[(put("a"), 0, 1), (put("b"), 2, 3)], &["b", "a"]), reordered(put("a"), put("b")));
    }

    #[test]
    fn a_lost_put_is_rejected_and_so_is_a_read_of_one() {
        assert_eq!(verdict(&[(put("a"), 0, 1)], &[]), Err(Anomaly::NotInLog(put("a"))));
        assert_eq!(verdict(&[(put("a"), 0, NEVER), (get("a"), 1, 2)], &[]), Err(Anomaly::NotInLog(get("a"))));
    }

    #[test]
    fn a_value_that_was_applied_twice_or_never_sent_is_rejected() {
        assert_eq!(verdict(&[(put("a"), 0, 1)], &["a", "a"]), Err(Anomaly::Repeated("a".into())));
        assert_eq!(verdict(&[(put("a"), 0, 1)], &["a", "b"]), Err(Anomaly::Unsent("b".into())));
    }

    /// Each operation has its start and its end, in seconds.
    fn verdict(history: &[(Action, u64, u64)], log: &[&str]) -> Result<(), Anomaly> {
        let origin = Instant::now();
        let at = |seconds| origin + Duration::from_secs(seconds);
        let operation =
            |(action, start, end)| Operation { action, start: at(start), end: (end != NEVER).then(|| at(end)) };
        let log: Vec<_> = log.iter().map(ToString::to_string).collect();
        check(&history.iter().cloned().map(operation).collect::<Vec<_>>(), &log)
    }

    fn put(value: &str) -> Action {
        Action::Put(value.into())
    }

    fn get(value: &str) -> Action {
        Action::Get(Some(value.into()))
    }

    fn nothing() -> Action {
        Action::Get(None)
    }

    fn reordered(earlier: Action, later: Action) -> Result<(), Anomaly> {
        Err(Anomaly::Reordered { earlier, later })
    }
}
