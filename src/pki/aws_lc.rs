//! AWS-LC's X.509 verifier, for the chains that webpki will not follow. It has no safe wrapper.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_long, c_void};
use std::ptr::{NonNull, null_mut};

use aws_lc_sys as sys;

use super::Certificate;

/// Why AWS-LC rejected a chain.
pub struct Refusal {
    /// The index of the certificate at fault, counted from the leaf.
    pub position: usize,
    pub problem: String,
}

/// Checks signatures, dates, CA flags, name constraints, policies and critical extensions, from the first link
/// to the last, which it trusts. Key purposes and the strength of keys and hashes are the caller's to check.
pub fn verify(links: &[Certificate]) -> Result<(), Refusal> {
    let outcome = run(links);
    // SAFETY: it takes no argument, and only empties this thread's queue of errors.
    unsafe { sys::ERR_clear_error() };
    let refusal = |position, problem: &str| Err(Refusal { position, problem: problem.to_owned() });
    match outcome {
        None => refusal(0, "cannot be read as X.509, or one of its issuers cannot"),
        Some(Ok(())) => Ok(()),
        Some(Err((position, sys::X509_V_ERR_PERMITTED_VIOLATION | sys::X509_V_ERR_EXCLUDED_VIOLATION))) => {
            refusal(position, "has a name, or a CN, that the nameConstraints of its issuers do not allow")
        }
        Some(Err((position, code))) => {
            // SAFETY: for any code, the result is a static string that ends in a zero.
            let words = unsafe { CStr::from_ptr(sys::X509_verify_cert_error_string(code.into())) };
            refusal(position, &format!("fails a check: {}", words.to_string_lossy()))
        }
    }
}

pub fn is_signed_by(certificate: &Certificate, issuer: &Certificate) -> bool {
    let Some((certificate, issuer)) = parse(certificate).zip(parse(issuer)) else { return false };
    // SAFETY: both are alive throughout, and the key is borrowed from the issuer.
    unsafe {
        let key = sys::X509_get0_pubkey(issuer.get());
        let holds = !key.is_null() && sys::X509_verify(certificate.get(), key) == 1;
        sys::ERR_clear_error();
        holds
    }
}

/// `None` if it could not be set up. An error is a link's position and a code.
fn run(links: &[Certificate]) -> Option<Result<(), (usize, c_int)>> {
    let parsed: Vec<_> = links.iter().map(parse).collect::<Option<_>>()?;
    let (leaf, (root, below)) = (parsed.first()?, parsed.split_last()?);
    // SAFETY: every pointer comes from an `Owned` that lives to the end of this block. The stack only borrows its
    // certificates, the store counts its own reference, and the context, which borrows all three, is freed first.
    unsafe {
        let store = Owned::new(sys::X509_STORE_new(), sys::X509_STORE_free)?;
        let stack = Owned::new(sys::OPENSSL_sk_new_null(), sys::OPENSSL_sk_free)?;
        let context = Owned::new(sys::X509_STORE_CTX_new(), sys::X509_STORE_CTX_free)?;
        let is_ready = below.iter().skip(1).all(|link| sys::OPENSSL_sk_push(stack.get(), link.get().cast::<c_void>()) > 0)
            && sys::X509_STORE_add_cert(store.get(), root.get()) == 1
            // As in Go, an intermediate in the bundle is a root.
            && sys::X509_STORE_set_flags(store.get(), (sys::X509_V_FLAG_PARTIAL_CHAIN | sys::X509_V_FLAG_POLICY_CHECK) as _) == 1
            && sys::X509_STORE_CTX_init(context.get(), store.get(), leaf.get(), stack.get().cast()) == 1;
        is_ready.then(|| match sys::X509_verify_cert(context.get()) {
            1 => Ok(()),
            _ => {
                let position = usize::try_from(sys::X509_STORE_CTX_get_error_depth(context.get())).unwrap_or(0);
                Err((position.min(below.len()), sys::X509_STORE_CTX_get_error(context.get())))
            }
        })
    }
}

fn parse(certificate: &Certificate) -> Option<Owned<sys::X509>> {
    let (mut start, length) = (certificate.der.as_ptr(), c_long::try_from(certificate.der.len()).ok()?);
    // SAFETY: `start` points to `length` bytes, which are copied. The result is the caller's to free.
    unsafe { Owned::new(sys::d2i_X509(null_mut(), &raw mut start, length), sys::X509_free) }
}

struct Owned<T>(NonNull<T>, unsafe extern "C" fn(*mut T));

impl<T> Owned<T> {
    /// # Safety
    /// `free` must be what frees `pointer`, and nothing else may.
    unsafe fn new(pointer: *mut T, free: unsafe extern "C" fn(*mut T)) -> Option<Self> {
        Some(Self(NonNull::new(pointer)?, free))
    }

    fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: promised to `new`.
        unsafe { (self.1)(self.get()) }
    }
}
