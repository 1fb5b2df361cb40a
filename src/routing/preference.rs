//! The order that `--prefer` gives to healthy members. It has no sockets and no clock: `survey.rs` does the asking.

use std::collections::HashMap;
use std::time::Duration;

use crate::config::Prefer;
use crate::net::NamedAddress;

/// A member this close to the nearest shares its connections.
const TO_JOIN: Margin = Margin { factor: 1.25, slack: Duration::from_micros(100) };
/// It keeps its share until it is further than this, so that one near the first limit does not flap.
const TO_STAY: Margin = Margin { factor: 1.5, slack: Duration::from_micros(250) };

/// What one member showed in a survey.
#[derive(Clone, Copy)]
pub struct Reading {
    pub round_trip: Duration,
    pub is_leader: bool,
}

/// The members that answered the last survey.
#[derive(Default)]
pub struct Ranking(HashMap<NamedAddress, Place>);

struct Place {
    reading: Reading,
    /// The shorter of its last two round trips, since a busy moment only ever makes one longer.
    distance: Duration,
    is_near: bool,
}

/// The first is the best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Preferred,
    Further(Duration),
    Other,
}

struct Margin {
    factor: f64,
    slack: Duration,
}

impl Ranking {
    /// The ranking that follows this one.
    pub fn after(&self, readings: Vec<(NamedAddress, Reading)>) -> Self {
        let mut places = HashMap::new();
        for (at, reading) in readings {
            let place = match self.0.get(&at) {
                Some(last) => {
                    Place { reading, distance: reading.round_trip.min(last.reading.round_trip), is_near: last.is_near }
                }
                None => Place { reading, distance: reading.round_trip, is_near: false },
            };
            places.insert(at, place);
        }
        let nearest = places.values().map(|place| place.distance).min().unwrap_or_default();
        for place in places.values_mut() {
            let margin = if place.is_near { TO_STAY } else { TO_JOIN };
            place.is_near = place.distance <= nearest.mul_f64(margin.factor) + margin.slack;
        }
        Self(places)
    }

    /// Puts the best first, and leaves none out. Equals come first in turn.
    pub fn arrange(&self, prefer: Prefer, candidates: &mut [NamedAddress], turn: usize) {
        let rank = |at: &NamedAddress| self.rank(prefer, at);
        candidates.sort_by(|one, other| rank(one).cmp(&rank(other)).then_with(|| one.cmp(other)));
        for equals in candidates.chunk_by_mut(|one, next| rank(one) == rank(next)) {
            equals.rotate_left(turn % equals.len());
        }
    }

    fn rank(&self, prefer: Prefer, at: &NamedAddress) -> Rank {
        match (prefer, self.0.get(at)) {
            (Prefer::Leader, Some(place)) if place.reading.is_leader => Rank::Preferred,
            (Prefer::Nearest, Some(place)) if place.is_near => Rank::Preferred,
            (Prefer::Nearest, Some(place)) => Rank::Further(place.distance),
            _ => Rank::Other,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use super::*;

    /// In place of a round trip.
    const SILENT: u64 = 0;

    fn member(number: usize) -> NamedAddress {
        SocketAddr::from(([10, 0, 0, 1], number as u16)).into()
    }

    /// Each survey has the round trips of three members, in microseconds.
    fn ranking(surveys: &[[u64; 3]], leader: Option<usize>) -> Ranking {
        let mut ranking = Ranking::default();
        for survey in surveys {
            let mut readings = Vec::new();
            for (number, micros) in survey.iter().enumerate().filter(|(_, micros)| **micros != SILENT) {
                let reading = Reading { round_trip: Duration::from_micros(*micros), is_leader: leader == Some(number) };
                readings.push((member(number), reading));
            }
            ranking = ranking.after(readings);
        }
        ranking
    }

    /// The order of the healthy members in three turns.
    fn orders(ranking: &Ranking, prefer: Prefer, healthy: &[usize]) -> String {
        let mut orders = Vec::new();
        for turn in 0..3 {
            let mut candidates: Vec<_> = healthy.iter().copied().map(member).collect();
            ranking.arrange(prefer, &mut candidates, turn);
            orders.push(candidates.iter().map(|at| at.address.port().to_string()).collect::<String>());
        }
        orders.join(" ")
    }

    #[test]
    fn nearest_goes_by_round_trips_and_does_not_flap() {
        let table: [(&str, &[[u64; 3]], &str); 12] = [
            ("nothing is known", &[], "012 120 201"),
            ("three zones", &[[1500, 400, 1000]], "120 120 120"),
            ("one zone", &[[400, 450, 550]], "012 120 201"),
            ("two in this zone", &[[400, 1500, 450]], "021 201 021"),
            ("the margin grows with the distance", &[[60_000, 70_000, 90_000]], "012 102 012"),
            ("a silent member is last", &[[SILENT, 9000, 400]], "210 210 210"),
            ("one that fell silent too", &[[400, 1000, 2000], [SILENT, 1000, 2000]], "120 120 120"),
            ("one slow survey moves nothing", &[[400, 1000, 2000], [9000, 1000, 2000]], "012 012 012"),
            ("two do", &[[400, 1000, 2000], [9000, 1000, 2000], [9000, 1000, 2000]], "120 120 120"),
            ("one fast survey is believed", &[[9000, 1000, 2000], [400, 1000, 2000]], "012 012 012"),
            ("between the margins, out stays out", &[[400, 800, 2000], [400, 700, 2000]], "012 012 012"),
            ("and in stays in", &[[400, 500, 2000], [400, 800, 2000], [400, 700, 2000]], "012 102 012"),
        ];
        for (case, surveys, expected) in table {
            assert_eq!(orders(&ranking(surveys, Some(2)), Prefer::Nearest, &[2, 0, 1]), expected, "{case}");
        }
    }

    #[test]
    fn a_preference_only_orders_the_healthy_members() {
        let table: [(Prefer, Option<usize>, &[usize], &str); 6] = [
            (Prefer::Any, Some(2), &[0, 1, 2], "012 120 201"),
            (Prefer::Leader, Some(2), &[0, 1, 2], "201 210 201"),
            (Prefer::Leader, None, &[0, 1, 2], "012 120 201"),
            (Prefer::Leader, Some(2), &[0, 1], "01 10 01"),
            (Prefer::Nearest, Some(2), &[2, 1], "12 12 12"),
            (Prefer::Nearest, Some(2), &[], "  "),
        ];
        for (prefer, leader, healthy, expected) in table {
            let ranking = ranking(&[[400, 1000, 2000]], leader);
            assert_eq!(orders(&ranking, prefer, healthy), expected, "{prefer:?}, {leader:?}, {healthy:?}");
        }
    }
}
