//! Coalesces all the replies that are ready into one socket write. h2 alone flushes after each reply of 256
//! bytes or more, which doubles the cost of a unary call.

use std::{
    future::poll_fn,
    io::{self, IoSlice},
    pin::{Pin, pin},
    task::{Context, Poll, ready},
};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::write_buffer::WriteBuffer;
use crate::runtime::coop::{YIELD_AFTER_BYTES, YieldBudget, yield_to_runtime};

/// A buffered socket that ignores flushes. It must be used inside [`Self::run_with_flushes`], which flushes it.
pub struct CoalescingSocket<S>(Mutex<SocketState<S>>);

struct SocketState<S> {
    socket: S,
    buffer: WriteBuffer,
    /// The bytes transferred since the last yield, by [`Direction`]. The budgets are separate so that an upload
    /// cannot delay replies.
    yield_budgets: [YieldBudget; 2],
}

#[derive(Clone, Copy)]
enum Direction {
    Read,
    Write,
}

impl<S: AsyncWrite + Unpin> CoalescingSocket<S> {
    pub fn new(socket: S) -> Self {
        Self(Mutex::new(SocketState {
            socket,
            buffer: WriteBuffer::default(),
            yield_budgets: [const { YieldBudget::new(YIELD_AFTER_BYTES) }; 2],
        }))
    }

    /// Runs `connection`, and flushes each time it returns `Pending`. Yields when either budget is exhausted.
    pub async fn run_with_flushes<T>(&self, connection: impl Future<Output = T>) -> io::Result<T> {
        let mut connection = pin!(connection);
        let mut poll_and_flush = |cx: &mut Context<'_>| {
            if let Poll::Ready(output) = connection.as_mut().poll(cx) {
                return Poll::Ready(io::Result::Ok(Some(output)));
            }
            let state = &mut *self.0.lock();
            let _ = state.buffer.poll_flush(Pin::new(&mut state.socket), cx)?;
            if state.yield_budgets.iter().any(YieldBudget::is_exhausted) {
                Poll::Ready(Ok(None))
            } else {
                Poll::Pending
            }
        };
        loop {
            if let Some(output) = poll_fn(&mut poll_and_flush).await? {
                return Ok(output);
            }
            yield_to_runtime().await;
            self.0
                .lock()
                .yield_budgets
                .iter_mut()
                .for_each(YieldBudget::reset);
        }
    }

    /// Returns `Pending` without registering a waker if the budget is exhausted: [`Self::run_with_flushes`]
    /// then yields and polls the connection again.
    fn poll_transfer(
        &self,
        direction: Direction,
        poll_io: impl FnOnce(Pin<&mut S>, &mut WriteBuffer) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let state = &mut *self.0.lock();
        if state.yield_budgets[direction as usize].is_exhausted() {
            return Poll::Pending;
        }
        let byte_count = ready!(poll_io(Pin::new(&mut state.socket), &mut state.buffer))?;
        state.yield_budgets[direction as usize].spend(byte_count);
        Poll::Ready(Ok(byte_count))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for &CoalescingSocket<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let initial_remaining = buffer.remaining();
        let read = |socket: Pin<&mut S>, _: &mut WriteBuffer| {
            socket
                .poll_read(cx, buffer)
                .map_ok(|()| initial_remaining - buffer.remaining())
        };
        self.poll_transfer(Direction::Read, read).map_ok(drop)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for &CoalescingSocket<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_transfer(Direction::Write, |socket, buffer| {
            buffer.poll_write(socket, cx, slices)
        })
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let SocketState { socket, buffer, .. } = &mut *self.0.lock();
        ready!(buffer.poll_flush(Pin::new(socket), cx))?;
        Pin::new(socket).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, join, repeat, sink};

    use super::*;

    #[test]
    fn fairness_an_upload_exhausts_only_the_read_budget() {
        let mut socket = &CoalescingSocket::new(join(repeat(0), sink()));
        let mut upload = vec![0; YIELD_AFTER_BYTES];
        assert!(socket.read(&mut upload).now_or_never().is_some());
        assert!(socket.read(&mut upload).now_or_never().is_none());
        assert!(socket.write(b"reply").now_or_never().is_some());
    }
}
