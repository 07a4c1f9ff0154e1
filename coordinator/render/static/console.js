// Keeps each `data-live` part of the page current. Every control works without this script.
(() => {
  const [EVERY_MS, LATE_MS, GIVE_UP_MS] = [5000, 4000, 20000];
  const headers = { "Fedward-Refresh": "1" };
  const parts = (root) => [...root.querySelectorAll("[data-live]")];
  // As the server sent them: this runs before the charts are drawn into them.
  const sent = new Map(parts(document).map((part) => [part.id, part.outerHTML]));
  const stale = document.getElementById("stale");
  const clock = () => new Date().toISOString().slice(0, 19).replace("T", " ");
  let [answeredAt, request] = [clock(), null];

  // A button must not turn into another under the reader's hand.
  const inUse = (part) =>
    part.querySelector(":focus-visible:not(.scroll), :is(a, button, tr:has(button)):hover") ||
    (!getSelection().isCollapsed && getSelection().containsNode(part, true));

  function markStale(isStale) {
    stale.querySelector("time").textContent = answeredAt;
    stale.hidden = !isStale;
  }

  function replace(old, fresh) {
    const boxes = [...old.querySelectorAll(".scroll")];
    const offsets = boxes.map((box) => box.scrollLeft);
    const [focused, top] = [boxes.indexOf(document.activeElement), scrollY];
    sent.set(fresh.id, fresh.outerHTML);
    old.dispatchEvent(new Event("leaving", { bubbles: true }));
    old.replaceWith(fresh);
    fresh.dispatchEvent(new Event("arrived", { bubbles: true }));
    fresh.querySelectorAll(".scroll").forEach((box, n) => {
      box.scrollLeft = offsets[n] ?? 0;
      if (n === focused) box.focus({ preventScroll: true });
    });
    // A chart has no height until it is drawn, which shortens the page for a moment.
    if (fresh.querySelector(".chart")) scrollTo({ top });
  }

  function update(text) {
    for (const fresh of parts(new DOMParser().parseFromString(text, "text/html"))) {
      const old = document.getElementById(fresh.id);
      if (!old) continue;
      if (sent.get(fresh.id) === fresh.outerHTML) delete old.dataset.held;
      else if (inUse(old)) old.dataset.held ??= `Not updated since ${answeredAt.slice(11)} UTC, while in use`;
      else replace(old, fresh);
    }
    answeredAt = clock();
  }

  async function refresh() {
    request?.abort();
    const mine = (request = new AbortController());
    // A coordinator that hangs accepts the request, and never fails it.
    const timers = [setTimeout(markStale, LATE_MS, true), setTimeout(() => mine.abort(), GIVE_UP_MS)];
    const response = await fetch(location.href, { headers, signal: mine.signal }).catch(() => null);
    const text = await response?.text().catch(() => undefined);
    timers.forEach(clearTimeout);
    if (request !== mine) return;
    request = null;
    if (response?.redirected) return location.reload();
    const answered = text !== undefined && response.status < 500;
    if (answered) update(response.ok ? text : "");
    markStale(!answered);
  }

  const poll = () => document.hidden || request || refresh();
  setInterval(poll, EVERY_MS);
  document.addEventListener("visibilitychange", poll);

  const answer = document.querySelector("#answer .fields");
  answer?.addEventListener("change", () => {
    answer.until.required = answer.verdict.value === "allow";
  });

  for (const form of document.querySelectorAll("form[data-preview]")) {
    form.addEventListener("input", () => {
      if (!form.checkValidity()) return;
      history.replaceState(null, "", `?${new URLSearchParams(new FormData(form))}`);
      refresh();
    });
  }
})();
