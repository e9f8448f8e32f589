// Search.

function requestNames() {
  return (trace.names ??= unique([
    ...allStays().map((each) => each.request),
    ...allTransfers().map((each) => each.request),
    ...trace.accused,
    ...trace.exposed,
    ...allAudits().map((each) => each.request),
  ]));
}

/** An API server numbers the prompts of a response: `cmpl-x` has `cmpl-x-0` and `cmpl-x-1`. */
const responseOf = (request) => /^(.+[-_].+)[-_]\d+$/s.exec(request)?.[1];
const requestsOfResponse = (id) => requestNames().filter((name) => name.startsWith(id) && responseOf(name) === id);

/** Without what surrounds an id in an alert, a log or a sentence, which may also cut it short. */
const bare = (text) =>
  text
    .replace(/^["']?[\w -]*(?:id|request|violation|run)["']?\s*[=:]\s*(?=\S)/i, "")
    .replace(/^[("'`“‘<[]+(?=.)/s, "")
    .replace(/(?<=.)[.…,;:!?)"'`”’>\]]+$/s, "");

/** The words of a pasted line that are ids, perhaps with the suffixes that an engine adds. */
function idsIn(line) {
  const ids = [...requestNames(), ...trace.violations.map((each) => each.id)];
  const known = new Set(ids.flatMap((id) => [id, responseOf(id) ?? id]));
  const words = line.split(/[\s"'`=,;()[\]{}<>]+/).map(bare);
  const found = words.map((word) => [word, word.replace(/-[0-9a-f]{8}$/, "")].find((each) => known.has(each)));
  return unique(found.filter((id) => id && !/^\d{1,5}$/.test(id)));
}

/** Takes the text as it is if that finds anything, since an id can hold any character. */
function searchPanel(typed = "") {
  const text = typed.trim();
  if (!text) return homePanel();
  const nothing = el(
    "p",
    "Nothing in these traces matches. ",
    link(["coverage"], "Coverage"),
    " shows which steps they still hold.",
  );
  const isNumber = /^\d+$/.test(bare(text));
  return (
    (!isNumber && !requestNames().includes(text) && momentPanel(bare(text))) ||
    matchPanel(text) ||
    (bare(text) !== text && matchPanel(bare(text))) ||
    linePanel(text) ||
    momentPanel(isNumber ? bare(text) : text, true) || { body: [el("h1", "Search: ", el("bdi", text)), nothing, listCaveats()] }
  );
}

function linePanel(line) {
  const ids = idsIn(line);
  if (ids.length < 2) return ids.length && matchPanel(ids[0]);
  const links = ids.map((id) => link(["search", id], el("bdi", id)));
  return { body: [el("h1", `${counted(ids.length, "id")} in that text`), bullets(links)] };
}

/** Null if nothing matches. */
function matchPanel(text) {
  const needle = text.toLowerCase();
  const matches = (id) => id.toLowerCase().includes(needle) || visible(id).toLowerCase().includes(needle);
  const names = requestNames();
  const [, word, digits] = /^(block|step|)[\s:#=]*(\d[\d,]*)$/.exec(needle) ?? [];
  const n = digits && Number(digits.replaceAll(",", ""));
  const own = requestsOfResponse(text);
  const requests = word
    ? names.filter((name) => name === text)
    : own.length
      ? own
      : unique([...names.filter(matches), ...shortenedFrom(text, names)]);
  const stepped =
    digits && word !== "block" ? trace.engines.filter((engine) => columnOf(engine, n) !== undefined) : [];
  const block = digits && word !== "step" && blockPanel(n);
  const byId = trace.violations.filter((each) => each.id === text);
  const found = byId.length
    ? byId
    : digits
      ? []
      : trace.violations.filter((each) => [each.id, each.invariant, each.run].some(matches));
  const runs = digits && digits.length < 6 ? [] : trace.runs.filter((run) => matches(run.id));
  const hasBlock = block && !block.isEmpty;

  if (byId.length === 1) return violationPanel(byId[0].owner.id, text);
  if (!digits && names.includes(text)) return requestPanel(text);
  if (requests.length + stepped.length + found.length + runs.length + Boolean(hasBlock) === 1) {
    if (requests.length) return requestPanel(requests[0]);
    if (stepped.length) return stepPanel(stepped[0].run.id, stepped[0].number, n);
    if (found.length) return violationPanel(found[0].owner.id, found[0].id);
    if (hasBlock) return block;
  }
  const steps = stepped.map((engine) => stepLink(engine, n, `in ${engineName(engine)}: ${batchText(engine, n)}`));
  const results = [
    listed(counted(found.length, "violation"), found, violationTable),
    listed(counted(runs.length, "run"), runs, runTable),
    listed(`Step ${n}`, steps),
    hasBlock && section(`Block ${n}`, block.body.slice(1)),
    listed(counted(requests.length, "request"), requests, requestTable),
  ].filter(Boolean);
  return results.length ? { body: [el("h1", "Search: ", el("bdi", text)), results], run: runs[0] } : null;
}
