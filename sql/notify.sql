-- Optional, for WALPOST_SOURCE=poll: wakes the workers at each commit. Postgres lets transactions
-- that notify commit only one at a time, so leave it out on a busy database.
CREATE OR REPLACE FUNCTION walpost_notify() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NOTIFY walpost;
    RETURN NULL;
END $$;

CREATE OR REPLACE TRIGGER walpost_notify AFTER INSERT ON outbox_event
    FOR EACH STATEMENT EXECUTE FUNCTION walpost_notify();
