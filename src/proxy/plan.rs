//! Decides what serves a connection. It is a pure function of the settings, the protocol and the first request.

use crate::config::{Mode, RunSettings, Translate};
use crate::etcd::Api;
use crate::gateway::Question;
use crate::policy;
use crate::protocol::Protocol;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plan {
    Relay(Scrutiny),
    Gateway,
    /// An enforced policy cannot be applied to it.
    Refuse,
}

/// What the relay does for a policy or an access log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scrutiny {
    /// There is neither.
    None,
    /// The gate judges each call.
    Gate,
    /// There is only an access log, for which each call is read.
    Log,
    /// No call could be denied, so the connection is ended if a policy is enforced.
    Unjudged,
}

#[derive(Clone, Copy, Debug)]
pub struct Situation {
    pub protocol: Protocol,
    /// The API of the first request. `Http` also stands for one that has not come yet.
    pub api: Api,
    pub translation: Translation,
    pub oversight: Oversight,
    /// The member's answers, as far as it has been asked.
    pub refuses_json: Option<bool>,
    pub serves_grpc: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Translation {
    Never,
    /// `--translate auto`.
    IfRefused,
    Always,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Oversight {
    None,
    Log,
    Policy(policy::Mode),
}

/// `Err` is what the member must be asked first.
pub fn plan(situation: &Situation) -> Result<Plan, Question> {
    use policy::Mode::{Audit, Enforce};
    let Situation { protocol, api, translation, oversight, .. } = *situation;
    if matches!(protocol, Protocol::Tls | Protocol::Other) {
        return Ok(match oversight {
            Oversight::None => Plan::Relay(Scrutiny::None),
            Oversight::Log | Oversight::Policy(Audit) => Plan::Relay(Scrutiny::Unjudged),
            Oversight::Policy(Enforce) => Plan::Refuse,
        });
    }
    // Only the app and the member can get HTTP/2's pings, windows and GOAWAY right between them.
    if api == Api::Grpc {
        return Ok(Plan::Relay(if oversight == Oversight::None { Scrutiny::None } else { Scrutiny::Gate }));
    }
    if translation == Translation::Always || oversight == Oversight::Policy(Enforce) {
        return Ok(Plan::Gateway);
    }
    // An audit takes the gateway too, so that its watches live on when the policy is enforced.
    if oversight == Oversight::Policy(Audit) {
        let serves_grpc = situation.serves_grpc.ok_or(Question::ServesGrpc)?;
        return Ok(if serves_grpc { Plan::Gateway } else { Plan::Relay(Scrutiny::Unjudged) });
    }
    // A connection that starts with another path, such as `/version`, may go on to JSON.
    if translation == Translation::IfRefused && api != Api::V2 && situation.refuses_json.ok_or(Question::RefusesJson)? {
        return Ok(Plan::Gateway);
    }
    Ok(Plan::Relay(if oversight == Oversight::Log { Scrutiny::Log } else { Scrutiny::None }))
}

impl Situation {
    pub fn note(&mut self, question: Question, answer: Option<bool>) {
        match question {
            Question::RefusesJson => self.refuses_json = answer,
            Question::ServesGrpc => self.serves_grpc = answer,
        }
    }
}

impl Translation {
    pub fn of(settings: &RunSettings) -> Self {
        match settings.mode {
            Mode::L7 if settings.always_translates() => Self::Always,
            Mode::L7 if settings.translates(Translate::Auto) => Self::IfRefused,
            Mode::L7 | Mode::L4 => Self::Never,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const AUDIT: Oversight = Oversight::Policy(policy::Mode::Audit);
    const ENFORCE: Oversight = Oversight::Policy(policy::Mode::Enforce);

    fn situation(protocol: Protocol, api: Api, translation: Translation, oversight: Oversight) -> Situation {
        Situation { protocol, api, translation, oversight, refuses_json: None, serves_grpc: None }
    }

    #[test]
    fn grpc_always_takes_the_relay_and_waits_for_no_question() {
        for translation in [Translation::Never, Translation::IfRefused, Translation::Always] {
            let planned = |oversight| plan(&situation(Protocol::Http2, Api::Grpc, translation, oversight));
            assert_eq!(planned(Oversight::None), Ok(Plan::Relay(Scrutiny::None)));
            for oversight in [Oversight::Log, AUDIT, ENFORCE] {
                assert_eq!(planned(oversight), Ok(Plan::Relay(Scrutiny::Gate)));
            }
        }
    }

    #[test]
    fn what_cannot_be_read_is_refused_only_by_an_enforced_policy() {
        for protocol in [Protocol::Tls, Protocol::Other] {
            let planned = |oversight| plan(&situation(protocol, Api::Http, Translation::Always, oversight));
            assert_eq!(planned(Oversight::None), Ok(Plan::Relay(Scrutiny::None)));
            assert_eq!(planned(AUDIT), Ok(Plan::Relay(Scrutiny::Unjudged)));
            assert_eq!(planned(ENFORCE), Ok(Plan::Refuse));
        }
    }

    #[test]
    fn other_requests_take_the_gateway_only_if_they_need_it() {
        use Question::{RefusesJson, ServesGrpc};
        use Translation::{Always, IfRefused, Never};
        let relay = Plan::Relay(Scrutiny::None);
        let logged = Plan::Relay(Scrutiny::Log);
        for (api, translation, oversight, question, if_yes, if_no) in [
            (Api::Json, Never, Oversight::None, None, relay, relay),
            (Api::Json, Never, Oversight::Log, None, logged, logged),
            (Api::V2, IfRefused, Oversight::None, None, relay, relay),
            (Api::Json, IfRefused, Oversight::None, Some(RefusesJson), Plan::Gateway, relay),
            (Api::Http, IfRefused, Oversight::Log, Some(RefusesJson), Plan::Gateway, logged),
            (Api::Json, Never, AUDIT, Some(ServesGrpc), Plan::Gateway, Plan::Relay(Scrutiny::Unjudged)),
            (Api::V2, Never, ENFORCE, None, Plan::Gateway, Plan::Gateway),
            (Api::Http, Always, Oversight::None, None, Plan::Gateway, Plan::Gateway),
        ] {
            for protocol in [Protocol::Http1, Protocol::Http2] {
                let mut situation = situation(protocol, api, translation, oversight);
                assert_eq!(plan(&situation).err(), question, "{situation:?}");
                for (answer, expected) in [(true, if_yes), (false, if_no)] {
                    if let Some(question) = question {
                        situation.note(question, Some(answer));
                    }
                    assert_eq!(plan(&situation), Ok(expected), "{situation:?}");
                }
            }
        }
    }
}
