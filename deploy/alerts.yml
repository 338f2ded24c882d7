groups:
  - name: gruserve
    rules:
      - alert: GruserveDown
        expr: absent(up{job="gruserve"} == 1)
        for: 1m
        annotations:
          summary: No replica answers.
      - alert: GruserveFailing
        expr: sum by (model) (rate(gruserve_model_requests_total{status=~"5.."}[5m])) / sum by (model) (rate(gruserve_model_requests_total[5m])) > 0.01
        for: 5m
        annotations:
          summary: "Over 1% of the work for {{ $labels.model }} fails."
      - alert: GruserveStoreErrors
        expr: sum(rate(gruserve_store_errors_total[2m])) > 0
        for: 5m
        annotations:
          summary: The session store keeps failing. The log has the cause.
      - alert: GruserveModelNotUpdated
        expr: max by (model) (gruserve_model_error) == 1
        for: 10m
        annotations:
          summary: "The newest files of {{ $labels.model }} are not served. /models says why."
      - alert: GruserveBehind
        expr: max(gruserve_queue_depth) > 1000
        for: 5m
        annotations:
          summary: A replica has over 1,000 steps and predictions waiting. Add replicas.
