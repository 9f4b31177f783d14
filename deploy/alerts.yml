# Prometheus rules on the gauges of `recam status DIR --prometheus`, for a job that runs once a day.
groups:
  - name: recam
    rules:
      - alert: RecamHasNotSucceeded
        expr: time() - recam_last_success_timestamp_seconds > 50 * 3600
        labels: { severity: critical }
        annotations:
          summary: "No run on {{ $labels.output }} has succeeded for two nights."
      - alert: RecamRunFailed
        expr: recam_last_run_exit_code != 0 != 3 != 4 unless recam_running == 1
        for: 30m # a scheduler's retry may mend it
        labels: { severity: warning }
        annotations:
          summary: "The last run on {{ $labels.output }} ended with exit code {{ $value }}."
      - alert: RecamGateFailed
        expr: recam_last_run_exit_code == 3
        labels: { severity: warning }
        annotations:
          summary: "A gate holds rows of {{ $labels.output }} back. `recam status` says why."
      - alert: RecamRejectsManyRows
        expr: recam_last_run_rejected_rows > 0.05 * (recam_last_run_rejected_rows + recam_last_run_new_rows)
        labels: { severity: warning }
        annotations:
          summary: "The last run on {{ $labels.output }} rejected more than 5% of its new rows."
      - alert: RecamIsNotWatched
        expr: absent(recam_running)
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "Prometheus has had no gauge of recam for an hour."
