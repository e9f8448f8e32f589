// The list of incidents, and the panel of one violation.
// A panel is `{body, violation, run, at, width, columns, marked}`: the last five steer the timeline.

const STEPS_BEFORE = 6;
const REQUESTS_FOLLOWED = 4;
const LONG_DETAIL = 200;

function showIncidents(current) {
  const cards = trace.incidents.map((incident) => {
    const { violations } = incident;
    const [cause] = violations;
    const effects = unique(violations.map((each) => each.invariant)).slice(1);
    const card = link(
      violationRoute(cause),
      el(
        "span.head",
        el(`b.${cause.severity}`, cause.invariant),
        el("span.dim.tight", violations.length > 1 ? counted(violations.length, "violation") : cause.severity),
      ),
      el("span.gist", cause.message),
      effects.length > 0 && el("span.gist.dim", `led to ${effects.join(", ")}`),
      el("small.dim", moment(cause.time).replace(/\.\d+/, ""), cause.step > 0 && ` · step ${cause.step}`),
    );
    if (incident === current) card.setAttribute("aria-current", "true");
    return card;
  });
  const hadFocus = $("incidents").contains(document.activeElement);
  fill($("incidents"), el("p", cards.length ? counted(cards.length, "incident") : "No violation recorded"), cards);
  const chosen = $("incidents").querySelector("[aria-current]");
  chosen?.scrollIntoView({ block: "nearest" });
  if (hadFocus) chosen?.focus();
}

/** Where a violation stands in its incident. */
function kinship(violation) {
  const [cause, ...rest] = violation.incident.violations;
  if (violation !== cause) return el("p.note", "Part of an incident whose cause is ", ruleLink(cause), `: ${cause.message}`);
  const byRule = [...groupBy(rest, (each) => each.invariant).values()];
  const effects = byRule.map((own) => [ruleLink(own[0]), own.length > 1 && ` (${number(own.length)} times)`]);
  return rest.length > 0 && el("p", "The same fault also broke ", joined(effects), ".");
}

function affectedText({ incident }) {
  const own = responsesOf(incident);
  const roles = unique(own.map(({ kind }) => kind.role)).sort().join(", ");
  const { cut, lost, doubts } = trace.affected;
  const isShort = cut + lost > 0;
  const doubt = (isShort || doubts.length > 0) && el("span.warn", `; the list ${isShort ? "is not" : "may not be"} complete`);
  return own.length > 0 && [link(["affected", incident.id], counted(unique(own.map(({ id }) => id)).length, "response")), ` (${roles})`, doubt];
}

function actionText({ action, action_detail: detail, tokens_escaped: escaped, tokens_escaped_so_far: soFar }) {
  if (escaped === null) {
    const sent = soFar ? `at least ${counted(soFar, "suspect token")} sent` : "suspect tokens not counted";
    return [detail || action, "; ", el("b.bad", sent)];
  }
  if (escaped) return [detail || action, "; ", el("b.bad", `${counted(escaped, "suspect token")} sent`)];
  return action === "reported"
    ? detail || "reported; nothing was held back"
    : `${detail || action}; no suspect token was sent`;
}

function detail(violation, text) {
  if (text.length < LONG_DETAIL || !text.startsWith("stack of ")) return linked(violation, text);
  const [top, ...callers] = text.split(" < ");
  return el(
    "details",
    el("summary", top),
    callers.map((frame) => el("div.mono", frame)),
  );
}

function runbookEntry(rule) {
  const paragraphs = (trace.runbook[rule] ?? "")
    .split("\n")
    .filter(Boolean)
    .map((line) => {
      const [, label, rest] = /^([A-Z][\w ]{0,24}[.:] )?(.*)$/s.exec(line);
      return el(
        "p",
        label && el("b", label),
        rest.split("`").map((part, i) => (i % 2 ? el("code", part) : part)),
      );
    });
  return paragraphs.length > 0 && section("Runbook", paragraphs);
}

/** What one step did to the sequences of the requests that a violation names. */
function storyOf(engine, step, stays) {
  const [rows, released] = [rowsOf(engine, step), releasedAt(engine, step)];
  const isShared = unique(stays.map((stay) => stay.request)).length > 1;
  return stays.map((stay) => {
    const row = rows.find(({ sequence }) => sequence === stay.sequence);
    const blocks = grantsOf(engine, step, stay.sequence);
    const parts = joined(
      [
        released.includes(stay.sequence) && endingOf(engine, stay.sequence),
        stay.step === step &&
          el("b", stay.cached ? `admitted with ${number(stay.cached)} cached` : "admitted"),
        row &&
          el(
            "span.tight",
            `${row.count > 1 ? "positions" : "position"} ${span(row.start, row.start + row.count - 1)}`,
          ),
        blocks.length > 0 && [blocks.length > 1 ? "blocks " : "block ", blockLinks(engine.run, blocks, 8)],
      ],
      "; ",
    );
    return parts.length > 0 && el("div", isShared && [requestLink(stay.request), ": "], parts);
  });
}

function leadUp(violation, engine) {
  const followed = violation.requests.slice(0, REQUESTS_FOLLOWED);
  const stays = engine.stays.filter((stay) => followed.includes(stay.request));
  const end = bisect(engine.axis.step, violation.step + 1);
  const isIdle = (step) => engine.steps.tokens[stepIndex(engine, step)] === 0;
  const recent = engine.axis.step
    .slice(Math.max(0, end - 10 * STEPS_BEFORE), end)
    .filter((step) => !isIdle(step))
    .slice(-STEPS_BEFORE);
  const moves = engine.transfers
    .filter((each) => followed.includes(each.request))
    .flatMap((transfer) =>
      transfer.events.map((event) => ({
        step: event.step,
        text: [`${transfer.direction} `, eventWords(transfer, event)],
      })),
    );
  const movesAt = (step) => moves.filter((move) => move.step === step).map((move) => el("div", move.text));
  const cited = [...violation.details.join(" ").matchAll(/\bstep (\d+)/g)].map((match) => Number(match[1]));
  const steps = unique([
    violation.step,
    ...recent,
    ...cited,
    ...[...stays, ...moves].map((each) => each.step),
  ])
    .filter((step) => step <= violation.step && columnOf(engine, step) !== undefined)
    .sort((a, b) => b - a);
  const heads = ["Step", "Batch", ["", "This request"][followed.length] ?? "These requests", "Ranks ran"];
  return section(
    "Steps that led to it, newest first",
    !steps.includes(violation.step) && el("p.note", `The trace does not hold step ${violation.step}.`),
    steps.length > 0 &&
      table(heads, steps, (step) => ({
        culprit: step === violation.step,
        cells: [
          stepLink(engine, step),
          el("span.tight", batchText(engine, step)),
          [storyOf(engine, step, stays), movesAt(step)],
          ranText(engine, step),
        ],
      })),
  );
}

/** A rule reports where ranks first part, and is silent about the calls after that. */
function extentText({ invariant, owner, partings }) {
  const isWire = ({ members }) => members.some(({ kind }) => ["sent", "sliced"].includes(owner.kinds[kind.find((each) => each >= 0)]?.op));
  const ofWires = invariant === "stage.sizes" && partings.some(({ group }) => isWire(group));
  const groups = ofWires ? owner.groups.filter(isWire) : partings.map(({ group }) => group);
  const parted = sum(groups.map((group) => troublesOf(group).length));
  const held = sum(groups.map(({ calls }) => calls.sequence.length));
  const noun = ofWires ? "transfer" : "call";
  return parted > 0 && `${number(parted)} of ${counted(held, noun)} in the trace ${parted > 1 ? "differ" : "differs"}`;
}

/** The trace has declared rows only where a sender broke its word, which is a violation itself. */
function declaredText({ owner }) {
  const broken = owner.found.filter((each) => each.invariant === "stage.sizes" && / declared$/.test(each.actual));
  if (!broken.length) return "No sender was seen to declare other rows than it sent";
  return broken.slice(0, 8).map((each) => el("div", link(violationRoute(each), `rank ${each.ranks.join(", ")}: ${each.actual}`)));
}

function violationPanel(runId, id) {
  const run = runOf(runId);
  const violation = run?.found.find((each) => each.id === id);
  if (!violation) return null;
  const { requests, ranks, incident, step, fix, partings } = violation;
  const engine = engineOf(run, violation.engine);
  const transfers =
    engine?.transfers.filter((each) => requests.includes(each.request) && each.events[0].step <= step) ?? [];
  const place = joined(
    [
      el(`b.${violation.severity}`, `${violation.invariant} · ${violation.severity}`),
      step > 0 && `step ${step}`,
      violation.engine > 0 && `engine ${violation.engine}`,
      ranks.length ? `rank${ranks.length > 1 ? "s" : ""} ${ranks.join(", ")}` : "engine core",
      moment(violation.time),
      `run ${runName(run)}`,
      `id ${violation.id}`,
    ],
    " · ",
  );
  const audit = auditOf(violation);
  const evidence = [
    facts([
      ["Expected", violation.expected, "expected"],
      ["Actual", violation.actual, "actual"],
      ["Action", [actionText(violation)]],
      [
        "Known fix",
        fix && [
          el("code", `INFERSAN_FIXES=${fix}`),
          trace.costs[fix] && el("div.dim", `Cost: ${trace.costs[fix]}`),
        ],
      ],
      ["Requests", !violation.message.includes(`"${requests.join()}"`) && requestList(requests)],
      ["Read data of", requestList(exposedBy(violation))],
      ["Affected", affectedText(violation)],
      ["Audit", audit && link(auditRoute(audit), `${errorsText(audit)}; limit ${errorText(audit.limit)}`)],
      ["Extent", extentText(violation)],
      ["Declared rows", violation.invariant === "stage.sizes" && declaredText(violation)],
    ]),
    listed("Details", violation.details.map((text) => detail(violation, text))),
    runbookEntry(violation.invariant),
  ];
  const history = [
    audit && moduleSection(audit, [violation]),
    partings.slice(0, 4).map((each) => section(`Calls in ${each.group.title}`, callTable(each))),
    transfers
      .slice(-2)
      .map((each) => section(link(transferRoute(each), transferTitle(each)), transferTable(each))),
    engine && step > 0 && leadUp(violation, engine),
  ];
  const [parting] = partings;
  return {
    body: [
      el("p.dim", place),
      el("h1", linked(violation, violation.message)),
      kinship(violation),
      halves(evidence, history),
      incident.violations.length > 1 &&
        section(`The ${number(incident.violations.length)} violations of this incident, its cause first`, violationTable(incident.violations, 8)),
    ],
    run,
    violation,
    at: parting ? parting.group.calls.column[parting.at] : violation.x,
    width: parting && (run.engines.length ? 3 : 16),
    marked: markedSteps(
      (engine?.stays ?? []).filter((stay) => requests.slice(0, REQUESTS_FOLLOWED).includes(stay.request)),
    ),
  };
}

function requestList(requests) {
  const links = (some) => joined(some.map((request) => requestLink(request)));
  if (requests.length <= REQUESTS_FOLLOWED) return links(requests);
  return el("details", el("summary", counted(requests.length, "request")), links(requests));
}

/** The columns in which these stays ran, for the timeline to underline. */
function markedSteps(stays) {
  return stays.flatMap((stay) =>
    stretchesOf(stay).map(({ first, last }) => ({
      engine: stay.engine,
      from: columnOf(stay.engine, first),
      to: columnOf(stay.engine, last) + 1,
    })),
  );
}
