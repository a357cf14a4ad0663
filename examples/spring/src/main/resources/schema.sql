-- The outbox comes from `walpost init`, and processed_message from sql/inbox.sql.
CREATE TABLE IF NOT EXISTS orders (id uuid PRIMARY KEY, item text NOT NULL, quantity int NOT NULL);
CREATE TABLE IF NOT EXISTS stock (item text PRIMARY KEY, quantity int NOT NULL);
