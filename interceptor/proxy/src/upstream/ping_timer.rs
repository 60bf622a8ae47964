//! The timer of hyper's HTTP/2 keep-alive. It runs only while nothing was read since a request.
//!
//! With an ordinary timer, hyper would send a PING at each interval of an idle stream, and servers
//! close connections that do so. With this timer, a request causes at most one PING.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use hyper::rt::{Sleep, Timer};

use super::status::ConnectionStatus;

pub(super) struct PingTimer(pub Arc<ConnectionStatus>);

impl Timer for PingTimer {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn Sleep>> {
        Box::pin(ResponseTimeout {
            status: self.0.clone(),
            duration,
            timer: tokio::time::sleep(duration),
        })
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn Sleep>> {
        self.sleep(deadline.saturating_duration_since(Instant::now()))
    }
}

pin_project_lite::pin_project! {
    /// Completes once `duration` has elapsed and a request has been unanswered for that long.
    struct ResponseTimeout {
        status: Arc<ConnectionStatus>,
        duration: Duration,
        #[pin]
        timer: tokio::time::Sleep,
    }
}

impl Sleep for ResponseTimeout {}

impl Future for ResponseTimeout {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let mut this = self.project();
        // No waker is needed: the task that polls this also writes the next request.
        let Some(since) = this.status.awaiting_read_since() else {
            return Poll::Pending;
        };
        let deadline = (since + *this.duration).into();
        loop {
            ready!(this.timer.as_mut().poll(context));
            if this.timer.deadline() >= deadline {
                return Poll::Ready(());
            }
            this.timer.as_mut().reset(deadline);
        }
    }
}
