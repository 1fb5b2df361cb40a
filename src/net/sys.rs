//! The system calls that no crate here wraps.

#![allow(unsafe_code)]

use std::io;
use std::mem::{size_of, zeroed};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

const TCP_ESTABLISHED: u8 = 1;

pub struct TcpInfo {
    /// False once either end has sent a FIN or a reset.
    pub is_established: bool,
    /// The minimum over the last minutes. The smoothed RTT would include the peer's delayed ACKs.
    pub rtt: Duration,
    pub since_last_ack: Duration,
    /// Data, or a probe before the latest one, has not been acknowledged.
    pub awaits_ack: bool,
    pub window_is_shut: bool,
    /// Bytes that wait for the window.
    pub unsent: usize,
    pub bytes_received: u64,
}

pub fn tcp_info(socket: &impl AsFd) -> io::Result<TcpInfo> {
    // SAFETY: `tcp_info` is all integers, so zeroes are a valid value.
    let mut info: libc::tcp_info = unsafe { zeroed() };
    let mut length = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes to `info`, which is that large.
    let result = unsafe {
        libc::getsockopt(
            socket.as_fd().as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &mut length,
        )
    };
    if result != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(TcpInfo {
        is_established: info.tcpi_state == TCP_ESTABLISHED,
        rtt: Duration::from_micros(info.tcpi_min_rtt.min(info.tcpi_rtt).into()),
        since_last_ack: Duration::from_millis(info.tcpi_last_ack_recv.into()),
        awaits_ack: info.tcpi_unacked > 0 || info.tcpi_probes > 1,
        window_is_shut: info.tcpi_backoff > 0,
        unsent: info.tcpi_notsent_bytes as usize,
        bytes_received: info.tcpi_bytes_received,
    })
}

/// Turns the kernel's tuning of the buffer's size off or on.
pub fn freeze_receive_buffer(socket: &impl AsFd, frozen: bool) -> io::Result<()> {
    const SOCK_RCVBUF_LOCK: libc::c_int = 2;
    set_option(socket, libc::SOL_SOCKET, libc::SO_BUF_LOCK, if frozen { SOCK_RCVBUF_LOCK } else { 0 })
}

/// Has the kernel keep the SYN of each connection that this listener accepts.
pub fn save_syns(listener: &impl AsFd) -> io::Result<()> {
    set_option(listener, libc::IPPROTO_TCP, libc::TCP_SAVE_SYN, 1)
}

/// The IP and TCP headers of an accepted connection's SYN. They are empty if none was kept, or it was taken before.
pub fn take_saved_syn(socket: &impl AsFd) -> io::Result<Vec<u8>> {
    let mut headers = vec![0_u8; 256];
    let mut length = headers.len() as libc::socklen_t;
    let socket = socket.as_fd().as_raw_fd();
    // SAFETY: the kernel writes at most `length` bytes to `headers`, which is that large.
    let result = unsafe {
        libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_SAVED_SYN, headers.as_mut_ptr().cast(), &mut length)
    };
    if result != 0 {
        return Err(io::Error::last_os_error());
    }
    headers.truncate(length as usize);
    Ok(headers)
}

fn set_option(socket: &impl AsFd, level: libc::c_int, name: libc::c_int, value: libc::c_int) -> io::Result<()> {
    let (socket, length) = (socket.as_fd().as_raw_fd(), size_of_val(&value) as libc::socklen_t);
    // SAFETY: the kernel only reads `value`, and is told its size.
    let result = unsafe { libc::setsockopt(socket, level, name, (&raw const value).cast(), length) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Fails if the process has more than one thread.
pub fn fork() -> io::Result<nix::unistd::ForkResult> {
    if std::fs::read_dir("/proc/self/task")?.count() > 1 {
        return Err(io::Error::other("a process with several threads cannot fork"));
    }
    // SAFETY: there is no other thread, so the child inherits no lock that is held and no change that is half made.
    Ok(unsafe { nix::unistd::fork() }?)
}

/// glibc keeps freed memory for itself unless it is asked.
pub fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and may be called from any thread.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Lets the kernel decrypt TLS 1.3 straight into the reader's buffer. A record that is padded after all is decrypted twice.
pub fn expect_no_tls_padding(socket: &impl AsFd) -> io::Result<()> {
    const TLS_RX_EXPECT_NO_PAD: libc::c_int = 4;
    set_option(socket, libc::SOL_TLS, TLS_RX_EXPECT_NO_PAD, 1)
}

/// Sends one record that is not application data on a kTLS socket.
pub fn send_tls_record(socket: &impl AsFd, content_type: u8, payload: &[u8]) -> io::Result<()> {
    #[repr(C)]
    struct Control {
        header: libc::cmsghdr,
        content_type: u8,
    }
    // SAFETY: both structures are integers and raw pointers, so zeroes are valid values.
    let (mut control, mut message): (Control, libc::msghdr) = unsafe { (zeroed(), zeroed()) };
    control.header.cmsg_level = libc::SOL_TLS;
    control.header.cmsg_type = libc::TLS_SET_RECORD_TYPE;
    control.header.cmsg_len = (size_of::<libc::cmsghdr>() + 1) as _;
    control.content_type = content_type;
    let mut data = libc::iovec { iov_base: payload.as_ptr().cast_mut().cast(), iov_len: payload.len() };
    message.msg_iov = &raw mut data;
    message.msg_iovlen = 1;
    message.msg_control = (&raw mut control).cast();
    message.msg_controllen = size_of::<Control>() as _;
    // SAFETY: `message` points only at `data`, `payload` and `control`, which outlive the call and
    // are only read.
    match unsafe { libc::sendmsg(socket.as_fd().as_raw_fd(), &message, libc::MSG_NOSIGNAL) } {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
