//! PgBouncer in front of a Postgres.

use super::postgres::Postgres;
use super::process::{self, Folder, Process, free_port};

pub struct Pooler {
    pub url: String,
    _process: Process,
    _folder: Folder,
}

impl Pooler {
    pub fn start(postgres: &Postgres, settings: &str) -> Pooler {
        let (folder, port) = (Folder::new("pgbouncer"), free_port());
        let settings = format!(
            "[databases]\npostgres = host=127.0.0.1 port={} user=postgres\n[pgbouncer]\n\
             listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n{settings}",
            postgres.port
        );
        let mut command = process::unprivileged(process::provide(&["tool", "pgbouncer"]));
        command.arg(folder.write("pgbouncer.ini", settings));
        let process = Process::spawn(&mut command, folder.join("pgbouncer.log"));
        super::wait_until("PgBouncer", || {
            std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        Pooler {
            url: format!("postgres://postgres@127.0.0.1:{port}/postgres"),
            _process: process,
            _folder: folder,
        }
    }
}
