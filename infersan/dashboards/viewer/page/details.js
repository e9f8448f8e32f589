// The panels of what can be clicked on the timeline.

function batchText(engine, step) {
  const i = stepIndex(engine, step);
  if (i === undefined) return "no record";
  const { steps, batches, run } = engine;
  const rows = batches.size[steps.batch[i]];
  return run.phases[steps.phase[i]] + (rows ? `, ${counted(rows, "row")}` : "");
}

function forwardTable(forwards) {
  return table(["Rank", "Path", "Rows", "Tokens", "Time", "Note"], forwards, ({ worker, shape, time }) => [
    [worker.rank, el("span.dim", ` ${worker.host}`)],
    shape.path,
    padded(shape.rows, shape.paddedRows),
    padded(shape.tokens, shape.paddedTokens),
    dated(time),
    joined([shape.key && `graph ${shape.key}`, shape.reason], "; "),
  ]);
}

function rowTable(engine, step, rows) {
  return table(["Request", "Positions", "New blocks"], rows, (row) => [
    sequenceLink(engine, row.sequence),
    el("span.tight", span(row.start, row.start + row.count - 1)),
    blockLinks(engine.run, grantsOf(engine, step, row.sequence)),
  ]);
}

/** A link to a group's calls in one step, if it made any. */
function callsIn(group, engine, step) {
  const own = callsOfStep(group, engine.number, step);
  if (!own.length) return null;
  const trouble = own.find((j) => isTroubled(group, j));
  const numbers = span(group.calls.sequence[own[0]], group.calls.sequence[own.at(-1)]);
  return [
    link(callRoute(group, trouble ?? own[0]), `${group.title}: calls ${numbers}`),
    trouble !== undefined && el("b.bad", " the ranks differ"),
  ];
}

function stepPanel(runId, engineNumber, stepText) {
  const [engine, step] = [engineOf(runOf(runId), engineNumber), Number(stepText)];
  if (!engine) return null;
  const { run, steps, axis } = engine;
  const [i, x, place] = [stepIndex(engine, step), columnOf(engine, step), bisect(axis.step, step)];
  const [earlier, later] = [axis.step[place - 1], axis.step[place + (x !== undefined)]];
  const found = run.found.filter((each) => each.engine === engine.number && each.step === step);
  const events = engine.transfers.flatMap((transfer) =>
    transfer.events
      .filter((each) => each.step === step)
      .map((event) => [link(transferRoute(transfer), transferTitle(transfer)), ": ", eventWords(transfer, event)]),
  );
  const asides = engine.workers.flatMap(({ rank, asides: all }) =>
    indicesOf(all.step, step).map(
      (j) =>
        `rank ${rank}: ${run.roles[all.role[j]]}, ${all.replays[j] ? counted(all.replays[j], "graph replay") : "without a graph"}`,
    ),
  );
  const calls = step ? run.groups.map((group) => callsIn(group, engine, step)).filter(Boolean) : [];
  const about = joined(
    [
      engineName(engine),
      i !== undefined && moment(steps.time[i]),
      earlier && stepLink(engine, earlier, `← step ${earlier}`),
      later && stepLink(engine, later, `step ${later} →`),
    ],
    " · ",
  );
  const sizes =
    i !== undefined &&
    `: ${batchText(engine, step)}, ${counted(steps.tokens[i], "token")}${steps.drafts[i] ? ` with ${counted(steps.drafts[i], "draft")}` : ""}`;
  const released = releasedAt(engine, step).map((each) => [sequenceLink(engine, each), ": ", endingOf(engine, each)]);
  const scheduled = [
    listed("Rows", rowsOf(engine, step), (rows) => rowTable(engine, step, rows)),
    listed("Left the batch before it", released),
  ];
  const ran = [
    listed("Forward passes (logical → padded)", forwardsOf(engine, step), forwardTable),
    listed("Also ran", asides),
    listed("Collectives", calls),
    listed("Transfers", events),
  ];
  return {
    body: [
      el("p.dim", about),
      el("h1", `Step ${step}`, sizes),
      i === undefined &&
        el(
          "p.note",
          "The scheduler's record of this step is not in the trace: it was overwritten, had no work, or was not yet written.",
        ),
      engine.hangs.has(step) && el("p.bad", `It had not ended by ${moment(engine.hangs.get(step))}.`),
      listed("Violations", found, violationTable),
      halves(scheduled, ran),
    ],
    run,
    at: x,
  };
}

/** A forward pass outside any step: warm-up, capture or a dummy run. */
function forwardPanel(runId, workerAt, i) {
  const run = runOf(runId);
  const worker = run?.workers[workerAt];
  const shape = run?.shapes[worker?.forwards.shape[i]];
  if (!shape) return null;
  const body = [
    el("p.dim", runName(run)),
    el("h1", `A ${shape.kind} pass, outside any step`),
    forwardTable([{ worker, shape, time: worker.forwards.time[i] }]),
  ];
  return { body, run, at: worker.forwards.x[i] };
}

function callPanel(runId, groupAt, sequence) {
  const group = runOf(runId)?.groups[groupAt];
  const [at] = group ? equalRange(group.calls.sequence, Number(sequence)) : [];
  if (at === undefined) return null;
  const [first] = troublesOf(group);
  const parting =
    first !== undefined &&
    link(callRoute(group, first), `the ranks first part at call ${group.calls.sequence[first]}`);
  const found = group.run.found.filter(({ partings }) => partings.some((each) => each.group === group && each.at === at));
  const entries = table(["Rank", "Call", "Phase", "Entered, by its own clock", "Blamed by"], group.members, (member) => ({
    culprit: member.state[at] === DIFFERS || member.state[at] === MISSING,
    cells: [
      member.rank,
      callText(group, member, at),
      group.run.kinds[member.kind[at]]?.phase,
      member.kind[at] >= 0 && dated(member.time[at]),
      joined(found.filter(({ ranks }) => ranks.includes(member.rank)).map(ruleLink)),
    ],
  }));
  return {
    body: [
      el("p.dim", joined([runName(group.run), parting], " · ")),
      el("h1", `Call ${sequence} of ${group.title}`),
      halves(section("On each rank", entries), section("Around it", callTable({ group, at }, 4, 4))),
      listed("Violations", found, violationTable),
    ],
    run: group.run,
    at: group.calls.column[at],
  };
}

function transferPanel(runId, engineNumber, serial) {
  const engine = engineOf(runOf(runId), engineNumber);
  const transfer = engine?.transfers.find((each) => each.transfer === Number(serial));
  if (!transfer) return null;
  const found = trace.violations.filter((each) => each.requests.includes(transfer.request));
  return {
    body: [
      el("p.dim", engineName(engine)),
      el("h1", "KV ", transferTitle(transfer), fateOf(transfer) && [": ", el("span.bad", fateOf(transfer))]),
      el("p", "For ", requestLink(transfer.request)),
      transferTable(transfer),
      listed("Violations of this request", found, violationTable),
    ],
    run: engine.run,
    at: transfer.events[0].x,
  };
}
