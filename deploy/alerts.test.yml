# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: a stall
    interval: 1m
    input_series:
      - {series: 'walpost_oldest_unpublished_age_seconds{job="w"}', values: '0x5 0+60x10'}
      - {series: 'walpost_parked_events{job="w"}', values: '0x5 1x10'}
    alert_rule_test:
      - {alertname: WalpostEventsDelayed, eval_time: 5m, exp_alerts: []}
      - {alertname: WalpostEventsParked, eval_time: 5m, exp_alerts: []}
      - alertname: WalpostEventsDelayed
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: w, severity: critical}
            exp_annotations:
              summary: An event has waited over a minute. Run `walpost status`.
      - alertname: WalpostEventsParked
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: w, severity: warning}
            exp_annotations:
              summary: Events are parked. Run `walpost parked list`.

  - name: the relay is gone
    interval: 1m
    input_series:
      - {series: 'walpost_role{job="w",role="leader"}', values: '1x5 stale'}
      - {series: 'walpost_slot_retained_wal_bytes{job="w"}', values: '100x5 stale'}
    alert_rule_test:
      - {alertname: WalpostGoneWhileSlotHoldsWal, eval_time: 5m, exp_alerts: []}
      - alertname: WalpostGoneWhileSlotHoldsWal
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: w, severity: critical}
            exp_annotations:
              summary: No relay reads the slot, and Postgres keeps WAL for it. Start walpost, or run `walpost drop`.
      - alertname: WalpostGoneWhileSlotHoldsWal
        eval_time: 3h
        exp_alerts:
          - exp_labels: {job: w, severity: critical}
            exp_annotations:
              summary: No relay reads the slot, and Postgres keeps WAL for it. Start walpost, or run `walpost drop`.

  - name: a cap comes near
    interval: 1m
    input_series:
      - {series: 'walpost_slot_retained_wal_bytes{job="w"}', values: '0+100x10'}
      - {series: 'walpost_slot_safe_wal_bytes{job="w"}', values: '1000-100x10'}
    alert_rule_test:
      - {alertname: WalpostSlotNearInvalidation, eval_time: 4m, exp_alerts: []}
      - alertname: WalpostSlotNearInvalidation
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: w, severity: critical}
            exp_annotations:
              summary: The slot has used half of max_slot_wal_keep_size. Get events flowing, or raise it.

  - name: no cap
    interval: 1m
    input_series:
      - {series: 'walpost_slot_retained_wal_bytes{job="w"}', values: '20000000000x20'}
      - {series: 'walpost_slot_safe_wal_bytes{job="w"}', values: '-1x20'}
    alert_rule_test:
      - {alertname: WalpostSlotNearInvalidation, eval_time: 20m, exp_alerts: []}
      - {alertname: WalpostSlotRetainsMuchWal, eval_time: 10m, exp_alerts: []}
      - alertname: WalpostSlotRetainsMuchWal
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: w, severity: warning}
            exp_annotations:
              summary: The slot keeps over 10 GiB of WAL. Look for a stall or an old transaction.

  - name: flapping
    interval: 1m
    input_series:
      - {series: 'walpost_reconnects_total{job="w",server="postgres"}', values: '0x10 0+10x20'}
    alert_rule_test:
      - {alertname: WalpostReconnecting, eval_time: 10m, exp_alerts: []}
      - alertname: WalpostReconnecting
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: w, severity: warning}
            exp_annotations:
              summary: walpost keeps losing a server. Read its log.
