-- Both ends of the outbox as functions, for any language. Call them inside your own transaction.
-- Each finds its table when it is called, so a database needs only the tables that it uses.

-- The application makes the id, so that the payload can carry it.
CREATE OR REPLACE FUNCTION outbox_append(
    id uuid, aggregate_type text, aggregate_id uuid, event_type text, schema_version integer, payload jsonb
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF jsonb_typeof(payload) IS DISTINCT FROM 'object' OR schema_version IS NULL THEN
        RAISE 'an event needs a JSON object and a schema version' USING ERRCODE = 'invalid_parameter_value';
    END IF;
    INSERT INTO outbox_event (id, aggregate_type, aggregate_id, event_type, payload, occurred_at)
    VALUES ($1, $2, $3, $4, $6 || jsonb_build_object('schema_version', $5), clock_timestamp());
END $$;

-- Whether this transaction is the one to handle the event.
CREATE OR REPLACE FUNCTION inbox_claim(consumer text, event uuid) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO processed_message (consumer_name, event_id) VALUES (consumer, event) ON CONFLICT DO NOTHING;
    RETURN FOUND;
END $$;

-- Removes up to `batch` old markers, and returns how many. Repeat it until that is 0.
CREATE OR REPLACE FUNCTION inbox_purge(consumer text, age interval, batch integer DEFAULT 10000)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    removed bigint;
BEGIN
    DELETE FROM processed_message WHERE consumer_name = consumer AND event_id = ANY (ARRAY(
        SELECT event_id FROM processed_message
        WHERE consumer_name = consumer AND processed_at < now() - age
        LIMIT batch FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS removed = ROW_COUNT;
    RETURN removed;
END $$;
