//! What the rules can ask of DNS and of servers, and what they have been told so far. Plain data.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use super::wanted::Wanted;
use crate::client::Claim;
use crate::membership::Unconfirmed;
use crate::net::NamedAddress;
use crate::telemetry::Failure;

/// Each is answered in the field of [`Facts`] that has its name.
pub enum OpenQuestion {
    /// What do the pod's search domains make of these names?
    FullNames(Vec<String>),
    /// Does this word, which has no dot, resolve?
    WordResolves(String),
    /// Where does this name lead?
    Addresses(String),
    /// Does the certificate have a name that `--endpoints` or one of these claims gives for the address?
    AddressProof(Vec<Claim>),
    /// Does any name in the certificate belong to the address, if only by DNS?
    AddressCheck,
    /// Is the server such a member?
    Confirmation(Wanted),
    /// Who is at these addresses? The answers show in the membership snapshot.
    Probed(Vec<NamedAddress>),
}

/// The answers for one decision.
#[derive(Default)]
pub struct Facts {
    /// Without the names that DNS does not know.
    pub full_names: Option<BTreeMap<String, String>>,
    pub word_resolves: Option<bool>,
    /// `None` for a name if DNS did not answer in time.
    pub addresses: BTreeMap<String, Option<Vec<SocketAddr>>>,
    /// The name that was proved.
    pub address_proof: Option<Result<String, Failure>>,
    pub address_check: Option<Result<(), Failure>>,
    pub confirmations: Vec<(Wanted, Result<(), Unconfirmed>)>,
    pub probed: Vec<Vec<NamedAddress>>,
}
