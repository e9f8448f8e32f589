// What was going on at a time.

const MOST_DAYS = 400;

/** The first and the last time at which a run is known to have done something. */
function lifeOf(run) {
  const { time } = run.columns;
  const times = [Date.parse(run.started) * 1000, time[0], time.at(-1), run.found[0]?.time, run.found.at(-1)?.time, run.audits.at(-1)?.time];
  const known = times.filter((each) => each > 0);
  return known.length ? [Math.min(...known), Math.max(...known)] : null;
}

/** A time in each day that these traces cover. */
function coveredDays() {
  const days = trace.runs.map(lifeOf).filter(Boolean).flatMap(([first, last]) => [
    first,
    ...range(0, Math.min(MOST_DAYS, Math.ceil((last - first) / DAY) + 1)).map((n) => Math.max(first, last - n * DAY)),
  ]);
  return days.length ? days : [Date.now() * 1000];
}

/** The indices of the steps with work that began in a span, or were still running at its start. */
function stepsDuring(engine, [from, to]) {
  const { step, time, tokens } = engine.steps;
  const found = [];
  for (let i = 0; i < step.length; i++) {
    if (!tokens[i] || time[i] >= to) continue;
    const next = step[i + 1] === step[i] + 1 ? time[i + 1] : 0;
    if (time[i] >= from || next > from || engine.hangs.get(step[i]) >= from) found.push(i);
  }
  return found;
}

const within = (spans) => ({ time }) => spans.some(([from, to]) => from <= time && time < to);

function during(spans) {
  const isInside = within(spans);
  const [responses, audits] = [allResponses().filter(isInside), allAudits().filter(isInside)];
  const steps = trace.engines.flatMap((engine) =>
    unique(spans.flatMap((each) => stepsDuring(engine, each))).map((i) => ({
      engine,
      i,
      step: engine.steps.step[i],
      time: engine.steps.time[i],
    })),
  );
  steps.sort((a, b) => a.time - b.time);
  const found = trace.violations.filter(isInside);
  const transfers = allTransfers().filter(({ events }) => events.some(isInside));
  // Decode steps share a batch, whose rows need be read only once.
  const batches = new Map(steps.map((each) => [`${each.engine.run.at}/${each.engine.number}/${each.engine.steps.batch[each.i]}`, each]));
  const ran = [...batches.values()].flatMap(({ engine, step }) =>
    rowsOf(engine, step).map(({ sequence }) => engine.bySequence.get(sequence)?.request),
  );
  const requests = unique([...ran, ...transfers.map((each) => each.request), ...found.flatMap((each) => each.requests)]);
  // Where no scheduler's record has the time, a rank's may.
  const places = trace.runs.flatMap((run) => {
    const x = spans.map(([from, to]) => [bisect(run.columns.time, from), to]).find(([at, to]) => run.columns.time[at] < to)?.[0];
    return x === undefined ? [] : [{ run, at: x }];
  });
  const isEmpty = [steps, found, transfers, places, responses, audits].every((each) => !each.length);
  return { steps, found, transfers, responses, audits, requests: requests.filter((each) => each !== undefined), places, isEmpty };
}

/** The recorded step that is closest to any of the spans. */
function nearestStep(spans) {
  const candidates = trace.engines.flatMap((engine) =>
    spans.flatMap(([from]) => {
      const { step, time } = engine.steps;
      const next = bisect(time, from);
      return [next - 1, next].filter((i) => time[i]).map((i) => ({ engine, step: step[i], time: time[i], gap: time[i] - from }));
    }),
  );
  return candidates.sort((a, b) => Math.abs(a.gap) - Math.abs(b.gap))[0];
}

function nothingThen(text, spans, inLine) {
  const near = nearestStep(spans);
  const others = spansOf(text, coveredDays(), { inLine, local: !isLocal });
  const flip = Object.assign(el("button", `Read it as ${isLocal ? "UTC" : "local time"}`), {
    onclick: () => chooseZone(!isLocal),
  });
  return [
    el("p", "This page holds nothing from that time."),
    others && !during(others).isEmpty && el("p.note", "It does in the other time zone. ", flip),
    near &&
      el(
        "p",
        "The nearest is ",
        stepLink(near.engine, near.step, `step ${near.step}`),
        `, ${duration(Math.abs(near.gap))} ${near.gap < 0 ? "earlier" : "later"}, at ${moment(near.time)}.`,
      ),
    section("What it holds", runTable(trace.runs, 8)),
  ];
}

/** Null if the text is no time. */
function momentPanel(text, inLine = false) {
  const spans = spansOf(text, coveredDays(), { inLine });
  if (!spans) return null;
  const { steps, found, transfers, responses, audits, requests, places, isEmpty } = during(spans);
  const met = spans.length > 1 ? spans.filter((each) => !during([each]).isEmpty) : spans;
  const meant = (met.length ? met : spans.slice(-1)).map(([from, to]) =>
    to - from > 1000 ? period(from, to - 1) : moment(from),
  );
  const head = [el("p.dim", "Time"), el("h1", joined(meant, "; "))];
  if (isEmpty) return { body: [head, nothingThen(text, spans, inLine)] };
  const stepRow = ({ engine, step, time }) => [
    stepLink(engine, step),
    dated(time),
    [batchText(engine, step), engine.hangs.has(step) && el("b.bad", " hung")],
    trace.engines.length > 1 && engineName(engine),
  ];
  const [first] = steps;
  const sameEngine = steps.filter(({ engine }) => engine === first.engine);
  const [from, to] = first ? [first, sameEngine.at(-1)].map(({ engine, i }) => engine.steps.x[i]) : [];
  return {
    body: [
      head,
      listed(counted(found.length, "violation"), found, violationTable),
      halves(
        listed(counted(steps.length, "step"), steps, (all) => table(["Step", "Time", "Batch", ""], all, stepRow)),
        [
          listed(counted(requests.length, "request"), requests, requestTable),
          listed(counted(transfers.length, "transfer"), transfers, (all) =>
            table(["Transfer", ""], all, (each) => [link(transferRoute(each), transferTitle(each)), el("b.bad", fateOf(each))]),
          ),
        ],
      ),
      listed(counted(responses.length, "affected response"), responses, (all) => responseTable(all, 10)),
      listed(counted(audits.length, "audit"), audits, (all) => auditTable(all, 10)),
      !first && places.length > 0 && el("p", "No scheduler's step is from that time. The timeline shows what the ranks did."),
    ],
    ...(first
      ? { run: first.engine.run, at: from, columns: [from, to + 1] }
      : (places[0] ?? (found[0] && { run: found[0].owner, at: found[0].x }))),
  };
}
