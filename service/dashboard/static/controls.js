// Buttons, selectors and live regions. Elements opt in by a data attribute; none holds inline script.

const POLL_MS = 1000;
const SETTLE_MS = 300;
const TOKEN_KEY = "tiletune-token";

function report(message) {
  const box = document.getElementById("problem");
  box.textContent = message;
  box.hidden = !message;
}

// Resolves to the token typed, or to null if the dialog is dismissed.
function askForToken(refused) {
  const dialog = document.getElementById("token");
  const input = dialog.querySelector("input");
  dialog.querySelector(".bad").hidden = !refused;
  dialog.returnValue = input.value = "";
  dialog.showModal();
  return new Promise((resolve) => {
    const answer = () => resolve(dialog.returnValue === "send" ? input.value.trim() : null);
    dialog.addEventListener("close", answer, { once: true });
  });
}

// A header holds bytes, and fetch throws on any other character, such as a curly quote.
const bytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

// A token is kept only once it was accepted.
async function post(url, body) {
  let token = sessionStorage.getItem(TOKEN_KEY);
  for (;;) {
    const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${bytes(token)}` }) };
    const response = await fetch(url, { method: "POST", headers, body });
    if (response.status !== 401) {
      if (token) sessionStorage.setItem(TOKEN_KEY, token);
      return response;
    }
    sessionStorage.removeItem(TOKEN_KEY);
    token = await askForToken(token !== null);
    if (token === null) return null;
  }
}

async function send(button) {
  button.disabled = true;
  report("");
  try {
    const response = await post(button.dataset.post, button.dataset.body ?? "{}");
    const answer = await response?.json();
    // The button stays off while the run's page loads.
    if (response?.status === 202) return location.assign(`/runs/${answer.id}`);
    if (response?.ok) await refresh();
    else if (response) report(answer.error.message);
  } catch (error) {
    report(`The request failed: ${error.message}`);
  }
  button.disabled = false;
}

async function copy(button) {
  const text = button.parentElement.querySelector("pre");
  getSelection().selectAllChildren(text);
  // Browsers give the clipboard API only to HTTPS and loopback pages, and a cluster's often is neither.
  if (navigator.clipboard) await navigator.clipboard.writeText(text.textContent);
  else document.execCommand("copy");
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

// Replaces the live region by the server's present one. It is left alone while nothing changes, so that
// a selection or an opened reason survives.
let shown = document.getElementById("live")?.outerHTML;
let scrolledAt = -Infinity;
async function refresh() {
  const response = await fetch(location.href, { cache: "no-store" });
  if (response.status === 401) return location.reload(); // the sign-in has run out
  if (!response.ok) throw new Error(response.statusText);
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("live");
  const live = document.getElementById("live");
  // A button that is replaced while it is held down gets no click, and a table stops under the finger.
  if (fresh.outerHTML === shown || live.querySelector(":active") || performance.now() - scrolledAt < SETTLE_MS) return;
  shown = fresh.outerHTML;
  const focused = live.contains(document.activeElement) && document.activeElement.outerHTML;
  const offsets = [...live.querySelectorAll(".scroll")].map((table) => table.scrollLeft);
  const opened = new Set([...live.querySelectorAll("details[open]")].map((reason) => reason.textContent));
  fresh.querySelectorAll("details").forEach((reason) => (reason.open = opened.has(reason.textContent)));
  live.replaceWith(fresh);
  fresh.querySelectorAll(".scroll").forEach((table, index) => (table.scrollLeft = offsets[index] ?? 0));
  [...fresh.querySelectorAll("a, button")].find((control) => control.outerHTML === focused)?.focus({ preventScroll: true });
}

async function poll() {
  if (!document.getElementById("live")?.hasAttribute("data-poll")) return;
  if (!document.hidden) {
    const reached = await refresh().then(() => true, () => false);
    document.getElementById("offline").hidden = reached;
  }
  setTimeout(poll, POLL_MS);
}

document.addEventListener("click", ({ target, detail: clicks }) => {
  const button = target.closest("button");
  // The second half of a double click may land on the next page, where Cancel stands in Validate's place.
  if (button?.dataset.post && clicks < 2) send(button);
  else if (button?.hasAttribute("data-copy")) copy(button);
});
document.addEventListener("scroll", ({ target }) => target.matches?.(".scroll") && (scrolledAt = performance.now()), true);
// Back can bring a page as it was left: with the choice that led away from it, and with figures now old.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
document.addEventListener("change", ({ target }) => {
  if (target.matches("select[data-go]")) location.assign(target.value);
});
setTimeout(poll, POLL_MS);
