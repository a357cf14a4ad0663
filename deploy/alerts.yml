# Prometheus alert rules. They expect one scrape job for each slot, with all of its instances in it.
groups:
  - name: walpost
    rules:
      - alert: WalpostEventsDelayed
        expr: max by (job) (walpost_oldest_unpublished_age_seconds) > 60
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: An event has waited over a minute. Run `walpost status`.

      # A relay that is gone reports nothing, so this goes by what it last said of its slot.
      - alert: WalpostGoneWhileSlotHoldsWal
        expr: |
          max by (job) (last_over_time(walpost_slot_retained_wal_bytes[7d]))
          unless on (job) walpost_role{role="leader"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No relay reads the slot, and Postgres keeps WAL for it. Start walpost, or run `walpost drop`.

      - alert: WalpostSlotNearInvalidation
        expr: |
          min by (job) (walpost_slot_safe_wal_bytes >= 0)
          < max by (job) (walpost_slot_retained_wal_bytes)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The slot has used half of max_slot_wal_keep_size. Get events flowing, or raise it.

      - alert: WalpostSlotRetainsMuchWal
        expr: max by (job) (walpost_slot_retained_wal_bytes) > 10 * 2^30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The slot keeps over 10 GiB of WAL. Look for a stall or an old transaction.

      - alert: WalpostEventsParked
        expr: max by (job) (walpost_parked_events) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Events are parked. Run `walpost parked list`.

      - alert: WalpostReconnecting
        expr: sum by (job) (increase(walpost_reconnects_total[10m])) > 20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: walpost keeps losing a server. Read its log.
