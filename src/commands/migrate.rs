//! `walpost migrate`.

use super::say;
use crate::config::Config;
use crate::error::{Error, Result};

/// Prints lines that a shell, systemd and Compose all read. Secrets are left for the user to add.
pub fn run(config: &Config) -> Result<()> {
    let migration = config.migration.as_ref().ok_or_else(|| {
        Error::settings("there is nothing to migrate. Set WALPOST_DEBEZIUM_CONFIG to the file")
    })?;
    migration.notes.iter().for_each(|note| say(format!("# {note}")));
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-.,:/@".contains(c);
    for (name, value) in &migration.variables {
        say(match value {
            None => format!("# {name} is secret: set it, or {name}_FILE"),
            Some(value) if value.chars().all(is_plain) => format!("{name}={value}"),
            Some(value) => format!("{name}='{}'", value.replace('\'', r"'\''")),
        });
    }
    Ok(())
}
