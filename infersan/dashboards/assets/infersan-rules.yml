# Prometheus rules for infersan. Keep them in one group: each uses those before it.
#
# An alert has `server`, the target's host, in place of `instance`. vLLM and its `infersan watch`
# sidecar thus raise one alert between them, if they are scraped under one job.
groups:
  - name: infersan
    rules:
      # 1 for a target that answers, 0 for one that lately did. Links go to one that answers.
      - record: infersan:target:up
        expr: |
          label_replace(
            infersan_processes * 0 + 1 or last_over_time(infersan_processes[20m]) * 0,
            "server", "$1", "instance", "(.*?)(:[0-9]+)?")

      # What a counter gained in 15 minutes, if anything. increase() alone would miss a count that
      # is already there at the first scrape. The four terms: it grew; it is new or was reset; it
      # grew after a reset; the server restarted and came back with the same count.
      - record: infersan:violations:new15m
        expr: |
          label_replace(
              max_over_time(infersan_violations_total[15m]) - last_over_time(infersan_violations_total[2h] offset 15m) > 0
            or
              max_over_time(infersan_violations_total[15m]) > 0 unless max_over_time(infersan_violations_total[15m]) == last_over_time(infersan_violations_total[2h] offset 15m)
            or
              ceil(increase(infersan_violations_total[15m])) > 0
            or
              last_over_time(infersan_violations_total[15m]) > 0 and on (job, instance) resets(infersan_steps_total[15m]) > 0,
            "server", "$1", "instance", "(.*?)(:[0-9]+)?")

      - record: infersan:containments:new15m
        expr: |
          label_replace(
              max_over_time(infersan_containments_total[15m]) - last_over_time(infersan_containments_total[2h] offset 15m) > 0
            or
              max_over_time(infersan_containments_total[15m]) > 0 unless max_over_time(infersan_containments_total[15m]) == last_over_time(infersan_containments_total[2h] offset 15m)
            or
              ceil(increase(infersan_containments_total[15m])) > 0
            or
              last_over_time(infersan_containments_total[15m]) > 0 and on (job, instance) resets(infersan_steps_total[15m]) > 0,
            "server", "$1", "instance", "(.*?)(:[0-9]+)?")

      - record: infersan:tokens_escaped:new15m
        expr: |
          label_replace(
              max_over_time(infersan_tokens_escaped_total[15m]) - last_over_time(infersan_tokens_escaped_total[2h] offset 15m) > 0
            or
              max_over_time(infersan_tokens_escaped_total[15m]) > 0 unless max_over_time(infersan_tokens_escaped_total[15m]) == last_over_time(infersan_tokens_escaped_total[2h] offset 15m)
            or
              ceil(increase(infersan_tokens_escaped_total[15m])) > 0
            or
              last_over_time(infersan_tokens_escaped_total[15m]) > 0 and on (job, instance) resets(infersan_steps_total[15m]) > 0,
            "server", "$1", "instance", "(.*?)(:[0-9]+)?")

      - record: infersan:internal_errors:new15m
        expr: |
          label_replace(
              max_over_time(infersan_internal_errors_total[15m]) - last_over_time(infersan_internal_errors_total[2h] offset 15m) > 0
            or
              max_over_time(infersan_internal_errors_total[15m]) > 0 unless max_over_time(infersan_internal_errors_total[15m]) == last_over_time(infersan_internal_errors_total[2h] offset 15m)
            or
              ceil(increase(infersan_internal_errors_total[15m])) > 0
            or
              last_over_time(infersan_internal_errors_total[15m]) > 0 and on (job, instance) resets(infersan_steps_total[15m]) > 0,
            "server", "$1", "instance", "(.*?)(:[0-9]+)?")

      # Targets that contained every recent corruption before a suspect token left.
      - record: infersan:target:contained
        expr: |
          sum by (job, instance) (infersan:containments:new15m)
            >= sum by (job, instance) (infersan:violations:new15m{severity="corruption"})
          unless on (job, instance) infersan:tokens_escaped:new15m

      - alert: InfersanCorruption
        expr: |
          max without (instance, container, endpoint) (
            infersan:violations:new15m{severity="corruption"}
              unless on (job, instance) infersan:target:contained
          )
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.rule }}: clients of {{ $labels.server }} may have been sent wrong tokens'
          description: >-
            In the last 15 minutes a step used wrong data, and either it was not contained or
            suspect tokens had already left. `infersan report` names the requests.
          runbook_url: 'http://{{ with printf "topk(1, infersan:target:up{job=%q, server=%q})" $labels.job $labels.server | query }}{{ . | first | label "instance" }}{{ end }}/infersan/runbook#{{ $labels.rule }}'

      - alert: InfersanCorruptionContained
        expr: |
          max without (instance, container, endpoint) (
            infersan:violations:new15m{severity="corruption"}
              and on (job, instance) infersan:target:contained
          )
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.rule }}: corruption on {{ $labels.server }} was contained'
          description: >-
            In the last 15 minutes a step used wrong data. The requests were recomputed or failed,
            and no suspect token was sent. The cause is still there.
          runbook_url: 'http://{{ with printf "topk(1, infersan:target:up{job=%q, server=%q})" $labels.job $labels.server | query }}{{ . | first | label "instance" }}{{ end }}/infersan/runbook#{{ $labels.rule }}'

      - alert: InfersanHazard
        expr: |
          max without (instance, container, endpoint) (
            infersan:violations:new15m{severity="hazard"}
          )
        labels:
          severity: info
        annotations:
          summary: '{{ $labels.rule }}: a rule was broken on {{ $labels.server }}, with no sign of harm'
          description: >-
            It happened in the last 15 minutes. `infersan report` has the evidence.
          runbook_url: 'http://{{ with printf "topk(1, infersan:target:up{job=%q, server=%q})" $labels.job $labels.server | query }}{{ . | first | label "instance" }}{{ end }}/infersan/runbook#{{ $labels.rule }}'

      # The gauge rises only after INFERSAN_STALL_SECONDS. The range outlasts a restart by a probe.
      # Two scrapes: one stuck request raises the gauge too, but only until the next step ends.
      - alert: InfersanStalled
        expr: |
          max without (instance, container, endpoint) (
            label_replace(
              sum_over_time(infersan_stalled[5m]) > 1,
              "server", "$1", "instance", "(.*?)(:[0-9]+)?")
          )
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.server }} has work and makes no progress'
          description: >-
            An engine or a rank is stalled or frozen, or was in the last 5 minutes. `infersan
            report` names the rank and has its stack.
          runbook_url: 'http://{{ with printf "topk(1, infersan:target:up{job=%q, server=%q})" $labels.job $labels.server | query }}{{ . | first | label "instance" }}{{ end }}/infersan/runbook#InfersanStalled'

      - alert: InfersanStuckWork
        expr: |
          max without (instance, container, endpoint) (
            infersan:violations:new15m{severity="stall"}
              unless ignoring (instance, container, endpoint, rule, severity)
            label_replace(
              max_over_time((sum_over_time(infersan_stalled[5m]) > 1)[20m:1m]),
              "server", "$1", "instance", "(.*?)(:[0-9]+)?")
          )
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.rule }}: work got stuck on {{ $labels.server }}'
          description: >-
            In the last 15 minutes a request, a transfer or a rank made no progress, and the server
            as a whole either went on or died.
          runbook_url: 'http://{{ with printf "topk(1, infersan:target:up{job=%q, server=%q})" $labels.job $labels.server | query }}{{ . | first | label "instance" }}{{ end }}/infersan/runbook#{{ $labels.rule }}'

      - alert: InfersanInternalError
        expr: |
          max without (instance, container, endpoint) (
            infersan:internal_errors:new15m
          )
        labels:
          severity: warning
        annotations:
          summary: 'A part of infersan switched itself off on {{ $labels.server }}'
          description: >-
            The server goes on, and that part checks nothing until a restart.
          runbook_url: 'http://{{ with printf "topk(1, infersan:target:up{job=%q, server=%q})" $labels.job $labels.server | query }}{{ . | first | label "instance" }}{{ end }}/infersan/runbook#InfersanInternalError'

      # Three restarts or more: increase() extrapolates, so two may come to a little over 2.
      - alert: InfersanCheckerRestarting
        expr: |
          max without (instance, container, endpoint) (
            label_replace(
              increase(infersan_checker_restarts_total[15m]) > 2.5,
              "server", "$1", "instance", "(.*?)(:[0-9]+)?")
          )
        labels:
          severity: warning
        annotations:
          summary: 'A checker of infersan keeps restarting on {{ $labels.server }}'
          description: >-
            The server goes on, but the requests that run during each restart are not checked.
          runbook_url: 'http://{{ with printf "topk(1, infersan:target:up{job=%q, server=%q})" $labels.job $labels.server | query }}{{ . | first | label "instance" }}{{ end }}/infersan/runbook#InfersanCheckerRestarting'

      - alert: InfersanRecordsDropped
        expr: |
          max without (instance, container, endpoint, kind) (
            label_replace(
              increase(infersan_records_dropped_total[15m]) > 0,
              "server", "$1", "instance", "(.*?)(:[0-9]+)?")
          )
        labels:
          severity: info
        annotations:
          summary: 'The trace on {{ $labels.server }} had no room for some records'
          description: >-
            The checks go on, but the trace will hold less evidence.
          runbook_url: 'http://{{ with printf "topk(1, infersan:target:up{job=%q, server=%q})" $labels.job $labels.server | query }}{{ . | first | label "instance" }}{{ end }}/infersan/runbook#InfersanRecordsDropped'

      # The watchdogs' two rules are left out: they count checks whatever happens to the others.
      - alert: InfersanNothingChecked
        expr: |
          max without (instance, container, endpoint) (
            label_replace(
              rate(infersan_steps_total[5m]) > 0
                unless on (job, instance)
              rate(infersan_checks_total{rule!~"step.progress|collective.stall"}[5m]) > 0,
              "server", "$1", "instance", "(.*?)(:[0-9]+)?")
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.server }} runs steps that no rule checks'
          description: >-
            For 10 minutes, silence from this server has meant nothing.
          runbook_url: 'http://{{ with printf "topk(1, infersan:target:up{job=%q, server=%q})" $labels.job $labels.server | query }}{{ . | first | label "instance" }}{{ end }}/infersan/runbook#InfersanNothingChecked'

      # A sidecar cannot tell a missing trace from a server that is still loading, so it gets an hour.
      - alert: InfersanNoTrace
        expr: |
          max without (instance, container, endpoint) (
            label_replace(
              infersan_processes == 0 and on (job, instance) rate(vllm:generation_tokens_total[5m]) > 0
              or
                max_over_time(infersan_processes[1h]) == 0 and infersan_processes and infersan_processes offset 1h,
              "server", "$1", "instance", "(.*?)(:[0-9]+)?")
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: 'No process on {{ $labels.server }} writes a trace'
          description: >-
            The other alerts cannot fire for this server, since the metrics come from the trace.
          runbook_url: 'http://{{ with printf "topk(1, infersan:target:up{job=%q, server=%q})" $labels.job $labels.server | query }}{{ . | first | label "instance" }}{{ end }}/infersan/runbook#InfersanNoTrace'
