// Questions about the trace. Nothing here makes an element.

const runOf = (id) => trace.runs.find((run) => run.id === id);
const engineOf = (run, n) => run?.engines.find((engine) => engine.number === Number(n));
const runName = (run) => run.id + (run.role ? ` (${run.role})` : "");
const engineName = (engine) =>
  runName(engine.run) + (engine.run.engines.length > 1 ? `, engine ${engine.number}` : "");
const allStays = () => trace.engines.flatMap((engine) => engine.stays);
const allTransfers = () => trace.engines.flatMap((engine) => engine.transfers);
const columnOf = (engine, step) => engine.axis.x[equalRange(engine.axis.step, step)[0]];
/** Undefined if the scheduler's record is gone; ranks may still have theirs. */
const stepIndex = (engine, step) => equalRange(engine.steps.step, step)[0];

function rowsOf(engine, step) {
  const i = stepIndex(engine, step);
  if (i === undefined) return [];
  const { steps, batches, rows } = engine;
  const first = batches.first[steps.batch[i]];
  return range(first, first + batches.size[steps.batch[i]]).map((row) => ({
    sequence: rows.sequence[row],
    start: rows.start[row] + steps.shift[i],
    count: rows.count[row],
  }));
}

function grantsOf(engine, step, sequence) {
  const { grants } = engine;
  return equalRange(grants.step, step)
    .filter((i) => grants.sequence[i] === sequence)
    .map((i) => grants.block[i]);
}

const releasedAt = (engine, step) =>
  equalRange(engine.releases.step, step).map((i) => engine.releases.sequence[i]);
const releaseOf = (engine, sequence) => engine.releases.step[engine.releases.sequence.indexOf(sequence)];

function forwardsOf(engine, step) {
  const x = columnOf(engine, step);
  return engine.workers.flatMap((worker) => {
    const { forwards } = worker;
    const own = equalRange(forwards.x, x).filter((i) => forwards.step[i] === step);
    return own.map((i) => ({ worker, time: forwards.time[i], shape: engine.run.shapes[forwards.shape[i]] }));
  });
}

/** The steps in which a sequence ran, with each stretch of plain decode steps as one. */
function stretchesOf({ engine, sequence }) {
  const { steps, batches, rows } = engine;
  const rowIn = new Map(
    indicesOf(rows.sequence, sequence).map((row) => [bisect(batches.first, row + 1) - 1, row]),
  );
  const { batch } = steps;
  const stretches = [];
  for (let i = 0; i < batch.length; i++) {
    const row = rowIn.get(batch[i]);
    if (row === undefined) continue;
    const [step, start, count] = [steps.step[i], rows.start[row] + steps.shift[i], rows.count[row]];
    const last = stretches.at(-1);
    if (last?.plain && count === 1 && last.last === step - 1 && last.end === start) {
      Object.assign(last, { last: step, end: start + 1 });
    } else {
      stretches.push({ first: step, last: step, start, end: start + count, plain: count === 1 });
    }
  }
  return stretches;
}

const isTroubled = (group, i) =>
  group.members.some(({ state }) => state[i] === DIFFERS || state[i] === MISSING);

function troublesOf(group) {
  const own = ({ state }) => [...indicesOf(state, DIFFERS), ...indicesOf(state, MISSING)];
  return (group.troubles ??= unique(group.members.flatMap(own)).sort((a, b) => a - b));
}

function callText(group, member, i) {
  const kind = group.run.kinds[member.kind[i]];
  if (!kind) return member.state[i] === MISSING ? "never made this call" : "no record";
  if (kind.op === "graph") return `graph replay of ${counted(kind.calls, "call")}`;
  if (kind.op === "sent" || kind.op === "sliced") return `${kind.op} ${counted(kind.shape[0] ?? 1, "row")}`;
  return kind.dtype ? `${kind.op} ${kind.dtype}[${kind.shape.join(",")}]` : kind.op;
}

const padded = (logical, physical) =>
  physical > logical ? `${number(logical)} → ${number(physical)}` : number(logical);
const shapeText = (shape) =>
  `${shape.kind === "live" ? "" : `${shape.kind}, `}${shape.path}, ${padded(shape.tokens, shape.paddedTokens)} token${shape.paddedTokens === 1 ? "" : "s"}`;

function eventText({ event, rank }) {
  const what = { credited: "taken as complete", read: "first read" }[event] ?? event;
  return rank >= 0 ? `${what} on rank ${rank}` : what;
}

/** How many of an engine's recorded steps had work, which is what the `steps` counter counts. */
function keptSteps(run) {
  return (run.kept ??= sum(
    run.engines.map(({ steps }) => steps.tokens.reduce((n, tokens) => n + (tokens > 0), 0)),
  ));
}
