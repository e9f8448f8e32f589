// The list of causes, and the panel of one violation.
// A panel is `{body, cause, run, at, width, marked}`: the last four tell the timeline what to show.

const STEPS_BEFORE = 6;
const REQUESTS_FOLLOWED = 4;
const LONG_DETAIL = 200;

function showCauses(current) {
  const cards = trace.causes.map((cause) => {
    const [first] = cause;
    const card = link(
      violationRoute(first),
      el(
        "span.head",
        el(`b.${first.severity}`, first.invariant),
        el("span.dim", cause.length > 1 ? `${number(cause.length)} times` : first.severity),
      ),
      el("span.gist", first.message),
      el("small.dim", moment(first.time).slice(5, 19), " UTC", first.step > 0 && ` · step ${first.step}`),
    );
    if (cause === current) card.setAttribute("aria-current", "true");
    return card;
  });
  const hadFocus = $("causes").contains(document.activeElement);
  fill($("causes"), el("p", cards.length ? counted(cards.length, "cause") : "No violation recorded"), cards);
  const chosen = $("causes").querySelector("[aria-current]");
  chosen?.scrollIntoView({ block: "nearest" });
  if (hadFocus) chosen?.focus();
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
        released.includes(stay.sequence) && el("b", "left the batch"),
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
        text: `${transfer.direction} ${eventText(event)}`,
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

function violationPanel(runId, id) {
  const run = runOf(runId);
  const violation = run?.found.find((each) => each.id === id);
  if (!violation) return null;
  const { requests, ranks, cause, step, fix } = violation;
  const engine = engineOf(run, violation.engine);
  const partings = partingsOf(violation);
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
    ]),
    listed("Details", violation.details.map((text) => detail(violation, text))),
    runbookEntry(violation.invariant),
  ];
  const history = [
    partings.slice(0, 4).map((each) => section(`Calls in ${each.group.name}`, callTable(each))),
    transfers
      .slice(-2)
      .map((each) => section(link(transferRoute(each), transferTitle(each)), transferTable(each))),
    engine && step > 0 && leadUp(violation, engine),
    cause.length > 1 &&
      section(`${counted(cause.length, "violation")} with this cause`, violationTable(cause, 5)),
  ];
  const [parting] = partings;
  return {
    body: [
      el("p.dim", place),
      el("h1", linked(violation, violation.message)),
      halves(evidence, history),
    ],
    run,
    cause,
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
