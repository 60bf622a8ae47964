//! Wrappers that make a stream cheaper to read, or change how it closes. Writes pass through.

mod abortable;
mod read_gate;
mod readahead;

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::AsyncWrite;

pub use abortable::Abortable;
pub use read_gate::ReadinessGate;
pub use readahead::Readahead;

/// Makes closing `socket` send a TCP reset, so that its peer sees an error and not an empty reply.
pub fn reset_on_close(socket: &impl std::os::fd::AsFd) {
    rustix::net::sockopt::set_socket_linger(socket, Some(std::time::Duration::ZERO)).ok();
}

macro_rules! delegate_async_write {
    ($($wrapper:ident),*) => {$(
        impl<S: AsyncWrite + Unpin> AsyncWrite for $wrapper<S> {
            fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
                Pin::new(&mut self.stream).poll_write(context, bytes)
            }

            fn poll_write_vectored(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
                slices: &[IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                match slices {
                    // On a socket this is `send`, which skips the file layer that `writev` crosses.
                    [slice] => self.poll_write(context, slice),
                    _ => Pin::new(&mut self.stream).poll_write_vectored(context, slices),
                }
            }

            fn is_write_vectored(&self) -> bool {
                self.stream.is_write_vectored()
            }

            fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
                Pin::new(&mut self.stream).poll_flush(context)
            }

            fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
                Pin::new(&mut self.stream).poll_shutdown(context)
            }
        }
    )*};
}

delegate_async_write!(Abortable, ReadinessGate, Readahead);
