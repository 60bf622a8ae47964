# promtool test rules alerts.test.yml
# Each alert is inactive before its fault, which starts at minute 11, and fires after it.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: interceptor_refusals_total{reason="placeholder_misuse"}
        values: 0x10 1x20
      - series: interceptor_refusals_total{reason="secret_reflected"}
        values: 0x10 1x20
      - series: interceptor_refusals_total{reason="credential_unavailable"}
        values: 0 1x9 2+1x20
      - series: interceptor_audit_log_writable
        values: 1x10 0x20
      - series: up{job="interceptor"}
        values: 1x10 0x20
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 8m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 18m
        exp_samples:
          - labels: '{alertname="InterceptorPlaceholderMisuse"}'
            value: 1
          - labels: '{alertname="InterceptorSecretReflected"}'
            value: 1
          - labels: '{alertname="InterceptorCredentialsFailing"}'
            value: 1
          - labels: '{alertname="InterceptorAuditLogUnwritable"}'
            value: 1
          - labels: '{alertname="InterceptorDown"}'
            value: 1
