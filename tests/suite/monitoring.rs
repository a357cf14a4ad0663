//! Metrics, health checks, alert rules and the dashboard.

use std::process::Command;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use crate::support::process::{self, Folder, Process, free_port};
use crate::support::stack::{COLUMNS, Stack, key};
use crate::support::walpost::Walpost;
use crate::support::{http, wait_until};

const AGE: &str = "walpost_oldest_unpublished_age_seconds";
const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy");

struct Served {
    walpost: Walpost,
    port: u16,
}

impl Served {
    fn new(stack: &Stack) -> Served {
        let port = free_port();
        Served { walpost: stack.walpost.with("HTTP_ADDR", format!("127.0.0.1:{port}")), port }
    }

    fn get(&self, path: &str) -> (u16, String) {
        http::request(self.port, "GET", path, "").unwrap()
    }

    fn value(&self, series: &str) -> f64 {
        let (_, text) = self.get("/metrics");
        text.lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
            .unwrap_or(f64::NAN)
    }

    #[track_caller]
    fn reaches(&self, series: &str, holds: impl Fn(f64) -> bool) {
        wait_until(series, || holds(self.value(series)));
    }
}

#[test]
fn the_age_rises_while_kafka_is_down_also_after_a_restart_and_then_falls_to_0() {
    let stack = Stack::with_own_kafka();
    let served = Served::new(&stack);
    let mut relay = served.walpost.start();
    stack.postgres.wait_for_confirmation(&stack.insert(10));
    served.reaches(AGE, |age| age == 0.0);

    stack.kafka.stop(0);
    stack.insert(10);
    served.reaches(AGE, |age| age > 3.0);
    served.reaches("walpost_in_flight_events", |events| events == 10.0);
    assert_eq!([served.get("/healthz").0, served.get("/readyz").0], [200, 200]);
    relay.kill();
    let _relay = served.walpost.start();
    served.reaches(AGE, |age| age > 0.0);
    assert!(served.value(AGE) > 3.0, "it counts from the commit");

    stack.kafka.resume(0);
    served.reaches(AGE, |age| age == 0.0);
    stack.verify();
    assert_eq!(
        served.value(r#"walpost_events_total{event_type="Placed",result="published"}"#),
        10.0
    );
    assert_eq!(served.value("walpost_event_age_seconds_count"), 10.0);
    assert_eq!(served.value(r#"walpost_event_age_seconds_bucket{le="1.0"}"#), 0.0);
}

#[test]
fn a_standby_is_ready_and_a_lost_database_is_unready_but_healthy() {
    let mut stack = Stack::new();
    let (leader, standby) = (Served::new(&stack), Served::new(&stack));
    let _leader = leader.walpost.start();
    leader.walpost.fails(&[], 2, &["WALPOST_HTTP_ADDR"]);
    let mut second = standby.walpost.spawn(&[]);
    second.wait_for_log("standby");
    standby.reaches(r#"walpost_role{role="standby"}"#, |on| on == 1.0);
    assert_eq!(standby.get("/readyz").0, 200);

    stack.postgres.stop();
    leader.reaches(AGE, |age| age > 5.0);
    assert_eq!([leader.get("/healthz").0, leader.get("/readyz").0], [200, 503]);
    assert!(leader.value(r#"walpost_reconnects_total{server="postgres"}"#) > 0.0);
    stack.postgres.resume();
    leader.reaches(AGE, |age| age == 0.0);
}

#[test]
fn labels_are_bounded_and_slow_clients_delay_nothing() {
    let stack = Stack::new();
    let served = Served::new(&stack);
    let _relay = served.walpost.start();
    let _silent: Vec<_> =
        (0..300).map(|_| std::net::TcpStream::connect(("127.0.0.1", served.port))).collect();
    stack.postgres.run(&format!(
        r#"INSERT INTO outbox_event {COLUMNS} SELECT '{}', {}, E'a"}}\n\\' || n, '1' FROM generate_series(1, 100000) n"#,
        stack.kind,
        key("n")
    ));
    stack.postgres.wait_for_confirmation(&stack.postgres.position());
    assert_eq!(
        served.value(r#"walpost_events_total{event_type="other",result="published"}"#),
        99_800.0
    );
    let (_, text) = served.get("/metrics");
    assert!(text.lines().count() < 1_000);
    assert!(
        text.lines().all(|line| line.starts_with("walpost_") || line.starts_with("# ")),
        "{text}"
    );
}

#[test]
fn the_alert_rules_pass_their_tests() {
    let promtool = process::provide(&["tool", "promtool", "prometheus"]);
    let output = process::run(
        Command::new(promtool).args(["test", "rules", "alerts.test.yml"]).current_dir(DEPLOY),
    );
    assert!(output.contains("SUCCESS"), "{output}");
}

#[test]
fn every_dashboard_query_finds_data_in_a_real_prometheus() {
    let (stack, folder, port) = (Stack::new(), Folder::new("prometheus"), free_port());
    let served = Served::new(&stack);
    stack.postgres.set("max_slot_wal_keep_size", "1GB");
    let _relay = served.walpost.start();
    stack.insert_sized(99, 2_000_000);
    stack.wait_for_parked(1);
    served.reaches(AGE, |age| age > 2.0);

    let settings = format!(
        "scrape_configs: [{{job_name: walpost, scrape_interval: 1s, static_configs: [{{targets: ['127.0.0.1:{}']}}]}}]",
        served.port
    );
    let mut command = Command::new(process::provide(&["tool", "prometheus"]));
    command.arg(format!("--config.file={}", folder.write("prometheus.yml", settings)));
    command.arg(format!("--storage.tsdb.path={}", folder.join("data").display()));
    command.arg(format!("--web.listen-address=127.0.0.1:{port}"));
    let _prometheus = Process::spawn(&mut command, folder.join("prometheus.log"));

    let dashboard: Value =
        serde_json::from_slice(&std::fs::read(format!("{DEPLOY}/dashboard.json")).unwrap())
            .unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries: Vec<&str> = targets.map(|target| target["expr"].as_str().unwrap()).collect();
    assert!(queries.len() >= 10);
    for query in queries {
        let query = query.replace("$job", "walpost").replace("$__rate_interval", "1m");
        let path = format!("/api/v1/query?query={}", utf8_percent_encode(&query, NON_ALPHANUMERIC));
        wait_until(&query, || {
            stack.insert(1);
            let answer = http::request(port, "GET", &path, "")
                .and_then(|(_, body)| serde_json::from_str::<Value>(&body).ok());
            answer.is_some_and(|answer| {
                answer["data"]["result"][0]["value"][1].as_str().is_some_and(|value| value != "NaN")
            })
        });
    }
}
