//! Turns a TLS fault into a reason that says whose fault it is.

use std::io;

use rustls::{AlertDescription as Alert, Error};

use super::{Fault, Rejection};
use crate::pki::{FlawKind, Identity, Purpose};
use crate::telemetry::{Failure, Phrase, Setting, TlsReason, phrase};

const NEEDS_SNI: Phrase = phrase!([
    "if a router is in front of etcd, name the members in ",
    Endpoints,
    ", so that SNI is sent; otherwise give etcd https:// in --listen-client-urls",
]);

/// How far a failed handshake came.
#[derive(Clone, Copy)]
pub struct Attempt<'a> {
    pub identity: &'a Identity,
    pub sni: Option<&'a str>,
    /// At least one of the server's records was understood.
    pub spoke_tls: bool,
}

/// `None` for a connection that was merely lost after its handshake.
pub fn after_handshake(fault: &Fault, own: &Identity) -> Option<Failure> {
    let reason = match fault {
        Fault::Tls(Error::AlertReceived(alert)) => return Some(of_alert(*alert, fault, own)),
        Fault::Tls(Error::InvalidCertificate(_) | Error::NoCertificatesPresented) => TlsReason::ServerCertInvalid,
        Fault::Tls(Error::PeerIncompatible(_)) => TlsReason::Incompatible,
        Fault::Tls(_) => TlsReason::ProtocolError,
        Fault::KeyUpdateUnsupported => TlsReason::KeyUpdateUnsupported,
        Fault::KeyUsageLimit => TlsReason::KeyUsageLimit,
        // What the kernel says of a record that it cannot decrypt.
        Fault::Io(error) if matches!(error.raw_os_error(), Some(libc::EBADMSG | libc::EMSGSIZE)) => {
            TlsReason::ProtocolError
        }
        Fault::Io(_) => return None,
    };
    Some(Failure::tls(reason, fault))
}

pub fn in_handshake(fault: &Fault, Attempt { identity, sni, spoke_tls }: Attempt<'_>) -> Failure {
    if let Some(Rejection::Failed(failure)) = Rejection::behind(fault) {
        return failure.clone();
    }
    // A router with no route for the name closes or sends this alert. A plaintext etcd also closes at once.
    let unrouted = |reason, what: String| match sni {
        Some(name) => {
            Failure::tls(reason, format!("{what}; the SNI was {name}, which a router in front of it must know"))
        }
        None => Failure::tls(reason, format!("{what}; no name is known for the address, so no SNI was sent"))
            .with_fix(NEEDS_SNI),
    };
    match fault {
        Fault::Io(error) if error.kind() == io::ErrorKind::TimedOut => Failure::tls(TlsReason::HandshakeTimeout, error),
        Fault::Io(_) if !spoke_tls => {
            unrouted(TlsReason::ServerNotTls, "it closed the connection at the ClientHello".to_owned())
        }
        Fault::Tls(Error::InvalidMessage(_)) if !spoke_tls => Failure::tls(TlsReason::ServerNotTls, fault),
        Fault::Tls(Error::AlertReceived(Alert::UnrecognisedName)) => {
            unrouted(TlsReason::UnknownServerName, fault.to_string())
        }
        // In TLS 1.2, this is what a missing client certificate gets.
        Fault::Tls(Error::AlertReceived(Alert::HandshakeFailure)) if spoke_tls && identity.pair.is_none() => {
            of_alert(Alert::CertificateRequired, fault, identity)
        }
        _ => after_handshake(fault, identity).unwrap_or_else(|| Failure::tls(TlsReason::ProtocolError, fault)),
    }
}

pub fn closed_after_handshake() -> Failure {
    Failure::tls(TlsReason::ClosedAfterHandshake, "it sent no data and no alert")
}

/// etcd 3.4 sends the same alert whatever it dislikes, so the client's own chain is looked at.
fn of_alert(alert: Alert, fault: &Fault, own: &Identity) -> Failure {
    let reason = match alert {
        Alert::UnknownCA => TlsReason::ClientCertUntrusted,
        Alert::CertificateExpired => TlsReason::ClientCertExpired,
        Alert::BadCertificate
        | Alert::CertificateRequired
        | Alert::CertificateRevoked
        | Alert::CertificateUnknown
        | Alert::UnsupportedCertificate
        | Alert::AccessDenied => TlsReason::ClientCertRejected,
        Alert::HandshakeFailure
        | Alert::ProtocolVersion
        | Alert::InsufficientSecurity
        | Alert::NoApplicationProtocol => {
            return Failure::tls(TlsReason::Incompatible, fault);
        }
        _ => return Failure::tls(TlsReason::ProtocolError, fault),
    };
    let Some(pair) = &own.pair else {
        return Failure::tls(TlsReason::ClientCertRejected, format!("{fault}, and this identity has no certificate"))
            .with_fix(phrase!(["mount a client certificate and its key, in place of ", NoClientCert]));
    };
    let whose = |text: &dyn ToString| {
        format!(
            "{}; the client is {}, from {}",
            text.to_string(),
            pair.chain.leaf().title(),
            own.file(Setting::Cert.name(), "tls.crt")
        )
    };
    let Some(flaw) = pair.chain.flaws(Purpose::Client).next() else { return Failure::tls(reason, whose(fault)) };
    match flaw.kind {
        FlawKind::Dates if flaw.is_leafs => Failure::tls(TlsReason::ClientCertExpired, whose(&flaw.text)),
        FlawKind::Dates => Failure::tls(TlsReason::ClientCertExpired, whose(&flaw.text))
            .with_fix("renew the named CA certificate, and check both clocks"),
        _ => Failure::tls(TlsReason::ClientCertRejected, whose(&flaw.text))
            .with_fix("issue the named certificate again without that fault"),
    }
}
