rule_files: [../../deploy/alerts.yml]
evaluation_interval: 5m
tests:
  - interval: 5m
    input_series:
      - { series: 'recam_running{output="good"}', values: 0x700 }
      - { series: 'recam_last_run_exit_code{output="good"}', values: 4x700 }
      - { series: 'recam_last_success_timestamp_seconds{output="good"}', values: 0+300x700 }
      - { series: 'recam_last_run_new_rows{output="good"}', values: 96x700 }
      - { series: 'recam_last_run_rejected_rows{output="good"}', values: 4x700 }
      - { series: 'recam_running{output="bad"}', values: 1x12 0x700 }
      - { series: 'recam_last_run_exit_code{output="bad"}', values: 1x24 3x700 }
      - { series: 'recam_last_success_timestamp_seconds{output="bad"}', values: 0x700 }
      - { series: 'recam_last_run_new_rows{output="bad"}', values: 94x700 }
      - { series: 'recam_last_run_rejected_rows{output="bad"}', values: 6x700 }
    promql_expr_test:
      - expr: count by (alertname, output) (ALERTS{alertstate="firing"})
        eval_time: 1h # the retry is still going
        exp_samples:
          - { labels: '{alertname="RecamRejectsManyRows", output="bad"}', value: 1 }
      - expr: count by (alertname, output) (ALERTS{alertstate="firing"})
        eval_time: 2h
        exp_samples:
          - { labels: '{alertname="RecamRejectsManyRows", output="bad"}', value: 1 }
          - { labels: '{alertname="RecamRunFailed", output="bad"}', value: 1 }
      - expr: count by (alertname, output) (ALERTS{alertstate="firing"})
        eval_time: 51h
        exp_samples:
          - { labels: '{alertname="RecamRejectsManyRows", output="bad"}', value: 1 }
          - { labels: '{alertname="RecamGateFailed", output="bad"}', value: 1 }
          - { labels: '{alertname="RecamHasNotSucceeded", output="bad"}', value: 1 }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 70h
        exp_samples:
          - { labels: '{alertname="RecamIsNotWatched"}', value: 1 }
