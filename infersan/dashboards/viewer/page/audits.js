// The audits: how far served requests were from their replays, and where a mismatch arose.

const OUTCOMES = { clean: "span.good", inconclusive: "span.warn", mismatched: "b.bad", dropped: "span.dim" };
const SPARE_COLOURS = ["#6fb4f5", "#d9a08a", "#c4c97a", "#e8b3c8", "#9d9df2", "#9aa3b3"];
const RUNS_CHARTED = 4;

const allAudits = () => trace.runs.flatMap((run) => run.audits);
const auditRoute = (audit) => ["audit", audit.run.id, audit.at];
const auditLink = (audit) => link(auditRoute(audit), el(OUTCOMES[audit.outcome] ?? "span", audit.outcome));
const errorsText = ({ errors }) => errors.map(([path, error]) => `${path} ${errorText(error)}`).join(", ");
const auditsCounted = ({ audits }) => audits.clean + audits.inconclusive + audits.mismatched;

/** The mismatch that a violation reports: that of its rule and request which is nearest in time. */
function auditOf({ owner, invariant, requests, time }) {
  const own = owner.audits.filter(
    (each) => each.outcome === "mismatched" && each.invariant === invariant && requests.includes(each.request),
  );
  return own.sort((a, b) => Math.abs(a.time - time) - Math.abs(b.time - time))[0];
}

function auditTable(audits, page) {
  const cells = (each) => [
    auditLink(each),
    dated(each.time),
    requestLink(each.request),
    each.invariant,
    errorsText(each) || each.detail,
    each.limit > 0 && errorText(each.limit),
  ];
  return table(["Outcome", "Time", "Request", "Rule", "Error by path", "Limit"], audits, cells, page);
}

/** Marks the layer that the violations blame. The largest error is often further on. */
function moduleSection({ modules }, violations) {
  const layerIn = (text) => text.match(/\w+\.\d+\./)?.[0];
  const blamed = layerIn(violations.flatMap(({ details }) => details).join());
  const marked = blamed && modules.find(([name]) => layerIn(name) === blamed);
  return listed("Error by layer", modules, (all) => barTable(["The layer's worst module", "Error", "On a log scale"], all, marked));
}

function driftOf(rule, audits) {
  const paths = unique(audits.flatMap(({ errors }) => errors.map(([path]) => path)));
  const isKnown = (path) => Object.hasOwn(COLOURS, path) && COLOURS[path].startsWith("#");
  const others = paths.filter((path) => !isKnown(path));
  const colourOf = (path) => (isKnown(path) ? COLOURS[path] : SPARE_COLOURS[others.indexOf(path) % SPARE_COLOURS.length]);
  const dots = audits.flatMap((audit) =>
    audit.errors.map(([series, value]) => ({
      time: audit.time,
      value,
      series,
      colour: colourOf(series),
      isBad: audit.outcome === "mismatched",
      route: auditRoute(audit),
      hint: () => `${audit.request}: ${series} ${errorText(value)}, ${audit.outcome}`,
    })),
  );
  const level = (name) => audits.map((audit) => ({ time: audit.time, value: audit[name] || 0 }));
  const rows = table(["Path", "Audits", "Median error", "Highest"], [...groupBy(dots, (dot) => dot.series)], ([path, own]) => {
    const values = own.map(({ value }) => value ?? Infinity);
    const box = el("i.swatch");
    box.style.background = colourOf(path);
    const figures = [median(values), values.reduce((a, b) => Math.max(a, b))];
    return [[box, path], number(own.length), ...figures.map((each) => errorText(Number.isFinite(each) ? each : null))];
  });
  const chart = timeChart(`The error of ${rule} over time`, dots, { noise: level("noise"), limit: level("limit") });
  const unit = rule === "model.reference" ? "the error of one pass, as a multiple of rounding" : "one request's median error on one path";
  const key = el("p.dim", `A dot is ${unit}. Mismatches have a red ring.`);
  return section(`${rule}: drift over time`, halves(chart, [rows, key]));
}

function auditsOfRun(run) {
  const { audits } = run.coverage;
  const compared = run.audits.filter(({ errors }) => errors.length);
  const mismatches = run.audits.filter(({ outcome }) => outcome === "mismatched");
  const drifts = Object.entries(audits.drift);
  const outcomes = Object.keys(OUTCOMES).map((outcome) => {
    const counter = outcome === "dropped" ? sum(Object.values(audits.dropped)) : audits[outcome];
    return `${number(Math.max(counter, run.audits.filter((each) => each.outcome === outcome).length))} ${outcome}`;
  });
  return [
    el("h2", link(["run", run.id], `Run ${runName(run)}`), `: ${outcomes.join(", ")}`),
    run.auditsCut > 0 &&
      el("p.note", `This page leaves out ${counted(run.auditsCut, "older audit")}. `, el("code", "infersan export"), " has them."),
    [...groupBy(compared, (each) => each.invariant)].map(([rule, own]) => driftOf(rule, own)),
    !compared.length && el("p.dim", "This trace has only the totals, and no record of each comparison to plot."),
    !compared.length &&
      drifts.length > 0 &&
      table(["Path", "Tokens", "Mean error"], drifts, ([path, drift]) => [path, number(audits.tokens[path]), errorText(drift)]),
    listed("Mismatches", mismatches, (all) => auditTable(all, 10)),
    listed("Dropped", Object.entries(audits.dropped).map(([why, n]) => `${why}: ${number(n)}`)),
  ];
}

const wasAudited = (run) =>
  run.audits.length > 0 || auditsCounted(run.coverage) > 0 || Object.keys(run.coverage.audits.dropped).length > 0;

function auditsPanel(runId) {
  const runs = trace.runs.filter((run) => wasAudited(run) && (!runId || run.id === runId)).reverse();
  const rest = runs.slice(RUNS_CHARTED).map((run) => link(["audits", run.id], runName(run)));
  return {
    body: [
      el("h1", "Audits"),
      !runs.length && el("p", "No request was audited."),
      runs.slice(0, RUNS_CHARTED).map(auditsOfRun),
      listed("Earlier runs", rest),
    ],
    run: runs[0],
  };
}

function auditPanel(runId, at) {
  const audit = runOf(runId)?.audits[Number(at)];
  if (!audit) return null;
  const { run, step, outcome } = audit;
  const engine = engineOf(run, audit.engine);
  const found = run.found.filter((each) => each.invariant === audit.invariant && auditOf(each) === audit);
  const about = [audit.invariant, moment(audit.time), engine && step > 0 && stepLink(engine, step, `step ${step}`)];
  const figures = facts([
    ["Tokens", audit.tokens > 0 && number(audit.tokens)],
    ["Error by path", errorsText(audit), outcome === "mismatched" ? "actual" : "plain"],
    ["Noise", audit.noise > 0 && errorText(audit.noise)],
    ["Limit", audit.limit > 0 && errorText(audit.limit)],
    ["Dropped", audit.detail],
  ]);
  return {
    body: [
      el("p.dim", joined([...about, link(["audits", run.id], `all audits of ${runName(run)}`)], " · ")),
      el("h1", "The audit of ", requestLink(audit.request), ": ", el(OUTCOMES[outcome] ?? "span", outcome)),
      halves([figures, listed("Violations", found, violationTable)], moduleSection(audit, found)),
    ],
    run,
    at: engine && columnOf(engine, step),
  };
}
