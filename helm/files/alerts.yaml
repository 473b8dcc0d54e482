# Prometheus rules for a scrape job called lorafleet. docs/monitoring.md says what to do about each.
groups:
  - name: lorafleet
    rules:
      - alert: LorafleetAdapterLoadedDiffers
        expr: |
          lorafleet_adapter_loaded_modules{job="lorafleet"}
          != ignoring (pipeline) group_left lorafleet_adapter_wrapped_modules{job="lorafleet"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            Stage {{ $labels.stage }} loaded {{ $value }} modules of {{ $labels.tenant }}'s
            {{ $labels.adapter }}@{{ $labels.version }}, which is not the number in its plan.

      - alert: LorafleetAdapterLoadsFail
        expr: increase(lorafleet_adapter_load_failures_total{job="lorafleet"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Stage {{ $labels.stage }} of pipeline {{ $labels.pipeline }} fails to load adapters.

      # A series is born with its first calls counted, so those show as no increase.
      - alert: LorafleetPartialAdapterServes
        expr: |
          increase(lorafleet_partial_requests_total{job="lorafleet"}[10m]) > 0
          or (
            lorafleet_partial_requests_total{job="lorafleet"}
            unless last_over_time(lorafleet_partial_requests_total{job="lorafleet"}[1d] offset 10m)
          )
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.tenant }}'s {{ $labels.adapter }}@{{ $labels.version }} takes traffic, and is
            applied only in part.

      - alert: LorafleetSlotsThrash
        expr: |
          rate(lorafleet_slot_evictions_total{job="lorafleet"}[5m]) > 0.1
          and rate(lorafleet_slot_evictions_total{job="lorafleet"}[5m])
            > rate(lorafleet_slot_hits_total{job="lorafleet"}[5m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Most requests to adapters on pipeline {{ $labels.pipeline }} evict another adapter.

      - alert: LorafleetPipelineDown
        expr: lorafleet_pipelines_ready{job="lorafleet"} < lorafleet_pipelines_minimum{job="lorafleet"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Too few pipelines answer ({{ $value }}).

      - alert: LorafleetRedisAway
        expr: lorafleet_redis_up{job="lorafleet"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Redis does not answer, so no adapter or tenant can be changed.

      - alert: LorafleetUnreachable
        expr: up{job="lorafleet"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No router answers a scrape. On Kubernetes that is also so when no pipeline is left.
