// Keeps each `data-live` part of the page current. Every control works without this script.
(() => {
  const EVERY_MS = 5000;
  const headers = { "Fedward-Refresh": "1" };
  const parts = (root) => [...root.querySelectorAll("[data-live]")];
  // As the server sent them: this runs before the charts are drawn into them.
  const sent = new Map(parts(document).map((part) => [part.id, part.outerHTML]));
  const stale = document.getElementById("stale");
  let asked = 0;

  // A button must not turn into another under the reader's hand.
  const inUse = (part) =>
    part.querySelector(":focus-visible, :is(a, button, tr:has(button)):hover") ||
    (!getSelection().isCollapsed && getSelection().containsNode(part, true));

  async function refresh() {
    const turn = ++asked;
    const response = await fetch(location.href, { headers }).catch(() => null);
    const text = response?.ok ? await response.text() : "";
    if (turn !== asked) return;
    if (response?.redirected) return location.reload();
    stale.hidden = response?.status < 500;
    for (const fresh of parts(new DOMParser().parseFromString(text, "text/html"))) {
      const old = document.getElementById(fresh.id);
      if (!old || sent.get(fresh.id) === fresh.outerHTML || inUse(old)) continue;
      sent.set(fresh.id, fresh.outerHTML);
      old.dispatchEvent(new Event("leaving", { bubbles: true }));
      const offsets = [...old.querySelectorAll(".scroll")].map((box) => box.scrollLeft);
      const top = scrollY;
      old.replaceWith(fresh);
      fresh.dispatchEvent(new Event("arrived", { bubbles: true }));
      fresh.querySelectorAll(".scroll").forEach((box, n) => (box.scrollLeft = offsets[n] ?? 0));
      // A chart has no height until it is drawn, which shortens the page for a moment.
      if (fresh.querySelector(".chart")) scrollTo({ top });
    }
  }

  setInterval(() => document.hidden || refresh(), EVERY_MS);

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
