//! One of several relays that split the tables by key, each with its own slot and row filter.

use postgres_protocol::escape::escape_identifier;

use crate::error::{Error, Result};
use crate::route::Choice;
use crate::row::Relation;

pub const MAX_SHARDS: u32 = 256;

#[derive(Clone, Debug)]
pub struct Shard {
    /// From 0.
    pub index: u32,
    pub count: u32,
    pub key: Choice,
}

impl Shard {
    /// Of its slot or its publication.
    pub fn name(&self, stem: &str) -> String {
        format!("{stem}_{}_of_{}", self.index, self.count)
    }

    /// The condition that its rows meet.
    pub fn filter(&self, relation: &Relation) -> Result<String> {
        let table = relation.qualified_name();
        let column = self.key.require(relation).map(|at| &relation.columns[at]).map_err(|_| {
            Error::settings(format!(
                "WALPOST_SHARD splits {table} by its key. Name one in WALPOST_COLUMN_KEY"
            ))
        })?;
        let key = escape_identifier(&column.name);
        // The hash is of the key's text, so equal keys meet whatever their columns' types. A row
        // filter may not cast to text, but may call what the cast would.
        Ok(self.filter_on(&match column.type_name.as_str() {
            "text" | "varchar" if !column.is_array => format!("{key}::text"),
            "uuid" if !column.is_array => format!("textin(uuid_out({key}))"),
            kind @ ("int2" | "int4" | "int8") if !column.is_array => format!("textin({kind}out({key}))"),
            kind => {
                return Err(Error::settings(format!(
                    "WALPOST_SHARD needs a key that is a uuid, text or an integer, and that of {table} is {kind}"
                )));
            }
        }))
    }

    /// The same for a table that `walpost init` makes.
    pub fn default_filter(&self) -> String {
        self.filter_on("textin(uuid_out(aggregate_id))")
    }

    fn filter_on(&self, text: &str) -> String {
        format!("abs(hashtext(COALESCE({text}, '')) % {}) = {}", self.count, self.index)
    }
}

/// Postgres prints a condition with its own brackets, quotes and casts.
pub fn is_same_filter(printed: &str, made: &str) -> bool {
    let bare = |filter: &str| filter.replace("::text", "").replace(['(', ')', '"', ' '], "");
    bare(printed) == bare(made)
}

/// A slot's name without its shard, and the number of shards. A slot that is not split has 0.
fn family(slot: &str) -> (&str, u32) {
    let split = || {
        let (rest, count) = slot.rsplit_once("_of_")?;
        let (stem, index) = rest.rsplit_once('_')?;
        index.parse::<u32>().ok().and(Some((stem, count.parse().ok()?)))
    };
    split().unwrap_or((slot, 0))
}

/// Fails if the same tables are, or were, split another way: a key would have two relays.
pub fn require_one_split(slot: &str, known_slots: &[String]) -> Result<()> {
    let (stem, count) = family(slot);
    let is_rival =
        |other: &&String| matches!(family(other), (name, n) if name == stem && n != count);
    match known_slots.iter().find(is_rival) {
        None => Ok(()),
        Some(other) => Err(Error::operator(format!(
            "{other} splits the events another way than {slot} would, so keys would lose their order. \
             Change WALPOST_SHARD back, or first run `walpost drop` under each of its old values"
        ))),
    }
}

/// Says so if some of this slot's fellow shards have never run.
pub fn absentees(slot: &str, known_slots: &[String]) -> Option<String> {
    let (stem, count) = family(slot);
    let is_absent = |index: &u32| {
        let name = format!("{stem}_{index}_of_{count}");
        name != slot && !known_slots.contains(&name)
    };
    let absent: Vec<String> = (0..count.min(MAX_SHARDS))
        .filter(is_absent)
        .map(|index| format!("{index}/{count}"))
        .collect();
    (!absent.is_empty())
        .then(|| format!("no relay has started yet with WALPOST_SHARD={}", absent.join(", ")))
}
