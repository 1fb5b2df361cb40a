//! Turns v2's Basic auth into a v3 token, so that a request which names a user is never served as the certificate's.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderValue;
use parking_lot::Mutex;

use super::answer::{Error, ErrorCode};
use crate::client::CallError;
use crate::etcd::errors::EtcdError;
use crate::etcd::messages::AuthenticateRequest;
use crate::gateway::call::Backend;

/// Keeps one connection's last token, since checking a password costs etcd about 100 ms.
#[derive(Default)]
pub struct Login(Mutex<Option<(HeaderValue, Backend)>>);

impl Login {
    /// The backend on which calls are made as the user of this `Authorization` header.
    pub async fn backend(&self, authorization: Option<&HeaderValue>, backend: &Backend) -> Result<Backend, Error> {
        let Some(authorization) = authorization else { return Ok(backend.clone()) };
        if let Some((_, kept)) = self.0.lock().as_ref().filter(|(last, _)| last == authorization) {
            return Ok(kept.clone());
        }
        let request = basic_credentials(authorization)
            .ok_or_else(|| ErrorCode::Unauthorized.because("the Authorization header is not Basic auth"))?;
        let as_user = match backend.unary(&request).await {
            Ok(reply) => backend.with_token(reply.token.try_into().map_err(CallError::broken)?),
            // As in v2, a password is ignored while auth is off. This is not cached, since auth may be turned on.
            Err(CallError::Status { message, .. }) if message.ends_with("authentication is not enabled") => {
                return Ok(backend.clone());
            }
            Err(error) if error.etcd_error() == Some(EtcdError::AuthFailed) => {
                return Err(ErrorCode::Unauthorized.because(error));
            }
            Err(error) => return Err(error.into()),
        };
        *self.0.lock() = Some((authorization.clone(), as_user.clone()));
        Ok(as_user)
    }

    /// For a token that has expired.
    pub fn forget(&self) {
        *self.0.lock() = None;
    }
}

fn basic_credentials(authorization: &HeaderValue) -> Option<AuthenticateRequest> {
    let (scheme, encoded) = authorization.to_str().ok()?.split_once(' ')?;
    let decoded = String::from_utf8(STANDARD.decode(encoded.trim()).ok()?).ok()?;
    let (name, password) = decoded.split_once(':').filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    Some(AuthenticateRequest { name: name.to_owned(), password: password.to_owned() })
}
