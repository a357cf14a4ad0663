//! Ways to reach Postgres. Each is tried through a first start, which uses all three kinds of
//! connection.

use crate::support::certificates::Authority;
use crate::support::pooler::Pooler;
use crate::support::process::{Folder, free_port};
use crate::support::stack::Stack;
use crate::support::walpost::Walpost;

/// Makes `rules` the only way in over TCP.
fn admit(stack: &mut Stack, rules: &str) {
    std::fs::write(
        stack.postgres.data().join("pg_hba.conf"),
        format!("local all all trust\n{rules}"),
    )
    .unwrap();
    stack.postgres.restart();
}

/// Returns whether its connections were encrypted.
#[track_caller]
fn works(stack: &Stack, walpost: &Walpost) -> bool {
    stack.insert(3);
    let mut relay = walpost.start();
    stack.insert(3);
    stack.verify();
    let encrypted = stack.postgres.holds(
        "bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = 'walpost'",
    );
    assert!(!relay.stop().contains("hunter"));
    walpost.succeeds(&["drop", "--force"]);
    encrypted
}

fn at(stack: &Stack, parameters: &str) -> Walpost {
    let url = format!(
        "host=localhost hostaddr=127.0.0.1 port={} dbname=postgres {parameters}",
        stack.postgres.port
    );
    stack.walpost.with("DATABASE_URL", url)
}

fn with_tls(rules: &str) -> (Stack, Authority) {
    let (mut stack, authority) = (Stack::new(), Authority::new());
    let server = authority.issue("localhost");
    stack.postgres.configure(&format!(
        "ssl = on\nssl_cert_file = '{}'\nssl_key_file = '{}'\nssl_ca_file = '{}'",
        server.certificate, server.key, authority.root
    ));
    stack.postgres.run("CREATE ROLE relay LOGIN SUPERUSER PASSWORD 'hunter2'");
    admit(&mut stack, rules);
    (stack, authority)
}

#[test]
fn each_sslmode_has_libpqs_meaning() {
    let (mut stack, authority) = with_tls("host all all all trust");
    let (root, stranger) = (&authority.root, Authority::new());
    for (parameters, encrypted) in [
        ("sslmode=disable".to_owned(), false),
        ("sslmode=allow".to_owned(), false),
        (String::new(), true),
        ("sslmode=require".to_owned(), true),
        (format!("sslmode=prefer sslrootcert={}", stranger.root), false),
        (format!("sslmode=verify-ca sslrootcert={root} host=other.test"), true),
        (format!("sslmode=verify-full sslrootcert={root}"), true),
    ] {
        assert_eq!(
            works(&stack, &at(&stack, &format!("user=relay {parameters}"))),
            encrypted,
            "{parameters}"
        );
    }
    for parameters in [
        format!("sslmode=require sslrootcert={}", stranger.root),
        format!("sslmode=verify-ca sslrootcert={}", stranger.root),
        format!("sslmode=verify-full sslrootcert={root} host=other.test"),
        "sslrootcert=system".to_owned(),
    ] {
        for command in ["run", "init"] {
            at(&stack, &format!("user=relay {parameters}")).fails(&[command], 2, &["not trusted"]);
        }
    }
    if stack.postgres.version() >= 17 {
        assert!(works(&stack, &at(&stack, "user=relay sslmode=require sslnegotiation=direct")));
    }

    admit(&mut stack, "hostssl all all all trust");
    assert!(works(&stack, &at(&stack, "user=relay sslmode=allow")));
    at(&stack, "user=relay sslmode=disable").fails(&[], 2, &["pg_hba.conf"]);
    admit(&mut stack, "hostnossl all all all trust");
    assert!(!works(&stack, &at(&stack, "user=relay sslmode=prefer")));
    stack.postgres.set("ssl", "off");
    at(&stack, "user=relay sslmode=require").fails(&[], 2, &["no TLS"]);
}

#[test]
fn client_certificates_and_channel_binding() {
    let (mut stack, authority) = with_tls("hostssl all all all cert");
    let client = authority.issue("relay");
    works(
        &stack,
        &at(&stack, &format!("user=relay sslcert={} sslkey={}", client.certificate, client.key)),
    );
    at(&stack, "user=relay").fails(&[], 2, &["certificate"]);

    let bound = "user=relay password=hunter2 channel_binding=require";
    admit(&mut stack, "host all all all scram-sha-256");
    works(&stack, &at(&stack, bound));
    at(&stack, &format!("{bound} sslmode=disable")).fails(&[], 2, &["channel_binding"]);
    admit(&mut stack, "host all all all password");
    at(&stack, bound).fails(&[], 2, &["channel_binding"]);
    at(&stack, bound).fails(&["init"], 2, &["channel binding"]);
}

#[test]
fn each_password_method_and_source() {
    let mut stack = Stack::new();
    stack.postgres.run(
        "CREATE ROLE scram LOGIN SUPERUSER PASSWORD 'hunter2 é:@/'; CREATE ROLE plain LOGIN SUPERUSER PASSWORD 'hunter2';
         SET password_encryption = md5; CREATE ROLE old LOGIN SUPERUSER PASSWORD 'hunter2'",
    );
    admit(
        &mut stack,
        "host all scram all scram-sha-256\nhost all old all md5\nhost all plain all password",
    );
    let (folder, port) = (Folder::new("secrets"), stack.postgres.port);
    let url = format!(
        "postgresql://scram:hunter2%20%C3%A9:@%2F@127.0.0.1:{},127.0.0.1:{port}/postgres",
        free_port()
    );
    let unset = stack.walpost.with("DATABASE_URL", "");
    for walpost in [
        unset.with_variable("DATABASE_URL", &url),
        unset.with("DATABASE_URL_FILE", folder.write("url", format!("\u{feff}{url}\r\n\r\n"))),
        (unset.with_variable("PGHOST", "127.0.0.1").with_variable("PGPORT", port))
            .with_variable("PGUSER", "old")
            .with_variable("PGDATABASE", "postgres")
            .with_variable("PGPASSWORD", "hunter2"),
        at(&stack, "user=plain password=wrong").with("DATABASE_PASSWORD", "hunter2"),
        at(&stack, "user=old")
            .with_variable("PGPASSFILE", folder.write("pgpass", "localhost:*:*:old:hunter2\n")),
        unset.with(
            "DATABASE_URL",
            format!("host={} port={port} user=postgres", stack.postgres.folder.display()),
        ),
    ] {
        works(&stack, &walpost);
    }
    let output = at(&stack, "user=scram password=hunter3").fails(
        &[],
        2,
        &["password authentication failed"],
    );
    assert!(!output.contains("hunter"));
    for command in ["run", "init"] {
        at(&stack, "user=scram").fails(&[command], 2, &["WALPOST_DATABASE_PASSWORD"]);
    }
    at(&stack, "user=old password=hunter2 dbname=nowhere").fails(&[], 2, &["nowhere"]);
}

#[test]
fn a_rotated_password_is_read_for_each_connection() {
    let mut stack = Stack::new();
    stack.postgres.run("CREATE ROLE relay LOGIN SUPERUSER");
    admit(&mut stack, "host all all all scram-sha-256");
    let folder = Folder::new("secrets");
    let path = folder.join("password").display().to_string();
    let (direct, port) = (at(&stack, "user=relay"), stack.postgres.port);
    let url = format!("host=127.0.0.1 port={port} dbname=postgres user=relay password=");
    for (walpost, before) in [
        (direct.with("DATABASE_PASSWORD_FILE", &path), ""),
        (direct.with("DATABASE_PASSWORD_COMMAND", format!("cat {path}")), ""),
        (direct.with("DATABASE_URL", "").with("DATABASE_URL_FILE", &path), &url),
    ] {
        stack.postgres.run("ALTER ROLE relay PASSWORD 'first'");
        folder.write("password", format!("{before}first\n"));
        let mut relay = walpost.start();
        stack.postgres.run("ALTER ROLE relay PASSWORD 'second'");
        stack.postgres.run(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'relay' AND backend_type <> 'walsender'",
        );
        relay.wait_for_log("password authentication failed");
        folder.write("password", format!("{before}second\n"));
        stack.insert(10);
        stack.verify();
    }
}

#[test]
fn a_pooler_is_named() {
    let stack = Stack::new();
    // The second drops the parameters instead of refusing them.
    for extra in ["", "ignore_startup_parameters = options,replication"] {
        let pooler = Pooler::start(&stack.postgres, extra);
        let walpost = stack.walpost.with("DATABASE_URL", &pooler.url);
        walpost.fails(&[], 2, &["connection pooler", "direct endpoint"]);
    }
}
