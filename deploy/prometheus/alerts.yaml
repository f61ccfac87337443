# The thresholds are starting points. `promtool test rules alerts.test.yaml` checks the rules.
groups:
  - name: tiercache
    rules:
      # Only targets that were a daemon count, whatever their scrape job is called. A finished pod is no target.
      - alert: TiercacheDown
        expr: up == 0 and on (job, instance) last_over_time(tiercache_uptime_seconds[1d])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The daemon at {{ $labels.instance }} is not answering, so its jobs read from the store."

      - alert: TiercacheRestarting
        expr: resets(tiercache_uptime_seconds[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The daemon at {{ $labels.instance }} keeps restarting. Compare its memory limit with TIERCACHE_RAM_LIMIT."

      - alert: TiercacheJobStalled
        expr: tiercache_job_stalled_seconds > 30
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job_name }} has been waiting for the store for {{ $value | humanizeDuration }}."

      - alert: TiercacheStoreSilent
        expr: tiercache_store_silent_seconds > 30
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.endpoint }} has served no request for {{ $value | humanizeDuration }}."

      # Kinds are throttled, server, timeout, connection, denied and other.
      - alert: TiercacheStoreErrors
        expr: |
          sum by (instance, endpoint, kind) (rate(tiercache_store_errors_total[5m]))
            / on (instance, endpoint) group_left () (
              sum by (instance, endpoint) (rate(tiercache_store_errors_total[5m]))
                + sum by (instance, endpoint) (rate(tiercache_store_answers_total[5m]))
            ) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.endpoint }} fail: {{ $labels.kind }}."

      - alert: TiercacheStoreSlow
        expr: rate(tiercache_store_latency_seconds_total[5m]) / rate(tiercache_store_answers_total[5m]) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A request to {{ $labels.endpoint }} takes {{ $value | humanizeDuration }} on average."

      - alert: TiercacheJobWaiting
        expr: |
          sum by (instance, job_name, cause) (rate(tiercache_job_wait_seconds_total[10m]))
            / on (instance, job_name) group_left
          sum by (instance, job_name) (rate(tiercache_job_loader_seconds_total[10m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} waits {{ $value | humanizePercentage }} of the time for {{ $labels.cause }}."

      # A first epoch misses everything, so this waits two hours. It ignores a trickle under 1 MB a second.
      - alert: TiercacheLowHitRate
        expr: |
          sum by (instance) (rate(tiercache_served_bytes_total{tier!="origin"}[30m]))
            / (sum by (instance) (rate(tiercache_served_bytes_total[30m])) > 1e6) < 0.5
        for: 2h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} hits {{ $value | humanizePercentage }} of bytes. Its dashboard shows what a larger cache would hit."

      - alert: TiercacheSpendingFast
        expr: sum(rate(tiercache_cost_usd_total[15m])) * 3600 > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 'The stores cost ${{ $value | printf "%.0f" }} an hour. `tiercache cost` on a node names the job.'

      - alert: TiercacheCorruptReads
        expr: increase(tiercache_corrupt_reads_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The cache's disk at {{ $labels.instance }} damaged data, which was fetched again. Run `tiercache verify`."
