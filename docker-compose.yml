# Postgres on localhost:5432 (user postgres, password postgres, database shop), Kafka on
# localhost:9092, and walpost between them. For trying walpost out, not for production.
name: walpost

x-walpost: &walpost
  build: .
  environment:
    WALPOST_DATABASE_URL: postgres://postgres:postgres@postgres:5432/shop
    WALPOST_KAFKA_BOOTSTRAP_SERVERS: kafka:19092

services:
  postgres:
    image: postgres:18
    command: [postgres, -c, wal_level=logical, -c, max_slot_wal_keep_size=10GB]
    environment:
      POSTGRES_PASSWORD: postgres
      POSTGRES_DB: shop
    ports: ["127.0.0.1:5432:5432"]
    healthcheck:
      # Over TCP, which the image opens only once it has made the database.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, postgres]
      interval: 1s
      retries: 60

  kafka:
    image: apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LISTENERS: HOST://:9092,INTERNAL://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://localhost:9092,INTERNAL://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_NUM_PARTITIONS: 3
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    ports: ["127.0.0.1:9092:9092"]

  init:
    <<: *walpost
    command: [init]
    depends_on:
      postgres: {condition: service_healthy}

  walpost:
    <<: *walpost
    restart: on-failure
    # Longer than WALPOST_DRAIN_TIMEOUT.
    stop_grace_period: 30s
    depends_on:
      init: {condition: service_completed_successfully}
      kafka: {condition: service_started}
