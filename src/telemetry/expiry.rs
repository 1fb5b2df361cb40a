//! Exports when each certificate chain expires, and which of its certificates expires first.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::families::Families;

const MAX_SUBJECT: usize = 200;

/// The certificate of a chain that expires first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Expiry {
    pub not_after: i64,
    /// `leaf`, `intermediate` or `root`.
    pub link: &'static str,
    pub subject: String,
}

/// What is exported now, by `role`, `member` and `identity`.
#[derive(Default)]
pub struct Expiries(Mutex<HashMap<[String; 3], Expiry>>);

impl Expiries {
    pub fn set(&self, families: &Families, whose: [&str; 3], expiry: Option<&Expiry>) {
        let (mut current, key) = (self.0.lock(), whose.map(str::to_owned));
        if current.get(&key) == expiry {
            return;
        }
        let info = |expiry: &Expiry| {
            [&key[..], &[expiry.link.to_owned(), expiry.subject.chars().take(MAX_SUBJECT).collect()]].concat()
        };
        if let Some(old) = current.remove(&key) {
            _ = families.certificate_info.remove_label_values(&info(&old));
        }
        let Some(expiry) = expiry else {
            _ = families.certificate_expiry.remove_label_values(&whose);
            return;
        };
        families.certificate_info.with_label_values(&info(expiry)).set(1);
        families.certificate_expiry.with_label_values(&whose).set(expiry.not_after);
        current.insert(key, expiry.clone());
    }

    pub fn forget(&self, member: &str) {
        self.0.lock().retain(|[_, own, _], _| own != member);
    }
}
