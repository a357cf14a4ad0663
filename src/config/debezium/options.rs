//! A connector's options, which remember being read so that none is ignored in silence.

use super::document::{self, Document, Properties};
use crate::config::variables::Variables;
use crate::error::{Error, Result};
use crate::text;

/// Options that change records in ways that walpost lacks. The second is a value that does not.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("column.exclude.list", ""),
    ("column.include.list", ""),
    ("column.blacklist", ""),
    ("column.whitelist", ""),
    ("column.mask.", ""),
    ("column.propagate.source.type", ""),
    ("column.truncate.", ""),
    ("converters", ""),
    ("datatype.propagate.source.type", ""),
    ("field.name.adjustment.mode", "none"),
    ("include.schema.comments", "false"),
    ("post.processors", ""),
    ("provide.transaction.metadata", "false"),
    ("sanitize.field.names", "false"),
];

pub struct Options<'a> {
    unread: Properties,
    is_server: bool,
    env: &'a Variables,
    asked: Vec<String>,
    pub notes: Vec<String>,
}

pub fn refusal(option: &str, why: &str) -> Error {
    Error::settings(format!("Debezium's {option} is not supported: {why}"))
}

impl<'a> Options<'a> {
    pub fn new(document: Document, env: &'a Variables) -> Options<'a> {
        let Document { options: unread, is_server } = document;
        Options { unread, is_server, env, asked: Vec::new(), notes: Vec::new() }
    }

    /// With its placeholders resolved. An empty value counts as absent.
    pub fn take(&mut self, option: &str) -> Result<Option<String>> {
        self.asked.push(option.to_owned());
        let Some(value) = self.unread.remove(option) else { return Ok(None) };
        let value = self
            .resolve(value.trim())
            .map_err(|why| Error::settings(format!("Debezium's {option}: {why}")))?;
        Ok(Some(value).filter(|value| !value.is_empty()))
    }

    pub fn take_or(&mut self, option: &str, default: &str) -> Result<String> {
        Ok(self.take(option)?.unwrap_or_else(|| default.to_owned()))
    }

    pub fn choice<T: Copy>(&mut self, option: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let Some(word) = self.take(option)? else { return Ok(None) };
        text::choose(&word, choices)
            .map(Some)
            .map_err(|why| refusal(&format!("{option}={word}"), &why))
    }

    pub fn flag(&mut self, option: &str) -> Result<Option<bool>> {
        self.choice(option, &[("true", true), ("false", false)])
    }

    /// A comma-separated list. In a pattern, `\,` is a comma.
    pub fn list(&mut self, option: &str) -> Result<Vec<String>> {
        let list = self.take_or(option, "")?.replace("\\,", "\\u002c");
        Ok(list
            .split(',')
            .map(str::trim)
            .filter(|item| !item.is_empty())
            .map(str::to_owned)
            .collect())
    }

    pub fn peek(&self, option: &str) -> Option<&str> {
        self.unread.get(option).map(|value| value.trim())
    }

    /// The rest of the name of each unread option under `prefix`.
    pub fn under(&self, prefix: &str) -> Vec<String> {
        self.unread
            .keys()
            .filter_map(|option| option.strip_prefix(prefix))
            .map(str::to_owned)
            .collect()
    }

    /// Refuses what is left if it would change records, and returns the notes for the user.
    pub fn finish(mut self) -> Result<Vec<String>> {
        for (option, value) in &self.unread {
            let value = value.trim();
            let changes = |(name, harmless): &&(&str, &str)| {
                let is_it = option == name || (name.ends_with('.') && option.starts_with(name));
                is_it && !value.is_empty() && !value.eq_ignore_ascii_case(harmless)
            };
            if UNSUPPORTED.iter().any(|entry| changes(&entry)) {
                return Err(refusal(option, "it changes the records. Remove it if they need not"));
            }
            // Debezium would ignore it too, but the user surely meant something.
            let is_slip = |known: &&String| {
                strsim::damerau_levenshtein(&option.to_lowercase(), &known.to_lowercase()) <= 1
            };
            if let Some(known) = self.asked.iter().filter(|known| *known != option).find(is_slip) {
                return Err(Error::settings(format!(
                    "Debezium has no option {option}. Did you mean {known}?"
                )));
            }
        }
        if !self.unread.is_empty() {
            let names: Vec<&str> = self.unread.keys().map(String::as_str).collect();
            self.notes.push(format!(
                "These Debezium options have no effect in walpost: {}",
                names.join(", ")
            ));
        }
        Ok(self.notes)
    }

    fn resolve(&self, mut rest: &str) -> Result<String, String> {
        let mut resolved = String::new();
        while let Some((before, after)) = rest.split_once("${")
            && let Some((inside, tail)) = after.split_once('}')
        {
            let escaped = before.strip_suffix(['$', '\\']).filter(|_| self.is_server);
            resolved += escaped.unwrap_or(before);
            let value = if escaped.is_some() { None } else { self.look_up(inside)? };
            resolved += &value.unwrap_or_else(|| format!("${{{inside}}}"));
            rest = tail;
        }
        Ok(resolved + rest)
    }

    /// `None` for what is no placeholder, such as `${routedByValue}`.
    fn look_up(&self, placeholder: &str) -> Result<Option<String>, String> {
        let variable = |name: &str| self.env.named(name).map(str::to_owned);
        let unset = |name| format!("the environment variable {name} is not set");
        let is_variable = |name: &str| !name.contains(|c: char| c.is_lowercase());
        match placeholder.split_once(':') {
            Some(("env", name)) => {
                variable(name.trim_start_matches(':')).ok_or_else(|| unset(name)).map(Some)
            }
            Some((provider @ ("file" | "directory" | "dir"), place)) => {
                let (path, key) = place.rsplit_once(':').ok_or("expected ${file:path:key}")?;
                let unreadable = |why| format!("cannot read {path}: {why}");
                if provider != "file" {
                    return Ok(Some(
                        document::read(&format!("{path}/{key}"))
                            .map_err(unreadable)?
                            .trim()
                            .to_owned(),
                    ));
                }
                let mut file = document::read(path)
                    .and_then(|text| document::properties(&text))
                    .map_err(unreadable)?;
                file.remove(key).ok_or_else(|| format!("{path} has no {key}")).map(Some)
            }
            Some((name, default)) if self.is_server => {
                Ok(Some(variable(name).unwrap_or_else(|| default.to_owned())))
            }
            Some((provider, _)) => Err(format!(
                "walpost has no {provider} provider. Use ${{env:NAME}} or ${{file:path:key}}, or \
                 override it with a WALPOST_* variable"
            )),
            None if self.is_server && is_variable(placeholder) => {
                variable(placeholder).ok_or_else(|| unset(placeholder)).map(Some)
            }
            None => Ok(None),
        }
    }
}
