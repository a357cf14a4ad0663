//! Text made from a row's columns, such as `outbox.event.{aggregate_type}`.

use regex::Regex;

use super::settings::missing;
use crate::error::Result;
use crate::record::is_topic_byte;
use crate::row::Relation;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece<C> {
    Text(String),
    Column(C),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template {
    setting: &'static str,
    pieces: Vec<Piece<String>>,
}

impl Template {
    pub fn parse(setting: &'static str, mut rest: &str) -> Result<Template, String> {
        let mut pieces = Vec::new();
        while !rest.is_empty() {
            if let Some(inside) = rest.strip_prefix('{') {
                let (column, after) = inside.split_once('}').ok_or("a { has no closing }")?;
                if column.trim().is_empty() {
                    return Err("{} must name a column, as in {aggregate_type}".to_owned());
                }
                pieces.push(Piece::Column(column.trim().to_owned()));
                rest = after;
            } else {
                let (text, after) = rest.split_at(rest.find('{').unwrap_or(rest.len()));
                pieces.push(Piece::Text(text.to_owned()));
                rest = after;
            }
        }
        Ok(Template { setting, pieces })
    }

    pub fn require_topic_characters(self) -> Result<Template, String> {
        let is_illegal = |c: &char| !u8::try_from(*c).is_ok_and(is_topic_byte);
        for piece in &self.pieces {
            if let Piece::Text(text) = piece
                && let Some(c) = text.chars().find(is_illegal)
            {
                return Err(format!(
                    "a topic cannot hold {c:?}. Use letters, digits, '.', '_', '-' and {{column}}"
                ));
            }
        }
        Ok(self)
    }

    /// Whether some row could give `text`. A template without fixed text is taken to give nothing.
    pub fn could_give(&self, text: &str) -> bool {
        let pattern = self.pieces.iter().map(|piece| match piece {
            Piece::Text(text) => regex::escape(text),
            Piece::Column(_) => ".*".to_owned(),
        });
        self.pieces.iter().any(|piece| matches!(piece, Piece::Text(_)))
            && crate::text::whole_match(&pattern.collect::<String>())
                .is_ok_and(|pattern| pattern.is_match(text))
    }

    pub fn resolve(&self, relation: &Relation) -> Result<Vec<Piece<usize>>> {
        let resolve = |piece: &Piece<String>| match piece {
            Piece::Text(text) => Ok(Piece::Text(text.clone())),
            Piece::Column(name) if name == "@schema" => Ok(Piece::Text(relation.schema.clone())),
            Piece::Column(name) if name == "@table" => Ok(Piece::Text(relation.name.clone())),
            Piece::Column(name) => {
                let position = relation.position(name);
                position.map(Piece::Column).ok_or_else(|| missing(relation, name, self.setting))
            }
        };
        self.pieces.iter().map(resolve).collect()
    }
}

/// Replaces text that a pattern matches whole, as Java's `matches` and `replaceFirst` do.
#[derive(Clone, Debug)]
pub struct Rewrite {
    whole: Regex,
    pattern: Regex,
    replacement: String,
}

impl Rewrite {
    /// `replacement` is in Java's syntax: `${name}`, `$1`, and `\` to escape.
    pub fn new(pattern: &str, replacement: &str) -> Result<Rewrite, String> {
        let (whole, pattern) = (crate::text::whole_match(pattern)?, Regex::new(pattern));
        let pattern = pattern.map_err(|_| "it is not a regular expression")?;
        let mut translated = String::new();
        let mut chars = replacement.chars().peekable();
        while let Some(c) = chars.next() {
            let literal = match c {
                '$' => {
                    let group = match chars.next() {
                        Some('{') => chars.by_ref().take_while(|&c| c != '}').collect(),
                        first => String::from_iter(first),
                    };
                    let numbered = group.parse().is_ok_and(|n: usize| n < pattern.captures_len());
                    if !numbered && !pattern.capture_names().flatten().any(|name| name == group) {
                        return Err(format!("it has no group {group:?} for the replacement"));
                    }
                    translated += &format!("${{{group}}}");
                    continue;
                }
                '\\' => chars.next().unwrap_or('\\'),
                c => c,
            };
            translated += &literal.to_string().replace('$', "$$");
        }
        Ok(Rewrite { whole, pattern, replacement: translated })
    }

    pub fn apply(&self, text: &mut String) {
        if self.whole.is_match(text) {
            *text = self.pattern.replace(text, &self.replacement).into_owned();
        }
    }
}
