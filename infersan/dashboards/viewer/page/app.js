// Starts the page. The address after `#` names the panel, so Back works and a link can be shared.

// Each panel with the parts of its address: `t` is text, `n` a whole number, and `*` all the rest.
const PANELS = new Map(
  Object.entries({
    "": [homePanel, ""],
    violation: [violationPanel, "t*"],
    step: [stepPanel, "tnn"],
    forward: [forwardPanel, "tnn"],
    call: [callPanel, "tnn"],
    transfer: [transferPanel, "tnn"],
    request: [requestPanel, "*"],
    block: [blockPanel, "n*"],
    search: [searchPanel, "*"],
    affected: [affectedPanel, "*"],
    audits: [auditsPanel, "*"],
    audit: [auditPanel, "tn"],
    coverage: [coveragePanel, ""],
    run: [runPanel, "*"],
  }),
);
let shown = null;

function decoded(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part; // typed by hand, with a bare %
  }
}

function panelOf([name, ...parts]) {
  const [make, form] = PANELS.get(name) ?? [];
  const refusal = (title, text) => ({ body: [el("h1", title), el("p", text)] });
  if (!make) return refusal("This address is not valid", `The page has nothing called "${name}".`);
  const values = [...form].map((kind, i) => (kind === "*" ? parts.slice(i).join("/") : (parts[i] ?? "")));
  const wrong = values.find((value, i) => form[i] === "n" && !/^\d{1,15}$/.test(value));
  if (wrong !== undefined)
    return refusal("This address is not valid", wrong ? `"${wrong}" is not a whole number.` : "It is cut short.");
  return make(...values) ?? refusal("Not in these traces", [name, ...parts].join(" / "));
}

function show({ stay = false, isNew = false } = {}) {
  leave();
  shown = location.hash;
  const route = shown.slice(1).split("/").map(decoded);
  const before = arrive(route[0] === "search" ? route.slice(1).join("/") : undefined, isNew);
  const panel = panelOf(route);
  const hadFocus = $("panel").contains(document.activeElement);
  fill($("panel"), panel.body).scrollTop = 0;
  if (hadFocus) $("panel").focus();
  showIncidents(panel.violation?.incident);
  follow(panel, stay);
  if (before) restore(before);
}

function go(route, stay = false) {
  location.hash = address(route);
  show({ stay, isNew: true });
}

function setTheme(isDark) {
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  redraw();
}

function setZone(local) {
  isLocal = local;
  $("zone").value = local ? "local" : "utc";
}

function chooseZone(local) {
  stored("localStorage", "local", local);
  setZone(local);
  show({ isNew: shown.startsWith("#search/") }); // a typed time now means another
}

function onPageKey(event) {
  if (event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "/") {
    event.preventDefault();
    $("query").focus();
    $("query").select();
  } else if (event.key === "j" || event.key === "k") {
    const cards = [...$("incidents").querySelectorAll("a")];
    cards[
      cards.findIndex((card) => card.hasAttribute("aria-current")) + (event.key === "j" ? 1 : -1)
    ]?.click();
  } else if (event.key === "t") {
    $("canvas").focus();
  } else if (event.key === "c") {
    go(["coverage"]);
  } else if (event.key === "a") {
    go(["affected"]);
  }
}

async function start() {
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  prefersDark.onchange = () => setTheme(stored("localStorage", "dark") ?? prefersDark.matches);
  prefersDark.onchange();
  $("theme").onclick = () => {
    const isDark = document.documentElement.dataset.theme !== "dark";
    stored("localStorage", "dark", isDark);
    setTheme(isDark);
  };
  setZone(stored("localStorage", "local") ?? false);
  await load();
  blame();
  startMemory();
  $("zone").onchange = () => chooseZone($("zone").value === "local");
  $("find").onsubmit = (event) => {
    event.preventDefault();
    go(["search", $("query").value]);
  };
  addEventListener("keydown", onPageKey);
  addEventListener("hashchange", () => location.hash !== shown && show());
  showCoverage();
  startTimeline();
  show();
}

start().then(
  () => (document.body.dataset.state = "ready"),
  (error) => {
    fill(
      $("panel"),
      el("h1.bad", "This file cannot be shown"),
      el("p", `It may be damaged, or the browser too old: ${error}`),
    );
    document.body.dataset.state = "failed";
  },
);
