// What needs attention, worst first.

import { html, styled } from "./dom.js";
import { anchor, gpuName, joined, since } from "./words.js";

export const MARKS = { critical: "Fault", warning: "Warning", info: "Note" };
// These have their own line, above the panel.
const MODES = ["demo", "replay"];
const TOLD_ELSEWHERE = [...MODES, "clock_test"];
// A weight must move this far to count, or noise would swap two GPUs with the same trouble.
const WEIGHT_STEP = 0.05;

export const urgent = (notice) => notice.severity !== "info";
export const told = (notices) => notices.filter((each) => !TOLD_ELSEWHERE.includes(each.id));
let weights = new Map();

// Each of the node's notices, and each GPU with its own, ranked by the worst.
export function ranked(node) {
  const items = [
    ...told(node.notices).map((notice) => ({ notices: [notice], id: notice.id })),
    ...node.gpus.map((gpu) => ({ gpu, notices: told(gpu.notices), id: anchor(gpu) })),
  ].filter(({ notices }) => notices.length > 0);
  weights = new Map(items.map(({ id, notices: [{ weight }] }) => [id,
    Math.abs(weights.get(id) - weight) < WEIGHT_STEP ? weights.get(id) : Math.round(weight / WEIGHT_STEP) * WEIGHT_STEP]));
  const severity = ({ notices }) => Object.keys(MARKS).indexOf(notices[0].severity);
  return items.sort((one, other) => severity(one) - severity(other) || weights.get(other.id) - weights.get(one.id));
}

export const isCalm = (node) => ![node, ...node.gpus].some((each) => each.notices.some(urgent));

const marked = (severity, text = MARKS[severity]) => html("b", { class: "mark" }, text);
const allText = (notices) => styled(notices.map((each) => each.text).join(" "));
const link = (gpu) => html("a", { href: `#${anchor(gpu)}`, "data-show": anchor(gpu) }, joined(gpuName(gpu), gpu.words.workload));

export function banner(severity, mark, text) {
  return html("div", { class: `notice ${severity}` }, html("p", {}, marked(severity, mark), " ", text));
}

export function card(notices, now, gpu) {
  if (notices.length === 0) return null;
  const [{ severity }] = notices;
  const first = (name) => notices.find((each) => each[name] != null)?.[name];
  const line = (title, content) => content && html("p", { class: "line" }, " ", html("b", {}, title), " ", html("span", {}, content));
  return html("div", { class: `notice ${severity}` },
    html("p", { class: "subject" }, marked(severity), " ", gpu ? link(gpu) : html("b", {}, "Node"), " ",
      first("since") && html("span", {}, since(first("since"), now))),
    " ",
    html("p", { class: "text" }, allText(notices)),
    line("Try first", first("action") && styled(first("action"))),
    gpu?.words.pods && line(...gpu.words.pods),
    line("Change", first("detail")));
}

function calm(node) {
  return html("div", { class: "notice calm" },
    html("p", { class: "subject" }, marked("calm", "OK")),
    html("p", { class: "text" }, "No GPU needs attention."),
    node.engines.length > 0 && html("p", { class: "quiet" },
      styled("A node sees only large, sudden changes in latency. `gpu-regime fleet` judges the others.")));
}

export function panel(node, items) {
  const rest = [...items];
  const lead = isCalm(node) && node.gpus.some((gpu) => gpu.up) ? null : rest.shift();
  return [
    lead == null ? calm(node) : card(lead.notices, node.time, lead.gpu),
    rest.length > 0 && html("div", { class: "others" },
      html("h2", {}, `${rest.length} more`),
      html("ul", {}, rest.map(({ gpu, notices }) => html("li", { class: notices[0].severity },
        html("p", {}, marked(notices[0].severity), " ", gpu && link(gpu), " ", allText(notices)))))),
  ];
}

export const source = (node) => node.notices.find((each) => MODES.includes(each.id))?.text;

export function clocks({ clock_test: test, gpus }) {
  const unsure = test.journal_fault != null || test.restore_pending.length > 0;
  const locked = gpus.some((gpu) => gpu.clock_test.locked_mhz != null);
  return html("span", { class: unsure ? "lock critical" : locked ? "lock info" : null }, test.summary);
}
