//! libpq's connection strings: a URL or `key=value` pairs, completed from `PG*` variables.
//!
//! No error here quotes the string, since any part of a mistyped one can be the password.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;

use crate::text;

pub type Parameters = BTreeMap<String, String>;

/// Each supported key, with the variable that libpq falls back on.
const KEYS: &[(&str, &str)] = &[
    ("application_name", "PGAPPNAME"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("client_encoding", ""),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("dbname", "PGDATABASE"),
    ("fallback_application_name", ""),
    ("gssencmode", "PGGSSENCMODE"),
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("keepalives", ""),
    ("keepalives_count", ""),
    ("keepalives_idle", ""),
    ("keepalives_interval", ""),
    ("load_balance_hosts", ""),
    ("options", "PGOPTIONS"),
    ("passfile", "PGPASSFILE"),
    ("password", "PGPASSWORD"),
    ("port", "PGPORT"),
    ("replication", ""),
    ("sslcert", "PGSSLCERT"),
    ("sslcrl", "PGSSLCRL"),
    ("sslkey", "PGSSLKEY"),
    ("sslmode", "PGSSLMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslpassword", ""),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslsni", "PGSSLSNI"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("tcp_user_timeout", ""),
    ("user", "PGUSER"),
];

/// Variables that restrict where or how libpq connects. Ignoring one would not be safe.
const UNSUPPORTED_VARIABLES: [&str; 3] = ["PGSERVICE", "PGREQUIREAUTH", "PGREQUIREPEER"];

pub fn parse(text: &str) -> Result<Parameters, String> {
    let parameters = match text.split_once("://") {
        Some((scheme, rest)) if !scheme.contains('=') => match scheme.to_lowercase().as_str() {
            "postgres" | "postgresql" => parse_url(rest)?,
            "jdbc:postgresql" => return Err("remove the jdbc: prefix".to_owned()),
            _ => return Err("a URL must start with postgres://".to_owned()),
        },
        _ => parse_pairs(text)?,
    };
    let known = || KEYS.iter().map(|(key, _)| *key);
    match parameters.keys().find(|key| !known().any(|known| known == *key)) {
        Some(key) => Err(format!(
            "it has a parameter that walpost does not support.{} The supported ones are {}",
            text::suggestion(key, known()),
            known().collect::<Vec<_>>().join(", "),
        )),
        None => Ok(parameters),
    }
}

pub fn complete(
    parameters: &mut Parameters,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<(), String> {
    if let Some(name) = UNSUPPORTED_VARIABLES.into_iter().find(|name| variable(name).is_some()) {
        return Err(format!("{name} is not supported. Unset it, and describe the connection here"));
    }
    parameters.retain(|_, value| !value.is_empty());
    for (key, name) in KEYS {
        if let Some(value) = variable(name) {
            parameters.entry((*key).to_owned()).or_insert(value);
        }
    }
    Ok(())
}

fn parse_url(url: &str) -> Result<Parameters, String> {
    let mut parameters = Parameters::new();
    let mut set = |key: &str, value: &str| {
        let value =
            percent_decode_str(value).decode_utf8().map_err(|_| "a %-escape is not UTF-8")?;
        parameters.insert(key.to_owned(), value.into_owned());
        Ok::<(), String>(())
    };

    let before_path = &url[..url.find('/').unwrap_or(url.len())];
    let rest = match before_path.rfind('@') {
        Some(at) => {
            let (user, password) = url[..at].split_once(':').unwrap_or((&url[..at], ""));
            set("user", user)?;
            set("password", password)?;
            &url[at + 1..]
        }
        None => url,
    };
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
    if database.contains('@') {
        return Err("in a password, write / as %2F; in a database name, write @ as %40".to_owned());
    }
    set("dbname", database)?;

    let (hosts, ports): (Vec<&str>, Vec<&str>) = authority
        .split(',')
        .map(|address| match address.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            Some((ipv6, port)) => (ipv6, port.trim_start_matches(':')),
            None => address.split_once(':').unwrap_or((address, "")),
        })
        .unzip();
    set("host", &hosts.join(","))?;
    if ports.iter().any(|port| !port.is_empty()) {
        set("port", &ports.join(","))?;
    }
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        match pair.split_once('=').ok_or("each parameter after ? must be key=value")? {
            ("ssl", "true") => set("sslmode", "require")?,
            (key, value) => set(key, value)?,
        }
    }
    Ok(parameters)
}

fn parse_pairs(text: &str) -> Result<Parameters, String> {
    let mut parameters = Parameters::new();
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        let (key, after) = rest
            .split_once('=')
            .filter(|(key, _)| key.trim_end().chars().all(|c| c.is_ascii_alphabetic() || c == '_'))
            .ok_or("expected postgres://user:password@host:5432/database, or key=value pairs")?;
        let after = after.trim_start();
        let quoted = after.starts_with('\'');
        let mut chars = after[usize::from(quoted)..].chars();
        let mut value = String::new();
        loop {
            match chars.next() {
                Some('\\') => value.extend(chars.next()),
                Some('\'') if quoted => break,
                Some(c) if quoted || !c.is_whitespace() => value.push(c),
                None if quoted => return Err("a quoted value has no closing quote".to_owned()),
                _ => break,
            }
        }
        parameters.insert(key.trim_end().to_owned(), value);
        rest = chars.as_str().trim_start();
    }
    Ok(parameters)
}

/// The password on the first line of a `.pgpass` file that matches host, port, database and user.
pub fn password_in(file: &str, wanted: [&str; 4]) -> Option<String> {
    file.trim_start_matches('\u{feff}').lines().find_map(|line| {
        let mut fields = vec![String::new()];
        let mut chars = line.chars();
        while let Some(c) = chars.next() {
            match c {
                ':' => fields.push(String::new()),
                '\\' => fields.last_mut()?.extend(chars.next()),
                c => fields.last_mut()?.push(c),
            }
        }
        let matches = fields.iter().zip(wanted).all(|(field, want)| field == "*" || field == want);
        fields.into_iter().nth(4).filter(|_| matches)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flat(text: &str) -> String {
        let mut parameters = parse(text).unwrap();
        complete(&mut parameters, |name| (name == "PGUSER").then(|| "env".to_owned())).unwrap();
        parameters.iter().map(|(key, value)| format!("{key}={value};")).collect()
    }

    #[test]
    fn reads_urls() {
        assert_eq!(
            flat("postgresql://al:p%2F@s?s@a:1,[::1],c:3/shop?sslmode=require"),
            "dbname=shop;host=a,::1,c;password=p/@s?s;port=1,,3;sslmode=require;user=al;"
        );
        assert_eq!(flat("postgres:///db?host=%2Frun%2Fpg"), "dbname=db;host=/run/pg;user=env;");
    }

    #[test]
    fn reads_pairs() {
        assert_eq!(
            flat(r" host = a  password='it\'s a://b' dbname=x\ y"),
            "dbname=x y;host=a;password=it's a://b;user=env;"
        );
    }

    #[test]
    fn errors_do_not_quote_the_password() {
        for text in [
            "postgres://u:12/hunter2@h/db",
            "mysql://u:hunter2@h/db",
            "u:hunter2@h/db",
            "password='hunter2",
            "password=a hunter2 host=h",
            "password=a hunter=2",
        ] {
            assert!(!parse(text).unwrap_err().contains("hunter"), "{text}");
        }
    }

    #[test]
    fn reads_password_files() {
        let file = "# comment\r\nother:*:*:*:no\r\n\r\n*:5432:shop:al:a\\:b\r\n";
        assert_eq!(password_in(file, ["h", "5432", "shop", "al"]).as_deref(), Some("a:b"));
        assert_eq!(password_in(file, ["h", "5432", "shop", "bo"]), None);
    }
}
