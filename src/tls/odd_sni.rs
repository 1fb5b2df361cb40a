//! Serves an app whose SNI is no host name, such as `etcd-0:2379`. Go accepts that, and rustls 0.23 refuses it.
//!
//! rustls is given the hello with that extension under a number that it ignores. Both sides must hash the same
//! handshake, so it is also given hash functions that put the real number back. Nothing else changes.

use rustls::crypto::CipherSuiteCommon;
use rustls::crypto::hash::{Context, Hash, HashAlgorithm, Output};
use rustls::pki_types::ServerName;
use rustls::{SupportedCipherSuite, Tls12CipherSuite, Tls13CipherSuite};

const RECORD_HEADER: usize = 5;
const CLIENT_HELLO: u8 = 1;
const SERVER_NAME: [u8; 2] = [0, 0];
/// From the range for private use.
const HIDDEN: [u8; 2] = [0xff, 0x79];

/// The same cipher suites, for a hello that [`hide`] has changed. Call it once: the result is never freed.
pub fn restoring(suites: &[SupportedCipherSuite]) -> Vec<SupportedCipherSuite> {
    let restoring = |common: &CipherSuiteCommon| CipherSuiteCommon {
        hash_provider: Box::leak(Box::new(Restoring(common.hash_provider))),
        ..*common
    };
    let convert = |suite: &SupportedCipherSuite| match *suite {
        SupportedCipherSuite::Tls12(suite) => SupportedCipherSuite::Tls12(Box::leak(Box::new(Tls12CipherSuite {
            common: restoring(&suite.common),
            ..*suite
        }))),
        SupportedCipherSuite::Tls13(suite) => SupportedCipherSuite::Tls13(Box::leak(Box::new(Tls13CipherSuite {
            common: restoring(&suite.common),
            ..*suite
        }))),
    };
    suites.iter().map(convert).collect()
}

/// If the first record has an SNI that is neither a name nor an address, hides it and returns it.
pub fn hide(records: &mut [u8]) -> Option<String> {
    let (header, rest) = records.split_first_chunk_mut::<RECORD_HEADER>()?;
    let hello = rest.get_mut(..usize::from(u16::from_be_bytes([header[3], header[4]])))?;
    let (position, content) = find_extension(hello, SERVER_NAME)?;
    // The list's length, the name's type and its length come first.
    let name = String::from_utf8_lossy(content.get(5..)?).into_owned();
    ServerName::try_from(name.as_str()).err()?;
    hello[position..position + 2].copy_from_slice(&HIDDEN);
    Some(name)
}

/// Where an extension starts in a ClientHello, and what it holds. The message may be cut short after it.
fn find_extension(hello: &[u8], wanted: [u8; 2]) -> Option<(usize, &[u8])> {
    fn vector<'a>(rest: &mut &'a [u8], length_size: usize) -> Option<&'a [u8]> {
        let length = rest.split_off(..length_size)?.iter().fold(0, |length, byte| length << 8 | usize::from(*byte));
        rest.split_off(..length)
    }
    // The message's length, the version and the random.
    let mut rest = hello.strip_prefix(&[CLIENT_HELLO])?.get(3 + 2 + 32..)?;
    // The session id, the cipher suites and the compression methods; then the length of all extensions.
    [1, 2, 1].into_iter().try_for_each(|length_size| vector(&mut rest, length_size).map(drop))?;
    rest.split_off(..2)?;
    loop {
        let position = hello.len() - rest.len();
        let (kind, content) = (rest.split_off(..2)?, vector(&mut rest, 2)?);
        if kind == wanted {
            return Some((position, content));
        }
    }
}

struct Restoring<T>(T);

impl Hash for Restoring<&'static dyn Hash> {
    fn start(&self) -> Box<dyn Context> {
        Box::new(Restoring(self.0.start()))
    }

    fn hash(&self, data: &[u8]) -> Output {
        let mut context = self.start();
        context.update(data);
        context.finish()
    }

    fn output_len(&self) -> usize {
        self.0.output_len()
    }

    fn algorithm(&self) -> HashAlgorithm {
        self.0.algorithm()
    }
}

impl Context for Restoring<Box<dyn Context>> {
    /// rustls hashes one message at a time.
    fn update(&mut self, data: &[u8]) {
        match find_extension(data, HIDDEN) {
            Some((position, _)) => self.0.update(&[&data[..position], &SERVER_NAME, &data[position + 2..]].concat()),
            None => self.0.update(data),
        }
    }

    fn fork(&self) -> Box<dyn Context> {
        Box::new(Restoring(self.0.fork()))
    }

    fn fork_finish(&self) -> Output {
        self.0.fork_finish()
    }

    fn finish(self: Box<Self>) -> Output {
        self.0.finish()
    }
}
