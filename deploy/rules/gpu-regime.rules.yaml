# gpu-regime's alerts. docs/reference/alerts.md describes them, and docs/runbooks.md says what to do.
# This file is the source. `make generate` copies it into the chart.
#
# Four conventions hold throughout:
#
# - No rule reads its own output or ALERTS, so a ruler that gets its results back late only delays an
#   alert. An alert that must remember has a latch: a record whose name ends in `:decided`. It is set
#   (above 0) when the alert should begin, cleared (0) when it should end, and absent in between, so its
#   last sample decides.
# - A GPU is (job, instance, uuid, gpu_instance_id). A scraped series is never matched to a recorded
#   one on any other label, because a ruler may add labels, even `cluster`, to what it records.
# - `topk(1, gpu:gpu_regime_owner:info)` keeps a join from failing in the five minutes after a restart
#   of Prometheus, when a GPU's former owner is still visible.
# - label_replace(label_join(..., "node", "|", "node", "instance"), ...) means "node, or else
#   instance". A node's name outlives its pods, and a static target may have no `node` label.
groups:
  - name: gpu-regime.workloads
    interval: 30s
    rules:
      # Public. One series for each GPU or MIG instance, with its node, workload, model and threshold.
      # Relabelling may drop any of the series that are read here, so each has a fallback.
      - record: gpu:gpu_regime_owner:info
        expr: |-
          group by (cluster, job, instance, uuid, gpu_instance_id, node, gpu, workload_namespace, workload, revision, model, gpu_model, threshold) (
            label_replace(label_join(
              # While an exporter is being replaced, two report on one GPU. Take the latest scrape.
              topk by (cluster, job, node, uuid, gpu_instance_id) (1, label_replace(label_join(
                timestamp(gpu_regime_workload_info{workload!=""})
                # A nameless GPU that decodes is a workload of its own, as a mean could hide it.
                or label_join(label_replace(label_join(
                  timestamp(gpu_regime_decode_seconds_total) unless on (cluster, job, instance, uuid, gpu_instance_id) gpu_regime_workload_info{workload!=""},
                "node", "|", "node", "instance"), "node", "$1", "node", "[|]?([^|]+).*"), "workload", " GPU ", "node", "gpu")
                or label_replace(timestamp(gpu_regime_workload_info{workload=""}), "workload", "(none)", "", "")
                  unless on (cluster, job, instance, uuid, gpu_instance_id) gpu_regime_decode_seconds_total,
              "node", "|", "node", "instance"), "node", "$1", "node", "[|]?([^|]+).*"))
              # In each join the fallback is 0, so topk takes it only if the first series is missing.
              * on (cluster, job, instance, uuid) group_left (name) topk by (cluster, job, instance, uuid) (1,
                gpu_regime_gpu_info or label_replace(0 * (gpu_regime_workload_info or gpu_regime_decode_observable), "name", "(unknown)", "", "")
              )
              * on (cluster, job, instance, uuid, gpu_instance_id) group_left (profile) topk by (cluster, job, instance, uuid, gpu_instance_id) (1,
                gpu_regime_mig_info or 0 * (gpu_regime_workload_info or gpu_regime_decode_observable)
              )
              * on (cluster, job, instance, uuid, gpu_instance_id) group_left (threshold) topk by (cluster, job, instance, uuid, gpu_instance_id) (1,
                count_values by (cluster, job, instance, uuid, gpu_instance_id) ("threshold", gpu_regime_decode_dram_threshold_ratio)
                or label_replace(0 * (gpu_regime_workload_info or gpu_regime_decode_observable), "threshold", "0.7", "", "")
              ),
            "gpu_model", " ", "name", "profile"), "gpu_model", "$1", "gpu_model", "(.*?) ?")
          )

      # For the dashboards: the GPUs in each regime. A MIG instance counts as one.
      - record: node_workload:gpu_regime_state_seconds:rate2m
        expr: |-
          sum by (cluster, job, node, workload_namespace, workload, regime) (
            (rate(gpu_regime_state_seconds_total[2m]) > 0)
            * on (job, instance, uuid, gpu_instance_id) group_left (node, workload_namespace, workload)
              topk by (job, instance, uuid, gpu_instance_id) (1, gpu:gpu_regime_owner:info)
          )

      # For the dashboards: the GPUs that wait or are throttled, by the likely cause.
      - record: node_workload:gpu_regime_advice:gpus
        expr: |-
          count by (cluster, job, node, workload_namespace, workload, advice) (
            gpu_regime_advice_info{advice=~"latency.*|throttled"}
            * on (job, instance, uuid, gpu_instance_id) group_left (node, workload_namespace, workload)
              topk by (job, instance, uuid, gpu_instance_id) (1, gpu:gpu_regime_owner:info)
          )

  - name: gpu-regime.decode
    interval: 30s
    rules:
      # Decode that is not judged: a batch of 12 or more while counters show the GPU compute-bound or
      # balanced, and a GPU's first two minutes with a new owner, whose rates hold the last one's work.
      - record: gpu_batch:gpu_regime_decode_excluded:info
        expr: |-
          group by (cluster, job, instance, uuid, gpu_instance_id, batch) (
            gpu_regime_decode_seconds_total{batch!~"1-2|3-11"} and ignoring (batch)
              avg_over_time(gpu_regime_compute_active_ratio[2m]) > clamp(avg_over_time(gpu_regime_dram_active_ratio[2m]), 0.4, 0.6)
            or gpu_regime_decode_seconds_total and on (cluster, job, instance, uuid, gpu_instance_id)
              count by (cluster, job, instance, uuid, gpu_instance_id) (count_over_time(gpu_regime_workload_info[2m])) > 1
          )

      # Decode time, in GPUs' worth, for each revision and batch size.
      - record: batch:gpu_regime_decode_seconds:rate2m
        expr: |-
          sum by (cluster, job, workload_namespace, workload, revision, model, gpu_model, threshold, batch) (
            (rate(gpu_regime_decode_seconds_total[2m])
              unless on (job, instance, uuid, gpu_instance_id, batch) gpu_batch:gpu_regime_decode_excluded:info)
            * on (job, instance, uuid, gpu_instance_id) group_left (workload_namespace, workload, revision, model, gpu_model, threshold)
              topk by (job, instance, uuid, gpu_instance_id) (1, gpu:gpu_regime_owner:info)
          )

      # That time, weighted by DRAM activity.
      - record: batch:gpu_regime_decode_dram_active_seconds:rate2m
        expr: |-
          sum by (cluster, job, workload_namespace, workload, revision, model, gpu_model, threshold, batch) (
            (rate(gpu_regime_decode_dram_active_seconds_total[2m])
              unless on (job, instance, uuid, gpu_instance_id, batch) gpu_batch:gpu_regime_decode_excluded:info)
            * on (job, instance, uuid, gpu_instance_id) group_left (workload_namespace, workload, revision, model, gpu_model, threshold)
              topk by (job, instance, uuid, gpu_instance_id) (1, gpu:gpu_regime_owner:info)
          )

      # The engines' steps in that time.
      - record: batch:gpu_regime_decode_steps:rate2m
        expr: |-
          sum by (cluster, job, workload_namespace, workload, revision, model, gpu_model, threshold, batch) (
            (rate(gpu_regime_decode_steps_total[2m])
              unless on (job, instance, uuid, gpu_instance_id, batch) gpu_batch:gpu_regime_decode_excluded:info)
            * on (job, instance, uuid, gpu_instance_id) group_left (workload_namespace, workload, revision, model, gpu_model, threshold)
              topk by (job, instance, uuid, gpu_instance_id) (1, gpu:gpu_regime_owner:info)
          )

      # Public. Decode dram%, weighted by decode time.
      - record: revision:gpu_regime_decode_dram_active:ratio5m
        expr: |-
          sum without (batch) (avg_over_time(batch:gpu_regime_decode_dram_active_seconds:rate2m[5m]))
          / (sum without (batch) (avg_over_time(batch:gpu_regime_decode_seconds:rate2m[5m])) > 0)

      # The threshold as a number. It lasts as long as the revision has a GPU.
      - record: revision:gpu_regime_decode_dram_threshold:ratio
        expr: |-
          max by (cluster, job, workload_namespace, workload, revision, model, gpu_model, threshold) (
            gpu:gpu_regime_owner:info * on (job, instance, uuid, gpu_instance_id) group_left ()
              max by (job, instance, uuid, gpu_instance_id) (gpu_regime_decode_dram_threshold_ratio)
            or 0.7 * gpu:gpu_regime_owner:info
          )

      # Decode dram% while it is under the threshold, given 30 GPU-seconds of decode in five minutes.
      # The last two minutes must be low too, or the window would stretch a short dip to the alert's `for`.
      - record: revision:gpu_regime_decode_dram_active:under_threshold
        expr: |-
          sum without (batch) (avg_over_time(batch:gpu_regime_decode_dram_active_seconds:rate2m[5m]))
          / (sum without (batch) (avg_over_time(batch:gpu_regime_decode_seconds:rate2m[5m])) >= 0.1)
            < last_over_time(revision:gpu_regime_decode_dram_threshold:ratio[5m])
          unless sum without (batch) (batch:gpu_regime_decode_dram_active_seconds:rate2m)
            / sum without (batch) (batch:gpu_regime_decode_seconds:rate2m)
            >= revision:gpu_regime_decode_dram_threshold:ratio

      # Set by ten minutes under the threshold. Cleared 3 points above it, or by ten minutes not under it.
      - record: revision:gpu_regime_decode_dram_low:decided
        expr: |-
          0 * (revision:gpu_regime_decode_dram_active:ratio5m >= revision:gpu_regime_decode_dram_threshold:ratio + 0.03)
          or 0 * (revision:gpu_regime_decode_dram_threshold:ratio unless last_over_time(revision:gpu_regime_decode_dram_active:under_threshold[10m]))
          or count_over_time(revision:gpu_regime_decode_dram_active:under_threshold[10m:1m]) >= 10

      - record: revision:gpu_regime_decode_dram_active:low
        expr: |-
          revision:gpu_regime_decode_dram_active:under_threshold
          or (revision:gpu_regime_decode_dram_active:ratio5m and last_over_time(revision:gpu_regime_decode_dram_low:decided[1d]) > 0)

      - alert: GpuDecodeDramLow
        # The offset keeps the warning until the info alert has fired, so that there is no gap.
        expr: |-
          revision:gpu_regime_decode_dram_active:low
          unless ignoring (threshold) (
            revision:gpu_regime_decode_dram_active:as_usual
            and last_over_time(revision:gpu_regime_decode_dram_active:as_usual[1d] offset 20m)
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: &low 'Decode of {{ with $labels.workload_namespace }}{{ . }}/{{ end }}{{ $labels.workload }}{{ with $labels.revision }} revision {{ . }}{{ end }} uses too little memory bandwidth'
          description: >-
            Decode dram% of {{ $labels.workload }} on {{ $labels.gpu_model }} is {{ $value | humanizePercentage }},
            against a threshold of {{ $labels.threshold | humanizePercentage }}. Look at its regime with gpu-regime status:
            if that is latency, look for gaps between kernels, since quantising will not help.
          runbook_url: docs/runbooks.md#gpudecodedramlow
          # The workload's view in `gpu-regime fleet`. Put here the address at which people reach that.
          dashboard_url: &view 'http://localhost:10941/?cluster={{ or $labels.cluster "" | urlquery }}&namespace={{ or $labels.workload_namespace "" | urlquery }}&workload={{ $labels.workload | urlquery }}'

      - alert: GpuDecodeDramLow
        expr: |-
          revision:gpu_regime_decode_dram_active:low
          and ignoring (threshold) last_over_time(revision:gpu_regime_decode_dram_active:as_usual[10m])
        for: 10m
        labels:
          severity: info
        annotations:
          summary: *low
          description: >-
            Decode dram% of {{ $labels.workload }} on {{ $labels.gpu_model }} is {{ $value | humanizePercentage }},
            against a threshold of {{ $labels.threshold | humanizePercentage }}. That is usual for it, as it is for small,
            MoE, speculative and tensor-parallel models. If its speed is fine, give it a threshold in the config's workloads
            {{- with printf `min(clamp_min(floor(100 * last_over_time(workload:gpu_regime_decode_dram_active:day_low{workload_namespace=%q,workload=%q}[15m])) - 5, 0))` (or $labels.workload_namespace "") $labels.workload | query }}, such as {{ . | first | value }}%{{ end }}.
          runbook_url: docs/runbooks.md#gpudecodedramlow
          dashboard_url: *view

  # What a workload usually does. None of it has the revision or the threshold as a label, so it outlives
  # a change of either. The interval is under the five minutes for which a sample stays fresh.
  - name: gpu-regime.history
    interval: 4m
    rules:
      # The dram% that the workload was above for 95% of the last day. Until it has seen a whole day's
      # loads, that is taken to be 15% lower.
      - record: workload:gpu_regime_decode_dram_active:day_low
        expr: |-
          quantile_over_time(0.05, (
            sum without (revision, threshold, batch) (batch:gpu_regime_decode_dram_active_seconds:rate2m)
            / (sum without (revision, threshold, batch) (batch:gpu_regime_decode_seconds:rate2m) >= 0.1)
          )[1d:5m])
          * (
            group without (revision, threshold, batch) (max_over_time(batch:gpu_regime_decode_seconds:rate2m[1d] offset 23h) >= 0.1)
            or 0.85 * group without (revision, threshold, batch) (batch:gpu_regime_decode_seconds:rate2m)
          )

      # The median of the last day at each batch size, given 25 minutes of decode. A shared GPU changes
      # with its tenants, and one with only a declared role with its traffic, so those have none.
      - record: baseline:gpu_regime_decode_dram_active:median1d
        expr: |-
          quantile_over_time(0.5, (
            sum without (revision, threshold) (batch:gpu_regime_decode_dram_active_seconds:rate2m{workload!="(shared)", model!="(shared)", batch!="unknown"})
            / (sum without (revision, threshold) (batch:gpu_regime_decode_seconds:rate2m) >= 0.1)
          )[1d:5m])
          and count_over_time((sum without (revision, threshold) (batch:gpu_regime_decode_seconds:rate2m) >= 0.1)[1d:5m]) >= 5

      - record: baseline:gpu_regime_decode_step_seconds:median1d
        expr: |-
          quantile_over_time(0.5, (
            (sum without (revision, threshold) (batch:gpu_regime_decode_seconds:rate2m) >= 0.1)
            / (sum without (revision, threshold) (batch:gpu_regime_decode_steps:rate2m) > 0)
          )[1d:5m])
          and count_over_time((sum without (revision, threshold) (batch:gpu_regime_decode_seconds:rate2m) >= 0.1)[1d:5m]) >= 5

  - name: gpu-regime.regressed
    interval: 30s
    rules:
      # The one look at history that chooses between warning and info: the workload is over a day old, and
      # its dram% is under the low of its best day in the last 14 by no more than 6 points, or a fifth.
      - record: revision:gpu_regime_decode_dram_active:as_usual
        expr: |-
          min without (threshold) (revision:gpu_regime_decode_dram_active:ratio5m + clamp_max(revision:gpu_regime_decode_dram_active:ratio5m / 4, 0.06))
          >= ignoring (revision) group_left () max_over_time(workload:gpu_regime_decode_dram_active:day_low[14d])
          and ignoring (revision) last_over_time(workload:gpu_regime_decode_dram_active:day_low[7d] offset 23h)

      # Decode dram% and step time at each batch size that has a quarter or more of the revision's decode.
      - record: batch:gpu_regime_decode_dram_active:ratio5m
        expr: |-
          sum without (threshold) (avg_over_time(batch:gpu_regime_decode_dram_active_seconds:rate2m[5m]))
          / (
            sum without (threshold) (avg_over_time(batch:gpu_regime_decode_seconds:rate2m[5m])) >= 0.1
            >= ignoring (batch) group_left () sum without (threshold, batch) (avg_over_time(batch:gpu_regime_decode_seconds:rate2m[5m])) / 4
          )

      - record: batch:gpu_regime_decode_step_seconds:mean5m
        expr: |-
          sum without (threshold) (avg_over_time(batch:gpu_regime_decode_seconds:rate2m[5m]))
          / (sum without (threshold) (avg_over_time(batch:gpu_regime_decode_steps:rate2m[5m])) > 0)

      - record: revision:gpu_regime_decode_step_seconds:mean5m
        expr: |-
          (sum without (threshold, batch) (avg_over_time(batch:gpu_regime_decode_seconds:rate2m[5m])) >= 0.1)
          / (sum without (threshold, batch) (avg_over_time(batch:gpu_regime_decode_steps:rate2m[5m])) > 0)

      # Tokens that a GPU generates in each second with requests in flight. GPUs that arithmetic or their
      # links limit are left out, as a larger batch makes no more tokens there even when nothing is wrong.
      - record: revision:gpu_regime_generated_tokens_per_busy_second:ratio5m
        expr: |-
          avg by (cluster, job, workload_namespace, workload, revision, model, gpu_model) (
            gpu:gpu_regime_owner:info{workload!="(shared)", model!="(shared)"}
            * on (job, instance, uuid, gpu_instance_id) group_left () max by (job, instance, uuid, gpu_instance_id) (
              (rate(gpu_regime_engine_generated_tokens_total[5m]) > 0) / (rate(gpu_regime_engine_busy_seconds_total[5m]) > 0)
            )
            unless on (job, instance, uuid, gpu_instance_id)
              (gpu_regime_state{regime=~"compute|balanced"} == 1 or gpu_regime_advice_info{advice="latency_communication"})
          )

      # The dram% that a revision used to have, while it has under 75% of that and its steps take 15% longer.
      # Longer steps rule out an optimisation that reads less.
      - record: revision:gpu_regime_decode_dram_active:fallen_from
        expr: |-
          # Against the baseline at the same batch size. With no count of steps, dram% must have halved.
          max without (batch) (
            last_over_time(baseline:gpu_regime_decode_dram_active:median1d[7d])
              > ignoring (revision) group_right () batch:gpu_regime_decode_dram_active:ratio5m / 0.75
            and batch:gpu_regime_decode_step_seconds:mean5m
              > ignoring (revision) group_left () last_over_time(baseline:gpu_regime_decode_step_seconds:median1d[7d]) * 1.15
            or last_over_time(baseline:gpu_regime_decode_dram_active:median1d[1d])
              > ignoring (revision) group_right () batch:gpu_regime_decode_dram_active:ratio5m / 0.5
            unless batch:gpu_regime_decode_step_seconds:mean5m
          )
          # Or against the last hour, because slower steps make a larger batch, which may have no baseline.
          # More traffic makes one too, but then the GPUs generate more tokens.
          or avg without (revision, threshold) (quantile_over_time(0.5, revision:gpu_regime_decode_dram_active:ratio5m[1h] offset 20m))
            > ignoring (revision) group_right () max without (threshold) (revision:gpu_regime_decode_dram_active:ratio5m) / 0.75
          and revision:gpu_regime_decode_step_seconds:mean5m > ignoring (revision) group_left ()
            avg without (revision) (quantile_over_time(0.5, revision:gpu_regime_decode_step_seconds:mean5m[1h] offset 20m)) * 1.15
          and revision:gpu_regime_generated_tokens_per_busy_second:ratio5m < ignoring (revision) group_left ()
            avg without (revision) (quantile_over_time(0.5, revision:gpu_regime_generated_tokens_per_busy_second:ratio5m[1h] offset 20m)) * 1.2

      # Set to that dram% after ten minutes. Cleared when the revision is back at 85% of it.
      - record: revision:gpu_regime_decode_dram_regressed:decided
        expr: |-
          revision:gpu_regime_decode_dram_active:fallen_from and count_over_time(revision:gpu_regime_decode_dram_active:fallen_from[10m:1m]) >= 10
          or 0 * (max without (threshold) (revision:gpu_regime_decode_dram_active:ratio5m)
            >= 0.85 * last_over_time(revision:gpu_regime_decode_dram_active:fallen_from[25h]))

      - alert: GpuDecodeDramRegressed
        # A latched page holds while the revision has a GPU. Where the fleet service judges a workload, or
        # is paging for it, this one is quiet. So it is while the service learns a baseline that was just reset.
        expr: |-
          (
            revision:gpu_regime_decode_dram_active:fallen_from
            or (last_over_time(revision:gpu_regime_decode_dram_regressed:decided[25h]) > 0
              and ignoring (threshold) last_over_time(revision:gpu_regime_decode_dram_threshold:ratio[5m]))
          )
          unless on (cluster, workload_namespace, workload) (
            workload:gpu_regime_fleet_judged:max == 1
            or (max_over_time(workload:gpu_regime_fleet_judged:max[2h]) == 1 and on () cluster:gpu_regime_fleet_working:max == 1)
            or last_over_time(revision:gpu_regime_fleet_slower:decided[1d]) > 0
          )
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: 'Decode of {{ with $labels.workload_namespace }}{{ . }}/{{ end }}{{ $labels.workload }}{{ with $labels.revision }} revision {{ . }}{{ end }} has regressed'
          description: >-
            Decode dram% of {{ $labels.workload }} on {{ $labels.gpu_model }} has fallen from {{ $value | humanizePercentage }}
            {{- with printf `min(revision:gpu_regime_decode_dram_active:ratio5m{cluster=%q,workload_namespace=%q,workload=%q,revision=%q,gpu_model=%q})` (or $labels.cluster "") (or $labels.workload_namespace "") $labels.workload (or $labels.revision "") $labels.gpu_model | query }} to {{ . | first | value | humanizePercentage }}{{ end }},
            and more traffic does not explain it. If this revision is new, roll it back; if not, look at its regime with gpu-regime status.
          runbook_url: docs/runbooks.md#gpudecodedramregressed
          dashboard_url: *view

  - name: gpu-regime.serving
    interval: 30s
    rules:
      - record: node_revision:gpu_regime_engine_stalled:gpus
        expr: |-
          count by (cluster, job, workload_namespace, workload, revision, model, gpu_model, node) (
            gpu:gpu_regime_owner:info and on (job, instance, uuid, gpu_instance_id) gpu_regime_engine_stalled == 1
          )

      - alert: GpuEngineStalled
        # The second line holds a firing alert while a restarted exporter waits to see the stall again.
        expr: |-
          sum without (node) (node_revision:gpu_regime_engine_stalled:gpus)
          or sum without (node) (last_over_time(node_revision:gpu_regime_engine_stalled:gpus[3m])
            and count_over_time(node_revision:gpu_regime_engine_stalled:gpus[10m:1m]) > 2)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: 'An engine of {{ with $labels.workload_namespace }}{{ . }}/{{ end }}{{ $labels.workload }}{{ with $labels.revision }} revision {{ . }}{{ end }} has stalled'
          description: >-
            {{ $labels.workload }} shows requests in flight and makes no step on {{ $value }} GPU(s). Nodes:
            {{- range printf `topk(5, last_over_time(node_revision:gpu_regime_engine_stalled:gpus{cluster=%q,workload_namespace=%q,workload=%q,revision=%q}[3m]))` (or $labels.cluster "") (or $labels.workload_namespace "") $labels.workload (or $labels.revision "") | query | sortByLabel "node" }} {{ .Labels.node }}{{ end }}.
            Either it hangs, or every client has aborted and its gauges have stayed up. Send it one request: if that gets
            no answer, save stack dumps with py-spy and restart all its ranks.
          runbook_url: docs/runbooks.md#gpuenginestalled
          dashboard_url: *view

      # The latency-bound share of the working time of GPUs that serve a model, given half a GPU's worth
      # of work. Prefill workers and embedding servers are left out.
      - record: revision:gpu_regime_serving_latency:ratio5m
        expr: |-
          sum by (cluster, job, workload_namespace, workload, revision, model, gpu_model) (
            gpu:gpu_regime_owner:info * on (job, instance, uuid, gpu_instance_id) group_left ()
              sum by (job, instance, uuid, gpu_instance_id) (rate(gpu_regime_state_seconds_total{regime="latency"}[5m]))
            and on (job, instance, uuid, gpu_instance_id) (gpu_regime_engine_busy_seconds_total or gpu_regime_decode_observable == 1)
            unless on (job, instance, uuid, gpu_instance_id) gpu_regime_decode_unobservable_info{reason="prefill_role"}
          )
          / (sum by (cluster, job, workload_namespace, workload, revision, model, gpu_model) (
            gpu:gpu_regime_owner:info * on (job, instance, uuid, gpu_instance_id) group_left ()
              sum by (job, instance, uuid, gpu_instance_id) (rate(gpu_regime_state_seconds_total{regime!~"idle|unknown"}[5m]))
            and on (job, instance, uuid, gpu_instance_id) (gpu_regime_engine_busy_seconds_total or gpu_regime_decode_observable == 1)
            unless on (job, instance, uuid, gpu_instance_id) gpu_regime_decode_unobservable_info{reason="prefill_role"}
          ) > 0.5)

      # Set by half an hour above 80%. Cleared at 60%, or by ten minutes with too little work.
      - record: revision:gpu_regime_serving_latency:decided
        expr: |-
          0 * (last_over_time(revision:gpu_regime_serving_latency:ratio5m[15m]) unless last_over_time(revision:gpu_regime_serving_latency:ratio5m[10m]) > 0.6)
          or count_over_time((revision:gpu_regime_serving_latency:ratio5m > 0.8)[30m:1m]) >= 30

      - alert: GpuServingLatencyBound
        expr: |-
          (
            revision:gpu_regime_serving_latency:ratio5m > 0.8
            or (last_over_time(revision:gpu_regime_serving_latency:ratio5m[10m]) and last_over_time(revision:gpu_regime_serving_latency:decided[1d]) > 0)
          )
          unless (
            revision:gpu_regime_decode_dram_active:as_usual
            and last_over_time(revision:gpu_regime_decode_dram_active:as_usual[1d] offset 40m)
          )
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: &latency '{{ with $labels.workload_namespace }}{{ . }}/{{ end }}{{ $labels.workload }}{{ with $labels.revision }} revision {{ . }}{{ end }} is latency-bound'
          description: >-
            {{ $labels.workload }} on {{ $labels.gpu_model }} is latency-bound for {{ $value | humanizePercentage }} of its
            working time: its GPUs mostly wait. Run gpu-regime status on one of its nodes, which names the likely cause.
          runbook_url: docs/runbooks.md#gpuservinglatencybound
          dashboard_url: *view

      - alert: GpuServingLatencyBound
        expr: |-
          (
            revision:gpu_regime_serving_latency:ratio5m > 0.8
            or (last_over_time(revision:gpu_regime_serving_latency:ratio5m[10m]) and last_over_time(revision:gpu_regime_serving_latency:decided[1d]) > 0)
          )
          and last_over_time(revision:gpu_regime_decode_dram_active:as_usual[30m])
        for: 30m
        labels:
          severity: info
        annotations:
          summary: *latency
          description: >-
            {{ $labels.workload }} on {{ $labels.gpu_model }} is latency-bound for {{ $value | humanizePercentage }} of its
            working time, and its dram% is as usual. Give it fewer replicas, a smaller GPU or a MIG instance, which would cost less.
          runbook_url: docs/runbooks.md#gpuservinglatencybound
          dashboard_url: *view

      # A GPU with no engine, or one that only does prefill, has no decode to judge, and is not counted.
      - record: revision:gpu_regime_decode_unobservable:gpus
        expr: |-
          count by (cluster, job, workload_namespace, workload, revision, model, gpu_model, reason) (
            gpu_regime_decode_unobservable_info{reason!~"no_engine|prefill_role"}
            * on (job, instance, uuid, gpu_instance_id) group_left (workload_namespace, workload, revision, model, gpu_model)
              topk by (job, instance, uuid, gpu_instance_id) (1, gpu:gpu_regime_owner:info)
          )

      - alert: GpuDecodeNotObservable
        expr: last_over_time(revision:gpu_regime_decode_unobservable:gpus[5m])
        # A large model takes up to a quarter of an hour to load, and its engine is down until then.
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: 'Decode of {{ with $labels.workload_namespace }}{{ . }}/{{ end }}{{ $labels.workload }}{{ with $labels.revision }} revision {{ . }}{{ end }} cannot be judged'
          description: >-
            Decode of {{ $labels.workload }} cannot be judged on {{ $value }} GPU(s) ({{ $labels.reason }}), so the alerts on
            dram% are blind there. Run gpu-regime doctor on such a node, which gives the fix.
          runbook_url: docs/runbooks.md#gpudecodenotobservable
          dashboard_url: *view

      # The share of the engines' busy time that is judged as decode, given half a GPU's worth of it.
      - record: revision:gpu_regime_engine_judged:ratio5m
        expr: |-
          sum by (cluster, job, workload_namespace, workload, revision, model, gpu_model) (
            gpu:gpu_regime_owner:info * on (job, instance, uuid, gpu_instance_id) group_left ()
              sum by (job, instance, uuid, gpu_instance_id) (rate(gpu_regime_decode_seconds_total[5m]))
            and on (job, instance, uuid, gpu_instance_id) (gpu_regime_engine_busy_seconds_total and gpu_regime_decode_observable == 1)
          )
          / (sum by (cluster, job, workload_namespace, workload, revision, model, gpu_model) (
            gpu:gpu_regime_owner:info * on (job, instance, uuid, gpu_instance_id) group_left ()
              sum by (job, instance, uuid, gpu_instance_id) (rate(gpu_regime_engine_busy_seconds_total[5m]) and gpu_regime_decode_observable == 1)
          ) > 0.5)

      # Set by an hour under 10%, where GpuDecodeDramLow stops judging a busy GPU. Cleared at 15%.
      - record: revision:gpu_regime_engine_judged:decided
        expr: |-
          0 * (last_over_time(revision:gpu_regime_engine_judged:ratio5m[15m]) unless last_over_time(revision:gpu_regime_engine_judged:ratio5m[10m]) < 0.15)
          or count_over_time((revision:gpu_regime_engine_judged:ratio5m < 0.1)[1h:1m]) >= 60

      - alert: GpuDecodeRarelyJudged
        expr: |-
          (
            revision:gpu_regime_engine_judged:ratio5m < 0.1
            or (last_over_time(revision:gpu_regime_engine_judged:ratio5m[10m]) and last_over_time(revision:gpu_regime_engine_judged:decided[1d]) > 0)
          )
          unless ignoring (node) last_over_time(node_revision:gpu_regime_engine_stalled:gpus[10m])
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: 'Decode of {{ with $labels.workload_namespace }}{{ . }}/{{ end }}{{ $labels.workload }}{{ with $labels.revision }} revision {{ . }}{{ end }} is rarely judged'
          description: >-
            Only {{ $value | humanizePercentage }} of the busy time of {{ $labels.workload }} can be judged as decode, so the alerts
            on dram% may miss a fault. Look at its phase shares: long prompts and very short requests are the usual causes.
          runbook_url: docs/runbooks.md#gpudecoderarelyjudged
          dashboard_url: *view

      # Jobs of three GPUs or more, in which three quarters of all but one wait in a collective. A workload
      # with several engines is left out, as replicas do not wait for each other.
      - record: revision:gpu_regime_waiting:gpus
        expr: |-
          count without (instance, uuid, gpu_instance_id, node, gpu, threshold) (
            gpu:gpu_regime_owner:info{workload!="(none)", workload!="(shared)"}
            and on (job, instance, uuid, gpu_instance_id) gpu_regime_advice_info{advice=~"latency_communication|latency_few_sms"}
          )
          >= 0.75 * ((count without (instance, uuid, gpu_instance_id, node, gpu, threshold) (gpu:gpu_regime_owner:info) >= 3) - 1)
          unless on (job, workload_namespace, workload, revision) count by (cluster, job, workload_namespace, workload, revision) (
            group by (cluster, job, workload_namespace, workload, revision, instance, engine_id) (
              gpu_regime_engine_info * on (job, instance, uuid, gpu_instance_id) group_left (workload_namespace, workload, revision)
                topk by (job, instance, uuid, gpu_instance_id) (1, gpu:gpu_regime_owner:info)
            )
          ) > 1

      # The GPUs of such a job that work, or are throttled.
      - record: gpu:gpu_regime_straggling:info
        expr: |-
          group without (instance, uuid, gpu_instance_id, threshold) (
            gpu:gpu_regime_owner:info
            and ignoring (instance, uuid, gpu_instance_id, node, gpu, threshold) revision:gpu_regime_waiting:gpus
            and on (job, instance, uuid, gpu_instance_id)
              (gpu_regime_state{regime=~"compute|memory|balanced"} == 1 or gpu_regime_advice_info{advice="throttled"})
          )

      - alert: GpuStraggler
        # Ranks take turns at being last, and at writing checkpoints. A straggler is the same one each time.
        expr: count without (gpu) (count_over_time(gpu:gpu_regime_straggling:info[15m:1m]) >= 9)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: '{{ with $labels.workload_namespace }}{{ . }}/{{ end }}{{ $labels.workload }} waits for {{ $labels.node }}'
          description: >-
            Most GPUs of {{ $labels.workload }} wait, while {{ $value }} on {{ $labels.node }} work or are throttled: GPU
            {{- range printf `topk(5, last_over_time(gpu:gpu_regime_straggling:info{cluster=%q,node=%q,workload=%q}[15m]))` (or $labels.cluster "") $labels.node $labels.workload | query | sortByLabel "gpu" }} {{ .Labels.gpu }}{{ end }}.
            Run gpu-regime status on that node, and compare its clocks with the others'.
          runbook_url: docs/runbooks.md#gpustraggler

  # The two pages that go on firing when a node's exporter has gone, for a week after its last word.
  # Their `for` is the least whose state Prometheus restores after a restart (--rules.alert.for-grace-period).
  - name: gpu-regime.faults
    interval: 30s
    rules:
      # 1 during planned driver work.
      - record: node:gpu_regime_nvml_released:max
        expr: |-
          max by (cluster, job, node) (label_replace(label_join(
            gpu_regime_nvml_released,
          "node", "|", "node", "instance"), "node", "$1", "node", "[|]?([^|]+).*"))

      # Nodes that kube-state-metrics knew and, while it is running, knows no more.
      - record: node:gpu_regime_node_deleted:info
        expr: |-
          group by (cluster, node) (last_over_time(kube_node_info[6h]))
          unless on (cluster, node) kube_node_info and on (cluster) kube_node_info

      # The GPUs that a node should have, or else those that it lists.
      - record: node:gpu_regime_gpus_expected:count
        expr: |-
          max by (cluster, job, node) (label_replace(label_join(
            max by (cluster, job, node, instance) (gpu_regime_gpus_expected) or count by (cluster, job, node, instance) (gpu_regime_gpu_up),
          "node", "|", "node", "instance"), "node", "$1", "node", "[|]?([^|]+).*"))

      - record: node:gpu_regime_gpus_answering:count
        expr: |-
          max by (cluster, job, node) (label_replace(label_join(
            sum by (cluster, job, node, instance) (gpu_regime_gpu_up) or 0 * max by (cluster, job, node, instance) (gpu_regime_gpus_expected),
          "node", "|", "node", "instance"), "node", "$1", "node", "[|]?([^|]+).*"))

      # How many answered before a loss in the last hour. A card that a reboot takes off the bus is no longer
      # expected, which is no cure.
      - record: node:gpu_regime_gpus_before_loss:count
        expr: |-
          max_over_time(node:gpu_regime_gpus_answering:count[1h])
          > max_over_time(node:gpu_regime_gpus_answering:count[2m])
          <= node:gpu_regime_gpus_expected:count

      # Set to that number. Cleared when as many answer again, or the node is deleted or retired.
      - record: node:gpu_regime_gpus_before_loss:decided
        expr: |-
          0 * max_over_time(node:gpu_regime_gpus_before_loss:count[7d]) and on (cluster, node) (
            node:gpu_regime_gpus_answering:count >= max_over_time(node:gpu_regime_gpus_before_loss:count[7d])
            or node:gpu_regime_node_deleted:info or gpu_regime_node_retired
          )
          or node:gpu_regime_gpus_before_loss:count >= max_over_time(node:gpu_regime_gpus_before_loss:count[7d])

      # The GPUs that are expected or were there before, less those that answer, where that is above 0.
      - record: node:gpu_regime_gpus_missing:count
        expr: |-
          (last_over_time(node:gpu_regime_gpus_before_loss:decided[7d]) > node:gpu_regime_gpus_expected:count or node:gpu_regime_gpus_expected:count)
          - node:gpu_regime_gpus_answering:count > 0

      # Set by two minutes of that, since a node that shuts down can lose its GPUs before its exporter.
      # Cleared when the node reports with none missing, under any job, or is deleted or retired.
      - record: node:gpu_regime_gpus_lost:decided
        expr: |-
          0 * last_over_time(node:gpu_regime_gpus_missing:count[7d]) and on (cluster, node) (
            (node:gpu_regime_gpus_expected:count unless node:gpu_regime_gpus_missing:count)
            or node:gpu_regime_node_deleted:info or gpu_regime_node_retired
          )
          or (node:gpu_regime_gpus_missing:count and node:gpu_regime_gpus_missing:count offset 2m)

      - alert: GpuLost
        # A driver build and a reboot fit in two hours.
        expr: |-
          (node:gpu_regime_gpus_missing:count or last_over_time(node:gpu_regime_gpus_lost:decided[7d]) > 0)
          unless last_over_time(node:gpu_regime_nvml_released:max[2h]) == 1
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.node }} has lost a GPU'
          description: >-
            {{ $value }} GPU(s) on {{ $labels.node }} do not answer. Cordon the node, and look for Xid errors in its kernel log.
            Recent workloads there:
            {{- range printf `topk(5, group by (workload_namespace, workload) (last_over_time(gpu:gpu_regime_owner:info{cluster=%q,node=%q}[1h])))` (or $labels.cluster "") $labels.node | query | sortByLabel "workload" }} {{ with .Labels.workload_namespace }}{{ . }}/{{ end }}{{ .Labels.workload }}{{ else }} none known{{ end }}.
          runbook_url: docs/runbooks.md#gpulost

      # GPUs whose lock outlived its test, nodes whose journal is damaged, and GPUs whose exporter vanished in
      # mid-test and has had no successor on the node to answer for them.
      - record: node:gpu_regime_clocks_suspect:count
        expr: |-
          max by (cluster, job, node) (label_replace(label_join(
            sum by (cluster, job, node, instance) (gpu_regime_perturbation_restore_pending) > 0
            or max by (cluster, job, node, instance) (gpu_regime_perturbation_journal_damaged) > 0
            or sum by (cluster, job, node, instance) (last_over_time(gpu_regime_perturbation_active[10m])) > 0
              unless on (cluster, job, instance) gpu_regime_perturbation_restore_pending
              unless on (cluster, job, node) gpu_regime_perturbation_restore_pending{node!=""}
              unless on (cluster, job, instance) last_over_time(gpu_regime_last_sample_timestamp_seconds{node!=""}[10m])
                < on (cluster, job, node) group_left () max by (cluster, job, node) (last_over_time(gpu_regime_last_sample_timestamp_seconds[10m])),
          "node", "|", "node", "instance"), "node", "$1", "node", "[|]?([^|]+).*"))

      # Nodes whose exporter would know of a lock. A pod with no journal learns of one from the API server.
      - record: node:gpu_regime_clocks_known:info
        expr: |-
          group by (cluster, job, node) (label_replace(label_join(
            gpu_regime_perturbation_restore_pending unless on (cluster, job, instance) gpu_regime_source_up{source="apiserver"} == 0,
          "node", "|", "node", "instance"), "node", "$1", "node", "[|]?([^|]+).*"))

      # Cleared when such an exporter reports no lock, under any job, or the node is deleted or retired.
      - record: node:gpu_regime_clocks_suspect:decided
        expr: |-
          0 * last_over_time(node:gpu_regime_clocks_suspect:count[7d]) and on (cluster, node) (
            (node:gpu_regime_clocks_known:info unless node:gpu_regime_clocks_suspect:count)
            or node:gpu_regime_node_deleted:info or gpu_regime_node_retired
          )
          or node:gpu_regime_clocks_suspect:count

      - alert: GpuClocksNotRestored
        expr: |-
          (node:gpu_regime_clocks_suspect:count and node:gpu_regime_clocks_known:info)
          or last_over_time(node:gpu_regime_clocks_suspect:decided[7d]) > 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: 'A clock test may have left GPUs on {{ $labels.node }} slow'
          description: >-
            At least {{ $value }} GPU(s) on {{ $labels.node }} may still be locked to a low clock: a restore failed, the journal
            is damaged, or the exporter vanished in mid-test. Run gpu-regime restore-clocks on the node.
            Recent workloads there:
            {{- range printf `topk(5, group by (workload_namespace, workload) (last_over_time(gpu:gpu_regime_owner:info{cluster=%q,node=%q}[1h])))` (or $labels.cluster "") $labels.node | query | sortByLabel "workload" }} {{ with .Labels.workload_namespace }}{{ . }}/{{ end }}{{ .Labels.workload }}{{ else }} none known{{ end }}.
          runbook_url: docs/runbooks.md#gpuclocksnotrestored

  - name: gpu-regime.nodes
    interval: 30s
    rules:
      # The worst GPU's share of time throttled by heat or its power supply. The other limits hold by design.
      - record: node:gpu_regime_throttled_seconds:max_rate5m
        expr: |-
          max by (cluster, job, node, reason) (label_replace(label_join(
            rate(gpu_regime_throttled_seconds_total{reason!~"power_cap|board_limit|reliability"}[5m]) > 0,
          "node", "|", "node", "instance"), "node", "$1", "node", "[|]?([^|]+).*"))

      # Set by a quarter of an hour above 10%. Cleared at 2%.
      - record: node:gpu_regime_throttled:decided
        expr: |-
          0 * (last_over_time(node:gpu_regime_throttled_seconds:max_rate5m[5m]) unless node:gpu_regime_throttled_seconds:max_rate5m > 0.02)
          or count_over_time((node:gpu_regime_throttled_seconds:max_rate5m > 0.1)[15m:1m]) >= 15

      - alert: GpuThrottled
        expr: |-
          node:gpu_regime_throttled_seconds:max_rate5m > 0.1
          or (node:gpu_regime_throttled_seconds:max_rate5m and last_over_time(node:gpu_regime_throttled:decided[1d]) > 0)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: 'A GPU on {{ $labels.node }} is throttled'
          description: >-
            A GPU on {{ $labels.node }} is held below its clocks ({{ $labels.reason }}) for {{ $value | humanizePercentage }} of
            the time. Check cooling and power before tuning anything.
            Recent workloads there:
            {{- range printf `topk(5, group by (workload_namespace, workload) (last_over_time(gpu:gpu_regime_owner:info{cluster=%q,node=%q}[1h])))` (or $labels.cluster "") $labels.node | query | sortByLabel "workload" }} {{ with .Labels.workload_namespace }}{{ . }}/{{ end }}{{ .Labels.workload }}{{ else }} none known{{ end }}.
          runbook_url: docs/runbooks.md#gputhrottled

      # Targets that are down, and answered as the exporter within the hour.
      - record: instance:gpu_regime_exporter:went_down
        expr: group by (cluster, job, instance) (up == 0 and on (cluster, job, instance) last_over_time(gpu_regime_build_info[1h]))

      # Targets that have answered as the exporter, or are in a job named for it.
      - record: instance:gpu_regime_exporter:up
        expr: |-
          max by (cluster, job, node, instance) (label_replace(label_join(
            (up and on (job, instance) (last_over_time(gpu_regime_build_info[1h]) or last_over_time(instance:gpu_regime_exporter:went_down[7d])))
            or (up{job=~".*gpu-regime.*", job!~".*gpu-regime.*fleet"} unless on (job, instance) last_over_time(gpu_regime_fleet_stale[7d])),
          "node", "|", "node", "instance"), "node", "$1", "node", "[|]?([^|]+).*"))

      - alert: GpuRegimeExporterDown
        expr: max without (instance) (instance:gpu_regime_exporter:up) == 0 unless last_over_time(node:gpu_regime_nvml_released:max[2h]) == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: 'The exporter on {{ $labels.node }} is down'
          description: >-
            Prometheus cannot scrape gpu-regime on {{ $labels.node }}, so its GPUs are unwatched. Read the target's error in
            Prometheus, then the exporter's log.
            Recent workloads there:
            {{- range printf `topk(5, group by (workload_namespace, workload) (last_over_time(gpu:gpu_regime_owner:info{cluster=%q,node=%q}[1h])))` (or $labels.cluster "") $labels.node | query | sortByLabel "workload" }} {{ with .Labels.workload_namespace }}{{ . }}/{{ end }}{{ .Labels.workload }}{{ else }} none known{{ end }}.
          runbook_url: docs/runbooks.md#gpuregimeexporterdown

      - alert: GpuRegimeExporterStale
        # It looks for a change and not at the age, so a node's wall clock may be wrong. Lost GPUs are GpuLost's.
        expr: |-
          group by (cluster, job, node) (label_replace(label_join(
            gpu_regime_build_info unless on (cluster, job, instance) (
              changes(gpu_regime_last_sample_timestamp_seconds[2m]) > 0
              or gpu_regime_nvml_released == 1
              or gpu_regime_gpu_up == 0
              or (gpu_regime_gpus_expected > 0 unless on (cluster, job, instance) gpu_regime_gpu_up)
            ),
          "node", "|", "node", "instance"), "node", "$1", "node", "[|]?([^|]+).*"))
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: 'The exporter on {{ $labels.node }} reads no GPU'
          description: 'gpu-regime on {{ $labels.node }} answers scrapes, and has no new GPU samples. Run gpu-regime doctor there.'
          runbook_url: docs/runbooks.md#gpuregimeexporterstale

      - alert: GpuRegimeSourceDown
        expr: |-
          max by (cluster, job, node, source) (label_replace(label_join(
            last_over_time(gpu_regime_source_up{source!="nvml"}[5m])
            unless on (cluster, job, instance) last_over_time(gpu_regime_nvml_released[5m]) == 1,
          "node", "|", "node", "instance"), "node", "$1", "node", "[|]?([^|]+).*")) == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: 'The exporter on {{ $labels.node }} cannot read {{ $labels.source }}'
          description: >-
            gpu-regime on {{ $labels.node }} cannot read {{ $labels.source }}, so it works from weaker evidence or may miss new
            pods. Read its log, which has the cause.
          runbook_url: docs/runbooks.md#gpuregimesourcedown

      - alert: GpuRegimeConfigReloadFailed
        expr: |-
          max by (cluster, job, node) (label_replace(label_join(
            last_over_time(gpu_regime_config_last_reload_successful[5m])
            and on (cluster, job, instance) last_over_time(gpu_regime_build_info[5m]),
          "node", "|", "node", "instance"), "node", "$1", "node", "[|]?([^|]+).*")) == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: 'The exporter on {{ $labels.node }} refuses its config'
          description: >-
            gpu-regime on {{ $labels.node }} runs on older settings, and would not survive a restart. Run gpu-regime
            check-config on the file.
          runbook_url: docs/runbooks.md#gpuregimeconfigreloadfailed

  # The verdicts of `gpu-regime fleet`. Each rule takes the greatest over the service's copies, so that two
  # make one alert. A scrape that adds its own `cluster` moves the workload's to `exported_cluster`.
  - name: gpu-regime.fleet
    interval: 30s
    rules:
      # 1 where a copy has read Prometheus whole in its last pass, and 0 where all are stale or down.
      - record: cluster:gpu_regime_fleet_working:max
        expr: max by (cluster) (1 - gpu_regime_fleet_stale or 0 * up{job=~".*gpu-regime.*fleet"})

      - alert: GpuRegimeFleetDown
        # A service that was there in the last week does not work; or GPUs decode and none is judging; or a
        # workload's series have stopped arriving for longer than when it is merely deleted.
        expr: |-
          group by (cluster) (last_over_time(cluster:gpu_regime_fleet_working:max[7d])) unless on (cluster) cluster:gpu_regime_fleet_working:max == 1
          or on () group by () (last_over_time(revision:gpu_regime_decode_dram_active:ratio5m[1d]))
            unless on () (cluster:gpu_regime_fleet_working:max == 1 unless on () max(gpu_regime_fleet_workloads) == 0)
          or on () group by (cluster) (min without (instance, pod) (min_over_time(gpu_regime_workload_stale[15m]) and gpu_regime_workload_stale) == 1)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The fleet service is not judging workloads
          description: >-
            GpuDecodeSlower, GpuReplicaSlow, GpuWorkloadSaturated and the rollout gates need gpu-regime fleet.
            {{ if query `gpu_regime_fleet_workloads == 0` }}It finds no engine's series. Check its Prometheus URL and selector.
            {{- else if query `gpu_regime_fleet_stale == 1` }}It cannot read Prometheus, so its verdicts are stale. Read its log, which has the cause.
            {{- else if query `gpu_regime_workload_stale == 1` }}Some workloads' series no longer arrive, so their verdicts are stale. Check that their cluster still sends to Prometheus.
            {{- else }}It is not installed, or cannot be scraped. Set the chart's fleet.prometheusUrl, or read the target's error in Prometheus.
            {{- end }}
          runbook_url: docs/runbooks.md#gpuregimefleetdown

      # 1 for workloads that have a baseline and are not stale, and 0 for all others that serve a model.
      - record: workload:gpu_regime_fleet_judged:max
        expr: |-
          max by (cluster, workload_namespace, workload) (label_replace(
            (1 + 0 * gpu_regime_workload_slower unless ignoring (revision) gpu_regime_workload_stale == 1) or 0 * gpu_regime_workload_judged,
          "cluster", "$1", "exported_cluster", "(.+)"))
          or on (workload_namespace, workload) 0 * group by (cluster, workload_namespace, workload) (batch:gpu_regime_decode_seconds:rate2m)

      # Set to the slowdown, or to 1 while that is not known. A stale copy is heard only if none is fresh.
      # A revision that has gone is cleared only while the service of its cluster works, so no restart ends a page.
      - record: revision:gpu_regime_fleet_slower:decided
        expr: |-
          max by (cluster, workload_namespace, workload, revision, model, gpu_model) (label_replace(
            (gpu_regime_workload_slower * gpu_regime_workload_slowdown_ratio or gpu_regime_workload_slower)
            unless on (job, instance) (gpu_regime_fleet_stale == 1 and on (cluster, job) gpu_regime_fleet_stale == 0)
            or 0 * last_over_time(gpu_regime_workload_slower_info[1d]) and on () gpu_regime_fleet_stale == 0
            unless on (cluster) (last_over_time(gpu_regime_fleet_stale[1d]) unless on (cluster) gpu_regime_fleet_stale == 0),
          "cluster", "$1", "exported_cluster", "(.+)"))

      - alert: GpuDecodeSlower
        expr: last_over_time(revision:gpu_regime_fleet_slower:decided[1d]) > 0
        for: 0m
        labels:
          severity: critical
        annotations:
          summary: 'Decode of {{ with $labels.workload_namespace }}{{ . }}/{{ end }}{{ $labels.workload }}{{ with $labels.revision }} revision {{ . }}{{ end }} is slower'
          description: >-
            At like load, the inter-token latency of {{ $labels.workload }} is
            {{ if ge $value 1.05 }}{{ $value | printf "%.2f" }} times{{ else }}not yet seen to be back at{{ end }} its baseline's.
            {{ range printf `topk(1, gpu_regime_workload_slower_info{workload_namespace=%q,workload=%q,revision=%q,model=%q,gpu_model=%q})` (or $labels.workload_namespace "") $labels.workload (or $labels.revision "") (or $labels.model "") (or $labels.gpu_model "") | query -}}
            Cause: {{ .Labels.reason }}. {{ .Labels.first_step }}{{ else }}If this revision is new, roll it back.{{ end }}
          runbook_url: docs/runbooks.md#gpudecodeslower
          dashboard_url: *view

      - alert: GpuReplicaSlow
        # A stale copy is heard only if none is fresh. The second line bridges a restart of the service.
        expr: |-
          max by (cluster, workload_namespace, workload, revision, model, gpu_model, replica, workload_pod, node) (label_replace(label_replace(
            gpu_regime_workload_replica_slowdown_ratio unless on (job, instance) (gpu_regime_fleet_stale == 1 and on (cluster, job) gpu_regime_fleet_stale == 0)
            or last_over_time(gpu_regime_workload_replica_slowdown_ratio[15m]) unless on () gpu_regime_fleet_stale == 0,
          "cluster", "$1", "exported_cluster", "(.+)"), "node", "$1", "exported_node", "(.+)"))
        for: 0m
        labels:
          severity: warning
        annotations:
          summary: 'A replica of {{ with $labels.workload_namespace }}{{ . }}/{{ end }}{{ $labels.workload }}{{ with $labels.node }} on {{ . }}{{ end }} is slow'
          description: >-
            At like load, the inter-token latency of {{ or $labels.workload_pod $labels.replica }} is {{ $value | printf "%.2f" }} times
            that of the other replicas of {{ $labels.workload }}.
            {{ range printf `topk(1, gpu_regime_workload_replica_slow_info{workload_namespace=%q,workload=%q,replica=%q})` (or $labels.workload_namespace "") $labels.workload (or $labels.replica "") | query -}}
            Cause: {{ .Labels.reason }}. {{ .Labels.first_step }}{{ else }}Look on its node for throttling, or for a neighbour that takes the CPU.{{ end }}
          runbook_url: docs/runbooks.md#gpureplicaslow
          dashboard_url: *view

      - alert: GpuWorkloadSaturated
        expr: |-
          max by (cluster, workload_namespace, workload, model, gpu_model) (label_replace(
            gpu_regime_workload_saturated unless on (job, instance) (gpu_regime_fleet_stale == 1 and on (cluster, job) gpu_regime_fleet_stale == 0)
            or last_over_time(gpu_regime_workload_saturated[15m]) unless on () gpu_regime_fleet_stale == 0,
          "cluster", "$1", "exported_cluster", "(.+)")) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: 'Requests queue at {{ with $labels.workload_namespace }}{{ . }}/{{ end }}{{ $labels.workload }}'
          description: >-
            Requests for {{ $labels.workload }} wait in a queue, so their first token is late.
            {{ range printf `topk(1, gpu_regime_workload_saturated_info{workload_namespace=%q,workload=%q,model=%q,gpu_model=%q})` (or $labels.workload_namespace "") $labels.workload (or $labels.model "") (or $labels.gpu_model "") | query -}}
            Shortage: {{ .Labels.shortage }}. {{ .Labels.first_step }}{{ else }}Open its view in the fleet service, which names the shortage, or add a replica.{{ end }}
          runbook_url: docs/runbooks.md#gpuworkloadsaturated
          dashboard_url: *view

      - alert: GpuDecodeNotObservable
        # A baseline needs an hour of traffic, and this workload has had requests for most of three.
        expr: |-
          max by (cluster, workload_namespace, workload, model, gpu_model) (label_replace(
            gpu_regime_workload_judged and count_over_time((gpu_regime_workload_requests_per_second > 0)[3h:5m]) >= 24,
          "cluster", "$1", "exported_cluster", "(.+)")) == 0
        for: 30m
        labels:
          severity: info
          reason: no_baseline
        annotations:
          summary: '{{ with $labels.workload_namespace }}{{ . }}/{{ end }}{{ $labels.workload }} has no baseline'
          description: >-
            {{ $labels.workload }} serves requests and has no baseline, so GpuDecodeSlower cannot fire for it. Open its view in
            the fleet service, which says what is missing.
          runbook_url: docs/runbooks.md#gpudecodenotobservable
          dashboard_url: *view

      - alert: GpuRegimeConfigReloadFailed
        expr: min by (cluster) (gpu_regime_config_last_reload_successful and on (job, instance) gpu_regime_fleet_stale) == 0
        for: 10m
        labels:
          severity: warning
          node: (fleet)
        annotations:
          summary: The fleet service refuses its config
          description: gpu-regime fleet runs on older settings, and would not survive a restart. Run gpu-regime check-config on the file.
          runbook_url: docs/runbooks.md#gpuregimeconfigreloadfailed

      # Public, and what rollout gates read: a revision's inter-token latency over that of the revisions beside
      # it, at like load. It is absent while the service is stale, and while a slowdown could hide on any model.
      - record: rollout:gpu_regime_decode_slowdown:conclusive
        expr: |-
          max by (cluster, workload_namespace, workload, revision, model, gpu_model) (label_replace(
            (
              gpu_regime_workload_rollout_slowdown_ratio >= 1.15
              or gpu_regime_workload_rollout_slowdown_ratio unless ignoring (model, gpu_model) gpu_regime_workload_rollout_conclusive == 0
            )
            unless on (job, instance) gpu_regime_fleet_stale == 1,
          "cluster", "$1", "exported_cluster", "(.+)"))
