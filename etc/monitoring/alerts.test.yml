rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a standby that is down is no outage, but a leader that is down too is
    interval: 1m
    input_series:
      - {series: 'up{job="crunch-dispatch", instance="a"}', values: 1x10 0x20}
      - {series: 'up{job="crunch-dispatch", instance="b"}', values: 0x30}
      - {series: 'crunch_dispatch_problems{kind="disk_full", severity="error"}', values: 0x10 stale}
    alert_rule_test:
      - {eval_time: 10m, alertname: CrunchDispatchDown, exp_alerts: []}
      - eval_time: 14m
        alertname: CrunchDispatchDown
        exp_alerts:
          - exp_labels: {job: crunch-dispatch, severity: critical}
            exp_annotations:
              summary: No dispatcher answers. Nothing starts, and idle VMs still bill.
              remedy: Read `journalctl -u crunch-dispatch`, and check the token that Prometheus sends.

  - name: under another job's name, the lack of its metrics is the outage
    interval: 1m
    promql_expr_test:
      - expr: count(ALERTS{alertname="CrunchDispatchDown", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{value: 1}]

  - name: a short silence passes, a long one fires, and an answer ends it
    interval: 1m
    input_series:
      - series: crunch_dispatch_problems{kind="instance_unreachable", severity="error"}
        values: 1x3 0x5 2x10 0x5
    alert_rule_test:
      - {eval_time: 3m, alertname: CrunchDispatchInstanceUnreachable, exp_alerts: []}
      - eval_time: 16m
        alertname: CrunchDispatchInstanceUnreachable
        exp_alerts:
          - exp_labels: {kind: instance_unreachable, severity: warning}
            exp_annotations:
              summary: "Instances that do not answer: 2."
              remedy: "`crunch-dispatch status` names them, and `instance kill` gives one up."
      - {eval_time: 16m, alertname: CrunchDispatchError, exp_alerts: []}
      - {eval_time: 22m, alertname: CrunchDispatchInstanceUnreachable, exp_alerts: []}

  - name: work that waits with nothing running fires, unless the dispatcher is paused
    interval: 1m
    input_series:
      - {series: arvados_dispatchcloud_containers_longest_wait_time_seconds, values: 0+60x70}
      - {series: arvados_dispatchcloud_containers_running, values: 0x70}
      - {series: arvados_dispatchcloud_containers_time_from_queue_to_crunch_run_seconds_count, values: 7x70}
      - {series: 'crunch_dispatch_waiting_containers{kind="paused"}', values: 0x60 3x10}
    promql_expr_test:
      - {expr: &stuck 'count(ALERTS{alertname="CrunchDispatchNothingStarts", alertstate="firing"})', eval_time: 40m}
      - {expr: *stuck, eval_time: 50m, exp_samples: [{value: 1}]}
      - {expr: *stuck, eval_time: 65m}

  - name: a forgotten hold
    interval: 1m
    input_series:
      - {series: 'arvados_dispatchcloud_instances_price{category="hold"}', values: 0.5x730}
    promql_expr_test:
      - {expr: &held 'count(ALERTS{alertname="CrunchDispatchHeldInstancesBill", alertstate="firing"})', eval_time: 11h}
      - {expr: *held, eval_time: 12h5m, exp_samples: [{value: 1}]}

  - name: work that fits no type may be one user's, so it only warns
    interval: 1m
    input_series:
      - {series: 'crunch_dispatch_problems{kind="no_type_fits", severity="error"}', values: 1x20}
    promql_expr_test:
      - expr: count by (severity) (ALERTS{kind="no_type_fits", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{severity="warning"}', value: 1}]
