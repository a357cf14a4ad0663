//! Debezium on a Kafka Connect worker.

use serde_json::{Value, json};

use super::kafka::{Kafka, java};
use super::postgres::Postgres;
use super::process::{self, Folder, Process, free_port};
use super::{http, wait_until};

pub const STRING_CONVERTER: &str = "org.apache.kafka.connect.storage.StringConverter";

/// The heap and the collector of Kafka Connect's own start script.
const JVM: &[&str] = &["-Xms256m", "-Xmx2g", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20"];

pub struct Connect {
    pub process: Process,
    port: u16,
    _folder: Folder,
}

impl Connect {
    pub fn start(kafka: &Kafka) -> Connect {
        let folder = Folder::new("connect");
        let offsets = format!("offset.storage.file.filename={}/offsets", folder.display());
        Connect::launch(kafka, folder, "ConnectStandalone", &offsets)
    }

    /// That takes a distributed worker.
    pub fn start_exactly_once(kafka: &Kafka) -> Connect {
        let topic = |kind| {
            format!(
                "{kind}.storage.topic=connect-{kind}\n{kind}.storage.replication.factor=1\n{kind}.storage.partitions=1\n"
            )
        };
        let topics = ["config", "offset", "status"].map(topic).concat();
        Connect::launch(
            kafka,
            Folder::new("connect"),
            "ConnectDistributed",
            &format!("{topics}group.id=connect\nexactly.once.source.support=enabled"),
        )
    }

    fn launch(kafka: &Kafka, folder: Folder, main: &str, more: &str) -> Connect {
        let port = free_port();
        let settings = format!(
            "bootstrap.servers={}
            listeners=http://127.0.0.1:{port}
            key.converter={STRING_CONVERTER}
            value.converter={STRING_CONVERTER}
            plugin.discovery=service_load
            {more}",
            kafka.bootstrap,
        );
        let jars = format!("{}/*", process::provide(&["jars", "debezium"]).display());
        let mut command = java(JVM, &jars);
        command.arg(format!("org.apache.kafka.connect.cli.{main}"));
        command.arg(folder.write("worker.properties", settings));
        let mut process = Process::spawn(&mut command, folder.join("connect.log"));
        wait_until("Kafka Connect to start", || {
            assert_eq!(
                process.exit_code(),
                None,
                "Kafka Connect did not start: {:.3000}",
                process.log()
            );
            http::request(port, "GET", "/health", "").is_some_and(|(status, _)| status == 200)
        });
        Connect { process, port, _folder: folder }
    }

    pub fn add(&self, name: &str, config: &Value) {
        let path = format!("/connectors/{name}/config");
        let (status, answer) = http::request(self.port, "PUT", &path, &config.to_string()).unwrap();
        assert!(status < 300, "{answer}");
    }

    /// Repeats a request about one connector until the worker accepts it.
    pub fn command(&self, method: &str, name: &str, action: &str) {
        let path = format!("/connectors/{name}/{action}");
        wait_until(&path, || {
            http::request(self.port, method, &path, "").is_some_and(|(status, _)| status < 300)
        });
    }

    #[track_caller]
    pub fn assert_not_failed(&self, name: &str) {
        let (_, status) =
            http::request(self.port, "GET", &format!("/connectors/{name}/status"), "").unwrap();
        let causes: Vec<&str> =
            status.split("\\n").filter(|line| line.starts_with("Caused")).collect();
        assert!(!status.contains("FAILED"), "{name}: {causes:#?}");
    }

    pub fn remove(&self, name: &str) {
        let path = format!("/connectors/{name}");
        let (status, answer) = http::request(self.port, "DELETE", &path, "").unwrap();
        assert!(status < 300, "{answer}");
    }
}

/// A connector with the outbox router, changed by `settings`.
pub fn connector(postgres: &Postgres, settings: &Value) -> Value {
    let mut config = json!({
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "plugin.name": "pgoutput",
        "database.hostname": "127.0.0.1",
        "database.port": postgres.port.to_string(),
        "database.user": "postgres",
        "database.password": "unused",
        "database.dbname": postgres.database,
        "topic.prefix": "shop",
        "key.converter": STRING_CONVERTER,
        "value.converter": STRING_CONVERTER,
        "transforms": "outbox",
        "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
    });
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    config
}
