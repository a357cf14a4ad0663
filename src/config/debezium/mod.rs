//! Translates a Debezium configuration into walpost's own variables. Nothing else in walpost knows
//! of Debezium's options, so both ways of configuring it behave the same.

mod connections;
mod document;
mod options;
mod router;
mod source;

use std::collections::BTreeMap;

use self::options::Options;
use super::reference::{self as names, Setting};
use super::variables::Variables;
use crate::error::{Error, Result};
use crate::postgres::conninfo;

pub struct Migration {
    /// The whole set-up. A secret's value is `None`.
    pub variables: Vec<(String, Option<String>)>,
    pub notes: Vec<String>,
}

/// The Debezium option behind each variable that came from one.
#[derive(Default)]
pub struct Origins(BTreeMap<String, String>);

impl Origins {
    /// Adds the option that the user knows to an error that names its variable.
    pub fn explain(&self, error: Error) -> Error {
        let message = error.to_string();
        let mut words = message.split(|c: char| !(c.is_ascii_alphanumeric() || c == '_'));
        match words.find_map(|word| self.0.get(word)).filter(|option| !option.is_empty()) {
            Some(option) => error.context(format!("Debezium's {option}")),
            None => error,
        }
    }
}

/// The variables that a configuration amounts to. An error counts only if nothing overrides it.
#[derive(Default)]
struct Translation(BTreeMap<String, (String, Result<String>)>);

impl Translation {
    fn set(&mut self, setting: &Setting, option: &str, value: impl Into<String>) {
        self.offer(setting.name, option, Some(Ok(value.into())));
    }

    fn offer(&mut self, name: &str, option: &str, value: Option<Result<String>>) {
        self.0.extend(value.map(|value| (name.to_owned(), (option.to_owned(), value))));
    }

    /// Passes an option on as it is.
    fn copy(&mut self, setting: &Setting, options: &mut Options<'_>, option: &str) {
        self.offer(setting.name, option, options.take(option).transpose());
    }
}

/// Fills in `env` from the Debezium configuration that it names or holds, if there is one.
pub fn apply(env: &mut Variables, origins: &mut Origins) -> Result<Option<Migration>> {
    let Some(document) = document::load(env)? else { return Ok(None) };
    let mut options = Options::new(document, env);
    let mut out = Translation::default();
    router::translate(&mut options, &mut out)?;
    source::translate(&mut options, &mut out)?;
    connections::translate(&mut options, &mut out, env)?;
    let notes = options.finish()?;

    let given_url = env.given(names::DATABASE_URL).map(conninfo::parse);
    if given_url
        .is_some_and(|url| url.is_ok_and(|url| url.get("password").is_some_and(|p| !p.is_empty())))
    {
        out.0.remove(names::DATABASE_PASSWORD.name);
    }
    // A topic that is given outright is not rewritten.
    if env.given(names::TOPIC).is_some() {
        out.0.retain(|name, _| {
            name != names::TOPIC_REGEX.name && name != names::TOPIC_REPLACEMENT.name
        });
    }
    for (name, (option, value)) in out.0 {
        if !env.has_any_form(&name) {
            env.insert(&name, value?);
            origins.0.insert(name, option);
        }
    }
    let shown = env.under("WALPOST_").filter(|(name, _)| {
        *name != "DEBEZIUM_CONFIG" && !name.starts_with("PORT") && !name.starts_with("SERVICE_")
    });
    let variables = shown.map(|(name, value)| {
        (format!("WALPOST_{name}"), (!is_secret(name, value)).then(|| value.to_owned()))
    });
    Ok(Some(Migration { variables: variables.collect(), notes }))
}

fn is_secret(name: &str, value: &str) -> bool {
    let holds_password = |url: conninfo::Parameters| {
        url.iter().any(|(key, value)| key.ends_with("password") && !value.is_empty())
    };
    match name {
        "DATABASE_URL" => conninfo::parse(value).map_or(true, holds_password),
        _ => {
            ["PASSWORD", "SECRET", "TOKEN", "PEM", "COMMAND"].iter().any(|end| name.ends_with(end))
        }
    }
}
