CREATE SCHEMA IF NOT EXISTS walpost;

CREATE TABLE IF NOT EXISTS walpost.version (
    version integer PRIMARY KEY
);
INSERT INTO walpost.version SELECT 1 WHERE NOT EXISTS (SELECT FROM walpost.version);

-- One row per slot.
CREATE TABLE IF NOT EXISTS walpost.relay (
    slot      text   PRIMARY KEY,
    phase     text   NOT NULL CHECK (phase IN ('creating', 'backfilling', 'streaming')),
    -- Raised by each instance that takes the slot; writes under an older one change nothing.
    epoch     bigint NOT NULL DEFAULT 0,
    system_id text   NOT NULL,
    -- The publication and the tables as they were last seen.
    source    jsonb  NOT NULL,
    -- Written before the slot is confirmed, so a slot ahead of it was moved by someone else.
    witness   pg_lsn NOT NULL DEFAULT '0/0',
    -- Counts witness transactions, to tell walpost's WAL from everyone else's.
    writes    bigint NOT NULL DEFAULT 0
);

-- Events that could not be published, in the order they must be sent.
CREATE TABLE IF NOT EXISTS walpost.parked (
    slot         text        NOT NULL REFERENCES walpost.relay ON DELETE CASCADE,
    seq          bigint      GENERATED ALWAYS AS IDENTITY,
    -- Of the table, id and payload, so that a replayed event is parked once.
    digest       bytea       NOT NULL,
    event_id     bytea,
    topic        text        NOT NULL,
    key          bytea,
    -- A digest of the topic and key; NULL for a NULL key, which has no order to keep.
    queue        bytea,
    -- A digest of the settings that gave this topic and key.
    routing      bytea       NOT NULL,
    cause        text        NOT NULL CHECK (cause IN ('topic', 'record', 'unroutable', 'behind')),
    reason       text        NOT NULL,
    request      text        CHECK (request IN ('retry', 'discard')),
    parked_at    timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- The row: its table and columns as JSON, and each value as Postgres prints it. Users' text
    -- is bytea here, because a logical message can hold what the database's encoding cannot.
    relation     bytea       NOT NULL,
    row_values   bytea[]     NOT NULL,
    bytes        bigint      NOT NULL,
    PRIMARY KEY (slot, seq),
    UNIQUE (slot, digest)
);
CREATE INDEX IF NOT EXISTS parked_topic ON walpost.parked (slot, topic, seq);
CREATE INDEX IF NOT EXISTS parked_queue ON walpost.parked (slot, queue, seq);
CREATE INDEX IF NOT EXISTS parked_stuck ON walpost.parked (slot, queue, seq)
    WHERE cause = 'unroutable';
CREATE INDEX IF NOT EXISTS parked_request ON walpost.parked (slot) WHERE request IS NOT NULL;

-- Discarded events, so that a replay of the log does not bring them back.
CREATE TABLE IF NOT EXISTS walpost.discarded (
    slot         text        NOT NULL REFERENCES walpost.relay ON DELETE CASCADE,
    digest       bytea       NOT NULL,
    event_id     bytea,
    discarded_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (slot, digest)
);
