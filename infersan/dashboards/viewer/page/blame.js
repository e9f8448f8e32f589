// Ties each violation to the calls, steps, transfers and other requests that it is about.

/** The indices of the calls that an engine's own ranks made in a step. Its peers' steps differ. */
const callsOfStep = (group, engine, step) =>
  unique(
    group.members.filter((member) => member.engine === engine).flatMap((member) => indicesOf(member.step, step)),
  ).sort((a, b) => a - b);

/** For a violation between ranks: each group's call at which it most likely began. */
function findPartings(violation) {
  if (!/^(collective|stage)\.|^step\.progress/.test(violation.invariant)) return [];
  const { message, details, engine, step } = violation;
  const named = Number(/(?:collective|transfer) (\d+)/.exec([message, ...details].join(" "))?.[1]);
  return violation.owner.groups.flatMap((group) => {
    const at = equalRange(group.calls.sequence, named)[0];
    if (at !== undefined && (isTroubled(group, at) || message.includes(` of ${group.name}`))) return [{ group, at }];
    const near = step > 0 && troublesOf(group).length ? callsOfStep(group, engine, step).find((i) => isTroubled(group, i)) : undefined;
    return near === undefined ? [] : [{ group, at: near }];
  });
}

/** Where the ranks have no majority, the checker may still know which of them left the sequence. */
function acquit({ group, at }, culprits) {
  const accused = group.members.filter(({ rank }) => culprits.includes(rank));
  for (const i of troublesOf(group).filter((each) => each >= at)) {
    const hasMajority = group.members.some(({ state }) => state[i] === SAME);
    if (hasMajority || !accused.some(({ state }) => state[i] === DIFFERS)) continue;
    for (const member of group.members) {
      if (!accused.includes(member) && member.state[i] === DIFFERS) member.state[i] = SAME;
    }
  }
}

/** The request's last transfer that had been issued by then. */
function findTransfer(violation, transfers) {
  const isAboutOne = violation.invariant.startsWith("transfer.") || (violation.severity === "stall" && /\b(load|send)\b/.test(violation.message));
  return isAboutOne && transfers.findLast(({ events }) => events[0].step <= violation.step);
}

/** Requests that a violation speaks of, but did not hurt. Older traces name them only in the text. */
function findBystanders({ message, expected, actual, details, requests, exposed }) {
  const text = [message, expected, actual, ...details].join("\n");
  const quoted = [...text.matchAll(/(written by (?:request )?)?"([^"\n]*)"/g)];
  const wasRead = new Map(quoted.map(([, , name]) => [name, false]));
  for (const name of requests) wasRead.delete(name);
  for (const [, writer, name] of quoted) if (writer && wasRead.has(name)) wasRead.set(name, true);
  for (const name of exposed) if (!requests.includes(name)) wasRead.set(name, true);
  return wasRead;
}

const exposedBy = ({ bystanders }) => [...bystanders.keys()].filter((name) => bystanders.get(name));

function blame() {
  for (const engine of trace.engines) {
    engine.hangs = new Map(); // by step, the last time at which it was seen not to have ended
    engine.transfersOf = groupBy(engine.transfers, (each) => each.request);
    for (const transfer of engine.transfers) transfer.found = [];
  }
  for (const violation of trace.runs.flatMap((run) => run.found)) {
    const { invariant, message, step } = violation;
    const engine = engineOf(violation.owner, violation.engine);
    violation.bystanders = findBystanders(violation);
    violation.partings = findPartings(violation);
    const [parting] = violation.partings;
    // One that names no step was found some time after its call, and is shown at the call.
    if (parting && !step) violation.x = parting.group.calls.column[parting.at];
    if (invariant.startsWith("collective.")) violation.partings.forEach((each) => acquit(each, violation.ranks));
    if (!engine) continue;
    if (invariant === "collective.stall" || (invariant === "step.progress" && /^step \d+ .*has not ended/.test(message))) {
      engine.hangs.set(step, violation.time);
    }
    for (const request of violation.requests) {
      const transfer = findTransfer(violation, engine.transfersOf.get(request) ?? []);
      if (transfer) transfer.found.push(violation);
    }
  }
  trace.accused = new Set(trace.violations.flatMap((each) => each.requests));
  trace.exposed = new Set(trace.violations.flatMap(exposedBy));
  for (const { kind, requests } of allResponses()) {
    for (const request of requests) (kind.role === "exposed" ? trace.exposed : trace.accused).add(request);
  }
}

const hasEnded = ({ events }) => events.some(({ event }) => ["credited", "failed", "read"].includes(event));

/** What went wrong with a transfer, or "". */
function fateOf(transfer) {
  const { found, events, direction, engine } = transfer;
  const actions = found.map((each) => each.action);
  if (direction === "load" && actions.includes("recomputed")) return "dropped and recomputed";
  if (actions.includes("failed")) return "dropped, and its request failed";
  if (events.some(({ event }) => event === "failed")) return "failed";
  if (!hasEnded(transfer)) return engine.run.live ? "has not ended yet" : "never ended";
  return found.length ? `broke ${unique(found.map((each) => each.invariant)).join(", ")}` : "";
}

const isEarly = ({ found }, { event }) =>
  event === "credited" && found.some((each) => each.invariant === "transfer.order" && /reported complete/.test(each.message));
