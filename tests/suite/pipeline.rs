//! Both ends of the outbox: the library, the SQL functions and the examples.

use std::process::Command;
use std::time::Duration;

use walpost::inbox::Inbox;
use walpost::outbox::{self, Event, Fact, Outbox};
use walpost::{Error, Uuid};

use crate::support::postgres::Postgres;
use crate::support::process::{self, Folder, Process};
use crate::support::stack::{PLAIN_OUTBOX, Stack};
use crate::support::{wait_until, walpost::example};

#[derive(serde::Serialize)]
struct Noted {
    note: String,
}

impl Fact for Noted {
    const AGGREGATE_TYPE: &str = "order";
    const EVENT_TYPE: &str = "Noted";
    const SCHEMA_VERSION: u32 = 3;
}

fn event(key: impl ToString, note: impl ToString) -> Event {
    Event::new(outbox::new_id(), key, &Noted { note: note.to_string() }).unwrap()
}

fn database() -> Postgres {
    let postgres = Postgres::start();
    postgres.run(PLAIN_OUTBOX);
    postgres.run(include_str!("../../sql/inbox.sql"));
    postgres.run("CREATE TABLE work (n int)");
    postgres
}

/// Spawning proves that the futures can move between threads, as web servers need.
fn spawned<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(runtime.spawn(work)).unwrap()
}

async fn connect(url: &str) -> tokio_postgres::Client {
    let (client, connection) = tokio_postgres::connect(url, tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

#[test]
fn events_commit_and_roll_back_with_the_callers_transaction() {
    let postgres = database();
    postgres.run(r#"CREATE TABLE "Odd ""one" (LIKE outbox_event INCLUDING ALL); ALTER TABLE "Odd ""one" ALTER aggregate_id TYPE text"#);
    let (url, key) = (postgres.url(), Uuid::from_u128(7));
    spawned(async move {
        let (mut client, outbox) = (connect(&url).await, Outbox::default());
        let mut transaction = client.transaction().await.unwrap();
        transaction.execute("INSERT INTO work VALUES (1)", &[]).await.unwrap();
        outbox.append(&mut transaction, &event(key, "rolled back")).await.unwrap();
        drop(transaction);

        let mut transaction = client.transaction().await.unwrap();
        // More than one statement's worth.
        let events: Vec<Event> = (0..1000).map(|n| event(key, format!("{n:<10000}"))).collect();
        assert_eq!(events[0].id().get_version_num(), 7);
        outbox.append_all(&mut transaction, &events).await.unwrap();
        outbox.append_all(&mut transaction, &[]).await.unwrap();
        let odd = Outbox::in_table("public.Odd \"one").unwrap();
        odd.append(&mut transaction, &event("it's", r"'); \u0000 é")).await.unwrap();
        transaction.commit().await.unwrap();

        let mut transaction = client.transaction().await.unwrap();
        let error = outbox.append(&mut transaction, &events[0]).await.unwrap_err();
        assert!(matches!(error, Error::Postgres(_)) && error.to_string().contains("duplicate key"));
    });
    assert!(postgres.holds("NOT EXISTS (TABLE work)"));
    assert!(postgres.holds(
        "count(*) = 1000 AND bool_and((payload ->> 'note')::int = place - 1 AND payload -> 'schema_version' = '3')
         FROM (SELECT *, row_number() OVER (ORDER BY occurred_at) AS place FROM outbox_event) e"
    ));
    let odd = r#"SELECT aggregate_id || (payload ->> 'note') FROM "Odd ""one""#;
    assert_eq!(postgres.run(odd), r"it's'); \u0000 é");
    assert!(matches!(Event::new(key, key, &Noted { note: "\0".into() }), Err(Error::Payload(_))));
    assert!(matches!(Outbox::in_table("a.b.c"), Err(Error::TableName(_))));
}

#[test]
fn a_failed_handler_leaves_no_marker_and_old_markers_are_purged() {
    let postgres = database();
    let url = postgres.url();
    spawned(async move {
        let (mut client, inbox, id) = (connect(&url).await, Inbox::new("test"), outbox::new_id());
        // One handler returns its error, and one swallows it.
        for (sql, swallows, applies) in [
            ("INSERT INTO work VALUES (1); SELECT 1 / 0", false, None),
            ("INSERT INTO work VALUES (2); SELECT 1 / 0", true, None),
            ("INSERT INTO work VALUES (3)", false, Some(Some(()))),
            ("INSERT INTO work VALUES (4)", false, Some(None)),
        ] {
            let outcome = async {
                let Some(transaction) = inbox.begin(&mut client, id).await? else {
                    return Ok(None);
                };
                match transaction.batch_execute(sql).await {
                    Err(error) if !swallows => Err(Error::from(error)),
                    _ => transaction.commit().await.map(Some),
                }
            };
            assert_eq!(outcome.await.ok(), applies, "{sql}");
        }
        let old = "INSERT INTO processed_message SELECT name, gen_random_uuid(), now() - interval '2 days'
                   FROM unnest('{test,other}'::text[]) name, generate_series(1, 5)";
        client.batch_execute(old).await.unwrap();
        let day = Duration::from_secs(86_400);
        assert_eq!(inbox.purge(&mut client, Duration::MAX, 9).await.unwrap(), 0);
        assert_eq!(inbox.purge(&mut client, day, 3).await.unwrap(), 3);
        assert_eq!(inbox.purge(&mut client, day, 3).await.unwrap(), 2);
    });
    assert_eq!(postgres.run("SELECT array_agg(n) FROM work"), "{3}");
    assert_eq!(postgres.run("SELECT count(*) FROM processed_message"), "6");
}

#[test]
fn two_racing_consumers_apply_an_event_once() {
    let postgres = database();
    for first_commits in [true, false] {
        let (url, id) = (postgres.url(), outbox::new_id());
        let mut first = postgres.client();
        first.batch_execute(include_str!("../../sql/functions.sql")).unwrap();
        let claim = format!("BEGIN; INSERT INTO work SELECT 1 WHERE inbox_claim('test', '{id}')");
        first.batch_execute(&claim).unwrap();
        let second = std::thread::spawn(move || {
            spawned(async move {
                let (mut client, inbox) = (connect(&url).await, Inbox::new("test"));
                let transaction = inbox.begin(&mut client, id).await.unwrap()?;
                transaction.batch_execute("INSERT INTO work VALUES (2)").await.unwrap();
                Some(transaction.commit().await.is_ok())
            })
        });
        postgres.wait_until("EXISTS (SELECT FROM pg_locks WHERE NOT granted)");
        first.batch_execute(if first_commits { "COMMIT" } else { "ROLLBACK" }).unwrap();
        assert_eq!(second.join().unwrap().is_none(), first_commits);
    }
    assert_eq!(postgres.run("SELECT array_agg(n ORDER BY n) FROM work"), "{1,2}");
}

#[cfg(feature = "sqlx")]
#[test]
fn sqlx_has_both_ends() {
    let postgres = database();
    let url = postgres.url();
    spawned(async move {
        let (pool, id) = (sqlx::PgPool::connect(&url).await.unwrap(), outbox::new_id());
        let (inbox, outbox) = (Inbox::new("test"), Outbox::default());
        for (note, applies) in [("fails", None), ("first", Some(Some(()))), ("again", Some(None))] {
            let outcome = async {
                let Some(mut transaction) = inbox.begin(&pool, id).await? else { return Ok(None) };
                outbox.append(&mut *transaction, &event(id, note)).await?;
                if note == "fails" {
                    sqlx::query("SELECT 1 / 0").execute(&mut **transaction).await?;
                }
                transaction.commit().await.map(Some)
            };
            assert_eq!(outcome.await.ok(), applies);
        }
        let mut connection = pool.acquire().await.unwrap();
        assert_eq!(inbox.purge(&mut *connection, Duration::ZERO, 10).await.unwrap(), 1);
    });
    assert_eq!(postgres.run("SELECT array_agg(payload ->> 'note') FROM outbox_event"), "{first}");
}

#[test]
fn the_sql_functions_do_the_same() {
    let postgres = database();
    postgres.run(include_str!("../../sql/functions.sql"));
    let append = "SELECT outbox_append(gen_random_uuid(), 'order', gen_random_uuid(), 'Noted', 2,";
    postgres.run(&format!(r#"{append} '{{"a": 1}}')"#));
    assert_eq!(
        postgres.run("SELECT payload FROM outbox_event"),
        r#"{"a": 1, "schema_version": 2}"#
    );
    assert!(postgres.client().batch_execute(&format!("{append} '[]')")).is_err());
    let claim = "inbox_claim('test', id) FROM outbox_event";
    assert_eq!([postgres.holds(claim), postgres.holds(claim)], [true, false]);
    assert!(postgres.holds("inbox_purge('test', '1 day') = 0 AND inbox_purge('test', '0') = 1"));
}

#[test]
fn an_application_builds_without_librdkafka() {
    let mut tree = Command::new(env!("CARGO"));
    tree.args([
        "tree",
        "--locked",
        "--edges=normal,build",
        "--no-default-features",
        "--features=sqlx",
    ]);
    let tree = process::run(tree.current_dir(env!("CARGO_MANIFEST_DIR")));
    assert!(
        tree.contains("tokio-postgres") && !tree.contains("rdkafka") && !tree.contains("openssl")
    );
}

#[test]
fn the_stock_is_exact_though_producer_relay_and_consumer_are_killed_at_random() {
    let (stack, folder) = (Stack::new(), Folder::new("shop"));
    let postgres = &stack.postgres;
    let walpost = stack.walpost.with("TOPIC", &stack.topic);
    let spawn = |name: &str, argument: &str| {
        let mut command = Command::new(example(name));
        command
            .arg(argument)
            .env("DATABASE_URL", postgres.url())
            .env("KAFKA", &stack.kafka.bootstrap);
        Process::spawn(&mut command, folder.join(format!("{name}.log")))
    };
    let mut client = postgres.client();
    let version_1 = "INSERT INTO outbox_event (aggregate_type, aggregate_id, event_type, payload)
                     VALUES ('order', gen_random_uuid(), 'OrderPlaced', $1::text::jsonb)";
    client
        .execute(version_1, &[&include_str!("../../examples/shop/order-placed-v1.json")])
        .unwrap();
    let mut count = |table: &str| {
        let row = client.query_one(&format!("SELECT count(*) FROM {table}"), &[]);
        row.map_or(0, |row| row.get::<_, i64>(0))
    };

    let (mut orders, mut relay) = (spawn("orders", "300"), walpost.start());
    let mut inventory = spawn("inventory", &stack.topic);
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..24 {
        let goal = count("processed_message") + random.i64(1..100);
        wait_until("the consumer", || {
            if orders.exit_code().is_some() && count("outbox_event") < goal + 200 {
                orders = spawn("orders", "300");
            }
            count("processed_message") >= goal
        });
        match random.u8(..3) {
            0 => {
                orders = {
                    orders.kill();
                    spawn("orders", "300")
                }
            }
            1 => {
                relay = {
                    relay.kill();
                    walpost.spawn(&[])
                }
            }
            _ => {
                inventory = {
                    inventory.kill();
                    spawn("inventory", &stack.topic)
                }
            }
        }
    }
    assert_eq!(orders.wait(), 0);
    wait_until("the consumer", || count("processed_message") == count("outbox_event"));
    assert!(stack.verify() > 0, "some events were delivered twice");
    assert!(postgres.holds(
        "count(*) = 4 AND bool_and(stock.quantity = -ordered) FROM stock FULL JOIN (
            SELECT item, sum(quantity) + CASE item WHEN 'kettle' THEN 3 ELSE 0 END AS ordered
            FROM order_line GROUP BY item) o USING (item)"
    ));
}
