//! Datagrams in batches.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    os::fd::{AsRawFd, BorrowedFd},
};

use tokio::io::{Interest, unix::AsyncFd};

/// Watches a socket for datagrams alone. tokio's own type also wakes whenever a send completes.
pub fn watch(socket: UdpSocket) -> io::Result<AsyncFd<UdpSocket>> {
    // SAFETY: the socket owns its descriptor, and nothing here replaces it.
    Ok(unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE | Interest::ERROR) }?)
}

/// Datagrams taken by one call.
pub const BATCH: usize = 32;

/// Receives what is waiting, a datagram to a buffer. Returns each one's length and sender.
pub fn receive<const N: usize>(
    socket: BorrowedFd<'_>,
    buffers: &mut [[u8; N]; BATCH],
) -> io::Result<impl Iterator<Item = (usize, Option<SocketAddr>)> + use<N>> {
    // SAFETY: these are C structures for which all zeros is valid.
    let (mut senders, mut headers): ([libc::sockaddr_in6; BATCH], [libc::mmsghdr; BATCH]) =
        unsafe { std::mem::zeroed() };
    let mut slices = buffers.each_mut().map(|buffer| libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: N });
    for ((header, sender), slice) in headers.iter_mut().zip(&mut senders).zip(&mut slices) {
        header.msg_hdr.msg_name = std::ptr::from_mut(sender).cast();
        header.msg_hdr.msg_namelen = size_of::<libc::sockaddr_in6>() as _;
        header.msg_hdr.msg_iov = slice;
        header.msg_hdr.msg_iovlen = 1;
    }
    // SAFETY: each header points to a buffer and an address of the sizes that it gives.
    let count = super::check(
        unsafe {
            libc::recvmmsg(
                socket.as_raw_fd(),
                headers.as_mut_ptr(),
                BATCH as _,
                libc::MSG_DONTWAIT as _,
                std::ptr::null_mut(),
            )
        }
        .into(),
    )?;
    let lens = headers.map(|header| header.msg_len as usize);
    Ok(lens.into_iter().zip(senders.map(address)).take(count as usize))
}

fn address(raw: libc::sockaddr_in6) -> Option<SocketAddr> {
    let port = u16::from_be(raw.sin6_port);
    match i32::from(raw.sin6_family) {
        // In `sockaddr_in` the address lies where `sockaddr_in6` has its flow label.
        libc::AF_INET => Some((raw.sin6_flowinfo.to_ne_bytes(), port).into()),
        libc::AF_INET6 => Some((raw.sin6_addr.s6_addr, port).into()),
        _ => None,
    }
}
