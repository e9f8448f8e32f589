// The timeline's state, and what the pointer and the keys do to it.

const NARROWEST = 0.02; // of a column: a step can hold hundreds of collectives
const FOCUS_COLUMNS = 24;
const HELP = "Wheel or + − zooms, drag pans, click or arrows and Enter open an item";
const view = { run: null, lanes: [], from: 0, to: 1, marked: [], selected: null, pending: false };
const extent = () => Math.max(1, view.run.columns.time.length);

function redraw() {
  if (view.pending || !view.run) return;
  view.pending = true;
  requestAnimationFrame(() => {
    view.pending = false;
    repaint();
  });
}

function repaint() {
  const [canvas, scroller, last] = [$("canvas"), $("scroller"), view.lanes.at(-1)];
  const whole = last ? last.top + last.height + 6 : RULER;
  // The canvas is only as high as what shows: browsers refuse one as high as many ranks' lanes.
  view.height = Math.min(whole, Math.floor(parseFloat(getComputedStyle(scroller).maxHeight)));
  canvas.style.height = `${view.height}px`;
  $("spacer").style.height = `${whole - view.height}px`;
  Object.assign(view, { width: scroller.clientWidth, scroll: scroller.scrollTop });
  const theme = draw(canvas, view);
  showLegend(view.paints, theme);
  const { time } = view.run.columns;
  const [first, end] = [view.from, view.to - 0.001].map(
    (x) => time[clamp(Math.floor(x), 0, time.length - 1)],
  );
  // A column lasts for as long as it was seen to stall.
  const stalls = view.run.found.filter(({ x, severity }) => severity === "stall" && x + 1 > view.from && x < view.to);
  const latest = stalls.reduce((most, stall) => Math.max(most, stall.time), end);
  const hidden = view.lanes.filter((lane) => lane.top + lane.height > view.scroll + view.height).length;
  fill(
    $("range"),
    time.length ? period(first, latest) : "This run's trace holds no steps",
    hidden > 0 && el("b", ` · ${counted(hidden, "lane")} below ↓`),
  );
}

function frame(from, width) {
  width = clamp(width, NARROWEST, extent());
  view.from = clamp(from, 0, extent() - width);
  view.to = view.from + width;
  redraw();
}

function zoom(factor, around) {
  const width = view.to - view.from;
  const chosen = view.selected ? view.selected.lane.x[view.selected.i] : view.at + 0.5;
  around ??= chosen >= view.from && chosen <= view.to ? chosen : view.from + width / 2;
  const next = clamp(width * factor, NARROWEST, extent());
  frame(around - ((around - view.from) * next) / width, next);
}

function showRun(run) {
  if (run === view.run) return;
  Object.assign(view, { run, lanes: (run.lanes ??= lanesOf(run)), selected: null });
  fitGutter($("canvas").getContext("2d"), view.lanes);
  $("run").value = run.at;
  $("scroller").scrollTop = 0;
  frame(0, extent());
}

/** Follows a panel. What was opened from the timeline is in view already, and must not jump. */
function follow(
  { run = view.run ?? trace.runs.at(-1), at, width = FOCUS_COLUMNS, marked = [], violation, columns },
  stay,
) {
  if (!run) return;
  Object.assign(view, { at, marked });
  showRun(run);
  if (!stay) view.selected = null;
  const isInView = at >= view.from && at + 1 <= view.to && view.to - view.from <= 8 * FOCUS_COLUMNS;
  if (columns?.[1] - columns?.[0] > width / 3) frame(columns[0] - 1, columns[1] - columns[0] + 2);
  else if (at !== undefined && !stay && (violation || !isInView)) frame(at + 0.5 - width * 0.62, width);
  repaint();
  const parted =
    !stay &&
    violation &&
    view.lanes.findLast((lane) => lane.group && violation.partings[0]?.group === lane.group);
  if (parted) reveal(parted);
}

function reveal(lane) {
  $("scroller").scrollTop = clamp(
    $("scroller").scrollTop,
    lane.top + lane.height + 4 - view.height,
    lane.top - RULER,
  );
}

function itemAt({ offsetX, offsetY }) {
  const y = offsetY + view.scroll;
  const lane =
    offsetX > gutter &&
    offsetY > RULER - 2 &&
    view.lanes.find(({ top, height }) => y >= top - 1 && y <= top + height + 1);
  if (!lane) return null;
  const [x, slack] = [columnAt(view, offsetX), columnAt(view, gutter + 3) - view.from];
  const next = bisect(lane.x, x);
  const i = [next - 1, next].find(
    (j) =>
      j >= 0 &&
      j < lane.x.length &&
      lane.x[j] - slack <= x &&
      x <= lane.end(j) + (j + 1 === next && lane.x[next] - slack <= x ? 0 : slack),
  );
  return i === undefined ? null : { lane, i };
}

const showHint = (item) => fill($("hint"), item ? item.lane.hint(item.i) : el("span.dim", HELP));

function moveSelection(across, down) {
  const x = view.selected ? view.selected.lane.x[view.selected.i] : (view.at ?? view.from);
  const lane = view.lanes[clamp(view.lanes.indexOf(view.selected?.lane) + down, 0, view.lanes.length - 1)];
  if (!lane) return;
  const i = clamp(
    lane === view.selected?.lane ? view.selected.i + across : bisect(lane.x, x),
    0,
    lane.x.length - 1,
  );
  view.selected = { lane, i };
  const width = view.to - view.from;
  frame(lane.x[i] < view.from || lane.x[i] >= view.to ? lane.x[i] - width / 2 : view.from, width);
  reveal(lane);
  showHint(view.selected);
}

function onKey(event) {
  const width = view.to - view.from;
  const sideways = (sign) =>
    event.shiftKey ? frame(view.from + (sign * width) / 4, width) : moveSelection(sign, 0);
  const action = {
    ArrowLeft: () => sideways(-1),
    ArrowRight: () => sideways(1),
    ArrowUp: () => moveSelection(0, -1),
    ArrowDown: () => moveSelection(0, 1),
    "+": () => zoom(0.5),
    "=": () => zoom(0.5),
    "-": () => zoom(2),
    0: () => frame(0, extent()),
    Home: () => frame(0, width),
    End: () => frame(extent(), width),
    Enter: () => view.selected && go(view.selected.lane.route(view.selected.i), true),
  }[event.key];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
}

function onWheel(event) {
  if (event.offsetX < gutter) return; // over the names, the wheel scrolls the lanes
  event.preventDefault();
  const [width, unit] = [view.to - view.from, event.deltaMode ? 30 : 1];
  if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
    frame(view.from + ((event.deltaX || event.deltaY) * unit * width) / view.width, width);
  } else {
    zoom(Math.exp(event.deltaY * unit * 0.003), columnAt(view, event.offsetX));
  }
}

function startTimeline() {
  const canvas = $("canvas");
  $("timeline").hidden = !trace.runs.length;
  fill(
    $("run"),
    trace.runs.map((run) =>
      Object.assign(el("option", runName(run), run.live && ", live"), { value: run.at }),
    ),
  );
  $("run").onchange = () => follow({ run: trace.runs[$("run").value], marked: view.marked });
  $("zoom-in").onclick = () => zoom(0.5);
  $("zoom-out").onclick = () => zoom(2);
  $("fit").onclick = () => frame(0, extent());
  $("enlarge").onclick = () => {
    $("enlarge").setAttribute("aria-pressed", $("timeline").classList.toggle("large"));
    redraw();
  };
  let drag = null;
  canvas.onpointerdown = (event) => {
    if (event.button) return;
    canvas.setPointerCapture(event.pointerId);
    drag = { x: event.clientX, y: event.clientY, from: view.from, scroll: view.scroll, item: itemAt(event) };
  };
  canvas.onpointermove = (event) => {
    if (!drag) return showHint(itemAt(event));
    const [across, down, width] = [event.clientX - drag.x, event.clientY - drag.y, view.to - view.from];
    if (Math.hypot(across, down) > 4) drag.item = null;
    frame(drag.from - (across * width) / (view.width - gutter), width);
    $("scroller").scrollTop = drag.scroll - down;
  };
  canvas.onpointerup = () => {
    if (drag?.item) go((view.selected = drag.item).lane.route(drag.item.i), true);
  };
  canvas.onlostpointercapture = () => (drag = null);
  canvas.onpointerleave = () => showHint(view.selected);
  canvas.onkeydown = onKey;
  canvas.addEventListener("wheel", onWheel, { passive: false });
  $("scroller").onscroll = redraw;
  addEventListener("resize", redraw);
  showHint(null);
}
