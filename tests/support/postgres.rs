//! A Postgres cluster of one's own.

use std::io::Write;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use postgres::{Client, NoTls, SimpleQueryMessage};

use super::process::{self, Folder, Process, free_port, run, unprivileged};
use super::wait_until;

pub static BIN: LazyLock<PathBuf> = LazyLock::new(|| {
    std::env::var_os("TEST_POSTGRES_BIN")
        .map_or_else(|| process::provide(&["postgres"]), Into::into)
});

/// Copying a cluster is quicker than making one.
static TEMPLATE: LazyLock<Folder> = LazyLock::new(initdb);

const SETTINGS: &str = "
    listen_addresses = '127.0.0.1'
    wal_level = logical
    fsync = off
    shared_buffers = 32MB
    dynamic_shared_memory_type = mmap
    max_wal_size = 4GB
";

fn tool(name: &str) -> Command {
    unprivileged(BIN.join(name))
}

fn folder() -> Folder {
    let folder = Folder::new("postgres");
    process::hand_over(&folder);
    folder
}

fn initdb() -> Folder {
    let folder = folder();
    let options = ["--no-sync", "--auth=trust", "--username=postgres", "--no-locale", "-EUTF8"];
    run(tool("initdb").args(options).arg(folder.join("data")));
    folder
}

pub struct Postgres {
    server: Option<Process>,
    pub folder: Folder,
    pub port: u16,
    pub database: String,
}

impl Postgres {
    pub fn start() -> Postgres {
        Postgres::start_with("")
    }

    pub fn start_with(settings: &str) -> Postgres {
        let folder = folder();
        run(unprivileged("cp").arg("-a").arg(TEMPLATE.join("data")).arg(&*folder));
        Postgres::launch(folder, settings)
    }

    /// A cluster with a system identifier of its own.
    pub fn start_unrelated() -> Postgres {
        Postgres::launch(initdb(), "")
    }

    /// A streaming standby on the physical slot `standby`.
    pub fn start_standby(&self, settings: &str) -> Postgres {
        let folder = folder();
        let options = ["--no-sync", "-cfast", "-R", "--create-slot", "--slot=standby", "-D"];
        run(tool("pg_basebackup").args(options).arg(folder.join("data")).args(["-d", &self.url()]));
        Postgres::launch(folder, settings)
    }

    fn launch(folder: Folder, settings: &str) -> Postgres {
        let mut postgres =
            Postgres { server: None, port: free_port(), database: "postgres".to_owned(), folder };
        let sockets = format!("unix_socket_directories = '{}'", postgres.folder.display());
        postgres.configure(&format!("{SETTINGS}\n{sockets}\n{settings}\n"));
        postgres.resume();
        postgres
    }

    /// Takes effect at the next start.
    pub fn configure(&self, settings: &str) {
        let file = std::fs::File::options().append(true).open(self.data().join("postgresql.conf"));
        writeln!(file.unwrap(), "{settings}").unwrap();
    }

    pub fn data(&self) -> PathBuf {
        self.folder.join("data")
    }

    pub fn resume(&mut self) {
        let mut command = tool("postgres");
        command.arg("-D").arg(self.data()).args(["-p", &self.port.to_string()]);
        self.server = Some(Process::spawn(&mut command, self.folder.join("postgres.log")));
        wait_until("Postgres to start", || {
            assert_eq!(self.server().exit_code(), None, "Postgres did not start");
            self.try_client().is_ok()
        });
    }

    pub fn server(&mut self) -> &mut Process {
        self.server.as_mut().unwrap()
    }

    /// As `pg_ctl stop -m fast` does.
    pub fn stop(&mut self) {
        self.server().signal(libc::SIGINT);
        self.server().wait();
    }

    /// Ends every process with no checkpoint, so that the next start runs crash recovery.
    pub fn crash(&mut self) {
        self.server().signal(libc::SIGQUIT);
        self.server().wait();
    }

    pub fn restart(&mut self) {
        self.stop();
        self.resume();
    }

    pub fn url(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}/{}", self.port, self.database)
    }

    /// Over the Unix socket, which tests of TCP's rules leave open.
    pub fn client_config(&self) -> postgres::Config {
        let mut config = postgres::Config::new();
        config.host_path(&*self.folder).port(self.port).user("postgres").dbname(&self.database);
        config
    }

    pub fn try_client(&self) -> Result<Client, postgres::Error> {
        self.client_config().connect(NoTls)
    }

    pub fn client(&self) -> Client {
        self.try_client().unwrap()
    }

    /// Returns the last value of the last row, or nothing for NULL.
    #[track_caller]
    pub fn run(&self, sql: &str) -> String {
        let messages = self.client().simple_query(sql).unwrap_or_else(|e| panic!("{sql}: {e:?}"));
        let value = messages.iter().rev().find_map(|message| match message {
            SimpleQueryMessage::Row(row) => Some(row.get(row.len().checked_sub(1)?)),
            _ => None,
        });
        value.flatten().unwrap_or_default().to_owned()
    }

    #[track_caller]
    pub fn holds(&self, condition: &str) -> bool {
        self.run(&format!("SELECT {condition}")) == "t"
    }

    #[track_caller]
    pub fn wait_until(&self, condition: &str) {
        wait_until(condition, || self.holds(condition));
    }

    /// Changes a setting that needs no restart.
    pub fn set(&self, name: &str, value: &str) {
        self.run(&format!("ALTER SYSTEM SET {name} = '{value}'"));
        self.run("SELECT pg_reload_conf()");
        self.wait_until(&format!("current_setting('{name}') = '{value}'"));
    }

    pub fn version(&self) -> u32 {
        self.run("SHOW server_version_num").parse::<u32>().unwrap() / 10_000
    }

    pub fn position(&self) -> String {
        self.run("SELECT pg_current_wal_flush_lsn()")
    }

    pub fn confirmed(&self) -> String {
        self.run("SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE slot_type = 'logical'")
    }

    #[track_caller]
    pub fn wait_for_confirmation(&self, position: &str) {
        self.wait_until(&format!(
            "bool_and(confirmed_flush_lsn >= '{position}') FROM pg_replication_slots \
             WHERE slot_type = 'logical'"
        ));
    }

    /// Until walpost reports that it has read up to `position`.
    #[track_caller]
    pub fn wait_for_reading(&self, position: &str) {
        self.wait_until(&format!(
            "EXISTS (SELECT FROM pg_stat_replication \
             WHERE application_name = 'walpost' AND write_lsn >= '{position}')"
        ));
    }

    /// Lets a running walpost go through `count` of its once-a-second rounds.
    #[track_caller]
    pub fn wait_for_rounds(&self, count: usize) {
        let query =
            "SELECT max(reply_time) FROM pg_stat_replication WHERE application_name = 'walpost'";
        let start = self.run("SELECT now()");
        self.wait_until(&format!("({query}) > '{start}'::timestamptz + '{count} s'"));
    }

    pub fn wait_for_free_slot(&self) {
        self.wait_until(
            "NOT EXISTS (SELECT FROM pg_replication_slots WHERE active AND slot_type = 'logical')",
        );
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        if let Some(mut server) = self.server.take() {
            server.signal(libc::SIGQUIT);
            server.wait();
        }
    }
}
