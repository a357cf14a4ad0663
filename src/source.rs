//! What the catalog says of the publication and the tables, and whether a change in it may have
//! let rows bypass the slot. Postgres reports none of these changes in the stream.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::row::Relation;

pub fn is_pattern(configured: &str) -> bool {
    ["~", "&~", "!~"].iter().any(|sign| configured.starts_with(sign))
}

pub fn with_filter(table: &str, filter: Option<&str>) -> String {
    filter.map_or(table.to_owned(), |filter| format!("{table} WHERE ({filter})"))
}

/// The catalog now.
#[derive(Debug, Deserialize)]
pub struct Catalog {
    pub publication_name: String,
    pub configured: Vec<String>,
    /// Every transaction before this one had ended.
    pub horizon: String,
    pub publication: Option<Publication>,
    pub tables: Vec<Table>,
    /// Configured names that match no table.
    pub missing: Vec<String>,
}

#[derive(Debug, Deserialize)]
pub struct Publication {
    pub oid: u32,
    /// The `xmin` of its row, which changes with each change of its options.
    pub version: String,
    pub inserts: bool,
    pub via_root: bool,
    /// walpost made it.
    pub ours: bool,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Table {
    pub oid: u32,
    /// Quoted for SQL where that is needed.
    pub name: String,
    pub configured_as: String,
    pub relation: Relation,
    pub indexes: Vec<Index>,
    pub partitioned: bool,
    pub has_heirs: bool,
    /// The publication gives its rows under a parent's name.
    pub hidden_by_parent: bool,
    /// Names the catalog rows that put it in the publication, which are new if it was taken out
    /// and put back.
    pub memberships: Vec<String>,
    /// The publication's row filter.
    pub filter: Option<String>,
    /// The one that it should have.
    pub shard_filter: Option<String>,
    pub unpublished_columns: Vec<String>,
    pub readable: bool,
    pub row_security: bool,
    pub owned: bool,
    /// The tables that hold its rows: its partitions, or itself.
    pub leaves: Vec<Leaf>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Index {
    /// The first of its columns.
    column: String,
    partial: bool,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Leaf {
    pub name: String,
    pub logged: bool,
    /// The planner's estimate.
    pub rows: u64,
    /// Made by `PARTITION OF`, so it cannot have had rows of its own.
    pub born_attached: bool,
    #[serde(flatten)]
    pub identity: LeafIdentity,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeafIdentity {
    pub oid: u32,
    /// The transactions that attached it and its parents.
    pub lineage: String,
    /// Its file, which a rewrite replaces.
    pub storage: u32,
}

/// What the relay's record remembers of the catalog.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    pub publication: String,
    pub publication_oid: u32,
    pub publication_version: String,
    pub tables: Vec<KnownTable>,
    /// What is not in this record was done by this transaction or a later one.
    pub horizon: String,
    /// No row that Kafka has was left unmarked, so polling would not send old events again.
    #[serde(default)]
    pub marked: bool,
    /// Workers lease the rows, and there is no slot. The fields above are empty.
    #[serde(default)]
    pub polled: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KnownTable {
    pub oid: u32,
    pub name: String,
    pub configured_as: String,
    pub memberships: Vec<String>,
    pub column_types: Vec<u32>,
    /// It has had a key column, and must not lose it, and its order with it, unnoticed.
    pub keyed: bool,
    pub leaves: Vec<LeafIdentity>,
    /// Set until the rows that were in the table before the slot are published.
    pub backfill: Option<Backfill>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backfill {
    /// Leaves out rows that occurred before this time.
    pub since: Option<String>,
}

/// Rows that may have entered a table without passing through the log.
#[derive(Clone, Debug)]
pub struct Unseen {
    pub table: Table,
    pub leaf: Leaf,
    /// Only the rows of this transaction and later ones. `SET LOGGED` writes every row anew, and
    /// `VACUUM FULL` none.
    pub written_from: Option<String>,
}

impl Table {
    /// For a publication's list of tables.
    pub fn as_published(&self) -> String {
        with_filter(&self.name, self.shard_filter.as_deref())
    }

    pub fn has_wrong_filter(&self) -> bool {
        match (&self.filter, &self.shard_filter) {
            (Some(filter), Some(wanted)) => !crate::shard::is_same_filter(filter, wanted),
            (None, Some(_)) => !self.memberships.is_empty(),
            (filter, None) => filter.is_some(),
        }
    }

    pub fn has_index(&self, column: &str, partial: bool) -> bool {
        self.indexes.iter().any(|index| index.column == column && index.partial == partial)
    }

    /// Why inserts would not all reach the slot, with the SQL that mends it.
    pub fn defect(&self, name: &str, publication: &Publication) -> Option<String> {
        let (table, quoted) = (&self.name, postgres_protocol::escape::escape_identifier(name));
        let alter = format!("ALTER PUBLICATION {quoted}");
        Some(if let Some(defect) = self.storage_defect() {
            defect
        } else if !publication.inserts {
            format!("publication {name} leaves out inserts ({alter} SET (publish = 'insert'))")
        } else if self.hidden_by_parent {
            format!("publication {name} gives {table} under its parent's name (relay the parent)")
        } else if self.memberships.is_empty() {
            format!(
                "{table} is not in publication {name} ({alter} ADD TABLE {})",
                self.as_published()
            )
        } else if self.has_wrong_filter() {
            let filter = if self.shard_filter.is_some() { "lacks this shard's" } else { "has a" };
            format!(
                "publication {name} {filter} row filter on {table} ({alter} DROP TABLE {table}; \
                 {alter} ADD TABLE {})",
                self.as_published()
            )
        } else if self.partitioned && !publication.via_root {
            format!(
                "publication {name} gives {table} under its partitions' names ({alter} SET \
                 (publish_via_partition_root = true))"
            )
        } else {
            return None;
        })
    }

    pub fn storage_defect(&self) -> Option<String> {
        if self.has_heirs {
            let table = &self.name;
            return Some(format!("other tables inherit from {table} (use partitions instead)"));
        }
        let leaf = &self.leaves.iter().find(|leaf| !leaf.logged)?.name;
        Some(format!(
            "{leaf} is unlogged, so its rows skip the log (ALTER TABLE {leaf} SET LOGGED)"
        ))
    }

    fn known(&self, backfill: Option<Backfill>) -> KnownTable {
        KnownTable {
            oid: self.oid,
            name: self.name.clone(),
            configured_as: self.configured_as.clone(),
            memberships: self.memberships.clone(),
            column_types: self.relation.columns.iter().map(|column| column.type_oid).collect(),
            keyed: false,
            leaves: self.leaves.iter().map(|leaf| leaf.identity.clone()).collect(),
            backfill,
        }
    }

    fn unseen(&self, was: &KnownTable, now: &KnownTable, horizon: &str) -> Vec<Unseen> {
        // Postgres does not let a table that a publication lists become unlogged.
        if !self.partitioned && self.memberships.iter().any(|row| row.starts_with("table")) {
            return Vec::new();
        }
        let before: HashMap<u32, &LeafIdentity> = was.leaves.iter().map(|l| (l.oid, l)).collect();
        let suspect = |leaf: &Leaf| {
            let LeafIdentity { oid, lineage, storage } = &leaf.identity;
            let only_rewritten = match before.get(oid).filter(|was| was.lineage == *lineage) {
                // A change of columns explains a rewrite.
                Some(old) if old.storage == *storage || was.column_types != now.column_types => {
                    return None;
                }
                Some(_) => true,
                None if leaf.born_attached && storage == oid => return None,
                None => leaf.born_attached,
            };
            Some(Unseen {
                table: self.clone(),
                leaf: leaf.clone(),
                written_from: only_rewritten.then(|| horizon.to_owned()),
            })
        };
        self.leaves.iter().filter_map(suspect).collect()
    }
}

impl Catalog {
    pub fn table_names(&self) -> Vec<String> {
        self.tables.iter().map(|table| table.name.clone()).chain(self.missing.clone()).collect()
    }

    pub fn require_tables(&self) -> Result<()> {
        match self.missing.first() {
            Some(name) => Err(Error::settings(format!(
                "there is no table {name}. Create it with `walpost init`, or name yours in \
                 WALPOST_TABLE"
            ))),
            None => Ok(()),
        }
    }

    pub fn no_publication(&self) -> Error {
        Error::operator(format!(
            "there is no publication {}. Name the slot's own in WALPOST_PUBLICATION, or create \
                 it with `walpost init`, or with `walpost recover` if the slot is older",
            self.publication_name
        ))
    }

    /// Accepts the catalog as it is, if every insert would reach the slot.
    pub fn accept(&self, backfill: Option<&Backfill>) -> Result<Source> {
        self.require_tables()?;
        let name = &self.publication_name;
        let publication = self.publication.as_ref().ok_or_else(|| self.no_publication())?;
        if let Some(defect) = self.tables.iter().find_map(|table| table.defect(name, publication)) {
            return Err(Error::would_lose(defect));
        }
        Ok(Source {
            publication: name.clone(),
            publication_oid: publication.oid,
            horizon: self.horizon.clone(),
            publication_version: publication.version.clone(),
            tables: self.tables.iter().map(|table| table.known(backfill.cloned())).collect(),
            ..Source::default()
        })
    }
}

impl Source {
    pub fn knows(&self, table: &Table) -> bool {
        self.tables.iter().any(|known| {
            known.oid == table.oid
                || known.name == table.name
                || (known.configured_as == table.configured_as && !is_pattern(&known.configured_as))
        })
    }

    pub fn needs_backfill(&self) -> bool {
        self.tables.iter().any(|table| table.backfill.is_some())
    }

    /// Fails if events may have been skipped since this was recorded.
    pub fn require_no_gap(&self, catalog: &Catalog) -> Result<()> {
        self.gap(catalog).map_or(Ok(()), |cause| Err(Error::gap(cause)))
    }

    fn gap(&self, catalog: &Catalog) -> Option<String> {
        let name = &catalog.publication_name;
        if *name != self.publication {
            return Some(format!("the slot was read through {}, not {name}", self.publication));
        }
        let absent = |known: &&KnownTable| !catalog.tables.iter().any(|t| t.oid == known.oid);
        if !catalog.missing.is_empty()
            && let Some(KnownTable { name, .. }) = self.tables.iter().find(absent)
        {
            return Some(format!(
                "table {name} was dropped or renamed, or WALPOST_TABLE is mistyped (it names {}, \
                 which does not exist)",
                catalog.missing.join(", ")
            ));
        }
        let is_unmatched = |known: &&KnownTable| {
            let replaced = catalog.tables.iter().any(|table| table.name == known.name);
            is_pattern(&known.configured_as)
                && catalog.configured.contains(&known.configured_as)
                && !replaced
        };
        if let Some(KnownTable { name, .. }) = self.tables.iter().filter(absent).find(is_unmatched)
        {
            return Some(format!("table {name} was dropped or renamed"));
        }
        let Some(publication) = &catalog.publication else {
            return Some(format!("publication {name} was dropped"));
        };
        if publication.oid != self.publication_oid {
            return Some(format!("publication {name} was dropped and created again"));
        }
        for table in catalog.tables.iter().filter(|table| self.knows(table)) {
            let Some(known) = self.tables.iter().find(|known| known.oid == table.oid) else {
                return Some(format!("table {} was recreated or swapped for another", table.name));
            };
            if let Some(defect) = table.defect(name, publication) {
                return Some(defect);
            }
            if !table.memberships.iter().any(|row| known.memberships.contains(row)) {
                return Some(format!("{} was out of publication {name} for a time", table.name));
            }
        }
        (publication.version != self.publication_version)
            .then(|| format!("publication {name} was altered"))
    }

    /// The record for the tables that are configured now. A new one owes a backfill, and a known
    /// one stays as it was, for [`Source::follow`] to compare.
    pub fn retarget(&self, catalog: &Catalog) -> Result<Source> {
        self.require_no_gap(catalog)?;
        let mut next = catalog.accept(Some(&Backfill::default()))?;
        next.horizon.clone_from(&self.horizon);
        next.marked = self.marked;
        for now in &mut next.tables {
            if let Some(was) = self.tables.iter().find(|known| known.oid == now.oid) {
                now.clone_from(was);
            }
        }
        Ok(next)
    }

    /// The record as it should be now, and the rows to publish before it is stored.
    pub fn follow(&self, catalog: &Catalog) -> Result<(Source, Vec<Unseen>)> {
        self.require_no_gap(catalog)?;
        let mut next = catalog.accept(Some(&Backfill::default()))?;
        next.marked = self.marked;
        let mut unseen = Vec::new();
        for (table, now) in catalog.tables.iter().zip(&mut next.tables) {
            if let Some(was) = self.tables.iter().find(|known| known.oid == table.oid) {
                (now.backfill, now.keyed) = (was.backfill.clone(), was.keyed);
                unseen.extend(table.unseen(was, now, &self.horizon));
            }
        }
        Ok((next, unseen))
    }
}
