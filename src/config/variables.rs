//! Reads typed values from a map of variables.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::reference::{self, Setting};
use crate::error::{Error, Result};
use crate::kafka;
use crate::secret::{Secret, SecretFile};
use crate::text;

/// Values are trimmed, since files from Windows end them with a carriage return. An empty value
/// counts as unset.
pub struct Variables(BTreeMap<String, String>);

impl Variables {
    pub fn new(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Result<Variables> {
        let mut map = BTreeMap::new();
        for (name, value) in variables {
            let name = name.to_string_lossy().into_owned();
            match value.to_str().map(str::trim) {
                Some("") => {}
                Some(value) => drop(map.insert(name, value.to_owned())),
                None if name.starts_with("WALPOST_") => {
                    return Err(Error::settings(format!("{name} is not UTF-8")));
                }
                None => {}
            }
        }
        let known = || reference::ALL.iter().map(|setting| setting.name);
        // Kubernetes adds the last two for a service named walpost.
        let open = [kafka::settings::PREFIX, "WALPOST_PORT", "WALPOST_SERVICE_"];
        let is_unknown = |name: &&String| {
            name.to_uppercase().starts_with("WALPOST_")
                && !known().any(|known| known == *name)
                && !open.iter().any(|prefix| name.starts_with(prefix))
        };
        if let Some(name) = map.keys().find(is_unknown) {
            let near = text::suggestion(name, known());
            return Err(Error::settings(format!("{name} is not a setting of walpost.{near}")));
        }
        Ok(Variables(map))
    }

    pub fn insert(&mut self, name: &str, value: String) {
        self.0.insert(name.to_owned(), value);
    }

    pub fn has_any_form(&self, name: &str) -> bool {
        ["", "_FILE", "_COMMAND"].iter().any(|form| self.0.contains_key(&format!("{name}{form}")))
    }

    pub fn flag(&self, setting: &Setting) -> Result<bool> {
        self.one_of(setting, &[("true", true), ("false", false)])
    }

    pub fn named(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn given(&self, setting: &Setting) -> Option<&str> {
        self.named(setting.name)
    }

    pub fn text(&self, setting: &Setting) -> &str {
        self.given(setting).unwrap_or(setting.default)
    }

    /// The variables that start with `prefix`, without it.
    pub fn under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.0.iter().filter_map(move |(name, value)| Some((name.strip_prefix(prefix)?, &**value)))
    }

    /// For settings that are not secret: the error quotes the value.
    pub fn parse<T>(
        &self,
        setting: &Setting,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<T> {
        let value = self.text(setting);
        parse(value).map_err(|why| {
            let value = text::quoted(Some(value.as_bytes()));
            Error::settings(format!("{} is {value}: {why}", setting.name))
        })
    }

    pub fn one_of<T: Copy>(&self, setting: &Setting, choices: &[(&str, T)]) -> Result<T> {
        self.parse(setting, |value| text::choose(value, choices))
    }

    pub fn number(&self, setting: &Setting, range: RangeInclusive<i64>) -> Result<i64> {
        self.parse(setting, |value| {
            let number = value.parse().ok().filter(|number| range.contains(number));
            number.ok_or(format!(
                "expected a whole number from {} to {}",
                range.start(),
                range.end()
            ))
        })
    }

    pub fn duration(&self, setting: &Setting, range: RangeInclusive<Duration>) -> Result<Duration> {
        self.parse(setting, |value| {
            let duration =
                parse_duration(value).ok_or("expected a time such as 500ms, 30s, 5m or 7d")?;
            let (least, most) = (range.start(), range.end());
            let fits = range.contains(&duration);
            fits.then_some(duration).ok_or(format!("it must be from {least:?} to {most:?}"))
        })
    }

    pub fn bytes(&self, setting: &Setting) -> Result<usize> {
        self.parse(setting, |value| {
            let (digits, unit) =
                value.split_at(value.find(|c: char| !c.is_ascii_digit()).unwrap_or(value.len()));
            let shift = match unit.trim().to_lowercase().trim_end_matches('b').trim_end_matches('i')
            {
                "" => Some(0),
                "k" => Some(10),
                "m" => Some(20),
                "g" => Some(30),
                _ => None,
            };
            let bytes = shift.and_then(|shift| digits.parse::<i64>().ok()?.checked_mul(1 << shift));
            let bytes = bytes.filter(|&bytes| bytes > 0).map(|bytes| bytes as usize);
            bytes.ok_or_else(|| "expected a size such as 512KiB or 16MiB".to_owned())
        })
    }

    /// A secret given as `stem` itself, or in `stem_FILE` or `stem_COMMAND`.
    pub fn secret(&self, stem: &str) -> Result<Option<Secret>> {
        let form = |suffix| {
            let setting = format!("{stem}{suffix}");
            self.named(&setting).map(|value| (setting, value.to_owned()))
        };
        match (form(""), form("_FILE"), form("_COMMAND")) {
            (None, None, None) => Ok(None),
            (Some((_, value)), None, None) => Ok(Some(Secret::Value(value))),
            (None, Some((setting, path)), None) => {
                Ok(Some(Secret::File(SecretFile { setting, path: path.into() })))
            }
            (None, None, Some((setting, line))) => Ok(Some(Secret::Command { setting, line })),
            _ => Err(Error::settings(format!("{stem} is given in several ways. Keep one"))),
        }
    }
}

pub fn parse_duration(text: &str) -> Option<Duration> {
    let span: jiff::Span = text.to_lowercase().parse().ok()?;
    span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()
}

/// Splits at commas that are not inside double quotes. `-` is the empty list.
pub fn split_list(list: &str) -> Vec<String> {
    let mut quoted = false;
    let items = list.split(|c| {
        quoted ^= c == '"';
        c == ',' && !quoted
    });
    items.map(str::trim).filter(|item| !matches!(*item, "" | "-")).map(str::to_owned).collect()
}
