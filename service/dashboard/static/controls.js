// Buttons, selectors and live regions. Elements opt in by a data attribute; none holds inline script.

const POLL_MS = 1000;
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

async function post(url, body) {
  for (;;) {
    const token = sessionStorage.getItem(TOKEN_KEY);
    const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
    const response = await fetch(url, { method: "POST", headers, body });
    if (response.status !== 401) return response;
    sessionStorage.removeItem(TOKEN_KEY);
    const typed = await askForToken(token !== null);
    if (typed === null) return null;
    sessionStorage.setItem(TOKEN_KEY, typed);
  }
}

async function send(button) {
  button.disabled = true;
  report("");
  try {
    const response = await post(button.dataset.post, button.dataset.body ?? "{}");
    if (!response) return;
    const answer = await response.json();
    if (!response.ok) report(answer.error.message);
    else if (response.status === 202 && button.dataset.body) location.assign(`/runs/${answer.id}`);
    else await refresh();
  } catch (error) {
    report(`The request failed: ${error.message}`);
  } finally {
    button.disabled = false;
  }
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
async function refresh() {
  const response = await fetch(location.href, { cache: "no-store" });
  if (!response.ok) throw new Error(response.statusText);
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("live");
  const live = document.getElementById("live");
  // A button that is replaced while it is held down gets no click.
  if (fresh.outerHTML === shown || live.querySelector(":active")) return;
  shown = fresh.outerHTML;
  const focused = live.contains(document.activeElement) && document.activeElement.outerHTML;
  live.replaceWith(fresh);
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

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (button?.dataset.post) send(button);
  else if (button?.hasAttribute("data-copy")) copy(button);
});
document.addEventListener("change", ({ target }) => {
  if (target.matches("select[data-go]")) location.assign(target.value);
});
setTimeout(poll, POLL_MS);
