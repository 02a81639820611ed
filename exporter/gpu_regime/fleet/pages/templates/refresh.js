// Asks for this page again and again, and says so when the service stops answering.
const EVERY_MS = 30000;
const TIMEOUT_MS = 10000;

async function refresh() {
  if (document.hidden) return;
  try {
    const address = location.origin + location.pathname + location.search;
    const reply = await fetch(address, { cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
    const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
    // A proxy's error page has no such element, and that throws.
    const content = fresh.getElementById("live").childNodes;
    document.getElementById("live").replaceChildren(...content);
    document.title = fresh.title;
    document.body.classList.remove("lost");
  } catch {
    document.body.classList.add("lost");
    document.title = "Not live · gpu-regime";
  }
}

setInterval(refresh, EVERY_MS);
document.addEventListener("visibilitychange", refresh);
