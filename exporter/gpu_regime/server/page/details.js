// All that is known of one GPU: its past, the advice, then what each of the three methods says.

import { mark, plane, roofline, trend } from "./charts.js";
import { html, styled } from "./dom.js";
import { card, told } from "./notices.js";
import { date, isInstance, joined, percent, regimeName, span } from "./words.js";

const SOURCES = { gpm: "GPM counters", dcgm: "dcgm-exporter", nvml: "NVML utilisation" };

const quiet = (text) => text != null && html("p", { class: "quiet" }, text);

function facts(pairs, name = null) {
  return html("dl", { class: name }, pairs.filter((pair) => pair?.[1]).map(([term, meaning]) =>
    html("div", {}, html("dt", {}, term), html("dd", {}, meaning))));
}

const key = (...pairs) => facts(pairs, "key");

function method(title, says, ...children) {
  return html("section", { class: "method" },
    html("h3", {}, title, says != null && html("span", {}, regimeName(says))), children);
}

// Each part keeps its place when another comes or goes, so that a refresh changes little.
const part = (name, ...children) => html("div", { class: name }, children);

export function details(gpu, node, seconds, isToldAbove) {
  const judged = gpu.regime != null;
  return [
    part("own-notices", !isToldAbove && card(told(gpu.notices), node.time, gpu)),
    part("trend", gpu.trend && trend(gpu, node.time, seconds)),
    part("advice", gpu.advice && advice(gpu.advice)),
    part("split", gpu.up && !judged && quiet("This GPU is split by MIG. Each instance is judged on its own.")),
    part("disagreements", gpu.disagreements.map((each) =>
      html("p", {}, html("strong", {}, "The methods disagree. "), each.text))),
    part("methods", judged && [counters(gpu, node), arithmetic(gpu)], part("stack", clockTest(gpu, node), otherGains(gpu))),
    part("inventory", facts(gpu.words.facts)),
  ];
}

function advice({ title: headline, helps, will_not_help: willNotHelp }) {
  const list = (name, title, items) => items.length > 0 &&
    html("div", { class: name }, html("h3", {}, title), html("ul", {}, items.map((each) => html("li", {}, html("span", {}, styled(each))))));
  return [html("h2", {}, headline), list("helps", "Helps", helps), list("will-not-help", "Will not help", willNotHelp)];
}

function counters(gpu, node) {
  const [dram, compute] = [gpu.dram_active_ratio, gpu.compute_active_ratio];
  const both = dram != null && compute != null;
  return method("Counters", gpu.regime,
    (dram != null || compute != null) && [plane(gpu, node.rule), key(
      both ? [mark("here"), "this GPU"] : [mark("somewhere"), "this GPU is along here: one axis is not measured"],
      [mark("guide"), "the roof: about the most that real work reaches"])],
    quiet(joined(
      SOURCES[gpu.source] ?? "No source",
      gpu.sm_active_ratio != null && `SMs ${percent(gpu.sm_active_ratio)} active`)),
    quiet(gpu.estimate_note),
    quiet(gpu.confidence_reason && `Low confidence. ${gpu.confidence_reason}`));
}

function arithmetic(gpu) {
  const sums = gpu.roofline;
  if (sums == null) {
    return method("Arithmetic", null, quiet(gpu.engine_ids.length
      ? "No roofline: it needs the engine's model, and one engine with the GPU to itself."
      : "No roofline: no inference engine is known on this GPU."));
  }
  const plotted = sums.intensity != null && sums.ridge != null;
  return method("Arithmetic", sums.regime,
    plotted && [roofline(sums), key(
      sums.mfu_ratio != null && [mark("here"), "what a decode step achieves"],
      [mark("ceiling"), "the most that it could, at this batch"],
      [mark("roof"), "the GPU's peaks: bandwidth, then FLOPs"])],
    quiet(gpu.words.arithmetic));
}

// The advice shows most gains. These are the rest, such as those that overhead hides for now.
function otherGains({ roofline: sums, advice }) {
  const advised = [...(advice?.helps ?? []), ...(advice?.will_not_help ?? [])];
  const rest = sums?.gains.filter((gain) => !advised.some((line) => line.startsWith(gain.change))) ?? [];
  const row = (tag, ...cells) => html("tr", {}, cells.map((each) => html(tag, {}, each)));
  return rest.length > 0 && method("Other changes", null, html("table", { class: "gains" },
    row("th", "Speed-up", "now", "at the floor"),
    rest.map((gain) => row("td", gain.change, `${gain.speedup.toFixed(2)}x`, `${gain.floor_speedup.toFixed(2)}x`))));
}

function clockTest(gpu, node) {
  const { summary, last_result: result, last_stop: stop, phase, excluded } = gpu.clock_test;
  if (isInstance(gpu)) return method("Clock test", null, quiet(summary));
  const ago = (when) => `${span(node.time - when)} ago`;
  return method("Clock test", phase ? "running" : result?.verdict,
    html("p", { class: phase ? "running" : null }, summary),
    facts([
      ["Tried", stop && !phase && !excluded && ago(stop.time)],
      ["Window", node.clock_test.enabled && nextWindow(node)]]),
    result && html("div", { class: "result" },
      html("h4", {}, `Last result, ${ago(result.time)}: ${regimeName(result.verdict)}`),
      html("p", {}, result.reason),
      facts(gpu.words.last_result)));
}

function nextWindow({ clock_test: { next_window: next }, time }) {
  if (next == null) return "none";
  return next.start <= time ? `open until ${date(next.end)}` : `opens ${date(next.start)}`;
}
