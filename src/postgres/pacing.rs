//! Paces reads while the stream is behind, which makes the walsender about twice as fast.
//!
//! The walsender calls `send` once for each message, three times for a one-event transaction. If
//! the reader always waits for the next byte, each call becomes a TCP segment and a wake-up. If
//! the reader lets its window fill instead, those writes merge in the sender's buffer, and then
//! cross in large segments. `docs/performance.md` has the measurements behind the numbers here.

use std::mem::MaybeUninit;
use std::time::Duration;

use socket2::Socket;
use tokio::time::Instant;

/// Linux doubles this. Less than a loopback segment would stall the sender on its probe timer.
const RECEIVE_BUFFER_BYTES: usize = 64 * 1024;
/// Beyond this such a window would limit the rate, so a distant server is left to the kernel.
const NEAR: Duration = Duration::from_micros(400);
/// A transaction that is sent this long after its commit comes from a backlog.
const BEHIND_MICROS: i64 = 50_000;
/// Long enough for small events to fill the window, and too short to fill the sender's buffer.
const PAUSE: Duration = Duration::from_millis(6);
const SMALL_EVENT_BYTES: usize = 512;
/// Less than this between two pauses is a trickle, whatever its age.
const LEAST_BURST_BYTES: usize = 4096;

#[derive(Default)]
pub struct Pacer {
    enabled: bool,
    behind: bool,
    burst_bytes: usize,
    burst_events: usize,
    paused_until: Option<Instant>,
}

impl Pacer {
    /// Call it before the stream starts: a window that is already wide cannot be taken back.
    pub fn new(socket: &Socket) -> Pacer {
        let is_near = round_trip(socket).is_some_and(|time| time <= NEAR);
        let enabled = is_near && socket.set_recv_buffer_size(RECEIVE_BUFFER_BYTES).is_ok();
        Pacer { enabled, ..Pacer::default() }
    }

    /// Both ends of `lag_micros` are by the server's clock, so pausing does not add to it.
    pub fn count_event(&mut self, lag_micros: i64) {
        self.behind = lag_micros > BEHIND_MICROS;
        self.burst_events += 1;
    }

    pub fn count_bytes(&mut self, bytes: usize) {
        self.burst_bytes += bytes;
    }

    /// Pauses if the stream is behind and the socket has run dry. Cancel-safe.
    pub async fn rest(&mut self, socket: &Socket) {
        if !(self.enabled && self.behind) {
            (self.burst_bytes, self.burst_events) = (0, 0);
        } else if self.burst_bytes >= LEAST_BURST_BYTES
            && socket.peek(&mut [MaybeUninit::uninit()]).is_err()
        {
            self.paused_until = self.end_burst().map(|pause| Instant::now() + pause);
        }
        if let Some(until) = self.paused_until {
            tokio::time::sleep_until(until).await;
            self.paused_until = None;
        }
    }

    /// Large events fill the buffers sooner and gain less, so their pause shrinks to nothing.
    fn end_burst(&mut self) -> Option<Duration> {
        let (bytes, events) = (self.burst_bytes, self.burst_events);
        (self.burst_bytes, self.burst_events) = (0, 0);
        let share = (SMALL_EVENT_BYTES * events) as f64 / bytes as f64;
        Some(PAUSE.mul_f64(share.min(1.0))).filter(|pause| *pause >= Duration::from_millis(1))
    }
}

/// The shortest round trip so far. `None` for a Unix socket, where a pause only stalls the sender.
#[cfg(target_os = "linux")]
fn round_trip(socket: &Socket) -> Option<Duration> {
    use std::os::fd::AsRawFd;
    // `tcpi_min_rtt` of Linux's `struct tcp_info`, which libc declares only in part.
    const MIN_RTT_WORD: usize = 37;
    let mut info = [0u32; MIN_RTT_WORD + 1];
    let mut length = size_of_val(&info) as libc::socklen_t;
    let (fd, out) = (socket.as_raw_fd(), info.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `length` bytes to `out`.
    let status =
        unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, out, &mut length) };
    let complete = status == 0 && length as usize == size_of_val(&info);
    complete.then(|| Duration::from_micros(info[MIN_RTT_WORD].into()))
}

#[cfg(not(target_os = "linux"))]
fn round_trip(_: &Socket) -> Option<Duration> {
    None
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn only_tcp_has_a_round_trip() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let tcp = Socket::from(TcpStream::connect(listener.local_addr().unwrap()).unwrap());
        assert!(round_trip(&tcp).is_some_and(|time| time < Duration::from_secs(10)));
        assert_eq!(round_trip(&OwnedFd::from(UnixStream::pair().unwrap().0).into()), None);
    }

    #[test]
    fn large_events_get_no_pause() {
        let pause =
            |burst_bytes| Pacer { burst_bytes, burst_events: 100, ..Pacer::default() }.end_burst();
        assert_eq!(pause(40_000), Some(PAUSE));
        assert_eq!(pause(102_400), Some(PAUSE / 2));
        assert_eq!(pause(1_000_000), None);
    }
}
