// Keeps the page current: fetches it again, and patches what has changed.

const main = document.querySelector("main");
const outage = document.getElementById("outage");
export const STOPPED = "The console has stopped. Run sparkloom ui again, and open the address that it prints.";

export async function fetchPage(url, options) {
  const response = await fetch(url, options);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  return { response, page, problem: page.getElementById("problem")?.textContent ?? response.statusText };
}

// Nodes stay where they can, and with them the focus, the scrolling, ticks and selected text.
function patch(old, fresh) {
  if (old.isEqualNode(fresh) || old.hasAttribute?.("data-keep")) return;
  if (old.nodeType !== Node.ELEMENT_NODE) return void (old.nodeValue = fresh.nodeValue);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    value === null ? old.removeAttribute(name) : old.setAttribute(name, value);
  }
  patchChildren(old, fresh);
}

function patchChildren(old, fresh) {
  // A node's match has its id, or else its place among those of its kind that have none.
  const keyed = (parent) => {
    const seen = {};
    const keyOf = ({ id, nodeName }) => `${nodeName} ${id || (seen[nodeName] = (seen[nodeName] ?? 0) + 1)}`;
    return new Map([...parent.childNodes].map((node) => [keyOf(node), node]));
  };
  const before = keyed(old);
  const after = keyed(fresh);
  for (const [key, node] of before) if (!after.has(key)) node.remove();
  let next = old.firstChild;
  for (const [key, node] of after) {
    const kept = before.get(key);
    if (kept) patch(kept, node);
    // Moving an element would take its focus away, so the text between elements gives way.
    while (kept?.tagName && next && !next.tagName) {
      const text = next;
      next = text.nextSibling;
      text.remove();
    }
    if (kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? node, next);
  }
}

function say(text) {
  if (outage.textContent !== text) outage.textContent = text;
}

let answeredAt = new Date();

async function refresh() {
  let found;
  try {
    found = await fetchPage(location.href, { headers: { "X-Refresh": "1" } });
  } catch {
    return say(STOPPED);
  }
  const { response, page, problem } = found;
  const showsProblem = main.querySelector("[data-problem]");
  if (response.status === 503 && showsProblem) return say("");
  if (response.status === 503) {
    const since = answeredAt.toLocaleTimeString();
    return say(`The server does not answer. This is how things stood at ${since}. Trying again…`);
  }
  if (showsProblem) return location.reload();
  if (!response.ok) return say(`This page is out of date. ${problem}`);
  say("");
  answeredAt = new Date();
  patch(main, page.querySelector("main"));
}

export async function keepCurrent() {
  while (Number(main.dataset.refresh)) {
    await new Promise((wake) => setTimeout(wake, 1000 * (outage.textContent ? 2 : main.dataset.refresh)));
    if (document.hidden) {
      await new Promise((wake) => document.addEventListener("visibilitychange", wake, { once: true }));
    }
    await refresh();
  }
}
