//! Hands TLS keys to the kernel, and finds out whether it can take them.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::{TcpTlsRx, TcpTlsTx, TcpUlp, TlsCryptoInfo};
use rustls::ConnectionTrafficSecrets;

use crate::net::Pipe;

static CAN_CHANGE_KEYS: OnceLock<bool> = OnceLock::new();

#[derive(Clone, Copy)]
pub enum Direction {
    Send,
    Receive,
}

#[derive(Clone, Copy)]
enum Cipher {
    Aes128,
    Aes256,
    ChaCha20,
}

/// It fails once the peer has closed, so it must come while the keys can still stay in user space.
pub fn attach(socket: &impl AsFd) -> io::Result<()> {
    Ok(setsockopt(socket, TcpUlp::default(), b"tls")?)
}

/// Makes the kernel load its TLS module, which takes CAP_NET_ADMIN; afterwards any user may use it.
pub fn load_kernel_tls() {
    if let Ok(socket) = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None) {
        _ = attach(&socket);
    }
}

/// Why the kernel cannot be given a connection's keys.
#[derive(Debug, thiserror::Error)]
pub enum NoKernelTls {
    #[error("the kernel's tls module or one of its ciphers is not loaded")]
    NotLoaded,
    #[error("the kernel's TLS cannot decrypt TLS 1.3 and splice it ({0})")]
    Unfit(io::Error),
    #[error("the kernel's TLS cannot change keys, which takes Linux 6.14")]
    CannotChangeKeys,
}

/// Tests kernel TLS with every cipher now, since a connection cannot fall back once its keys are in the kernel.
pub fn probe_kernel_tls() -> Result<(), NoKernelTls> {
    for cipher in [Cipher::Aes128, Cipher::Aes256, Cipher::ChaCha20] {
        try_cipher(cipher).map_err(|error| match error.raw_os_error().map(Errno::from_raw) {
            Some(Errno::ENOENT) => NoKernelTls::NotLoaded,
            _ => NoKernelTls::Unfit(error),
        })?;
    }
    Ok(())
}

/// Also asks that keys can be changed. Otherwise a key update would end a connection that user space keeps open.
pub fn probe_kernel_tls_for_auto() -> Result<(), NoKernelTls> {
    probe_kernel_tls()?;
    if can_change_keys() { Ok(()) } else { Err(NoKernelTls::CannotChangeKeys) }
}

/// Whether the probe found that the kernel can change keys. Linux can from 6.14 on.
pub fn can_change_keys() -> bool {
    CAN_CHANGE_KEYS.get() == Some(&true)
}

pub fn set_key(
    socket: &impl AsFd,
    direction: Direction,
    (sequence, secrets): (u64, ConnectionTrafficSecrets),
) -> io::Result<()> {
    let (cipher, key, iv) = match &secrets {
        ConnectionTrafficSecrets::Aes128Gcm { key, iv } => (Cipher::Aes128, key, iv),
        ConnectionTrafficSecrets::Aes256Gcm { key, iv } => (Cipher::Aes256, key, iv),
        ConnectionTrafficSecrets::Chacha20Poly1305 { key, iv } => (Cipher::ChaCha20, key, iv),
        _ => return Err(io::ErrorKind::Unsupported.into()),
    };
    let info = crypto_info(cipher, key.as_ref(), iv.as_ref(), sequence);
    install(socket, direction, info)
}

fn install(socket: &impl AsFd, direction: Direction, info: Option<TlsCryptoInfo>) -> io::Result<()> {
    let info = info.ok_or(io::ErrorKind::InvalidInput)?;
    Ok(match direction {
        Direction::Send => setsockopt(socket, TcpTlsTx, &info),
        Direction::Receive => setsockopt(socket, TcpTlsRx, &info),
    }?)
}

fn crypto_info(cipher: Cipher, key: &[u8], nonce: &[u8], sequence: u64) -> Option<TlsCryptoInfo> {
    let info = |cipher_type| libc::tls_crypto_info { version: libc::TLS_1_3_VERSION, cipher_type };
    let rec_seq = sequence.to_be_bytes();
    let (salt, iv) = (*nonce.first_chunk()?, *nonce.last_chunk()?);
    Some(match cipher {
        Cipher::Aes128 => TlsCryptoInfo::Aes128Gcm(libc::tls12_crypto_info_aes_gcm_128 {
            info: info(libc::TLS_CIPHER_AES_GCM_128),
            key: *key.first_chunk()?,
            iv,
            salt,
            rec_seq,
        }),
        Cipher::Aes256 => TlsCryptoInfo::Aes256Gcm(libc::tls12_crypto_info_aes_gcm_256 {
            info: info(libc::TLS_CIPHER_AES_GCM_256),
            key: *key.first_chunk()?,
            iv,
            salt,
            rec_seq,
        }),
        Cipher::ChaCha20 => TlsCryptoInfo::Chacha20Poly1305(libc::tls12_crypto_info_chacha20_poly1305 {
            info: info(libc::TLS_CIPHER_CHACHA20_POLY1305),
            key: *key.first_chunk()?,
            iv: *nonce.first_chunk()?,
            salt: [],
            rec_seq,
        }),
    })
}

/// Reads the start of a record and splices the rest, over loopback. Kernels before 5.16 lose it.
fn try_cipher(cipher: Cipher) -> io::Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let mut sender = TcpStream::connect(listener.local_addr()?)?;
    let (mut receiver, _) = listener.accept()?;
    let key = || crypto_info(cipher, &[1; 32], &[2; 12], 0);
    for (socket, direction) in [(&sender, Direction::Send), (&receiver, Direction::Receive)] {
        attach(socket)?;
        install(socket, direction, key())?;
    }
    sender.write_all(b"headpayload")?;
    CAN_CHANGE_KEYS.get_or_init(|| install(&sender, Direction::Send, key()).is_ok());
    receiver.set_read_timeout(Some(Duration::from_secs(5)))?;
    receiver.read_exact(&mut [0; 4])?;
    let mut pipe = Pipe::take().ok_or_else(|| io::Error::other("no pipe"))?;
    match pipe.fill(&receiver, 64)? {
        7 => Ok(()),
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}
