// Builds and updates the page. A string only ever becomes a text node or an attribute's value.

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

export const html = (tag, attributes, ...children) => build(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Commands come between backticks, and a flag must not be broken at its hyphens.
export function styled(text) {
  return text.split(/(`[^`]+`|(?<![\w-])--[a-z][\w-]{0,30})/).map((part, index) => {
    if (index % 2 === 0) return part;
    return part.startsWith("`") ? html("code", {}, part.slice(1, -1)) : html("code", { class: "flag" }, part);
  });
}

// Changes only what differs, so that focus, a selection and a hover outlive each refresh.
export function show(parent, ...children) {
  patchChildren(parent, html("div", {}, children));
}

function patchChildren(shown, wanted) {
  const before = [...shown.childNodes];
  const after = [...wanted.childNodes];
  after.forEach((node, index) => {
    if (before[index]) patch(before[index], node);
    else shown.append(node);
  });
  before.slice(after.length).forEach((node) => node.remove());
}

// New text would end a selection, so a row's reason waits while it is being copied.
const LONGEST_COPY_MS = 30000;
let selectedAt = 0;
document.addEventListener("selectionchange", () => { selectedAt = Date.now(); });

function isBeingCopied(node) {
  if (!node.classList.contains("why") || Date.now() - selectedAt > LONGEST_COPY_MS) return false;
  const selection = getSelection();
  return !selection.isCollapsed && node.contains(selection.anchorNode);
}

function patch(shown, wanted) {
  if (shown.nodeName !== wanted.nodeName) {
    shown.replaceWith(wanted);
  } else if (shown.nodeType === Node.TEXT_NODE) {
    if (shown.textContent !== wanted.textContent) shown.textContent = wanted.textContent;
  } else if (!isBeingCopied(shown)) {
    for (const name of shown.getAttributeNames()) {
      if (!wanted.hasAttribute(name)) shown.removeAttribute(name);
    }
    for (const { name, value } of wanted.attributes) {
      if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
    }
    patchChildren(shown, wanted);
  }
}
