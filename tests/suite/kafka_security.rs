//! Ways to reach Kafka, each against a real listener.

use std::sync::Arc;
use std::time::SystemTime;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use crate::support::certificates::Authority;
use crate::support::kafka::{Kafka, Options};
use crate::support::postgres::Postgres;
use crate::support::process::{Folder, free_port};
use crate::support::stack::Stack;
use crate::support::walpost::Walpost;

const SECURITY: &str = "org.apache.kafka.common.security";

fn listening(protocol: &str, settings: &str, format_arguments: &[&str]) -> (Stack, Walpost) {
    let port = free_port();
    let listeners = &[("SECURE", protocol, port, port)];
    let kafka =
        Kafka::start_with(&Options { listeners, settings, format_arguments, ..Options::default() });
    let stack = Stack::on(Postgres::start(), Arc::new(kafka));
    let walpost = stack.walpost.with("KAFKA_BOOTSTRAP_SERVERS", format!("127.0.0.1:{port}"));
    (stack, walpost.with("KAFKA_SECURITY_PROTOCOL", protocol))
}

#[track_caller]
fn works(stack: &Stack, walpost: &Walpost) {
    let mut relay = walpost.start();
    stack.insert(10);
    assert_eq!(stack.verify(), 0);
    assert!(!relay.stop().contains("hunter"));
}

fn keystore(authority: &Authority) -> String {
    format!(
        "ssl.keystore.type=PEM\nssl.keystore.location={}\nssl.truststore.type=PEM\nssl.truststore.location={}\n",
        authority.issue("127.0.0.1").both,
        authority.root
    )
}

#[test]
fn mutual_tls() {
    let authority = Authority::new();
    let (stack, walpost) =
        listening("SSL", &(keystore(&authority) + "ssl.client.auth=required"), &[]);
    let client = authority.issue("relay");
    let walpost = (walpost.with("KAFKA_SSL_CA_LOCATION", &authority.root))
        .with("KAFKA_SSL_CERTIFICATE_LOCATION", &client.certificate)
        .with("KAFKA_SSL_KEY_LOCATION", &client.key);
    works(&stack, &walpost);
    let (folder, store) = (Folder::new("stores"), "java.p12");
    let import = [
        "-importcert",
        "-noprompt",
        "-storepass",
        "hunter2",
        "-file",
        &authority.root,
        "-keystore",
    ];
    crate::support::process::run(
        std::process::Command::new("keytool").args(import).arg(folder.join(store)),
    );
    let java = walpost
        .with("KAFKA_SSL_CA_LOCATION", "")
        .with("KAFKA_SSL_TRUSTSTORE_LOCATION", folder.join(store).display());
    works(&stack, &java.with("KAFKA_SSL_TRUSTSTORE_PASSWORD", "hunter2"));
    java.fails(&[], 2, &["PKCS #12"]);
    let stranger = Authority::new();
    walpost.with("KAFKA_SSL_CA_LOCATION", &stranger.root).fails(
        &[],
        2,
        &["certificate verify failed"],
    );
    walpost.with("KAFKA_SSL_CA_LOCATION", "/nowhere").fails(&[], 2, &["ssl.ca.location"]);
}

#[test]
fn plain_and_scram_over_tls_with_a_rotating_password() {
    let authority = Authority::new();
    let settings = format!(
        r#"{}
        sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512
        connections.max.reauth.ms=2000
        listener.name.secure.plain.sasl.jaas.config={SECURITY}.plain.PlainLoginModule required user_relay="hunter2";
        listener.name.secure.scram-sha-256.sasl.jaas.config={SECURITY}.scram.ScramLoginModule required;
        listener.name.secure.scram-sha-512.sasl.jaas.config={SECURITY}.scram.ScramLoginModule required;"#,
        keystore(&authority)
    );
    let users = [
        "-S",
        "SCRAM-SHA-256=[name=relay,password=hunter2]",
        "-S",
        "SCRAM-SHA-512=[name=relay,password=hunter2]",
    ];
    let (stack, walpost) = listening("SASL_SSL", &settings, &users);
    let walpost =
        walpost.with("KAFKA_SSL_CA_LOCATION", &authority.root).with("KAFKA_SASL_USERNAME", "relay");
    for mechanism in ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] {
        let walpost = walpost.with("KAFKA_SASL_MECHANISM", mechanism);
        works(&stack, &walpost.with("KAFKA_SASL_PASSWORD", "hunter2"));
        let output = walpost.with("KAFKA_SASL_PASSWORD", "hunter3").fails(
            &[],
            2,
            &["cannot log in to Kafka"],
        );
        assert!(!output.contains("hunter"));
    }

    // The broker asks again every two seconds, and gets what the file holds then.
    let folder = Folder::new("secrets");
    let file = folder.write("password", "hunter2\r\n");
    let mut relay = walpost
        .with("KAFKA_SASL_MECHANISM", "PLAIN")
        .with("KAFKA_SASL_PASSWORD_FILE", file)
        .start();
    stack.postgres.wait_for_confirmation(&stack.insert(10));
    folder.write("password", "stale");
    relay.wait_for_log("authentication");
    stack.insert(10);
    folder.write("password", "hunter2");
    stack.verify();
}

#[test]
fn oauth_tokens_are_refreshed_while_idle() {
    let settings = format!(
        r#"sasl.enabled.mechanisms=OAUTHBEARER
        connections.max.reauth.ms=3600000
        listener.name.secure.oauthbearer.sasl.jaas.config={SECURITY}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";"#
    );
    let (stack, walpost) = listening("SASL_PLAINTEXT", &settings, &[]);
    let walpost = walpost.with("KAFKA_SASL_MECHANISM", "OAUTHBEARER");
    let head = URL_SAFE_NO_PAD.encode(r#"{"alg":"none"}"#);
    let folder = Folder::new("secrets");
    let script = format!(
        r#"echo >> {}/calls; printf '{head}.%s.' "$(printf '{{"sub":"relay","exp":%s}}' $(($(date +%s) + 5)) | base64 | tr '+/' '-_' | tr -d '=\n')""#,
        folder.display()
    );
    let mut relay = walpost.with("KAFKA_OAUTH_TOKEN_COMMAND", script).start();
    stack.postgres.wait_for_confirmation(&stack.insert(10));
    let calls = || std::fs::read(folder.join("calls")).unwrap().len();
    let before = calls();
    crate::support::wait_until("the first token to expire", || calls() >= before + 3);
    stack.insert(10);
    stack.verify();
    relay.stop();

    let expiry = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() + 600;
    let token = format!(
        "{head}.{}.",
        URL_SAFE_NO_PAD.encode(format!(r#"{{"sub":"relay","exp":{expiry}}}"#))
    );
    let walpost = walpost.with("KAFKA_OAUTH_TOKEN_FILE", folder.write("token", &token));
    works(&stack, &walpost);
    works(&stack, &walpost.with("DELIVERY", "exactly-once"));
}

#[test]
fn events_of_a_denied_topic_are_parked() {
    let settings = format!(
        r#"sasl.enabled.mechanisms=PLAIN
        listener.name.secure.plain.sasl.jaas.config={SECURITY}.plain.PlainLoginModule required user_relay="hunter2";
        authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
        super.users=User:ANONYMOUS"#
    );
    let (stack, walpost) = listening("SASL_PLAINTEXT", &settings, &[]);
    let walpost = (walpost.with("KAFKA_SASL_MECHANISM", "PLAIN").with("TOPIC_GRACE", "1s"))
        .with("KAFKA_SASL_USERNAME", "relay")
        .with("KAFKA_SASL_PASSWORD", "hunter2");
    // A producer needs some topic that it may write, or it gets no id.
    stack.kafka.allow("relay", "WRITE", "elsewhere");
    let mut relay = walpost.start();
    stack.insert(20);
    stack.wait_for_parked(20);
    relay.wait_for_log("denies access");

    // Seeing the topic is not writing it.
    stack.kafka.allow("relay", "DESCRIBE", &stack.topic);
    stack.insert_sized(99, 1);
    stack.wait_for_parked(21);
    stack.kafka.allow("relay", "WRITE", &stack.topic);
    stack.wait_for_parked(0);
    stack.verify();
    relay.stop();

    // Exactly-once names each right that it lacks, and needs no more than those.
    let walpost = walpost.with("DELIVERY", "exactly-once");
    stack.kafka.create_topic("walpost.positions", 1, &[("cleanup.policy", "compact")]);
    walpost.fails(&[], 3, &["walpost.positions", "read and write"]);
    stack.kafka.allow("relay", "READ", "walpost.positions");
    walpost.fails(&[], 3, &["walpost.positions", "read and write"]);
    stack.kafka.allow("relay", "WRITE", "walpost.positions");
    walpost.fails(&[], 3, &["WALPOST_TRANSACTION_PREFIX"]);
    stack.kafka.allow("relay", "TRANSACT", "walpost");
    works(&stack, &walpost);

    let (kind, topic) = (format!("{}x", stack.kind), format!("{}x", stack.topic));
    stack.kafka.create_topic(&topic, 1, &[]);
    stack.kafka.allow("relay", "DESCRIBE", &topic);
    let mut relay = walpost.start();
    let insert = stack.insert_sql("outbox_event", 10);
    let denied = insert.replace(&stack.kind, &kind);
    stack.postgres.run(&denied);
    stack.wait_for_parked(10);
    stack.postgres.run(&(denied + &insert));
    stack.wait_for_parked(20);
    let report = walpost.fails(&["check"], 3, &[]);
    assert!(report.contains(&format!("denies access to topic {topic}")), "{report}");
    stack.kafka.allow("relay", "WRITE", &topic);
    stack.wait_for_parked(0);
    assert_eq!(stack.kafka.records(&topic, 20).len(), 20);

    // The right is taken away from a relay that has used it.
    stack.kafka.deny("relay", "WRITE", &topic);
    crate::support::wait_until("the denial", || walpost.spawn(&["check"]).wait() != 0);
    stack.postgres.run(&insert.replace(&stack.kind, &kind));
    stack.wait_for_parked(10);
    relay.wait_for_log("Kafka denies writing to a topic");
    assert_eq!(
        stack.tally(&format!("outbox_event WHERE aggregate_type <> '{kind}'")).assert_sound(),
        0
    );
}
