// The histories of a request and of a block.

// The keys are endings.py's.
const ENDINGS = {
  finished: ["finished"],
  preempted: ["preempted"],
  recomputed: ["taken back to be recomputed", "by infersan"],
  failed: ["failed", "by infersan"],
  paused: ["paused", "until more input came"],
  unreturned: ["finished", "as far as this page shows: it was not admitted again"],
};

function endingOf(engine, sequence) {
  const [what, note] = ENDINGS[engine.bySequence.get(sequence)?.ending] ?? ["left the batch"];
  return [el("b", what), note && el("span.dim", ` ${note}`)];
}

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
      cells: [stepLink(engine, row.step, row.label), dated(row.time), row.what()],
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
  return transfer.events.map((event, i) =>
    happening(
      transfer.engine,
      event.step,
      () => [
        link(
          transferRoute(transfer),
          event.event === "issued" ? transferTitle(transfer) : `${transfer.direction} ${transfer.transfer}`,
        ),
        isNamed && [" for ", requestLink(transfer.request)],
        ": ",
        eventWords(transfer, event),
        i === transfer.events.length - 1 && event.event !== "failed" && fateOf(transfer) && ["; ", el("b.bad", fateOf(transfer))],
      ],
      { time: event.time, culprit: event.event === "failed" || isEarly(transfer, event) },
    ),
  );
}

function violationHistory(violation, details = [], lead = "") {
  const engine = engineOf(violation.owner, violation.engine);
  const what = () => [
    lead && el("b", `${lead}: `),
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
    ...releaseHistory(stay, () => endingOf(engine, sequence)),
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
  const naming = trace.violations.filter(({ bystanders }) => bystanders.has(request));
  const asBystander = (each) =>
    violationHistory(
      each,
      each.details.filter((text) => text.includes(`"${request}"`)),
      each.bystanders.get(request) ? "its data was read by another" : "named in",
    );
  const rows = [
    ...stays.flatMap(stayHistory),
    ...moves,
    ...found.flatMap((each) => violationHistory(each)),
    ...naming.flatMap(asBystander),
  ];
  const unplaced = [...found, ...naming].filter((each) => !engineOf(each.owner, each.engine));
  const responses = allResponses().filter((each) => each.requests.includes(request));
  const audits = allAudits().filter((each) => each.request === request);
  if (!rows.length && !unplaced.length && !responses.length && !audits.length) return null;
  return {
    body: [
      el("p.dim", "Request"),
      el("h1", el("bdi", request)),
      listed("Its response", responses, responseTable),
      listed("Audits", audits, auditTable),
      !stays.length && !transfers.length && el("p.dim", "This page does not hold its steps. ", el("code", "infersan export"), " has those that are archived."),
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
      ...releaseHistory({ engine, sequence }, () => [sequenceLink(engine, sequence), ": ", endingOf(engine, sequence)]),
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
