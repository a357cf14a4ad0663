//! Topic templates, such as `outbox.event.{aggregate_type}`.

use crate::record::is_topic_byte;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece<C> {
    Text(String),
    Column(C),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template(pub Vec<Piece<String>>);

impl std::str::FromStr for Template {
    type Err = String;

    fn from_str(mut rest: &str) -> Result<Template, String> {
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
                if let Some(c) = text.chars().find(|&c| !u8::try_from(c).is_ok_and(is_topic_byte)) {
                    return Err(format!(
                        "a topic cannot hold {c:?}. Use letters, digits, '.', '_', '-' and \
                         {{column}}"
                    ));
                }
                pieces.push(Piece::Text(text.to_owned()));
                rest = after;
            }
        }
        Ok(Template(pieces))
    }
}
