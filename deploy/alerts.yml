# Prometheus alert rules for a coordinator that is scraped as the job `fedward`.
groups:
  - name: fedward
    rules:
      - alert: FedwardCoordinatorDown
        expr: up{job="fedward"} == 0 or absent(up{job="fedward"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The coordinator cannot be scraped. Gateways continue to detect.

      - alert: FedwardCoordinatorProblem
        expr: fedward_problems > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The coordinator has a problem, which `fedward coordinator status` names.

      - alert: FedwardGatewaySilent
        expr: fedward_gateway_silent == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gateway }} has missed three heartbeats."

      - alert: FedwardGatewayProblem
        expr: fedward_gateway_problem == 1 and fedward_gateway_online == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gateway }} reports a problem, which the console's Fleet page names."

      - alert: FedwardRoundsFailing
        expr: >
          sum by (job, instance) (increase(fedward_rounds_total{state="failed"}[3h])) >= 3
          unless sum by (job, instance) (increase(fedward_rounds_total{state="finished"}[3h])) > 0
        labels: {severity: warning}
        annotations:
          summary: Every round of the last three hours has failed.

      - alert: FedwardReleaseWaiting
        expr: fedward_release{state="waiting"} > 0
        for: 1d
        labels: {severity: info}
        annotations:
          summary: "Release {{ $value }} has waited a day for approval."

      # A reason's series appears with its first refusal, which `increase` alone would miss.
      - alert: FedwardMessagesRefused
        expr: >
          increase(fedward_refused_messages_total{reason!="stale"}[1h]) > 0
          or (fedward_refused_messages_total{reason!="stale"}
              unless fedward_refused_messages_total offset 1h)
        labels: {severity: warning}
        annotations:
          summary: "The coordinator refused messages for the reason `{{ $labels.reason }}`."

      - alert: FedwardMixedVersions
        expr: fedward_gateway_info unless on (job, instance, version) fedward_info
        for: 7d
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.gateway }} runs {{ $labels.version }}, unlike the coordinator."
