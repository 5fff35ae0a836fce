//! A socket's write buffer, which is small unless a burst needs more.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::{
    io::AsyncWrite,
    sync::{Semaphore, SemaphorePermit},
};

/// What every connection may buffer. A larger write bypasses the buffer.
const BUFFER_BYTES: usize = 24 << 10;
/// Clients take HTTP/2 frames of 16 KiB, so with the small buffer a large reply costs a system call for each.
const LARGE_BUFFER_BYTES: usize = 128 << 10;

/// Bounds the large buffers of all connections to 2 MiB. A client that does not read keeps one, which costs the
/// others only system calls.
static LARGE_BUFFERS: Semaphore = Semaphore::const_new(16);

#[derive(Default)]
pub struct WriteBuffer {
    bytes: Vec<u8>,
    /// How many of `bytes` the socket has taken.
    written_count: usize,
    large_buffer_permit: Option<SemaphorePermit<'static>>,
}

impl WriteBuffer {
    pub fn poll_write(
        &mut self,
        mut socket: Pin<&mut impl AsyncWrite>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let byte_count = slices.iter().map(|slice| slice.len()).sum();
        if byte_count > BUFFER_BYTES {
            ready!(self.poll_drain(socket.as_mut(), cx))?;
            return socket.poll_write_vectored(cx, slices);
        }
        let required_bytes = self.bytes.len() + byte_count;
        if required_bytes > BUFFER_BYTES && self.large_buffer_permit.is_none() {
            self.large_buffer_permit = LARGE_BUFFERS.try_acquire().ok();
        }
        if required_bytes > self.get_capacity() {
            ready!(self.poll_drain(socket, cx))?;
        }
        self.bytes
            .reserve_exact(self.get_capacity() - self.bytes.len());
        slices
            .iter()
            .for_each(|slice| self.bytes.extend_from_slice(slice));
        Poll::Ready(Ok(byte_count))
    }

    /// Also gives up a large buffer.
    pub fn poll_flush(
        &mut self,
        mut socket: Pin<&mut impl AsyncWrite>,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.poll_drain(socket.as_mut(), cx))?;
        if self.large_buffer_permit.is_some() {
            *self = Self::default();
        }
        socket.poll_flush(cx)
    }

    fn get_capacity(&self) -> usize {
        match self.large_buffer_permit {
            Some(_) => LARGE_BUFFER_BYTES,
            None => BUFFER_BYTES,
        }
    }

    fn poll_drain(
        &mut self,
        mut socket: Pin<&mut impl AsyncWrite>,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        while let unwritten @ [_, ..] = &self.bytes[self.written_count..] {
            match ready!(socket.as_mut().poll_write(cx, unwritten))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                byte_count => self.written_count += byte_count,
            }
        }
        self.bytes.clear();
        self.written_count = 0;
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use futures_util::FutureExt;
    use tokio::io::{AsyncReadExt, DuplexStream, duplex};

    use super::*;

    async fn write_bytes(
        buffer: &mut WriteBuffer,
        socket: &mut DuplexStream,
        bytes: &[u8],
    ) -> usize {
        let slices = [IoSlice::new(bytes)];
        let write = poll_fn(|cx| buffer.poll_write(Pin::new(socket), cx, &slices));
        write.await.unwrap()
    }

    #[tokio::test]
    async fn writes_of_any_size_arrive_in_order_through_a_socket_that_takes_part_of_each() {
        let expected = Vec::from_iter((0..1_000_000_u32).map(|index| (index % 251) as u8));
        let (mut socket, mut peer) = duplex(1_000);
        let mut unwritten = &expected[..];
        let write_all = async move {
            let mut buffer = WriteBuffer::default();
            let mut sizes = [[16 << 10; 10], [9; 10], [BUFFER_BYTES + 1; 10]]
                .into_iter()
                .flatten()
                .cycle();
            while !unwritten.is_empty() {
                let bytes = &unwritten[..sizes.next().unwrap().min(unwritten.len())];
                unwritten = &unwritten[write_bytes(&mut buffer, &mut socket, bytes).await..];
            }
            let flush = poll_fn(|cx| buffer.poll_flush(Pin::new(&mut socket), cx));
            flush.await.unwrap();
            assert!(buffer.bytes.capacity() <= BUFFER_BYTES);
        };
        let mut received = Vec::new();
        tokio::join!(write_all, peer.read_to_end(&mut received))
            .1
            .unwrap();
        assert!(received == expected);
    }

    #[test]
    fn bounded_memory_clients_that_do_not_read_share_the_large_buffers() {
        let fill_buffer = |_| {
            let (mut buffer, (mut socket, _peer)) = (WriteBuffer::default(), duplex(1));
            let frame = [0; 16 << 10];
            while write_bytes(&mut buffer, &mut socket, &frame)
                .now_or_never()
                .is_some()
            {}
            buffer
        };
        let buffers = Vec::from_iter((0..100).map(fill_buffer));
        let extra_bytes = buffers.iter().map(|it| it.bytes.capacity() - BUFFER_BYTES);
        assert!((1..=2 << 20).contains(&extra_bytes.sum::<usize>()));
    }
}
