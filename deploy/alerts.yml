# Alert rules for Prometheus. They expect the server's /metrics to be scraped as the job "sparkloom".
groups:
  - name: sparkloom
    rules:
      - alert: SparkloomDown
        expr: up{job="sparkloom"} == 0 or absent(up{job="sparkloom"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The server does not answer. Read the end of its log, and start it again. Jobs resume by themselves.

      - alert: SparkloomUnhealthy
        expr: sparkloom_healthy == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The server runs but cannot work. Its /healthz says whether it is starting, or lacks its store or Spark.

      # An idle cluster with dynamic allocation has none either.
      - alert: SparkloomNoSlots
        expr: sparkloom_slots == 0 and on (job, instance) sparkloom_jobs{status=~"submitting|queued|running"} > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Jobs are waiting and no executor has joined. Run `sparkloom doctor`, and look at the cluster manager.

      - alert: SparkloomLongQueue
        expr: sparkloom_queue_wait_seconds > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A job has waited over an hour. See why with `sparkloom jobs --all-tenants`, and add slots or raise a quota.

      - alert: SparkloomJobsFailing
        expr: |
          sum by (job, instance) (sparkloom_jobs_ended_last_hour{status="failed"}) >= 3
          and
          sum by (job, instance) (sparkloom_jobs_ended_last_hour{status="failed"})
            / sum by (job, instance) (sparkloom_jobs_ended_last_hour{status!="cancelled"}) >= 0.5
        labels: {severity: warning}
        annotations:
          summary: Half or more of the last hour's jobs failed. `sparkloom jobs --all-tenants` shows the causes.

      - alert: SparkloomCallsFailing
        expr: increase(sparkloom_call_faults_total[15m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: Calls fail through no fault of their callers. Check the store, and search the log for "Unexpected error".

      # A model's counters appear with its first rows already in them, and increase() would miss those.
      # So one that has appeared on a running server counts whole.
      - record: sparkloom:prediction_rows:increase15m
        expr: |
          sum without (source) (
            (sparkloom_prediction_rows_total unless sparkloom_prediction_rows_total offset 15m)
              and on (job, instance) sparkloom_slots offset 15m
            or increase(sparkloom_prediction_rows_total[15m])
          )
      - record: sparkloom:prediction_failed_rows:increase15m
        expr: |
          sum without (source) (
            (sparkloom_prediction_failed_rows_total unless sparkloom_prediction_failed_rows_total offset 15m)
              and on (job, instance) sparkloom_slots offset 15m
            or increase(sparkloom_prediction_failed_rows_total[15m])
          )
      - record: sparkloom:prediction_truncated_rows:increase15m
        expr: |
          sum without (source) (
            (sparkloom_prediction_truncated_rows_total unless sparkloom_prediction_truncated_rows_total offset 15m)
              and on (job, instance) sparkloom_slots offset 15m
            or increase(sparkloom_prediction_truncated_rows_total[15m])
          )

      - alert: SparkloomRowsFailing
        expr: |
          sparkloom:prediction_failed_rows:increase15m / (sparkloom:prediction_rows:increase15m >= 100) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.model }} fails on over 5% of the rows of {{ $labels.tenant }}. Predict with details=True to read
            why, and roll its alias back if the version is new.

      - alert: SparkloomRowsCut
        expr: |
          sparkloom:prediction_truncated_rows:increase15m / (sparkloom:prediction_rows:increase15m >= 100) > 0.25
        for: 5m
        labels: {severity: info}
        annotations:
          summary: >-
            {{ $labels.model }} reads only the start of over 25% of the rows of {{ $labels.tenant }}. Raise max_length,
            or split the texts with chunk.
