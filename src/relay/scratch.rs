//! Per-thread buffers, lent to the connection that is being polled, so that idle connections hold none.

use std::cell::RefCell;

/// One read, and so also what a stalled direction can hold. With TLS in user space, it must exceed
/// 16 KiB of headroom, the 64 KiB handshake message that rustls may leave unfinished, and a record.
pub const READ_SIZE: usize = 256 * 1024;

#[derive(Default)]
pub struct Scratch {
    pub wire: Vec<u8>,
    pub output: Output,
}

#[derive(Default)]
pub struct Output {
    pub edited: Vec<u8>,
    pub sealed: Vec<u8>,
}

thread_local! {
    pub static SCRATCH: RefCell<Scratch> = RefCell::new(Scratch { wire: vec![0; READ_SIZE], ..Scratch::default() });
}
