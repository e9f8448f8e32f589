// Links and tables that several panels share.

const violationRoute = (violation) => ["violation", violation.owner.id, violation.id];
const stepRoute = (engine, step) => ["step", engine.run.id, engine.number, step];
const callRoute = (group, i) => ["call", group.run.id, group.at, group.calls.sequence[i]];
const transferRoute = ({ engine, transfer }) => ["transfer", engine.run.id, engine.number, transfer];

const stepLink = (engine, step, text = step) => link(stepRoute(engine, step), text);
const blockLink = (run, block, text = block) => link(["block", block, run.id], text);
const ruleLink = (violation) =>
  link(violationRoute(violation), el(`b.${violation.severity}`, violation.invariant));

function requestLink(request, text = request) {
  // Isolated, so that right-to-left letters in an id cannot reorder the words around it.
  return Object.assign(link(["request", request], el("bdi", text)), { className: "request" });
}

function sequenceLink(engine, sequence) {
  const stay = engine.bySequence.get(sequence);
  return stay ? requestLink(stay.request) : el("span.dim", `sequence ${sequence} (its name was overwritten)`);
}

function blockLinks(run, blocks, most = 12) {
  const links = (some) => joined(some.map((block) => blockLink(run, block)));
  if (blocks.length <= most) return links(blocks);
  const more = el("button", `${number(blocks.length - most)} more`);
  const all = el("span", links(blocks.slice(0, most)), " ", more);
  more.onclick = () => fill(all, links(blocks));
  return [all];
}

/** A violation's sentence, with the requests, steps and blocks that it names as links. */
function linked(violation, text) {
  const engine = engineOf(violation.owner, violation.engine);
  const known = [...violation.requests].sort((a, b) => b.length - a.length);
  const pattern = /"([^"]*)"|\bstep (\d+)|\bblocks? (\d+)/g;
  const parts = [];
  let done = 0;
  for (let match; (match = pattern.exec(text)); done = pattern.lastIndex) {
    const [whole, quoted, step, block] = match;
    parts.push(text.slice(done, match.index));
    if (quoted !== undefined) {
      const name = known.find((id) => text.startsWith(`"${id}"`, match.index)) ?? quoted;
      const isRequest = known.includes(name) || engine?.stays.some((stay) => stay.request === name);
      parts.push('"', isRequest ? requestLink(name) : name, '"');
      pattern.lastIndex = match.index + name.length + 2;
    } else if (step) {
      parts.push(engine ? stepLink(engine, step, whole) : whole);
    } else {
      parts.push(blockLink(violation.owner, block, whole));
    }
  }
  return [parts, text.slice(done)];
}

function requestTable(requests) {
  return table(["Request", ""], requests, (name) => [
    requestLink(name),
    trace.accused.has(name)
      ? el("b.bad", "has a violation")
      : trace.exposed.has(name) && el("b.warn", "its data was read by another"),
  ]);
}

function violationTable(violations, page) {
  return table(
    ["Rule", "Time", "Step", "What"],
    violations,
    (each) => [ruleLink(each), dated(each.time), each.step || "", each.message],
    page,
  );
}

/** The ranks' calls side by side, around call `at`. */
function callTable({ group, at }, before = 3, after = 1) {
  const near = range(Math.max(0, at - before), Math.min(group.calls.sequence.length, at + after + 1));
  // Ranks that did the same throughout share a column.
  const camps = new Map();
  for (const member of group.members) {
    const key = near.map((i) => `${member.kind[i]}/${member.state[i]}/${member.step[i]}`).join();
    camps.set(key, [...(camps.get(key) ?? []), member]);
  }
  const heads = [...camps.values()].map(
    (camp) => `Rank${camp.length > 1 ? "s" : ""} ${camp.map(({ rank }) => rank).join(", ")}`,
  );
  const stepsAt = (i) => unique(group.members.map(({ step }) => step[i]).filter(Boolean));
  const cell = (member, i) => [
    el(["span", "b.bad", "b.bad", "span.dim"][member.state[i]], callText(group, member, i)),
    stepsAt(i).length > 1 && member.step[i] > 0 && el("span.dim.tight", ` step ${member.step[i]}`),
    member.stage[i] > 0 && el("span.dim.tight", ` stage ${member.stage[i]}`),
  ];
  return table(["Call", ...heads], near, (i) => ({
    culprit: isTroubled(group, i),
    cells: [
      [
        link(callRoute(group, i), group.calls.sequence[i]),
        stepsAt(i).length === 1 && el("span.dim", ` step ${stepsAt(i)}`),
      ],
      ...[...camps.values()].map(([member]) => cell(member, i)),
    ],
  }));
}

function transferTitle(transfer) {
  const peer = transfer.peer && ` ${transfer.direction === "load" ? "from" : "to"} ${transfer.peer}`;
  return `${transfer.direction} ${transfer.transfer} of positions ${span(transfer.start, Math.max(transfer.start, transfer.end - 1))}${peer}`;
}

const eventWords = (transfer, event) =>
  isEarly(transfer, event) ? el("b.bad", "taken as complete too early") : eventText(event);

/** Its events, with its violations among them, and last its fate if that was a bad one. */
function transferTable(transfer) {
  const { engine, events, found } = transfer;
  const row = ({ step, time }, what, more, culprit) => ({
    time,
    culprit,
    cells: [stepLink(engine, step), what, dated(time), el("span.tight", duration(time - events[0].time)), more],
  });
  const rows = events.map((event) =>
    row(
      event,
      eventWords(transfer, event),
      event.event === "issued" && transfer.blocks.length
        ? ["blocks ", blockLinks(engine.run, transfer.blocks)]
        : event.bytes > 0 && counted(event.bytes, "byte"),
      event.event === "failed" || isEarly(transfer, event),
    ),
  );
  for (const violation of found) {
    const next = rows.findIndex(({ time }) => time > violation.time);
    rows.splice(next < 0 ? rows.length : next, 0, row(violation, ruleLink(violation), violation.actual, true));
  }
  if (fateOf(transfer)) rows.push({ culprit: true, cells: ["", el("b.bad", fateOf(transfer)), "", "", ""] });
  return table(["Step", "Event", "Time", "After", ""], rows, (each) => each);
}

/** What the ranks ran in a step, with those that ran the same together. */
function ranText(engine, step) {
  const camps = new Map();
  for (const { worker, shape } of forwardsOf(engine, step)) {
    camps.set(shapeText(shape), [...(camps.get(shapeText(shape)) ?? []), worker.rank]);
  }
  const whose = (ranks) => (ranks.length < engine.workers.length ? `rank ${ranks.join(", ")}: ` : "");
  return [...camps].map(([text, ranks]) => el("div.tight", whose(ranks) + text));
}
