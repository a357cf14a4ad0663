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
const NARROW_BUFFER_BYTES: usize = 64 * 1024;
/// Shorter than TCP's first retransmission.
const STALL: Duration = Duration::from_millis(50);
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
    narrowed: bool,
    deaf_since: Option<Instant>,
    burst_bytes: usize,
    burst_events: usize,
    paused_until: Option<Instant>,
}

impl Pacer {
    pub fn new(socket: &Socket) -> Pacer {
        let is_near = tcp::round_trip(socket).is_some_and(|time| time <= NEAR);
        let mut pacer =
            Pacer { enabled: is_near && tcp::let_buffer_grow(socket), ..Pacer::default() };
        // From the start, since taking back a window that has grown costs a retransmission.
        pacer.narrow(socket);
        pacer
    }

    /// A buffer of fixed size drops a packet when it fills. While nobody reads, the sender would
    /// then back off, and leave the stream silent for minutes after a Kafka outage has ended.
    pub fn note_listening(&mut self, socket: &Socket, listening: bool, now: Instant) {
        if listening {
            self.deaf_since = None;
        } else if self.narrowed && now - *self.deaf_since.get_or_insert(now) >= STALL {
            let _ = socket.set_recv_buffer_size(4 * NARROW_BUFFER_BYTES);
            self.narrowed = !tcp::let_buffer_grow(socket);
        }
    }

    /// Both ends of `lag_micros` are by the server's clock, so pausing does not add to it.
    pub fn count_event(&mut self, lag_micros: i64) {
        self.behind = lag_micros > BEHIND_MICROS;
        self.burst_events += 1;
    }

    pub fn is_behind(&self) -> bool {
        self.behind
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
            self.narrow(socket);
        }
        if let Some(until) = self.paused_until {
            tokio::time::sleep_until(until).await;
            self.paused_until = None;
        }
    }

    fn narrow(&mut self, socket: &Socket) {
        if self.enabled && !self.narrowed {
            self.narrowed = socket.set_recv_buffer_size(NARROW_BUFFER_BYTES).is_ok();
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

#[cfg(target_os = "linux")]
mod tcp {
    use std::os::fd::AsRawFd;
    use std::time::Duration;

    use socket2::Socket;

    /// The shortest so far. `None` for a Unix socket, where a pause only stalls the sender.
    pub fn round_trip(socket: &Socket) -> Option<Duration> {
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

    /// Hands the buffer's size back to the kernel, which takes Linux 5.14.
    pub fn let_buffer_grow(socket: &Socket) -> bool {
        const SO_BUF_LOCK: i32 = 72;
        let unlocked = 0i32;
        let (fd, value) = (socket.as_raw_fd(), (&raw const unlocked).cast());
        // SAFETY: the kernel reads the four bytes of `unlocked`.
        unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, SO_BUF_LOCK, value, 4) == 0 }
    }
}

#[cfg(not(target_os = "linux"))]
mod tcp {
    pub fn round_trip(_: &socket2::Socket) -> Option<std::time::Duration> {
        None
    }

    pub fn let_buffer_grow(_: &socket2::Socket) -> bool {
        false
    }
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
        assert!(tcp::round_trip(&tcp).is_some_and(|time| time < Duration::from_secs(10)));
        assert_eq!(tcp::round_trip(&OwnedFd::from(UnixStream::pair().unwrap().0).into()), None);
    }

    #[test]
    fn a_stalled_reader_gives_the_buffer_back() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let socket = Socket::from(TcpStream::connect(listener.local_addr().unwrap()).unwrap());
        let mut pacer = Pacer { enabled: tcp::let_buffer_grow(&socket), ..Pacer::default() };
        pacer.narrow(&socket);
        let now = Instant::now();
        pacer.note_listening(&socket, false, now);
        assert_eq!(pacer.narrowed, pacer.enabled);
        pacer.note_listening(&socket, false, now + STALL);
        assert!(!pacer.narrowed);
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
