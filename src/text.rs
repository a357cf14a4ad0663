//! Users' text, made safe to show.

use std::fmt::Write;

const MAX_QUOTED_CHARS: usize = 120;

/// False for whatever could start a log line, steer a terminal or reorder text.
pub fn is_printable(c: char) -> bool {
    !c.is_control() && !matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        if is_printable(c) {
            out.push(c);
        } else {
            let _ = write!(out, "{}", c.escape_default());
        }
    }
    out
}

/// Escapes all but printable ASCII, which every database can store.
pub fn ascii(text: &str) -> String {
    text.chars().fold(String::new(), |mut out, c| {
        if (' '..='~').contains(&c) {
            out.push(c)
        } else {
            out.extend(c.escape_default())
        }
        out
    })
}

/// A value from a row, such as an id: quoted, escaped and cut to a readable length.
pub fn quoted(value: Option<&[u8]>) -> String {
    let Some(value) = value else { return "NULL".to_owned() };
    let head = String::from_utf8_lossy(&value[..value.len().min(4 * MAX_QUOTED_CHARS)]);
    let shown: String = head.chars().take(MAX_QUOTED_CHARS).collect();
    let more = if shown.len() < value.len() { "..." } else { "" };
    format!("\"{}{more}\"", printable(&shown))
}

/// " Did you mean X?" for the candidate nearest to a mistyped name, or nothing if none is near.
pub fn suggestion<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    let name = name.to_lowercase();
    candidates
        .into_iter()
        .map(|known| (strsim::normalized_damerau_levenshtein(&name, &known.to_lowercase()), known))
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .filter(|(likeness, _)| *likeness >= 0.5)
        .map_or_else(String::new, |(_, known)| format!(" Did you mean {known}?"))
}

/// The choice that `word` names, in any letter case.
pub fn choose<T: Copy>(word: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(word));
    chosen.map(|(_, choice)| *choice).ok_or_else(|| {
        let names: Vec<&str> = choices.iter().map(|(name, _)| *name).collect();
        format!("expected one of {}", names.join(", "))
    })
}

pub fn size(bytes: u64) -> String {
    let step = (bytes.max(1).ilog2() / 10).min(4);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][step as usize];
    format!("{:.*} {unit}", usize::from(step > 0), bytes as f64 / (1u64 << (10 * step)) as f64)
}

/// A pattern that must match all of a text.
pub fn whole_match(pattern: &str) -> Result<regex::Regex, String> {
    regex::Regex::new(&format!("^(?:{pattern})$")).map_err(|error| {
        let reason = error.to_string();
        let reason = reason.lines().last().unwrap_or_default();
        format!("the regular expression is not supported ({reason})")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_line_ends_and_terminal_codes() {
        assert_eq!(printable("a\n\u{1b}[2Jé\u{202e}"), "a\\n\\u{1b}[2Jé\\u{202e}");
    }

    #[test]
    fn cuts_long_values() {
        assert_eq!(quoted(Some(&[b'x'; 1000])), format!("\"{}...\"", "x".repeat(120)));
        assert_eq!(quoted(None), "NULL");
    }
}
