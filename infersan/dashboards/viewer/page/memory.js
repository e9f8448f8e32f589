// What survives Back and a reload: the reader's choices, and each history entry as it was left.

const MOST_VISITS = 100;
let visits = new Map();
let visit = null; // the entry in view, `{key, query}`

/** A browser may refuse storage to a file, and then only a reload forgets. */
function stored(storage, name, value) {
  try {
    if (value !== undefined) window[storage].setItem(`infersan.${name}`, JSON.stringify(value));
    return JSON.parse(window[storage].getItem(`infersan.${name}`));
  } catch {
    return null;
  }
}

const inPanel = (selector) => [...$("panel").querySelectorAll(selector)];

function leave() {
  if (!visit) return;
  visits.delete(visit.key);
  visits.set(visit.key, {
    query: visit.query,
    filters: inPanel("input").map((input) => input.value),
    rows: inPanel("tbody").map((body) => body.rows.length),
    open: inPanel("details").map((details) => details.open),
    scrolls: ["panel", "incidents", "scroller"].map((id) => [id, $(id).scrollTop]),
    run: view.run?.id,
    frame: [view.from, view.to - view.from],
  });
}

/** Makes the history's current entry the one in view. Returns how it was left, if it has been. */
function arrive(query, isNew) {
  if (isNew || !history.state?.key) history.replaceState({ key: Math.random().toString(36) }, "");
  const before = visits.get(history.state.key);
  visit = { key: history.state.key, query: before?.query ?? query ?? visit?.query ?? "" };
  $("query").value = visit.query;
  return before;
}

function restore({ filters, rows, open, scrolls, run, frame: [from, width] }) {
  inPanel("input").forEach((input, i) => {
    input.value = filters[i] ?? "";
    if (input.value) input.oninput();
  });
  inPanel("tbody").forEach((body, i) => body.extendTo(rows[i]));
  inPanel("details").forEach((details, i) => (details.open = open[i]));
  if (runOf(run)) {
    showRun(runOf(run));
    frame(from, width);
    repaint();
  }
  for (const [id, top] of scrolls) $(id).scrollTop = top;
}

function startMemory() {
  visits = new Map(stored("sessionStorage", "visits") ?? []);
  addEventListener("pagehide", () => {
    leave();
    stored("sessionStorage", "visits", [...visits].slice(-MOST_VISITS));
  });
}
