//! `walpost check`: everything that `run` needs, changing nothing.

use std::collections::BTreeMap;

use super::{Tone, say_in_tones, say_lines};
use crate::config::{Config, Origins};
use crate::error::{Error, Kind, Result};
use crate::kafka::inspect::{Cluster, Topic};
use crate::kafka::{positions, topics};
use crate::postgres::link::Link;
use crate::postgres::reader::{Reader, Snapshot};
use crate::postgres::server::Room;
use crate::postgres::settings::Settings;
use crate::postgres::slot::Walsender;
use crate::postgres::sql::Sql;
use crate::postgres::{crew, parked, schema, server};
use crate::publisher::{Identity, Publisher};
use crate::relay::delivery::cleanup::Cleanup;
use crate::relay::survey::Survey;
use crate::relay::{ExactlyOnce, poll, tables};
use crate::route::Router;
use crate::source::Catalog;

const SAMPLE_ROWS: usize = 1_000;
const MAX_TOPICS: usize = 100;

/// The topics that some rows go to, with the largest record for each.
type Sample = BTreeMap<String, usize>;

struct Report<'a> {
    origins: &'a Origins,
    failures: Vec<Error>,
}

impl Report<'_> {
    fn ok(&self, text: impl AsRef<str>) {
        say_in_tones(&[(Tone::Good, "ok  "), (Tone::Plain, text.as_ref())]);
    }

    fn warn(&self, text: impl AsRef<str>) {
        say_in_tones(&[(Tone::Warning, "warn"), (Tone::Plain, text.as_ref())]);
    }

    fn fail(&mut self, error: Error) {
        let error = self.origins.explain(error);
        // Both kinds of connection fail alike for most causes.
        if !self.failures.iter().any(|known| known.to_string() == error.to_string()) {
            say_in_tones(&[(Tone::Bad, "FAIL"), (Tone::Plain, &error.to_string())]);
            say_lines(
                error
                    .sql()
                    .filter(|sql| !self.failures.iter().any(|known| known.sql() == Some(sql)))
                    .unwrap_or_default(),
            );
            self.failures.push(error);
        }
    }

    fn passed<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.fail(error)).ok()
    }
}

pub async fn run(config: &Config, origins: &Origins) -> Result<()> {
    let mut report = Report { origins, failures: Vec::new() };
    config.migration.iter().flat_map(|migration| &migration.notes).for_each(|note| report.ok(note));
    let mut sample = Sample::new();
    let outcome = postgres(config, &mut report, &mut sample).await;
    report.passed(outcome);
    let outcome = kafka(config, &mut report, sample).await;
    report.passed(outcome);
    match report.failures.iter().max_by_key(|error| error.exit_code()) {
        None => {
            say_in_tones(&[(Tone::Good, "walpost is ready to run.")]);
            Ok(())
        }
        Some(worst) => {
            Err(Error::new(worst.kind(), format!("{} of the checks failed", report.failures.len())))
        }
    }
}

async fn postgres(config: &Config, report: &mut Report<'_>, sample: &mut Sample) -> Result<()> {
    let database = config.database()?;
    let walsender = match config.polling {
        Some(_) => None,
        None => report.passed(Walsender::connect(database).await),
    };
    let sql = Sql::connect(database).await?;
    if let Some(walsender) = &walsender {
        report.ok(format!(
            "Postgres {} at {} takes replication logins",
            sql.version, walsender.settings.hosts[0]
        ));
    }
    let with_grants = |error: Error| match error.is("42501") {
        true => error.with_sql(tables::grants(config, &config.names.plain_tables())),
        false => error,
    };
    let survey = Survey::take(&sql, config).await.map_err(with_grants)?;
    let problems =
        survey.problems(config, walsender.as_ref().map(|walsender| walsender.system_id.as_str()));
    let fits = problems.is_empty();
    problems.into_iter().for_each(|problem| report.fail(problem));
    if fits
        && report
            .passed(rehearse(config, &survey.catalog, report).await.map_err(with_grants))
            .is_some()
    {
        report.ok(format!(
            "the tables fit the settings: {}",
            survey.catalog.table_names().join(", ")
        ));
    }

    let room = server::room(&sql).await?;
    let has_state = schema::has_state(&sql).await?;
    let lacks_rights = match config.polling {
        Some(_) if has_state => !crew::exists(&sql).await? && !room.may_extend_state,
        Some(_) => !room.may_create,
        None => {
            report.passed(survey.require_no_workers(&sql, config).await);
            slot(config, &survey, &room, (fits, walsender.is_some()), report);
            let tables = &survey.catalog.tables;
            let owns_all = tables.iter().all(|table| table.owned || !table.memberships.is_empty());
            let needs_create = !has_state || survey.catalog.publication.is_none();
            (needs_create && !room.may_create)
                || (!schema::publishing(&survey.catalog, &[], |_| true).is_empty() && !owns_all)
        }
    };
    if lacks_rights || (has_state && !room.may_write_state) {
        report.fail(schema::for_dba(&survey.set_up_sql(config), ""));
    }
    if room.read_only {
        report.fail(Error::operator(
            "the database is read-only, so walpost cannot write its state. Turn \
             default_transaction_read_only off",
        ));
    }
    if survey.has_run()
        && let count @ 1.. = parked::count(&sql, &config.names.slot).await?.events
    {
        report.warn(format!("{count} events are parked; `walpost parked list` shows why"));
    }
    sample_rows(config, database, &survey.catalog, report, sample).await
}

/// Has the server judge the statements that clean up and lease.
async fn rehearse(config: &Config, catalog: &Catalog, report: &Report<'_>) -> Result<()> {
    let database = config.database()?;
    Cleanup::<()>::open(config, database, catalog, None).await?;
    if config.polling.is_some() {
        let queues = poll::queues(&mut Link::connect(database).await?, catalog, config).await?;
        queues.iter().filter_map(|queue| queue.slowness()).for_each(|warning| report.warn(warning));
    }
    Ok(())
}

fn slot(
    config: &Config,
    survey: &Survey,
    room: &Room,
    (fits, has_walsender): (bool, bool),
    report: &mut Report<'_>,
) {
    let name = &config.names.slot;
    if fits {
        report.ok(match (&survey.slot, &survey.record) {
            (None, _) => format!("slot {name} will be created"),
            (Some(_), None) => format!("slot {name} will be adopted where it stands"),
            (Some(_), Some(_)) => format!("slot {name} and its publication show no gap"),
        });
    }
    crate::shard::absentees(name, &survey.known_slots)
        .into_iter()
        .for_each(|warning| report.warn(warning));
    if survey.slot.is_none() && room.free_slots <= 0 {
        report.fail(Error::operator(
            "no replication slot is free. Raise max_replication_slots, or drop an unused one",
        ));
    }
    if room.free_senders <= 0 && has_walsender {
        report.warn(
            "a standby walpost or `tail` would find no walsender free. Raise max_wal_senders",
        );
    }
    if !room.caps_wal {
        report.warn(
            "a long outage can fill the disk with log. Cap that: ALTER SYSTEM SET \
             max_slot_wal_keep_size = '50GB'",
        );
    }
    survey.server.failover_warning().into_iter().for_each(|warning| report.warn(warning));
}

async fn sample_rows(
    config: &Config,
    database: &Settings,
    catalog: &Catalog,
    report: &Report<'_>,
    sample: &mut Sample,
) -> Result<()> {
    let mut router = Router::default();
    for selection in catalog.tables.iter().filter_map(|table| tables::selection(table, config).ok())
    {
        let mut reader = Reader::open(database, Snapshot::Now).await?;
        reader.sample(&selection, SAMPLE_ROWS).await?;
        let mut defect = None;
        while !reader.is_finished() {
            reader.receive().await?;
            while let Some(event) = reader.next()? {
                let record = router.route(&event);
                match record.defect() {
                    Some(why) => {
                        defect = Some(format!(
                            "a row of {} cannot be published: {why}",
                            selection.table()
                        ))
                    }
                    None => {
                        let largest = sample.entry(record.topic().to_owned()).or_default();
                        *largest = record.size().max(*largest);
                    }
                }
            }
        }
        defect.into_iter().for_each(|defect| report.warn(defect));
    }
    Ok(())
}

async fn kafka(config: &Config, report: &mut Report<'_>, mut sample: Sample) -> Result<()> {
    let settings = &config.publishing()?.kafka;
    let cluster = Cluster::connect(settings).await?;
    report.ok(format!("Kafka answers (brokers: {})", cluster.brokers.len()));
    if let Some(once) = &config.exactly_once {
        let outcome = transactions(config, once, &cluster, report).await;
        report.passed(outcome);
    }
    for topic in cluster.topics.iter().filter(|topic| config.routing.topic.could_give(topic)) {
        sample.entry(topic.clone()).or_default();
    }
    let creates = settings.new_topics.is_some()
        || (settings.lets_broker_create_topics() && cluster.creates_topics() != Some(false));
    if !creates && sample.is_empty() {
        report.warn("no topic for events exists, and nobody will create one. Create them, or set WALPOST_TOPIC_PARTITIONS");
    }
    for (topic, largest) in sample.iter().take(MAX_TOPICS) {
        match cluster.topic(topic).ok_or_else(|| Error::outage("Kafka has stopped answering"))? {
            Topic::Missing if creates => report.ok(format!("topic {topic} will be created")),
            Topic::Missing => report.fail(Error::operator(topics::missing(topic))),
            Topic::Denied => report.fail(Error::operator(topics::denied(topic))),
            Topic::Found { replicas, in_sync } => {
                existing_topic(&cluster, topic, *largest, (replicas, in_sync), report)
            }
        }
    }
    Ok(())
}

/// Under an id of its own, so that it fences no relay.
async fn transactions(
    config: &Config,
    once: &ExactlyOnce,
    cluster: &Cluster,
    report: &Report<'_>,
) -> Result<()> {
    let topic = &once.topic;
    report.ok(match positions::is_provided(cluster, topic)? {
        true => format!("topic {topic} keeps the positions"),
        false => format!("topic {topic} will be created"),
    });
    let identity = Identity {
        id: format!("{}.{}.check", once.prefix, config.names.slot),
        topic: topic.clone(),
    };
    let mut publisher =
        Publisher::<()>::new(config.publishing()?, Default::default(), Some(identity))?;
    let mut attempts = 1;
    while let Err(error) = publisher.fence().await {
        attempts += 1;
        if error.kind() != Kind::Outage || attempts > 8 {
            return Err(error);
        }
    }
    report.ok("Kafka allows transactions");
    Ok(())
}

fn existing_topic(
    cluster: &Cluster,
    topic: &str,
    largest: usize,
    (replicas, in_sync): (usize, usize),
    report: &mut Report<'_>,
) {
    let limit = cluster.topic_setting::<usize>(topic, "max.message.bytes");
    let needed = cluster.topic_setting::<usize>(topic, "min.insync.replicas");
    if let Some(limit) = limit.filter(|limit| largest > *limit) {
        report.fail(Error::operator(format!(
            "topic {topic} takes {limit} bytes, and the table has a record of {largest}. Raise its \
             max.message.bytes"
        )));
    } else if let Some(needed) = needed.filter(|needed| in_sync < replicas.min(*needed)) {
        report.fail(Error::new(Kind::Outage, format!(
            "topic {topic} has {in_sync} replicas in sync, and needs {needed}. Bring the brokers back"
        )));
    } else if replicas < 2 || needed == Some(1) {
        report.warn(format!(
            "topic {topic} can lose acknowledged events with one broker. Give it 3 replicas and \
             min.insync.replicas=2"
        ));
    } else {
        report.ok(format!("topic {topic} has {replicas} replicas"));
    }
}
