//! A loopback TCP proxy that can misbehave.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::process::free_port;

#[derive(Default)]
struct Link {
    /// Bytes and even the closing of either end go nowhere.
    dead: AtomicBool,
    ends: Vec<TcpStream>,
}

/// Adds `amount` to the last byte of `text`, in bytes that also hold `beside`.
#[derive(Clone)]
pub struct Edit {
    pub text: String,
    pub beside: String,
    pub amount: u8,
}

impl Edit {
    pub fn misspelling(word: &str, beside: &str) -> Edit {
        Edit { text: word.to_owned(), beside: beside.to_owned(), amount: 1 }
    }

    fn apply(&self, bytes: &mut [u8]) -> bool {
        let find = |text: &str| bytes.windows(text.len()).position(|at| at == text.as_bytes());
        let found = find(&self.beside).and(find(&self.text));
        found.inspect(|&at| bytes[at + self.text.len() - 1] += self.amount).is_some()
    }
}

#[derive(Default)]
struct Shared {
    target: AtomicU16,
    /// In each direction.
    delay: Duration,
    drop_answers: AtomicBool,
    edits: Mutex<Vec<Edit>>,
    links: Mutex<Vec<Arc<Link>>>,
}

pub struct Proxy {
    pub port: u16,
    shared: Arc<Shared>,
}

impl Proxy {
    pub fn to(target: u16) -> Proxy {
        Proxy::delayed(target, Duration::ZERO)
    }

    pub fn delayed(target: u16, delay: Duration) -> Proxy {
        let port = free_port();
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        let shared = Arc::new(Shared { target: target.into(), delay, ..Shared::default() });
        let weak = Arc::downgrade(&shared);
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Some(shared) = weak.upgrade() else { return };
                if let Ok(server) = TcpStream::connect(("127.0.0.1", shared.target.load(SeqCst))) {
                    let link = Arc::new(Link { ends: vec![client, server], ..Link::default() });
                    shared.links.lock().unwrap().push(link.clone());
                    (0..2).for_each(|from| carry(shared.clone(), link.clone(), from));
                }
            }
        });
        Proxy { port, shared }
    }

    /// Closes every connection.
    pub fn cut(&self) {
        for link in self.shared.links.lock().unwrap().drain(..) {
            link.ends.iter().for_each(|end| drop(end.shutdown(Shutdown::Both)));
        }
    }

    /// Makes every present connection half-open. New ones work.
    pub fn strand(&self) {
        self.shared.links.lock().unwrap().iter().for_each(|link| link.dead.store(true, SeqCst));
    }

    /// The same for the oldest open connection alone, which is walpost's replication connection.
    pub fn strand_oldest(&self) {
        self.shared.links.lock().unwrap()[0].dead.store(true, SeqCst);
    }

    pub fn drop_answers(&self, drop: bool) {
        self.shared.drop_answers.store(drop, SeqCst);
    }

    /// Makes each edit once, in either direction.
    pub fn edit(&self, edits: &[Edit]) {
        *self.shared.edits.lock().unwrap() = edits.into();
    }

    pub fn has_edited(&self) -> bool {
        self.shared.edits.lock().unwrap().is_empty()
    }

    pub fn redirect(&self, target: u16) {
        self.shared.target.store(target, SeqCst);
        self.cut();
    }
}

fn carry(shared: Arc<Shared>, link: Arc<Link>, from: usize) {
    let _ = link.ends[from].set_nodelay(true);
    std::thread::spawn(move || {
        let mut source = &link.ends[from];
        let mut to: Box<dyn Write> = match shared.delay {
            Duration::ZERO => Box::new(&link.ends[1 - from]),
            delay => Box::new(DelayLine::to(link.ends[1 - from].try_clone().unwrap(), delay)),
        };
        let mut buffer = vec![0; 64 * 1024];
        while let Ok(count @ 1..) = source.read(&mut buffer) {
            shared.edits.lock().unwrap().retain(|edit| !edit.apply(&mut buffer[..count]));
            let lost = link.dead.load(SeqCst) || (from == 1 && shared.drop_answers.load(SeqCst));
            if !lost && to.write_all(&buffer[..count]).is_err() {
                break;
            }
        }
        drop(to);
        std::thread::sleep(2 * shared.delay);
        if !link.dead.load(SeqCst) {
            link.ends.iter().for_each(|end| drop(end.shutdown(Shutdown::Both)));
            shared.links.lock().unwrap().retain(|other| !Arc::ptr_eq(other, &link));
        }
    });
}

/// Passes bytes on later, with at most 64 writes on their way.
struct DelayLine(std::sync::mpsc::SyncSender<(Instant, Vec<u8>)>);

impl DelayLine {
    fn to(mut end: TcpStream, delay: Duration) -> DelayLine {
        let (sender, receiver) = std::sync::mpsc::sync_channel::<(Instant, Vec<u8>)>(64);
        std::thread::spawn(move || {
            receiver.iter().try_for_each(|(sent, bytes)| {
                std::thread::sleep(delay.saturating_sub(sent.elapsed()));
                end.write_all(&bytes)
            })
        });
        DelayLine(sender)
    }
}

impl Write for DelayLine {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.send((Instant::now(), bytes.to_vec())).map_err(std::io::Error::other)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.cut();
    }
}
