// The drawings. Each also says in words what it shows, for screen readers.

import { html, svg } from "./dom.js";
import { ABSENT, figure, joined, milliseconds, percent, regimeName, since, span, time } from "./words.js";

const within = (ratio) => Math.min(Math.max(ratio, 0), 1);
const share = (ratio) => `${(100 * within(ratio)).toFixed(2)}%`;

function picture(name, label, attributes, ...children) {
  return svg("svg", { class: name, role: "img", "aria-label": label, ...attributes }, children);
}

function band(regime, box, ...children) {
  // An idle stretch is a thin line, which needs no texture to tell it from work.
  const [y, height] = regime === "idle" ? ["40%", "20%"] : [0, "100%"];
  return svg("g", { class: regime }, children,
    svg("rect", { ...box, y, height, class: "fill" }),
    svg("rect", { ...box, y, height, fill: `url(#texture-${regime})` }));
}

export function label(regime) {
  const swatch = svg("svg", { class: "swatch", "aria-hidden": "true" }, band(regime, { width: "100%" }));
  return html("span", { class: "label" }, swatch, regimeName(regime));
}

export function timeline(spans, now, seconds) {
  const from = now - seconds;
  const seen = spans.filter((each) => each.end > from);
  const told = seen.slice(-3).map((each) => `${regimeName(each.regime)} for ${span(each.end - each.start)}`);
  return picture("timeline", told.join(", then ") || "nothing seen yet", {},
    seen.map(({ start, end, regime }) => {
      const left = Math.max(start, from);
      const box = { x: share((left - from) / seconds), width: share((end - left) / seconds) };
      return band(regime, box, svg("title", {}, `${regimeName(regime)}, ${time(start)} to ${time(end)}`));
    }));
}

export function meter(ratio, threshold = null) {
  return svg("svg", { class: "meter", "aria-hidden": "true" },
    svg("rect", { class: "track", y: 4, height: 6, rx: 3, width: "100%" }),
    svg("rect", { class: "level", y: 4, height: 6, rx: 3, width: share(ratio) }),
    threshold != null && svg("line", { x1: share(threshold), x2: share(threshold), y1: 0, y2: 14 }));
}

// Both plots share one frame. x and y take a share of their axis.
const [LEFT, RIGHT, TOP, BOTTOM] = [48, 286, 10, 182];
const x = (ratio) => +(LEFT + within(ratio) * (RIGHT - LEFT)).toFixed(1);
const y = (ratio) => +(BOTTOM - within(ratio) * (BOTTOM - TOP)).toFixed(1);
const points = (pairs) => pairs.map(([across, up]) => `${x(across)},${y(up)}`).join(" ");
const words = (text, left, top, anchor, name = null) =>
  svg("text", { x: left, y: top, "text-anchor": anchor, class: name }, text);

function plot(label, across, up, ...children) {
  return picture("plot", label, { viewBox: "0 0 304 218" },
    svg("rect", { class: "frame", x: LEFT, y: TOP, width: RIGHT - LEFT, height: BOTTOM - TOP }),
    across.ticks.map(([at, text]) => words(text, x(at), BOTTOM + 14, "middle")),
    up.ticks.map(([at, text]) => words(text, LEFT - 5, y(at) + 3.5, "end")),
    words(across.title, x(0.5), BOTTOM + 31, "middle"),
    svg("text", { transform: `translate(10 ${y(0.5)}) rotate(-90)`, "text-anchor": "middle" }, up.title),
    children);
}

const dot = (across, up) => svg("circle", { class: "here", cx: x(across), cy: y(up), r: 5.5 });

export function plane(gpu, rule) {
  const { low_ratio: low, balanced_ratio: both, roof_ratio: roof } = rule;
  const [dram, compute] = [gpu.dram_active_ratio, gpu.compute_active_ratio];
  const regions = [
    ["latency", [low / 2, low - 0.1], [[0, 0], [low, 0], [low, low], [0, low]]],
    ["memory", [0.82, 0.42], [[low, 0], [1, 0], [1, both], [both, both], [low, low]]],
    ["compute", [0.3, 0.9], [[0, low], [low, low], [both, both], [both, 1], [0, 1]]],
    ["balanced", [(1 + both) / 2, 0.9], [[both, both], [1, both], [1, 1], [both, 1]]],
  ];
  const ticks = [0, low, roof, 1].map((at) => [at, percent(at)]);
  // With one figure alone, the GPU is somewhere along a line.
  const line = compute == null ? [[dram, 0], [dram, 1]] : [[0, compute], [1, compute]];
  return plot(`DRAM ${percent(dram)}, compute ${percent(compute)}`,
    { title: "DRAM activity", ticks }, { title: "busiest arithmetic pipe", ticks },
    regions.map(([regime, [across, up], corners]) => svg("g", { class: regime },
      svg("polygon", { class: "region", points: points(corners) }),
      words(regime, x(across), y(up), "middle", "name"))),
    svg("polyline", { class: "guide", points: points([[roof, 0], [roof, both]]) }),
    svg("polyline", { class: "guide", points: points([[0, roof], [both, roof]]) }),
    dram != null && compute != null
      ? dot(dram, compute)
      : svg("polyline", { class: "somewhere", points: points(line) }));
}

// Decades on each axis: 1 to 10,000 FLOPs a byte, and 0.1% of the peak to a little over all of it.
const across = (intensity) => Math.log10(intensity) / 4;
const up = (ratio) => (Math.log10(ratio) + 3) / 3.4;

export function roofline({ intensity, ridge, mfu_ratio: achieved }) {
  const first = Math.max(1, ridge / 1000);
  const roof = [[across(first), up(first / ridge)], [across(ridge), up(1)], [1, up(1)]];
  const ceiling = [across(intensity), up(Math.min(intensity / ridge, 1))];
  return plot(`${figure(intensity)} FLOPs a byte, against a ridge of ${figure(ridge)}`,
    { title: "FLOPs for each byte", ticks: [1, 10, 100, 1000].map((at) => [across(at), `${at}`]) },
    { title: "share of peak FLOPs", ticks: [0.1, 1, 10, 100].map((at) => [up(at / 100), `${at}%`]) },
    svg("polygon", { class: "region memory", points: points([[0, 0], ...roof.slice(0, 2), [across(ridge), 0]]) }),
    svg("polygon", { class: "region compute", points: points([[across(ridge), 0], ...roof.slice(1), [1, 0]]) }),
    svg("polyline", { class: "roof", points: points(roof) }),
    words(`ridge ${figure(ridge)}`, x(across(ridge)), y(up(1)) - 6, "middle", "name"),
    svg("circle", { class: "ceiling", cx: x(ceiling[0]), cy: y(ceiling[1]), r: 5 }),
    achieved != null && [
      svg("polyline", { class: "guide", points: points([ceiling, [ceiling[0], up(achieved)]]) }),
      dot(ceiling[0], up(achieved)),
    ]);
}

// One of the marks on the plots, for a key.
export function mark(name) {
  return svg("svg", { class: "plot sample", viewBox: "0 0 16 16", "aria-hidden": "true" },
    name === "here" || name === "ceiling"
      ? svg("circle", { class: name, cx: 8, cy: 8, r: 5 })
      : svg("polyline", { class: name, points: "0,8 16,8" }));
}

const LATENCY = ["inter_token_seconds", "Inter-token latency", milliseconds];
const DECODE_ONLY = ["token_seconds", "Time per token, decode only", milliseconds];
const OTHERS = [
  ["batch_size", "Batch", figure],
  ["tokens_per_second", "Tokens a second", figure],
  ["dram_active_ratio", "Decode dram%", percent],
];
// The daemon adds a point every 5 s, or every tick if that is longer.
const FRESH_SECONDS = 35;

// The last minutes of a GPU's decode, beside what it was before it changed.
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
    picture("past", joined(title, current, was), { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
      changedAt != null && svg("rect", { class: "changed", x: changedAt, width: 100 - changedAt, height: 100 }),
      threshold != null && svg("path", { class: "threshold", d: `M0 ${y(threshold)}H100` }),
      svg("path", { class: "values", d: path })),
    html("div", { class: "times" }, html("span", {}, `${span(seconds)} ago`),
      threshold != null && html("span", {}, `threshold ${+(threshold * 100).toFixed(1)}%`), html("span", {}, "now")));
}

function roundedUp(value) {
  const decade = 10 ** Math.floor(Math.log10(value || 1));
  return decade * [1, 1.5, 2, 3, 5, 10].find((step) => step * decade >= value);
}
