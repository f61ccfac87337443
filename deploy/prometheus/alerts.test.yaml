rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a daemon that goes away, beside a target that never was one
    interval: 1m
    input_series:
      - {series: 'up{job="pods", instance="a"}', values: 1x9 0x20}
      - {series: 'up{job="pods", instance="other"}', values: 0x30}
      - {series: 'tiercache_uptime_seconds{job="pods", instance="a"}', values: 0+60x9 stale}
    alert_rule_test:
      - {eval_time: 12m, alertname: TiercacheDown}
      - eval_time: 25m
        alertname: TiercacheDown
        exp_alerts:
          - exp_labels: {severity: warning, job: pods, instance: a}
            exp_annotations: {summary: "The daemon at a is not answering, so its jobs read from the store."}

  - name: a node in trouble (a) beside a healthy one (b) and an idle one (c)
    interval: 1m
    input_series:
      - {series: 'tiercache_uptime_seconds{instance="a"}', values: 5 65 5 65 5 65 5 65}
      - {series: 'tiercache_uptime_seconds{instance="b"}', values: 5 65 5+60x5}
      - {series: 'tiercache_job_loader_seconds_total{instance="a", job_name="vit"}', values: 0+480x40}
      - {series: 'tiercache_job_wait_seconds_total{instance="a", job_name="vit", cause="store"}', values: 0+240x40}
      - {series: 'tiercache_job_wait_seconds_total{instance="a", job_name="vit", cause="decode"}', values: 0+24x40}
      - {series: 'tiercache_job_loader_seconds_total{instance="c", job_name="done"}', values: 100x40}
      - {series: 'tiercache_job_wait_seconds_total{instance="c", job_name="done", cause="store"}', values: 90x40}
      - {series: 'tiercache_served_bytes_total{instance="a", tier="ram"}', values: 0+1000000000x180}
      - {series: 'tiercache_served_bytes_total{instance="a", tier="origin"}', values: 0+3000000000x180}
      - {series: 'tiercache_served_bytes_total{instance="b", tier="disk"}', values: 0+3000000000x180}
      - {series: 'tiercache_served_bytes_total{instance="b", tier="origin"}', values: 0+1000000000x180}
      - {series: 'tiercache_served_bytes_total{instance="c", tier="ram"}', values: 0x180}
      - {series: 'tiercache_served_bytes_total{instance="c", tier="origin"}', values: 0+1000x180}
      - {series: 'tiercache_cost_usd_total{instance="a"}', values: 0+0.5x40 20x60}
      - {series: 'tiercache_corrupt_reads_total{instance="a"}', values: 0 0 1x100}
      - {series: 'tiercache_corrupt_reads_total{instance="b"}', values: 4x100}
    alert_rule_test:
      - eval_time: 7m
        alertname: TiercacheRestarting
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "The daemon at a keeps restarting. Compare its memory limit with TIERCACHE_RAM_LIMIT."}
      - eval_time: 30m
        alertname: TiercacheJobWaiting
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, job_name: vit, cause: store}
            exp_annotations: {summary: "vit waits 50% of the time for store."}
      - {eval_time: 1h, alertname: TiercacheLowHitRate}
      - eval_time: 150m
        alertname: TiercacheLowHitRate
        exp_alerts:
          - exp_labels: {severity: info, instance: a}
            exp_annotations: {summary: "a hits 25% of bytes. Its dashboard shows what a larger cache would hit."}
      - eval_time: 35m
        alertname: TiercacheSpendingFast
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The stores cost $30 an hour. `tiercache cost` on a node names the job."}
      - {eval_time: 90m, alertname: TiercacheSpendingFast}
      - eval_time: 10m
        alertname: TiercacheCorruptReads
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "The cache's disk at a damaged data, which was fetched again. Run `tiercache verify`."}
      - {eval_time: 90m, alertname: TiercacheCorruptReads}

  - name: a store that is silent (down), one that is slow and throttles (busy), and a healthy one (fine)
    interval: 1m
    input_series:
      - {series: 'tiercache_job_stalled_seconds{instance="a", job_name="vit"}', values: 0 25 85 0}
      - {series: 'tiercache_store_silent_seconds{instance="a", endpoint="down"}', values: 0 25 85 0}
      - {series: 'tiercache_store_errors_total{instance="a", endpoint="busy", kind="throttled"}', values: 0+100x30}
      - {series: 'tiercache_store_errors_total{instance="a", endpoint="busy", kind="server"}', values: 0x30}
      - {series: 'tiercache_store_answers_total{instance="a", endpoint="busy"}', values: 0+300x30}
      - {series: 'tiercache_store_latency_seconds_total{instance="a", endpoint="busy"}', values: 0+900x30}
      - {series: 'tiercache_store_errors_total{instance="a", endpoint="fine", kind="throttled"}', values: 0+1x30}
      - {series: 'tiercache_store_answers_total{instance="a", endpoint="fine"}', values: 0+300x30}
      - {series: 'tiercache_store_latency_seconds_total{instance="a", endpoint="fine"}', values: 0+9x30}
    alert_rule_test:
      - {eval_time: 1m, alertname: TiercacheJobStalled}
      - eval_time: 2m
        alertname: TiercacheJobStalled
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, job_name: vit}
            exp_annotations: {summary: "vit has been waiting for the store for 1m 25s."}
      - {eval_time: 3m, alertname: TiercacheJobStalled}
      - eval_time: 2m
        alertname: TiercacheStoreSilent
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, endpoint: down}
            exp_annotations: {summary: "down has served no request for 1m 25s."}
      - eval_time: 20m
        alertname: TiercacheStoreErrors
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, endpoint: busy, kind: throttled}
            exp_annotations: {summary: "25% of the requests to busy fail: throttled."}
      - eval_time: 20m
        alertname: TiercacheStoreSlow
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, endpoint: busy}
            exp_annotations: {summary: "A request to busy takes 3s on average."}
