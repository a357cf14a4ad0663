//! The relay that reads the log.

mod backfill;
mod engine;
pub mod feed;
mod inspection;
pub mod start;
mod witness;

use self::engine::Engine;
use super::{Goal, Memory, tables};
use crate::config::Config;
use crate::error::Result;
use crate::metrics::{METRICS, Role};
use crate::shutdown::Shutdown;

/// One spell of holding the slot. Any error ends it whole, and the next begins at the slot.
pub async fn session(
    config: &Config,
    goal: Goal,
    shutdown: &Shutdown,
    memory: &mut Memory,
) -> Result<()> {
    let taken = shutdown.unless_requested(start::take_slot(config, goal, memory)).await;
    let Some(mut hold) = taken.transpose()?.flatten() else { return Ok(()) };
    METRICS.set_role(Role::Leader);
    let (database, snapshot) = (hold.database.clone(), hold.snapshot.take());
    let owed = tables::backfills(&hold.source, &hold.catalog, config)?;
    let engine = shutdown.unless_requested(Engine::new(config, shutdown, memory, hold)).await;
    let Some(mut engine) = engine.transpose()? else { return Ok(()) };
    if !owed.is_empty() {
        backfill::earlier_rows(&mut engine, &database, &owed, snapshot).await?;
    }
    if goal == Goal::CatchUp {
        engine.wait_until(Engine::has_inspected).await?;
        while let Some(unseen) = engine.unseen.clone().filter(|_| !shutdown.is_requested()) {
            backfill::unseen_rows(&mut engine, config, &database, unseen).await?;
        }
        engine.catch_up().await?;
    }
    if goal == Goal::Relay {
        tracing::info!("streaming from slot {} on {}", config.names.slot, database.hosts[0]);
        while !shutdown.is_requested() {
            engine.follow(|engine| engine.unseen.is_some()).await?;
            if let Some(unseen) = engine.unseen.clone() {
                backfill::unseen_rows(&mut engine, config, &database, unseen).await?;
            }
        }
    }
    engine.drain().await
}
