// Turns a run into lanes. A lane's items are sorted by `x`, in columns of the axis, and it says how
// each looks: `end(i)`, `paint(i)` (a key of COLOURS), `size(i)`, `filled(i)`, `label(i)`; what
// pointing at it tells, `hint(i)`; and where a click leads, `route(i)`.

// Where many items share a pixel, their colours are stacked in this order; "bad" takes it all.
const COLOURS = {
  differs: "bad",
  missing: "bad",
  violation: "bad",
  hung: "bad",
  faulty: "bad",
  hazard: "#e0a11b",
  eager: "#f0b04f",
  breakable: "#c79bf2",
  compiled: "#6fb4f5",
  piecewise: "#4fcfc4",
  full: "#7ccf7a",
  "other path": "#d9a08a",
  "not live": "#b4bac6",
  mixed: "#d3a6dc",
  prefill: "#9d9df2",
  verify: "#e8b3c8",
  decode: "#a9c1de",
  empty: "#cfd3db",
  unfinished: "#e8c9a0",
  load: "#7cc4e8",
  send: "#c4c97a",
  collective: "#a5b4c8",
  wait: "#9aa3b3",
};
const PRECEDENCE = Object.fromEntries(Object.keys(COLOURS).map((name, i) => [name, i]));
const MOST_TRANSFER_LANES = 6;

function violationLane(run) {
  const found = [...run.found].sort((a, b) => a.x - b.x);
  const columns = found.map((each) => each.x);
  const [x, ends] = spread(columns);
  return {
    name: "Violations",
    height: 17,
    x,
    found,
    end: (i) => ends[i],
    paint: (i) => (found[i].severity === "hazard" ? "hazard" : "violation"),
    label: (i) => [found[i].invariant, found[i].invariant.split(".")[1], "!"],
    hint: (i) => `${found[i].invariant}: ${found[i].message}`,
    route: (i) => violationRoute(found[i]),
  };
}

/** Shares each column evenly among the items in it. Returns their starts and ends. */
function spread(columns) {
  const [starts, ends] = [new Float64Array(columns.length), new Float64Array(columns.length)];
  for (let first = 0, end; first < columns.length; first = end) {
    for (end = first; columns[end] === columns[first];) end++;
    for (let i = first; i < end; i++) {
      starts[i] = columns[i] + (i - first) / (end - first);
      ends[i] = columns[i] + (i + 1 - first) / (end - first);
    }
  }
  return [starts, ends];
}

/** With several engines, a step reaches over the others' columns up to its engine's next. */
const reach = (x, engines) => (i) => clamp(x[i + 1] ?? 0, x[i] + 1, x[i] + engines);

function schedulerLane(engine, prefix) {
  const { run } = engine;
  const { x, step, phase, tokens } = engine.steps;
  const [end, route] = [reach(x, run.engines.length), (i) => stepRoute(engine, step[i])];
  const jump = (i) => (i ? step[i] - step[i - 1] - 1 : step[0] - 1);
  return {
    name: `${prefix}Scheduler`,
    height: 24,
    x,
    end,
    route,
    engine,
    jump,
    paint: (i) => run.phases[phase[i]],
    size: (i) => tokens[i],
    label: (i) => (tokens[i] ? `${tokens[i]}` : ""),
    hint: (i) =>
      `Step ${step[i]}: ${batchText(engine, step[i])}, ${counted(tokens[i], "token")}${jump(i) > 0 ? `; the ${counted(jump(i), "step")} before it were idle or overwritten` : ""}`,
  };
}

function waitLane(engine, prefix) {
  const { run, hangs } = engine;
  // A scheduler that is killed in a hang may not have written the step, which its ranks then have.
  const isKnown = [...hangs.keys()].every((each) => !each || stepIndex(engine, each) !== undefined);
  const { x, step, time = Float64Array.from(x, (each) => run.columns.time[each]) } = isKnown ? engine.steps : engine.axis;
  const gap = (i) => (step[i + 1] === step[i] + 1 ? Math.max(0, time[i + 1] - time[i]) : 0);
  const hung = (i) => hangs.size > 0 && hangs.has(step[i]);
  const wait = (i) => (hung(i) ? Math.max(gap(i), hangs.get(step[i]) - time[i]) : gap(i));
  return {
    name: `${prefix}Time to next step`,
    height: 17,
    x,
    end: reach(x, run.engines.length),
    route: (i) => stepRoute(engine, step[i]),
    isPlain: true,
    paint: (i) => (hung(i) ? "hung" : "wait"),
    size: wait,
    label: (i) => (hung(i) ? [`hung for ${duration(wait(i))} or more`, duration(wait(i))] : wait(i) ? duration(wait(i)) : ""),
    hint: (i) =>
      `Step ${step[i]} at ${moment(time[i])}${hung(i) ? `; it hung for ${duration(wait(i))} or more` : wait(i) ? `; the next came ${duration(wait(i))} later` : ""}`,
  };
}

function rankLane(engine, worker, prefix) {
  const { run } = engine;
  const { x, step, shape } = worker.forwards;
  const paints = run.shapes.map(({ kind, path }) =>
    kind !== "live" ? "not live" : Object.hasOwn(COLOURS, path) ? path : "other path",
  );
  const of = (i) => run.shapes[shape[i]];
  return {
    name: `${prefix}Rank ${worker.rank}`,
    note: worker.host,
    height: run.workers.length > 4 ? 17 : 24,
    x,
    end: reach(x, run.engines.length),
    paint: (i) => paints[shape[i]],
    size: (i) => Math.max(of(i).paddedTokens, of(i).tokens),
    filled: (i) => (of(i).paddedTokens > of(i).tokens ? of(i).tokens / of(i).paddedTokens : 1),
    label: (i) => [padded(of(i).tokens, of(i).paddedTokens).replaceAll(" ", ""), `${of(i).tokens}`],
    hint: (i) =>
      `Rank ${worker.rank}${step[i] ? `, step ${step[i]}` : ""}: ${shapeText(of(i))}; rows ${padded(of(i).rows, of(i).paddedRows)}${of(i).reason && `; ${of(i).reason}`}`,
    route: (i) =>
      step[i] ? stepRoute(engine, step[i]) : ["forward", run.id, run.workers.indexOf(worker), i],
  };
}

function callLabels(kind, text) {
  if (!kind) return ["missing", "?"];
  const rows = `${kind.shape[0] ?? ""}`;
  return kind.op === "sent" || kind.op === "sliced"
    ? [text, `${kind.op} ${rows}`, rows]
    : [text, kind.op, kind.op.split("_").at(-1)];
}

/** One lane for each rank and stage. A call has the same place on all ranks. */
function groupLanes(group) {
  const { sequence, column, stage } = group.calls;
  const [starts, ends] = spread(column);
  const stages = unique(stage).sort((a, b) => a - b);
  return group.members
    .flatMap((member) =>
      stages.map((own) => {
        const items = range(0, sequence.length).filter(
          (j) =>
            member.state[j] !== UNKNOWN &&
            (member.kind[j] < 0 || !stages.includes(member.stage[j]) ? stage[j] : member.stage[j]) === own,
        );
        const text = (i) => callText(group, member, items[i]);
        return {
          name: group.title,
          note: `rank ${member.rank}${stages.length > 1 ? ` stage ${own}` : ""}`,
          height: 15,
          group,
          x: Float64Array.from(items, (j) => starts[j]),
          end: (i) => ends[items[i]],
          paint: (i) => ["collective", "differs", "missing"][member.state[items[i]]],
          label: (i) => callLabels(group.run.kinds[member.kind[items[i]]], text(i)),
          hint: (i) => `Call ${sequence[items[i]]} of ${group.title}, rank ${member.rank}${member.step[items[i]] ? `, step ${member.step[items[i]]}` : ""}: ${text(i)}`,
          route: (i) => callRoute(group, items[i]),
        };
      }),
    )
    .filter((lane) => lane.x.length);
}

function transferLanes(engine, prefix) {
  const placed = engine.transfers
    .map((transfer) => {
      // Events of one column keep the order in which the scheduler recorded them.
      let latest = 0;
      const [starts, ends] = spread(transfer.events.map((event) => (latest = Math.max(latest, event.x))));
      const marks = transfer.events.map((event, i) => ({ ...event, x: (starts[i] + ends[i]) / 2 }));
      const isOver = hasEnded(transfer);
      return {
        transfer,
        marks,
        isOver,
        x: starts[0],
        end: isOver ? ends.at(-1) : engine.run.columns.time.length,
      };
    })
    .sort((a, b) => a.x - b.x);
  const rows = [];
  for (const item of placed) {
    const free = rows.find((row) => row.at(-1).end <= item.x);
    if (free) free.push(item);
    else if (rows.length < MOST_TRANSFER_LANES) rows.push([item]);
    else rows.reduce((a, b) => (a.at(-1).end <= b.at(-1).end ? a : b)).push(item);
  }
  return rows.map((row, n) => ({
    name: n ? "" : `${prefix}KV transfers`,
    height: 17,
    x: row.map((item) => item.x),
    longest: row.reduce((most, item) => Math.max(most, item.end - item.x), 0),
    end: (i) => row[i].end,
    paint: (i) => (row[i].transfer.found.length ? "faulty" : row[i].isOver ? row[i].transfer.direction : "unfinished"),
    marks: (i) => row[i].marks,
    hint: (i) =>
      `${transferTitle(row[i].transfer)}: ${joined([...row[i].marks.map(eventText), fateOf(row[i].transfer)]).join("")}; for ${row[i].transfer.request}`,
    route: (i) => transferRoute(row[i].transfer),
  }));
}

function lanesOf(run) {
  const troubled = run.groups.filter((group) => troublesOf(group).length);
  const lanes = [
    violationLane(run),
    ...run.engines.flatMap((engine) => {
      const prefix = run.engines.length > 1 ? `E${engine.number} ` : "";
      return [
        schedulerLane(engine, prefix),
        waitLane(engine, prefix),
        ...transferLanes(engine, prefix),
        ...engine.workers.map((worker) => rankLane(engine, worker, prefix)),
      ];
    }),
    ...unique([...troubled, ...run.groups]).flatMap(groupLanes),
  ].filter((lane) => lane.x.length);
  let top = RULER;
  lanes.forEach((lane, i) => {
    lane.top = top + (i && lane.group !== lanes[i - 1].group ? 5 : 0);
    top = lane.top + lane.height + 2;
  });
  return lanes;
}
