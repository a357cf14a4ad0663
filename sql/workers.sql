-- The workers that poll. It only divides their work, so a crash may empty it.
CREATE UNLOGGED TABLE IF NOT EXISTS walpost.worker (
    slot    text        NOT NULL,
    name    text        NOT NULL,
    state   text        NOT NULL CHECK (state IN ('working', 'resting', 'stalled')),
    joined  timestamptz NOT NULL DEFAULT clock_timestamp(),
    seen    timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (slot, name)
);
