//! The commands other than `run`.

pub mod check;
pub mod drop;
pub mod handover;
pub mod init;
pub mod migrate;
mod output;
pub mod parked;
pub mod repair;
pub mod replay;
pub mod status;
pub mod tail;

use self::output::{Tone, say, say_in_tones, say_json, say_lines};
use crate::config::reference;

/// `walpost settings`.
pub fn list_settings() {
    for setting in reference::ALL {
        say_in_tones(&[(Tone::Good, setting.name), (Tone::Faint, setting.default)]);
        say(format!("    {}", setting.meaning));
    }
}
