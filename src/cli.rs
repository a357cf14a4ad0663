//! Arguments, logging and the exit code.

use std::io::Write;

use clap::{ArgGroup, Args, Parser, Subcommand};

use crate::commands::{init, migrate, parked, repair, replay};
use crate::config::{Config, Origins};
use crate::error::Result;
use crate::postgres::parked::Request;
use crate::relay::{self, Goal};
use crate::shutdown::Shutdown;
use crate::text;

const GETTING_STARTED: &str = "\
Getting started:
  export WALPOST_DATABASE_URL=postgres://user:password@localhost:5432/shop
  export WALPOST_KAFKA_BOOTSTRAP_SERVERS=localhost:9092
  walpost init
  walpost

Exit codes: 0 success, 2 bad usage or settings, 3 needs an operator, 1 anything else.";

/// Relays a Postgres outbox table to Kafka. Environment variables configure it.
#[derive(Parser)]
#[command(name = "walpost", version, after_help = GETTING_STARTED)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Relay until SIGTERM or SIGINT, then drain and exit (the default)
    Run,
    /// Create the outbox table if it is missing, the state schema and the publication
    Init {
        /// Print the SQL for a DBA instead
        #[arg(long)]
        print_sql: bool,
    },
    /// Print a Debezium configuration as plain WALPOST_* variables
    Migrate,
    /// Work on events that could not be published
    #[command(subcommand)]
    Parked(Parked),
    /// Publish rows of the table again
    #[command(group(ArgGroup::new("rows").required(true).multiple(true)))]
    Replay {
        /// The rows with these ids
        #[arg(long = "id", value_name = "ID", num_args = 1.., group = "rows")]
        ids: Vec<String>,
        /// The rows that occurred from this time on, such as 2027-01-31T09:00:00Z
        #[arg(long, value_name = "TIME", group = "rows")]
        since: Option<String>,
        /// The rows that occurred before this time
        #[arg(long, value_name = "TIME", group = "rows")]
        until: Option<String>,
        /// Only count the rows
        #[arg(long)]
        dry_run: bool,
    },
    /// After a reported gap, publish what the table still holds
    Recover {
        /// Leave out rows that occurred before this time, such as 2027-01-31T09:00:00Z
        #[arg(long, value_name = "TIME")]
        since: Option<String>,
        /// Replace the slot even if it looks readable
        #[arg(long)]
        new_slot: bool,
        /// Only count the rows
        #[arg(long)]
        dry_run: bool,
    },
    /// Accept the present server, slot and publication without republishing
    Adopt,
    /// Remove the slot, the state, and the publication if walpost made it
    Drop {
        /// Do it even if events are undelivered
        #[arg(long)]
        force: bool,
    },
}

#[derive(Subcommand)]
enum Parked {
    /// Show each parked event and why it is there
    List {
        /// Print one JSON object for each event
        #[arg(long)]
        json: bool,
    },
    /// Have the relay try events again now
    Retry(Chosen),
    /// Have the relay give events up for good
    Discard(Chosen),
}

#[derive(Args)]
#[group(required = true, multiple = false)]
struct Chosen {
    /// Event ids
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// Every parked event
    #[arg(long)]
    all: bool,
}

impl Chosen {
    fn ids(&self) -> Option<&[String]> {
        (!self.all).then_some(&self.ids)
    }
}

/// The whole of the `walpost` program.
pub fn main() -> ! {
    let code = run();
    let _ = std::io::stdout().flush();
    // SAFETY: `_exit` has no preconditions. A plain exit would free OpenSSL's tables under
    // librdkafka's threads, which may still be running.
    unsafe { libc::_exit(code.into()) }
}

fn run() -> u8 {
    keep_freed_memory();
    let command = Arguments::parse().command.unwrap_or(Command::Run);
    let mut origins = Origins::default();
    let outcome = Config::new(std::env::vars_os(), &mut origins).and_then(|config| {
        start_logging(&config);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(execute(command, &config));
        // A name lookup or a Kafka request may still block, and nothing depends on it.
        runtime.shutdown_background();
        outcome
    });
    let Err(error) = outcome else { return 0 };
    let error = origins.explain(error);
    let mut stderr = std::io::stderr();
    let _ = writeln!(stderr, "walpost: {}", text::printable(&error.to_string()));
    for line in error.sql().into_iter().flat_map(str::lines) {
        let _ = writeln!(stderr, "{}", text::printable(line));
    }
    error.exit_code()
}

async fn execute(command: Command, config: &Config) -> Result<()> {
    match command {
        Command::Run => {
            for note in config.migration.iter().flat_map(|migration| &migration.notes) {
                tracing::info!("{note}");
            }
            config.database()?;
            relay::run(config, Goal::Relay, &Shutdown::on_signals()?).await
        }
        Command::Init { print_sql: true } => {
            init::print_sql(config);
            Ok(())
        }
        Command::Migrate => migrate::run(config),
        Command::Init { print_sql: false } => init::run(config).await,
        Command::Parked(Parked::List { json }) => parked::list(config, json).await,
        Command::Parked(Parked::Retry(chosen)) => {
            parked::flag(config, Request::Retry, chosen.ids()).await
        }
        Command::Parked(Parked::Discard(chosen)) => {
            parked::flag(config, Request::Discard, chosen.ids()).await
        }
        Command::Replay { ids, since, until, dry_run } => {
            replay::run(config, &replay::Rows { ids, since, until }, dry_run).await
        }
        Command::Recover { since, new_slot, dry_run } => {
            repair::recover(config, &repair::Recovery { since, new_slot, dry_run }).await
        }
        Command::Adopt => repair::adopt(config).await,
        Command::Drop { force } => repair::drop(config, force).await,
    }
}

fn start_logging(config: &Config) {
    // Messages quote names and ids that users chose, so every line is escaped here.
    let escaped = tracing_subscriber::fmt::format::debug_fn(|writer, _, value| {
        writer.write_str(&text::printable(&format!("{value:?}")))
    });
    tracing_subscriber::fmt()
        .with_max_level(config.log_level)
        .with_target(false)
        .with_writer(std::io::stderr)
        .fmt_fields(escaped)
        .log_internal_errors(false)
        .init();
}

/// By default glibc returns each burst's memory to the kernel and faults it in again for the next,
/// which is a sixth of the relay's CPU time.
fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: these only tune the allocator, and no other thread runs yet.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, 8 << 20);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 2 << 20);
    }
}
