// One row for each GPU.

import { label, meter, timeline } from "./charts.js";
import { details } from "./details.js";
import { html } from "./dom.js";
import { MARKS, urgent } from "./notices.js";
import { ABSENT, anchor, gpuName, isInstance, joined, percent, span } from "./words.js";

// A young daemon has little history, so its timeline starts short and grows in these steps.
const TIMELINE_STEPS_SECONDS = [120, 300];

// `lead` is the GPU whose notice is told in full above the table, if any is.
export function table(node, opened, lead) {
  if (node.gpus.length === 0) return [];
  const oldest = Math.min(node.time, ...node.gpus.map((gpu) => gpu.timeline[0]?.start ?? node.time));
  const seconds = TIMELINE_STEPS_SECONDS.find((step) => node.time - oldest <= step) ?? node.timeline_seconds;
  const heading = (name, ...text) => html("span", { class: name }, text);
  return [
    html("div", { class: "row headings", "aria-hidden": "true" },
      heading("which", "GPU"), heading("workload", "Workload"), heading("regime", "Regime"),
      heading("history", html("span", {}, `${span(seconds)} ago`), html("span", {}, "now")),
      heading("pipe", "Compute"), heading("dram", "DRAM"), heading("decode", "Decode dram%")),
    node.gpus.map((gpu) => {
      const [id, open] = [anchor(gpu), opened.has(anchor(gpu))];
      const states = ["gpu", gpu.notices.find(urgent)?.severity, isInstance(gpu) && "instance", gpu.paused && "paused", open && "open"];
      return html("article", { id, class: states.filter(Boolean).join(" "), "aria-label": gpuName(gpu) },
        html("div", { class: "row", "data-toggle": id }, row(gpu, open, node, seconds)),
        open && html("div", { class: "details" }, details(gpu, node, seconds, gpu === lead)));
    }),
  ];
}

function cell(name, title, main, ...below) {
  return html("span", { class: name },
    title != null && html("span", { class: "title" }, `${title} `),
    html("span", { class: "main" }, main), " ", below);
}

const small = (text) => html("small", {}, text);

function row(gpu, open, node, seconds) {
  const ratio = (name, title, value, about = "") => (value == null
    ? cell(`${name} absent`, title, ABSENT)
    : cell(name, title, about + percent(value), gpu.paused ? small("paused") : meter(value)));
  const worst = gpu.notices.find(urgent);
  const estimated = gpu.source === "nvml";
  return [
    html("button", { type: "button", class: "which", "aria-expanded": `${open}` },
      html("span", { class: "main" }, gpuName(gpu)), " ",
      worst ? html("b", { class: "mark" }, MARKS[worst.severity]) : small(gpu.mig_profile)),
    cell("workload", null, gpu.words.workload ?? ABSENT,
      small(joined(worst && gpu.mig_profile, gpu.workload.revision, gpu.workload.model))),
    regime(gpu),
    html("span", { class: "history" }, (gpu.regime != null || gpu.timeline.length > 0) && timeline(gpu.timeline, node.time, seconds)),
    ratio("pipe", "Compute", gpu.compute_active_ratio),
    ratio("dram", estimated ? "DRAM, estimate" : "DRAM", gpu.dram_active_ratio, estimated ? "≈" : ""),
    decode(gpu),
    // What users get comes before what the GPU does.
    html("p", { class: "why" }, gpu.words.serving && html("b", {}, `${gpu.words.serving}. `),
      gpu.paused && gpu.reason && "Before the lock: ", gpu.reason ?? gpu.fault,
      gpu.estimate_note && gpu.regime !== "idle" && ` NVML measures memory utilisation at ${percent(gpu.nvml.memory_busy_ratio)}.`),
  ];
}

function regime(gpu) {
  const { phase, locked_mhz: mhz, restore_pending: pending } = gpu.clock_test;
  const lock = mhz != null && html("small", { class: "locked" }, `${pending ? "may be locked" : "locked"} at ${mhz} MHz`);
  if (!gpu.up) return cell("regime", null, "no answer", lock);
  if (gpu.regime == null) return cell("regime", null, "split by MIG", lock);
  // One remark at most, so that the row keeps its height.
  const remark = [
    phase && "clock test running",
    gpu.source === "nvml" && "estimate",
    gpu.disagreements.length > 0 && "methods disagree",
    gpu.below_roof && "below the roof",
  ].find(Boolean);
  return cell("regime", null, label(gpu.regime), lock || small(joined(`${gpu.confidence} confidence`, remark)));
}

const BLINDNESS = {
  no_engine: "no engine", engine_down: "engine down", prefill_role: "prefill only",
  no_phase: "phase not shown", no_dram: "no DRAM figure", contradictory: "counters disagree",
};

function decode({ decode: health, paused, words }) {
  const title = "Decode dram%";
  if (health?.stalled) return cell("decode low", title, "stalled");
  if (health?.dram_active_ratio == null) {
    const why = health && (BLINDNESS[health.unobservable_cause] ?? (paused ? "paused" : "no decode to judge"));
    return cell("decode absent", title, why ?? ABSENT);
  }
  const { dram_active_ratio: ratio, threshold_ratio: threshold, below_threshold: low } = health;
  const [now, limit] = words.decode_dram;
  return cell(`decode ${low ? "low" : ""}`, title,
    [`${health.source === "nvml" ? "≈" : ""}${now} `, small(`${low ? "under" : now === limit ? "at" : "over"} ${limit}`)],
    paused ? small("paused") : meter(ratio, threshold));
}
