// Search, and the histories of a request and of a block.

/** Rows of `{engine, step, time, what, culprit}`, one table for each engine, earliest first. */
function historyTables(rows) {
  const engines = unique(
    [...rows].sort((a, b) => (a.time ?? Infinity) - (b.time ?? Infinity)).map((row) => row.engine),
  );
  const historyOf = (engine) => {
    const own = rows
      .filter((row) => row.engine === engine)
      .sort((a, b) => a.step - b.step || (a.time ?? 0) - (b.time ?? 0));
    return table(["Step", "Time", "What happened"], own, (row) => ({
      culprit: row.culprit,
      cells: [stepLink(engine, row.step, row.label), el("span.tight", row.time && clock(row.time)), row.what()],
    }));
  };
  return halves(...engines.map((engine) => section(`Run ${engineName(engine)}`, historyOf(engine))));
}

const happening = (engine, step, what, more) => ({
  engine,
  step,
  what,
  time: engine.steps.time[stepIndex(engine, step)],
  ...more,
});

function transferHistory(transfer, isNamed) {
  return transfer.events.map((event) =>
    happening(
      transfer.engine,
      event.step,
      () => [
        link(
          transferRoute(transfer),
          event.event === "issued" ? transferTitle(transfer) : `${transfer.direction} ${transfer.transfer}`,
        ),
        isNamed && [" for ", requestLink(transfer.request)],
        `: ${eventText(event)}`,
      ],
      { time: event.time, culprit: event.event === "failed" },
    ),
  );
}

function violationHistory(violation, details = []) {
  const engine = engineOf(violation.owner, violation.engine);
  const what = () => [
    ruleLink(violation),
    " ",
    violation.message,
    bullets(details.map((text) => linked(violation, text))),
  ];
  return engine ? [happening(engine, violation.step, what, { time: violation.time, culprit: true })] : [];
}

function releaseHistory({ engine, sequence }, what) {
  const step = releaseOf(engine, sequence);
  return step === undefined ? [] : [happening(engine, step, what)];
}

function stayHistory(stay) {
  const { engine, sequence } = stay;
  const grants = indicesOf(engine.grants.sequence, sequence);
  const ran = stretchesOf(stay).map(({ first, last, start, end }) =>
    happening(
      engine,
      first,
      () => {
        const blocks = grants
          .filter((i) => engine.grants.step[i] >= first && engine.grants.step[i] <= last)
          .map((i) => engine.grants.block[i]);
        return [
          `ran position${end - start > 1 ? "s" : ""} ${span(start, end - 1)}`,
          blocks.length > 0 && ["; got blocks ", blockLinks(engine.run, blocks)],
        ];
      },
      { label: span(first, last) },
    ),
  );
  const admitted = happening(engine, stay.step, () => [
    el("b", "admitted"),
    ` with ${counted(stay.known, "token")}, ${number(stay.cached)} cached`,
  ]);
  return [
    admitted,
    ...ran,
    ...releaseHistory(stay, () => [el("b", "left the batch"), " (finished or preempted)"]),
  ];
}

/** Where the timeline goes for a history: to its violation, or else to its beginning. */
function focusOf(rows) {
  const row = rows.find((each) => each.culprit) ?? rows[0];
  return row ? { run: row.engine.run, at: columnOf(row.engine, row.step) } : {};
}

function requestPanel(request) {
  const stays = allStays().filter((stay) => stay.request === request);
  const transfers = allTransfers().filter((each) => each.request === request);
  const found = trace.violations.filter((each) => each.requests.includes(request));
  const moves = transfers.flatMap((each) => transferHistory(each, false));
  const rows = [...stays.flatMap(stayHistory), ...moves, ...found.flatMap((each) => violationHistory(each))];
  const unplaced = found.filter((each) => !engineOf(each.owner, each.engine));
  if (!rows.length && !found.length) return null;
  return {
    body: [
      el("p.dim", "Request"),
      el("h1", el("bdi", request)),
      unplaced.length > 0 && violationTable(unplaced),
      historyTables(rows),
    ],
    marked: markedSteps(stays),
    ...focusOf(rows),
  };
}

/** Whether the text names the block, alone or in a list such as "blocks 3, 5-8". */
function namesBlock(text, block) {
  return [...text.matchAll(/\bblocks? (\d+(?:(?:-|, | and )\d+)*)/g)].some(([, list]) =>
    list.split(/, | and /).some((part) => {
      const [first, last = first] = part.split("-").map(Number);
      return first <= block && block <= last;
    }),
  );
}

function blockHistory(engine, block) {
  const { grants } = engine;
  const held = indicesOf(grants.block, block).flatMap((i) => {
    const sequence = grants.sequence[i];
    const group = grants.group[i] ? ` in cache group ${grants.group[i]}` : "";
    return [
      happening(engine, grants.step[i], () => [
        `joined the table${group} of `,
        sequenceLink(engine, sequence),
      ]),
      ...releaseHistory({ engine, sequence }, () => [sequenceLink(engine, sequence), " left the batch"]),
    ];
  });
  const moves = engine.transfers
    .filter((each) => each.blocks.includes(block))
    .flatMap((each) => transferHistory(each, true));
  const isAbout = (text) => namesBlock(text, block);
  const found = engine.run.found.filter(
    (each) =>
      each.engine === engine.number &&
      [each.message, each.expected, each.actual, ...each.details].some(isAbout),
  );
  // The details know what no step records, such as a grant that was withdrawn in the same step.
  return [
    ...held,
    ...moves,
    ...found.flatMap((each) => violationHistory(each, each.details.filter(isAbout))),
  ];
}

function blockPanel(block, runId) {
  const engines = trace.engines.filter((engine) => !runId || engine.run.id === runId);
  const rows = engines.flatMap((engine) => blockHistory(engine, Number(block)));
  const none = !rows.length && el("p", "No recorded step or transfer uses this block.");
  return {
    body: [el("h1", `Block ${block}`), none, historyTables(rows)],
    ...focusOf(rows),
    isEmpty: !rows.length,
  };
}

function searchPanel(typed = "") {
  // As pasted from an alert or a log: in quotes, and perhaps cut short.
  const text = typed
    .trim()
    .replace(/^["'`](.+)["'`],?$/s, "$1")
    .replace(/(.)(\.\.\.|…)$/s, "$1");
  if (!text) return homePanel();
  const needle = text.toLowerCase();
  const matches = (id) => id.toLowerCase().includes(needle) || visible(id).toLowerCase().includes(needle);
  const names = unique([
    ...allStays().map((each) => each.request),
    ...allTransfers().map((each) => each.request),
    ...trace.violations.flatMap((each) => each.requests),
  ]);
  const [, word, digits] = /^(block|step|)[\s:#=]*(\d[\d,]*)$/.exec(needle) ?? [];
  const n = digits && Number(digits.replaceAll(",", ""));
  const requests = word
    ? names.filter((name) => name === text)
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
  const accused = new Set(trace.violations.flatMap((each) => each.requests));
  const requestRow = (name) => [requestLink(name), accused.has(name) && el("b.bad", "has a violation")];
  const steps = stepped.map((engine) => stepLink(engine, n, `in ${engineName(engine)}: ${batchText(engine, n)}`));
  const results = [
    listed(counted(found.length, "violation"), found, violationTable),
    listed(counted(runs.length, "run"), runs, runTable),
    listed(`Step ${n}`, steps),
    hasBlock && section(`Block ${n}`, block.body.slice(1)),
    listed(counted(requests.length, "request"), requests, (all) => table(["Request", ""], all, requestRow)),
  ].filter(Boolean);
  const nothing = el(
    "p",
    "Nothing in these traces matches. ",
    link(["coverage"], "Coverage"),
    " shows which steps they still hold.",
  );
  return { body: [el("h1", "Search: ", el("bdi", text)), results.length ? results : nothing], run: runs[0] };
}
