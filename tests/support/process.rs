//! Child processes, ports and folders that do not outlive this program, however it ends.

use std::fs::File;
use std::net::{TcpListener, UdpSocket};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

/// Two shells that act when this program's end closes their input.
struct Janitor {
    root: PathBuf,
    /// Leads the process group that every child joins.
    killer: Child,
    _sweeper: Child,
}

static JANITOR: LazyLock<Janitor> = LazyLock::new(|| {
    let root = std::env::temp_dir().join(format!("walpost-{:08x}", fastrand::u32(..)));
    std::fs::DirBuilder::new().mode(0o755).create(&root).unwrap();
    let at_exit = |script: &str| {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("trap '' QUIT HUP; read -r _; {script}")]).arg(&root);
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        shell.process_group(0).spawn().unwrap()
    };
    // SIGQUIT lets Postgres free its shared memory.
    let killer = at_exit("kill -CONT 0; kill -QUIT 0; sleep 0.3; kill -KILL 0");
    Janitor { killer, _sweeper: at_exit(r#"sleep 1; rm -rf "$0""#), root }
});

/// A temporary folder.
pub struct Folder(PathBuf);

impl Folder {
    pub fn new(purpose: &str) -> Folder {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let path =
            JANITOR.root.join(format!("{purpose}-{}", COUNT.fetch_add(1, Ordering::Relaxed)));
        std::fs::create_dir(&path).unwrap();
        Folder(path)
    }

    /// Replaces the file in one step, and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        let (draft, path) = (self.join(format!("{name}.new")), self.join(name));
        std::fs::write(&draft, contents).unwrap();
        std::fs::rename(draft, &path).unwrap();
        path.display().to_string()
    }
}

impl std::ops::Deref for Folder {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

/// A loopback port below the range that outgoing connections use, so that a restarted server
/// finds it free. Holding its UDP twin keeps other runs off it.
pub fn free_port() -> u16 {
    static CLAIMS: Mutex<Vec<UdpSocket>> = Mutex::new(Vec::new());
    loop {
        let address = ("127.0.0.1", fastrand::u16(10_000..30_000));
        if let Ok(claim) = UdpSocket::bind(address)
            && TcpListener::bind(address).is_ok()
        {
            CLAIMS.lock().unwrap().push(claim);
            return address.1;
        }
    }
}

/// Runs `scripts/provide`, and returns the path that it prints.
pub fn provide(what: &[&str]) -> PathBuf {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/provide");
    run(Command::new(script).args(what).stderr(Stdio::inherit())).trim().into()
}

#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?} failed:\n{stdout}{stderr}");
    stdout
}

/// The user that servers run as if this program is root, which they refuse to be.
pub fn unprivileged_user() -> Option<u32> {
    // SAFETY: takes no arguments and cannot fail.
    (unsafe { libc::geteuid() } == 0).then_some(65534)
}

pub fn hand_over(path: &Path) {
    std::os::unix::fs::chown(path, unprivileged_user(), unprivileged_user()).unwrap();
}

pub fn unprivileged(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    if let Some(user) = unprivileged_user() {
        command.uid(user).gid(user);
    }
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default()).current_dir("/");
    command
}

/// A child that is killed when dropped. A failing test prints the end of its output.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn spawn(command: &mut Command, log: PathBuf) -> Process {
        let file = File::options().create(true).append(true).open(&log).unwrap();
        command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file);
        let child = command.process_group(JANITOR.killer.id() as i32).spawn();
        Process { child: child.unwrap_or_else(|error| panic!("{command:?}: {error}")), log }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&mut self, signal: i32) {
        if self.exit_code().is_none() {
            // SAFETY: the child is not reaped, so the pid is still its own.
            unsafe { libc::kill(self.pid() as i32, signal) };
        }
    }

    /// Returns once every thread has stopped.
    pub fn freeze(&mut self) {
        self.signal(libc::SIGSTOP);
        // SAFETY: waits for this program's own child.
        unsafe { libc::waitpid(self.pid() as i32, std::ptr::null_mut(), libc::WUNTRACED) };
    }

    pub fn thaw(&mut self) {
        self.signal(libc::SIGCONT);
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// -1 if a signal ended it.
    pub fn exit_code(&mut self) -> Option<i32> {
        self.child.try_wait().unwrap().map(|status| status.code().unwrap_or(-1))
    }

    #[track_caller]
    pub fn wait(&mut self) -> i32 {
        super::wait_for("the process to exit", || self.exit_code())
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    #[track_caller]
    pub fn wait_for_log(&mut self, text: &str) {
        self.wait_for_log_count(text, 1);
    }

    #[track_caller]
    pub fn wait_for_log_count(&mut self, text: &str, count: usize) {
        super::wait_until(&format!("{text:?} in the log"), || {
            let exited = self.exit_code().is_some();
            let found = self.log().matches(text).count() >= count;
            assert!(found || !exited, "the process exited without logging {text:?}");
            found
        });
    }

    pub fn peak_rss_bytes(&self) -> u64 {
        peak_rss_of(self.pid()).unwrap()
    }

    pub fn cpu_time(&self) -> Duration {
        cpu_time_of(self.pid()).unwrap()
    }
}

pub fn peak_rss_of(pid: u32) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.trim().trim_end_matches(" kB").parse::<u64>().ok()? * 1024)
}

pub fn cpu_time_of(pid: u32) -> Option<Duration> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call writes only to the value that it is given.
    let is_read = unsafe {
        libc::clock_getcpuclockid(pid as i32, &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    is_read.then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<&str> = log.lines().collect();
            eprintln!("--- {}", self.log.display());
            lines[lines.len().saturating_sub(25)..]
                .iter()
                .for_each(|line| eprintln!("{line:.400}"));
        }
    }
}
