//! Experimental pacing.
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::time::Duration;

use socket2::Socket;
use tokio::time::Instant;

pub struct Pacer {
    behind: bool,
    narrowed: bool,
    burst: usize,
    until: Option<Instant>,
    window: usize,
    pause: Duration,
    mode: usize,
}

fn knob(name: &str, default: usize) -> usize {
    std::env::var(name).ok().map_or(default, |v| v.parse().unwrap())
}

impl Pacer {
    pub fn new(_socket: &Socket) -> Pacer {
        Pacer {
            behind: false,
            narrowed: false,
            burst: 0,
            until: None,
            window: knob("X_WINDOW", 32768),
            pause: Duration::from_millis(knob("X_PAUSE", 10) as u64),
            mode: knob("X_MODE", 1),
        }
    }
    pub fn observe_lag(&mut self, micros: i64) {
        self.behind = micros > 50_000;
    }
    pub fn count(&mut self, bytes: usize) {
        self.burst += bytes;
    }
    pub async fn rest(&mut self, socket: &Socket) {
        if self.behind && !self.narrowed {
            self.narrowed = true;
            if self.mode == 1 {
                socket.set_recv_buffer_size(self.window).ok();
            }
            if self.mode == 2 {
                let v = self.window as i32;
                unsafe {
                    libc::setsockopt(
                        socket.as_raw_fd(),
                        libc::IPPROTO_TCP,
                        libc::TCP_WINDOW_CLAMP,
                        (&raw const v).cast(),
                        4,
                    );
                }
            }
        }
        if self.until.is_none()
            && self.behind
            && self.burst > 0
            && !self.pause.is_zero()
            && socket.peek(&mut [MaybeUninit::uninit()]).is_err()
        {
            self.burst = 0;
            self.until = Some(Instant::now() + self.pause);
        }
        if let Some(until) = self.until {
            tokio::time::sleep_until(until).await;
            self.until = None;
        }
    }
}
