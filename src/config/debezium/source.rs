//! What is read, from which slot, and how topics are created.

use serde_json::{Map, Value, json};

use super::Translation;
use super::options::{Options, refusal};
use crate::config::reference as names;
use crate::error::Result;

pub fn translate(options: &mut Options<'_>, out: &mut Translation) -> Result<()> {
    out.set(names::SLOT, "slot.name", options.take_or("slot.name", "debezium")?);
    out.set(
        names::PUBLICATION,
        "publication.name",
        options.take_or("publication.name", "dbz_publication")?,
    );
    out.set(names::TABLE, "table.include.list", tables(options)?.join(","));

    let modes = [("initial", true), ("when_needed", true), ("no_data", false), ("never", false)];
    let backfill = options.choice("snapshot.mode", &modes).and_then(|mode| {
        let narrowing = ["snapshot.select.statement.overrides", "snapshot.include.collection.list"];
        match narrowing.iter().find(|option| options.peek(option).is_some()) {
            Some(option) if mode != Some(false) => {
                Err(refusal(option, "a backfill reads every row. Set WALPOST_BACKFILL"))
            }
            _ => Ok(mode.unwrap_or(true).to_string()),
        }
    });
    out.offer(names::BACKFILL.name, "snapshot.mode", Some(backfill));

    if options
        .peek("skipped.operations")
        .is_some_and(|list| list.split(',').any(|op| op.trim() == "c"))
    {
        return Err(refusal("skipped.operations=c", "inserts are the events"));
    }
    // `requested` leaves it to the worker, which by default does not provide it.
    if options.choice("exactly.once.support", &[("required", true), ("requested", false)])?
        == Some(true)
    {
        out.set(names::DELIVERY, "exactly.once.support", "exactly-once");
    }
    if options.take("plugin.name")?.is_none_or(|plugin| plugin != "pgoutput") {
        options
            .notes
            .push("plugin.name is not pgoutput, the only plugin that walpost reads".to_owned());
    }
    topic_creation(options, out)
}

/// An include list and an exclude list as one list of walpost's patterns.
pub fn patterns(options: &mut Options<'_>, include: &str, exclude: &str) -> Result<Vec<String>> {
    let mut patterns: Vec<String> =
        options.list(include)?.iter().map(|p| format!("~{p}")).collect();
    if patterns.is_empty() {
        patterns.push("~.*".to_owned());
    }
    patterns.extend(options.list(exclude)?.iter().map(|pattern| format!("!~{pattern}")));
    Ok(patterns)
}

fn tables(options: &mut Options<'_>) -> Result<Vec<String>> {
    let name = |options: &Options<'_>, new, old| {
        if options.peek(new).is_none() && options.peek(old).is_some() { old } else { new }
    };
    let (include, exclude) = (
        name(options, "table.include.list", "table.whitelist"),
        name(options, "table.exclude.list", "table.blacklist"),
    );
    let mut patterns = patterns(options, include, exclude)?;
    for (sign, new, old) in [
        ("&~", "schema.include.list", "schema.whitelist"),
        ("!~", "schema.exclude.list", "schema.blacklist"),
    ] {
        let schemas = options.list(name(options, new, old))?;
        if !schemas.is_empty() {
            patterns.push(format!("{sign}({})[.].*", schemas.join("|")));
        }
    }
    // Debezium's own table for signals is captured, but holds no events.
    let signals = options.peek("signal.data.collection").map(|table| format!("!~{table}"));
    patterns.extend(signals);
    Ok(patterns)
}

fn topic_creation(options: &mut Options<'_>, out: &mut Translation) -> Result<()> {
    if options.peek("topic.creation.enable").is_some_and(|flag| flag.eq_ignore_ascii_case("false"))
    {
        return Ok(());
    }
    out.copy(names::TOPIC_PARTITIONS, options, "topic.creation.default.partitions");
    out.copy(names::TOPIC_REPLICATION, options, "topic.creation.default.replication.factor");
    let mut groups = options.list("topic.creation.groups")?;
    groups.retain(|group| group != "default");
    let mut rules = Vec::new();
    for group in groups.iter().map(String::as_str).chain(["default"]) {
        let prefix = format!("topic.creation.{group}.");
        let (mut rule, mut config) = (Map::new(), Map::new());
        if group != "default" {
            rule.insert("include".to_owned(), json!(""));
        }
        for name in options.under(&prefix) {
            let option = format!("{prefix}{name}");
            match name.as_str() {
                "include" | "exclude" => rule.insert(name, options.list(&option)?.join("|").into()),
                "partitions" | "replication.factor" => {
                    let number: i32 = options
                        .take_or(&option, "-1")?
                        .parse()
                        .map_err(|_| refusal(&option, "expected a number"))?;
                    rule.insert(name.replace(".factor", ""), number.into())
                }
                _ => config.insert(name, options.take_or(&option, "")?.into()),
            };
        }
        if !rule.is_empty() || !config.is_empty() {
            rule.insert("config".to_owned(), config.into());
            rules.push(Value::Object(rule));
        }
    }
    let rules = (!rules.is_empty()).then(|| Ok(Value::Array(rules).to_string()));
    out.offer(names::TOPIC_RULES.name, "topic.creation.*", rules);
    Ok(())
}
