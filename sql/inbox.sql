-- In a consumer's database. Begin each handler's transaction with
--
--     INSERT INTO processed_message (consumer_name, event_id) VALUES ($1, $2) ON CONFLICT DO NOTHING
--
-- and do the work only if that inserted a row. Commit the Kafka offset after the transaction.
CREATE TABLE IF NOT EXISTS processed_message (
    consumer_name varchar(100) NOT NULL,
    event_id      uuid         NOT NULL,
    processed_at  timestamptz  NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (consumer_name, event_id)
);
-- For purging.
CREATE INDEX IF NOT EXISTS processed_message_age ON processed_message (consumer_name, processed_at);
