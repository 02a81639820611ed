// Names and figures as a person reads them. What is not known shows as a dash, never as 0.

export const ABSENT = "–";
export const REGIMES = ["compute", "memory", "balanced", "latency", "idle", "unknown"];

export function percent(ratio) {
  if (ratio == null) return ABSENT;
  // A little must not read as none.
  return `${(ratio * 100).toFixed(ratio >= 0.0005 && ratio < 0.005 ? 1 : 0)}%`;
}

export const figure = (value) => (value == null ? ABSENT : `${+value.toFixed(value < 9.95 ? 1 : 0)}`);
export const milliseconds = (seconds) => (seconds == null ? ABSENT : `${figure(seconds * 1000)} ms`);
export const joined = (...parts) => parts.filter(Boolean).join(" · ");

export function span(seconds) {
  if (seconds < 120) return `${Math.max(Math.round(seconds), 0)} s`;
  if (seconds < 90 * 60) return `${Math.round(seconds / 60)} min`;
  if (seconds < 48 * 3600) return `${Math.round(seconds / 3600)} h`;
  return `${Math.round(seconds / 86400)} days`;
}

const TIME = { hour: "2-digit", minute: "2-digit", hourCycle: "h23", timeZoneName: "short" };
const timeOfDay = new Intl.DateTimeFormat("en-GB", { ...TIME, second: "2-digit" });
const dayAndTime = new Intl.DateTimeFormat("en-GB", { ...TIME, weekday: "short", day: "numeric", month: "short" });
export const time = (unix) => timeOfDay.format(unix * 1000);
export const date = (unix) => dayAndTime.format(unix * 1000);
export const since = (unix, now) => `since ${(now - unix > 12 * 3600 ? date : time)(unix)} (${span(now - unix)})`;

export function regimeName(regime) {
  return ["compute", "memory", "latency"].includes(regime) ? `${regime}-bound` : regime;
}

export const isInstance = (gpu) => gpu.gpu_instance_id != null;
export const gpuName = (gpu) => `GPU ${gpu.gpu}${isInstance(gpu) ? `/${gpu.gpu_instance_id}` : ""}`;
export const anchor = (gpu) => `gpu-${gpu.gpu}${isInstance(gpu) ? `-${gpu.gpu_instance_id}` : ""}`;
