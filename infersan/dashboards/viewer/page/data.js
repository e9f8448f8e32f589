// Unpacks what columns.py packed. A table is an object of typed arrays of one length.

const [SAME, DIFFERS, MISSING, UNKNOWN] = [0, 1, 2, 3];
const DIFFERENCES = { i1: Int8Array, i2: Int16Array, i4: Int32Array, f8: Float64Array };
let trace;

function inflate(id) {
  const text = $(id).textContent;
  $(id).remove();
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate")));
}

function unpack(buffer, [kind, offset, length, first, wide]) {
  const differences = new DIFFERENCES[kind](buffer, offset, length);
  const column = new (wide ? Float64Array : Int32Array)(length);
  for (let i = 0, value = first; i < length; i++) column[i] = value += differences[i];
  return column;
}

/** A column is unpacked when it is first used, so that opening pays only for what it shows. */
function attach(holder, buffer) {
  for (const [name, value] of Object.entries(holder)) {
    if (value?.$column) {
      const get = () => Object.defineProperty(holder, name, { value: unpack(buffer, value.$column) })[name];
      Object.defineProperty(holder, name, { get, configurable: true });
    } else if (value && typeof value === "object" && name !== "stays" && name !== "transfers") {
      attach(value, buffer);
    }
  }
}

async function load() {
  const [index, buffer] = await Promise.all([inflate("index").json(), inflate("columns").arrayBuffer()]);
  attach(index.timelines, buffer);
  index.runs.forEach((run, at) => {
    Object.assign(run, index.timelines[at], { at });
    run.found.forEach((violation, i) => Object.assign(violation, { owner: run, at: i, x: run.marks[i] }));
    run.incidents = run.incidents.map(([id, members]) => ({ id, run, violations: members.map((i) => run.found[i]) }));
    for (const incident of run.incidents) incident.violations.forEach((violation) => (violation.incident = incident));
    run.audits.forEach((audit, i) => Object.assign(audit, { run, at: i }));
    run.groups.forEach((group, i) => Object.assign(group, { run, at: i }));
    for (const engine of run.engines) {
      engine.run = run;
      engine.workers = run.workers.filter((worker) => worker.engine === engine.number);
      engine.stays = engine.stays.map(([sequence, step, request, known, cached, ending]) => ({
        engine,
        sequence,
        step,
        request,
        known,
        cached,
        ending,
      }));
      engine.bySequence = new Map(engine.stays.map((stay) => [stay.sequence, stay]));
      for (const transfer of engine.transfers) transfer.engine = engine;
    }
    const directions = unique(
      run.engines.flatMap((engine) => engine.transfers.map((each) => each.direction)),
    );
    run.role = directions.length === 1 ? { send: "prefill", load: "decode" }[directions[0]] : "";
  });
  // The newest run first, since an alert is about that, and hazards after all that did harm.
  const isHazard = ({ violations }) => violations[0].severity === "hazard";
  index.incidents = [...index.runs].reverse().flatMap((run) => run.incidents).sort((a, b) => isHazard(a) - isHazard(b));
  index.violations = index.incidents.flatMap((incident) => incident.violations);
  index.engines = index.runs.flatMap((run) => run.engines);
  trace = index;
}

/** The first index of a sorted column whose value is at least `value`. */
function bisect(column, value) {
  let [low, high] = [0, column.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (column[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

const equalRange = (column, value) => range(bisect(column, value), bisect(column, value + 1));

function indicesOf(column, value) {
  const found = [];
  for (let i = column.indexOf(value); i >= 0; i = column.indexOf(value, i + 1)) found.push(i);
  return found;
}
