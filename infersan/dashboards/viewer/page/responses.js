// The responses that violations touched. responses.py packed them.

const ROLES = { hurt: "b.bad", exposed: "b.warn", stalled: "b.warn" };

function allResponses() {
  const { rows, kinds } = trace.affected;
  return (trace.responses ??= rows.map(([id, time, kind, position, escaped, soFar, suffixes]) => ({
    id,
    time,
    kind: kinds[kind],
    position,
    escaped,
    soFar,
    requests: suffixes.map((each) => (Array.isArray(each) ? each[0] : id + each)),
  })));
}

const responsesOf = ({ id, run }) => allResponses().filter(({ kind }) => kind.incident === id && kind.run === run.id);

function escapedText({ kind, escaped, soFar }) {
  if (kind.role !== "hurt") return "";
  if (escaped === null) return el("b.bad", soFar ? `at least ${number(soFar)}` : "not known");
  return escaped ? el("b.bad", number(escaped)) : "0";
}

function responseTable(responses, page) {
  const heads = ["Response", "Time", "Rule", "Role", "First bad position", "Tokens escaped", "Action"];
  const cells = (each) => {
    const { run, violation, rule, role, action } = each.kind;
    const isKept = runOf(run)?.found.some(({ id }) => id === violation);
    return [
      each.requests.length === 1
        ? requestLink(each.requests[0], each.id)
        : Object.assign(link(["search", each.id], el("bdi", each.id)), { className: "request" }),
      dated(each.time),
      isKept ? link(["violation", run, violation], rule) : rule,
      el(ROLES[role] ?? "span", role),
      each.position,
      escapedText(each),
      action,
    ];
  };
  return table(heads, responses, cells, page);
}

/** Why the list may be short. */
function listCaveats() {
  const { cut, lost, sampled, doubts } = trace.affected;
  return [
    cut > 0 &&
      el("p.note", `This page leaves out the oldest ${counted(cut, "response")}. `, el("code", "infersan affected"), " lists them all."),
    lost > 0 && el("p.note", `The list is not complete: the trace has lost at least ${counted(lost, "affected response")}.`),
    doubts.length > 0 && el("p.note", `The list may not be complete: ${doubts.slice(-3).join("; ")}.`),
    sampled.length > 0 &&
      el("p.note", `${sampled.join(" and ")} looked at only a sample, so other responses may be wrong too.`),
  ];
}

function filterResponses(typed) {
  const text = typed.trim();
  if (!text) return allResponses();
  const having = (words) => {
    const needle = words.toLowerCase();
    const kinds = new Set(trace.affected.kinds.filter((kind) => Object.values(kind).includes(words)));
    const isEscaped = needle.includes("\\");
    const matches = (id) => id.toLowerCase().includes(needle) || (isEscaped && visible(id).toLowerCase().includes(needle));
    return allResponses().filter((each) => kinds.has(each.kind) || matches(each.id) || each.requests.some(matches));
  };
  let found = having(text);
  if (!found.length && bare(text) !== text) found = having(bare(text));
  const spans = found.length ? null : spansOf(bare(text), coveredDays());
  return spans ? allResponses().filter(within(spans)) : found;
}

function affectedPanel(filter) {
  const [input, results] = [el("input.filter"), el("div")];
  Object.assign(input, {
    type: "search",
    value: filter,
    ariaLabel: "Filter the responses",
    placeholder: "Filter by id, time, rule, role, action or violation",
    oninput() {
      const found = filterResponses(input.value);
      const count = input.value.trim() && el("p.dim", `${number(found.length)} of ${counted(allResponses().length, "row")}`);
      fill(results, count, found.length > 0 && responseTable(found));
    },
  });
  input.oninput();
  return {
    body: [
      el("h1", counted(trace.affected.total, "affected response")),
      el("p.dim", "Each has a row for each incident and role. An exposed one is one whose data another request read."),
      listCaveats(),
      allResponses().length > 0 && [input, results],
    ],
  };
}
