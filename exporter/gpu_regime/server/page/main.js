// Asks the daemon for its one document, again and again, and says so when it stops answering.

import { label } from "./charts.js";
import { html, show } from "./dom.js";
import { banner, clocks, isCalm, panel, ranked, source, urgent } from "./notices.js";
import { table } from "./table.js";
import { REGIMES, anchor, isInstance, joined, span, time } from "./words.js";

// Relative, so that the page works under any path prefix.
const API = new URL("api/v1/gpus", document.baseURI);
const PAUSE_MS = 1000;
// A hidden tab asks only so that its title stays true.
const HIDDEN_PAUSE_MS = 30000;
const TIMEOUT_MS = 4000;
const STALE_AFTER_MS = PAUSE_MS + TIMEOUT_MS;
// The longest that the daemon allows, assumed until two samples have shown its own.
const LONGEST_INTERVAL_MS = 30000;

const part = (id) => document.getElementById(id);
const opened = new Set(); // the ids of the open rows, in the order of their opening
let hasStarted = false;
let node = null;
let askedAt = 0;
let asking = false;
let answeredAt = null;
let fault = null;
let sampledAt = null;
let intervalMs = LONGEST_INTERVAL_MS;

async function ask() {
  const reply = await fetch(API, { cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) }).catch((error) => {
    throw new Error(error.name === "TimeoutError" ? `no answer within ${TIMEOUT_MS / 1000} s` : "no connection");
  });
  if (!reply.ok) throw new Error(`HTTP ${reply.status}`);
  const answer = await reply.json().catch(() => null);
  if (answer?.version !== 1 || !Array.isArray(answer.gpus)) throw new Error("not the exporter's answer");
  return answer;
}

async function refresh() {
  const before = node;
  [askedAt, asking] = [Date.now(), true];
  try {
    node = await ask();
    [answeredAt, fault] = [Date.now(), null];
    if (node.time !== before?.time) {
      sampledAt = answeredAt;
      if (before) intervalMs = Math.min(Math.abs(node.time - before.time) * 1000, LONGEST_INTERVAL_MS);
    }
    drawFigures();
    // A daemon that has just started lists no GPU yet.
    if (!hasStarted && node.gpus.length > 0) followAddress();
  } catch (error) {
    fault = error.message;
  }
  asking = false;
  drawFreshness();
}

const addressed = () => node.gpus.find((gpu) => [anchor(gpu), gpu.uuid].includes(location.hash.slice(1)));

// Opens the GPU that the address names. If it names none at first, the worst or the only one opens.
function followAddress() {
  if (!node?.gpus.length) return;
  const named = addressed();
  const worst = ranked(node).find(({ gpu, notices }) => gpu && notices.some(urgent))?.gpu;
  const usual = !hasStarted && (worst ?? (node.gpus.length === 1 && node.gpus[0]));
  hasStarted = true;
  if (named) return reveal(anchor(named));
  if (!location.hash) opened.clear();
  // It stays out of the address, or a reload would scroll away from the warnings.
  if (usual) opened.add(anchor(usual));
  drawFigures();
}

// The address names the row that was opened last, so that it can be shared.
function toggleRow(id) {
  if (!opened.delete(id)) opened.add(id);
  const address = new URL(location.href);
  address.hash = [...opened].at(-1) ?? "";
  history.replaceState(null, "", address);
  drawFigures();
}

function reveal(id) {
  opened.delete(id);
  toggleRow(id);
  part(id).querySelector("button").focus({ preventScroll: true });
  part(id).scrollIntoView({ block: "start" });
}

function drawFigures() {
  const cards = node.gpus.filter((gpu) => !isInstance(gpu));
  const model = cards.every((gpu) => gpu.name === cards[0].name) && cards[0]?.name;
  show(part("node"), joined(`${cards.length} × ${model || "GPU"}`, cards[0]?.driver && `driver ${cards[0].driver}`));
  show(part("version"), `gpu-regime ${node.exporter_version}`);
  const items = ranked(node);
  show(part("source"), source(node));
  show(part("clocks"), clocks(node));
  show(part("notices"), panel(node, items));
  const isUnknown = location.hash !== "" && node.gpus.length > 0 && !addressed();
  show(part("address"), isUnknown && banner("info", "Note", `The address names ${location.hash}, and this node has no such GPU.`));
  show(part("gpus"), table(node, opened, isCalm(node) ? null : items[0].gpu));
}

function drawFreshness() {
  const frozen = answeredAt - sampledAt > 2 * intervalMs + STALE_AFTER_MS;
  const stale = fault != null || frozen;
  if (node == null && !stale) return;
  // After a hidden tab or a laptop's sleep the figures are old, and the daemon is not at fault.
  const old = Date.now() - answeredAt > STALE_AFTER_MS;
  document.body.classList.toggle("stale", stale || old);
  const shown = node ? `The figures below are from ${time(node.time)}.` : "";
  const cause = fault ? `The exporter does not answer at ${API} (${fault}).` : "The exporter answers, but takes no new samples.";
  show(part("connection"), stale && banner("critical", "Not live", `${cause} ${shown} Trying again.`));
  const mode = { demo: "Simulated", replay: "Replay" }[node?.mode] ?? "Live";
  show(part("freshness"),
    html("span", { class: `mode ${stale ? "off" : old ? "old" : node.mode}` }, stale ? "Not live" : old ? "Updating" : mode),
    node && (stale ? ` for ${span((Date.now() - sampledAt) / 1000)}` : ` ${time(node.time)}`));
  const state = stale ? "Not live" : !isCalm(node) && "Needs attention";
  document.title = joined(state, node && mode !== "Live" && mode, "gpu-regime", location.host);
}

function poll() {
  const pause = document.hidden && node != null ? HIDDEN_PAUSE_MS : 0;
  drawFreshness();
  if (!asking && Math.abs(Date.now() - askedAt) >= pause) refresh();
}

document.addEventListener("click", (event) => {
  const { target } = event;
  const { toggle, show: wanted } = target.closest("[data-toggle], [data-show]")?.dataset ?? {};
  // A click on the reason, or one that ends a drag over text, is for copying.
  const copying = !target.closest("button") && (target.closest(".why") || !getSelection().isCollapsed);
  if (wanted && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    reveal(wanted);
  } else if (toggle && !copying) {
    toggleRow(toggle);
  }
});
window.addEventListener("hashchange", followAddress);
document.addEventListener("visibilitychange", poll);
setInterval(poll, PAUSE_MS);

show(part("legend"), REGIMES.map(label), html("span", {}, "blank: not judged, as during a clock test"),
  html("span", {}, "≈ an estimate"));
poll();
