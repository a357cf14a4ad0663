//! The walpost binary, run as a user would.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::process::Command;

use super::process::{Folder, Process};

pub fn binary() -> PathBuf {
    // Cargo names the binary for tests and benchmarks, but not for examples.
    let beside = || std::env::current_exe().unwrap().parent().unwrap().with_file_name("walpost");
    option_env!("CARGO_BIN_EXE_walpost").map_or_else(beside, Into::into)
}

/// `cargo test` builds the examples beside the binary.
pub fn example(name: &str) -> PathBuf {
    binary().with_file_name("examples").join(name)
}

/// The environment that walpost runs in.
#[derive(Clone, Default)]
pub struct Walpost(BTreeMap<String, String>);

impl Walpost {
    /// `name` is without `WALPOST_`. An empty value counts as unset.
    pub fn with(&self, name: &str, value: impl ToString) -> Walpost {
        self.with_variable(&format!("WALPOST_{name}"), value)
    }

    pub fn with_variable(&self, name: &str, value: impl ToString) -> Walpost {
        let mut changed = self.clone();
        changed.0.insert(name.to_owned(), value.to_string());
        changed
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(binary());
        command
            .args(arguments)
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("WALPOST_HTTP_ADDR", "off")
            .envs(&self.0);
        command
    }

    pub fn spawn(&self, arguments: &[&str]) -> Relay {
        let folder = Folder::new("walpost");
        let process = Process::spawn(&mut self.command(arguments), folder.join("walpost.log"));
        Relay { process, _folder: folder }
    }

    /// Returns once it streams or polls.
    #[track_caller]
    pub fn start(&self) -> Relay {
        let mut relay = self.spawn(&[]);
        let polls = self.0.get("WALPOST_SOURCE").is_some_and(|source| source == "poll");
        relay.wait_for_log(if polls { "INFO polling " } else { "streaming from slot" });
        relay
    }

    /// Returns all that the command printed.
    #[track_caller]
    pub fn succeeds(&self, arguments: &[&str]) -> String {
        self.spawn(arguments).exits(0, &[])
    }

    #[track_caller]
    pub fn fails(&self, arguments: &[&str], code: i32, words: &[&str]) -> String {
        self.spawn(arguments).exits(code, words)
    }
}

pub struct Relay {
    process: Process,
    _folder: Folder,
}

impl Relay {
    /// Expects a clean stop.
    #[track_caller]
    pub fn stop(&mut self) -> String {
        self.signal(libc::SIGTERM);
        self.exits(0, &[])
    }

    /// Expects this exit code, and these words in the last message.
    #[track_caller]
    pub fn exits(&mut self, code: i32, words: &[&str]) -> String {
        let (actual, log) = (self.wait(), self.log());
        assert_eq!(actual, code, "{log}");
        assert!(!log.contains("panicked"), "{log}");
        let last = log.rfind("walpost: ").map_or(&*log, |at| &log[at..]);
        for word in words {
            assert!(last.contains(word), "{word:?} is not in:\n{last}");
        }
        log
    }
}

impl Deref for Relay {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Relay {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
