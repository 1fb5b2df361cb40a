//! Turns a TLS fault into a reason that says whose fault it is.

use std::io;

use rustls::pki_types::UnixTime;
use rustls::{AlertDescription, CertificateError, Error};

use super::{Certificate, Fault, format_time};
use crate::telemetry::{Failure, TlsReason};

/// `None` for a connection that was merely lost after its handshake. `own` is the client's
/// certificate, since etcd 3.4 sends the same alert whatever it dislikes about it.
pub fn after_handshake(fault: &Fault, own: &Certificate) -> Option<Failure> {
    Some(match fault {
        Fault::Tls(error) => of_tls_error(error, own),
        Fault::KeyUpdateUnsupported => Failure::tls(TlsReason::KeyUpdateUnsupported, fault),
        Fault::KeyUsageLimit => Failure::tls(TlsReason::KeyUsageLimit, fault),
        // What the kernel says of a record that it cannot decrypt.
        Fault::Io(error) if matches!(error.raw_os_error(), Some(libc::EBADMSG | libc::EMSGSIZE)) => {
            Failure::tls(TlsReason::ProtocolError, error)
        }
        Fault::Io(_) => return None,
    })
}

/// `spoke_tls` says that at least one of the server's records was understood.
pub fn in_handshake(fault: &Fault, spoke_tls: bool, own: &Certificate) -> Failure {
    match fault {
        Fault::Io(error) if error.kind() == io::ErrorKind::TimedOut => Failure::tls(TlsReason::HandshakeTimeout, error),
        Fault::Io(_) | Fault::Tls(Error::InvalidMessage(_)) if !spoke_tls => {
            Failure::tls(TlsReason::ServerNotTls, fault)
        }
        _ => after_handshake(fault, own).unwrap_or_else(|| Failure::tls(TlsReason::ProtocolError, fault)),
    }
}

pub fn closed_after_handshake() -> Failure {
    Failure::tls(TlsReason::ClosedAfterHandshake, "it sent no data and no alert")
}

fn of_tls_error(error: &Error, own: &Certificate) -> Failure {
    use AlertDescription as Alert;
    use CertificateError as Cert;
    let reason = match error {
        Error::InvalidCertificate(Cert::UnknownIssuer | Cert::BadSignature) => TlsReason::ServerUntrusted,
        Error::InvalidCertificate(Cert::ExpiredContext { not_after, .. }) => return outdated("expired on", *not_after),
        Error::InvalidCertificate(Cert::NotValidYetContext { not_before, .. }) => {
            return outdated("is not valid before", *not_before);
        }
        Error::InvalidCertificate(Cert::Expired | Cert::NotValidYet) => TlsReason::ServerExpired,
        Error::InvalidCertificate(_) | Error::NoCertificatesPresented => TlsReason::ServerCertInvalid,
        Error::AlertReceived(Alert::UnknownCA) => TlsReason::ClientCertUntrusted,
        Error::AlertReceived(Alert::CertificateExpired) => TlsReason::ClientCertExpired,
        Error::AlertReceived(
            Alert::BadCertificate
            | Alert::CertificateRequired
            | Alert::CertificateRevoked
            | Alert::CertificateUnknown
            | Alert::UnsupportedCertificate
            | Alert::AccessDenied,
        ) => match own.date_problem() {
            Some(problem) => return Failure::tls(TlsReason::ClientCertExpired, format!("it {problem}")),
            None if !own.client_auth => {
                return Failure::tls(TlsReason::ClientCertRejected, "it lacks the clientAuth key usage");
            }
            None => TlsReason::ClientCertRejected,
        },
        Error::PeerIncompatible(_)
        | Error::AlertReceived(
            Alert::HandshakeFailure
            | Alert::ProtocolVersion
            | Alert::InsufficientSecurity
            | Alert::NoApplicationProtocol,
        ) => TlsReason::Incompatible,
        _ => TlsReason::ProtocolError,
    };
    Failure::tls(reason, error)
}

/// rustls gives the date in seconds.
fn outdated(problem: &str, date: UnixTime) -> Failure {
    let date = format_time(date.as_secs().try_into().unwrap_or(i64::MAX));
    Failure::tls(TlsReason::ServerExpired, format!("it, or an intermediate, {problem} {date}"))
}
