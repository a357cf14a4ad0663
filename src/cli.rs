//! Arguments, and the exit code.

use std::io::Write;

use clap::{ArgGroup, Args, CommandFactory, Parser, Subcommand};

use crate::commands::{self, check, handover, init, migrate, parked, repair, replay, status, tail};
use crate::config::{Config, Origins};
use crate::error::Result;
use crate::postgres::parked::Request;
use crate::relay::{self, Goal};
use crate::shutdown::Shutdown;
use crate::{http, logging};

const GETTING_STARTED: &str = "\
Getting started:
  export WALPOST_DATABASE_URL=postgres://user:password@localhost:5432/shop
  export WALPOST_KAFKA_BOOTSTRAP_SERVERS=localhost:9092
  walpost init
  walpost check
  walpost

`walpost settings` lists the other variables.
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
    /// Test Postgres, the table, the settings and Kafka, changing nothing
    Check,
    /// Show whether events are flowing and, if not, what to do
    Status {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Print the records that new events would become. Needs no broker and disturbs no relay
    Tail {
        /// Print one JSON object for each record
        #[arg(long)]
        json: bool,
        /// Stop after this many records
        #[arg(long, short = 'n')]
        count: Option<u64>,
    },
    /// List every setting, with its default and meaning
    Settings,
    /// Print the completion script for a shell
    Completions { shell: clap_complete::Shell },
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
    /// Accept the present server, slot and publication without republishing; or move to polling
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
    match command {
        Command::Settings => commands::list_settings(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "walpost", &mut script);
            let _ = std::io::stdout().write_all(&script);
        }
        command => return run_configured(command),
    }
    0
}

fn run_configured(command: Command) -> u8 {
    let (mut origins, mut json) = (Origins::default(), false);
    let outcome = Config::new(std::env::vars_os(), &mut origins).and_then(|config| {
        logging::start(config.logging);
        json = config.logging.json;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(execute(command, &config, &origins));
        // A name lookup or a Kafka request may still block, and nothing depends on it.
        runtime.shutdown_background();
        outcome
    });
    let Err(error) = outcome else { return 0 };
    let error = origins.explain(error);
    logging::last_words(&error, json);
    error.exit_code()
}

async fn execute(command: Command, config: &Config, origins: &Origins) -> Result<()> {
    match command {
        Command::Run => {
            for note in config.migration.iter().flat_map(|migration| &migration.notes) {
                tracing::info!("{note}");
            }
            config.database()?;
            config.publishing()?;
            config.http.iter().try_for_each(http::start)?;
            relay::run(config, Goal::Relay, &Shutdown::on_signals()?).await
        }
        Command::Init { print_sql: true } => {
            init::print_sql(config);
            Ok(())
        }
        Command::Settings | Command::Completions { .. } => unreachable!("these need no settings"),
        Command::Check => check::run(config, origins).await,
        Command::Status { json } => status::run(config, json).await,
        Command::Tail { json, count } => Shutdown::on_signals()?
            .unless_requested(tail::run(config, json, count))
            .await
            .unwrap_or(Ok(())),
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
            let recovery = repair::Recovery { since, new_slot, dry_run };
            match config.polling {
                Some(_) => handover::recover(config, &recovery).await,
                None => repair::recover(config, &recovery).await,
            }
        }
        Command::Adopt if config.polling.is_some() => handover::adopt(config).await,
        Command::Adopt => repair::adopt(config).await,
        Command::Drop { force } => commands::drop::run(config, force).await,
    }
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
