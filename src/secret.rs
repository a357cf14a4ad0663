//! Passwords and tokens, and where they come from.

use std::fmt;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use crate::error::{Error, Result};

const COMMAND_DEADLINE: Duration = Duration::from_secs(30);

/// Files and commands are consulted at each use, so that secrets can rotate.
#[derive(Clone, PartialEq, Eq)]
pub enum Secret {
    Value(String),
    File(SecretFile),
    Command { setting: String, line: String },
}

impl Secret {
    pub async fn reveal(&self) -> Result<String> {
        match self {
            Secret::Value(value) => Ok(value.clone()),
            Secret::File(file) => file.read(),
            Secret::Command { setting, line } => match run(line).await {
                Ok(output) => Ok(output.trim().to_owned()),
                Err(cause) => Err(Error::refused(format!("{setting} {cause}"))),
            },
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SecretFile {
    pub setting: String,
    pub path: PathBuf,
}

impl SecretFile {
    /// Editors add line ends and byte order marks, which are not part of the secret.
    pub fn read(&self) -> Result<String> {
        let text = std::fs::read_to_string(&self.path).map_err(|error| {
            Error::refused(format!("cannot read the file in {}: {error}", self.setting))
        })?;
        Ok(text.trim_start_matches('\u{feff}').trim().to_owned())
    }
}

async fn run(line: &str) -> Result<String, String> {
    let mut shell = tokio::process::Command::new("sh");
    // Its error output is not shown: tools echo their arguments, which may be secret.
    shell.args(["-c", line]).stdin(Stdio::null()).kill_on_drop(true);
    let output = tokio::time::timeout(COMMAND_DEADLINE, shell.output())
        .await
        .map_err(|_| format!("did not finish within {COMMAND_DEADLINE:?}"))?
        .map_err(|error| format!("could not be started: {error}"))?;
    if !output.status.success() {
        return Err(format!("failed ({}). Run it in a shell to see why", output.status));
    }
    String::from_utf8(output.stdout).map_err(|_| "printed something that is not UTF-8".to_owned())
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}
