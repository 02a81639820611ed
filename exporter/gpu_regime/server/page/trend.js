// The last minutes of a GPU's decode, beside what it was before it changed.

import { html, svg } from "./dom.js";
import { ABSENT, exactPercent, figure, joined, milliseconds, percent, since, span } from "./words.js";

const LATENCY = ["inter_token_seconds", "Inter-token latency", milliseconds];
const DECODE_ONLY = ["token_seconds", "Time per token, decode only", milliseconds];
const OTHERS = [
  ["batch_size", "Batch", figure],
  ["tokens_per_second", "Tokens a second", figure],
  ["dram_active_ratio", "Decode dram%", percent],
];
// The daemon adds a point every 5 s, or every tick if that is longer.
const FRESH_SECONDS = 35;

export function trend(gpu, now, seconds) {
  const { change } = gpu.trend;
  const isKnown = ([name]) => gpu.trend[name].some((each) => each != null);
  const charts = [isKnown(LATENCY) ? LATENCY : DECODE_ONLY, ...OTHERS].filter(isKnown)
    .map((each) => chart(gpu, each, now, seconds));
  if (charts.length === 0) return null;
  const revised = change && change.before.revision !== change.now.revision;
  return [
    html("div", { class: "charts" }, charts),
    change && html("p", { class: "quiet" },
      `${revised ? `Revision ${change.now.revision ?? ABSENT}, after ${change.before.revision ?? ABSENT},` : "Changed"} ${since(change.since, now)}`),
  ];
}

function chart({ trend: past, decode, source, paused }, [name, title, worded], now, seconds) {
  const points = past.time.map((time, index) => [time, past[name][index]]).filter(([time]) => time >= now - seconds);
  const [lastTime, last] = points.findLast(([, value]) => value != null) ?? [];
  const before = past.change?.before[name];
  const isDram = name === "dram_active_ratio";
  const threshold = isDram ? decode?.threshold_ratio : null;
  const top = isDram ? 1 : roundedUp(Math.max(before ?? 0, ...points.map(([, value]) => value ?? 0)) * 1.05);
  const x = (time) => (100 * (1 - (now - time) / seconds)).toFixed(2);
  const y = (value) => (100 * (1 - value / top)).toFixed(2);
  // Each stretch starts with a step of no length, so that a lone point shows as a dot.
  const path = points.map(([time, value], index) =>
    (value == null ? "" : `${points[index - 1]?.[1] == null ? "M" : "L"}${x(time)} ${y(value)}h0`)).join("");
  const changedAt = past.change && Math.max(x(past.change.since), 0);
  const about = isDram && source === "nvml" ? "≈" : "";
  const current = paused ? "paused" : now - lastTime < FRESH_SECONDS ? about + worded(last) : ABSENT;
  const was = before != null && `was ${about}${worded(before)}`;
  return html("figure", {},
    html("figcaption", {}, html("span", {}, title), " ", html("b", {}, current), " ", was && html("span", { class: "was" }, was)),
    html("div", { class: "axis" }, html("span", {}, worded(top)), html("span", {}, "0")),
    svg("svg", { class: "past", viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": joined(title, current, was) },
      changedAt != null && svg("rect", { class: "changed", x: changedAt, width: 100 - changedAt, height: 100 }),
      threshold != null && svg("path", { class: "threshold", d: `M0 ${y(threshold)}H100` }),
      svg("path", { class: "values", d: path })),
    html("div", { class: "times" }, html("span", {}, `${span(seconds)} ago`),
      threshold != null && html("span", {}, `threshold ${exactPercent(threshold)}`), html("span", {}, "now")));
}

function roundedUp(value) {
  const decade = 10 ** Math.floor(Math.log10(value || 1));
  return decade * [1, 1.5, 2, 3, 5, 10].find((step) => step * decade >= value);
}
