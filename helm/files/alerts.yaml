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

      # One change of flags can bar thousands of versions, so they are counted by tenant.
      - alert: LorafleetAdaptersBarred
        expr: count by (job, tenant, code) (lorafleet_adapter_barred{job="lorafleet"} == 1)
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: >-
            Today's flags bar {{ $value }} of {{ $labels.tenant }}'s versions ({{ $labels.code }}),
            so calls to them fail.

      # Each `unless` counts the calls that a series was born with, as above.
      - alert: LorafleetTenantCallsFail
        expr: |
          (
            sum by (job, tenant) (
              lorafleet_requests_total{job="lorafleet",outcome!~"ok|cancelled"}
              unless last_over_time(lorafleet_requests_total{job="lorafleet"}[1d] offset 10m)
              or increase(lorafleet_requests_total{job="lorafleet",outcome!~"ok|cancelled"}[10m])
            ) >= 5
          )
          / sum by (job, tenant) (
            lorafleet_requests_total{job="lorafleet"}
            unless last_over_time(lorafleet_requests_total{job="lorafleet"}[1d] offset 10m)
            or increase(lorafleet_requests_total{job="lorafleet"}[10m])
          ) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.tenant }}'s calls fail or are refused."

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
