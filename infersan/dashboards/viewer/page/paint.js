// Draws the timeline. `view` is timeline.js's state: the run, its lanes, and columns `from` to `to`.

let gutter = 190; // pixels for the lanes' names
const RULER = 21;
const RAREST = 2; // pixels
const FONT = "11px system-ui, sans-serif";
const MARKS = { issued: "▶", landed: "●", failed: "✕", credited: "◆", read: "■" };

const pixelOf = (view, x) => gutter + ((x - view.from) / (view.to - view.from)) * (view.width - gutter);
const columnAt = (view, pixel) =>
  view.from + ((pixel - gutter) / (view.width - gutter)) * (view.to - view.from);

function readTheme() {
  const style = getComputedStyle(document.documentElement);
  const names = [
    "page",
    "side",
    "ink",
    "dim",
    "line",
    "link",
    "bad",
    "bad-soft",
    "chosen",
    "on-bar",
    "on-bad",
  ];
  const theme = Object.fromEntries(names.map((name) => [name, style.getPropertyValue(`--${name}`)]));
  return { ...theme, colour: (paint) => theme[COLOURS[paint]] ?? COLOURS[paint] };
}

/** What to draw of a lane: every item in view, or one for each pixel where they are too many. */
function barsOf(view, lane) {
  const { x, size = () => 1, filled = () => 1 } = lane;
  const first = Math.max(0, bisect(x, view.from - (lane.longest ?? 0)) - 1);
  const end = bisect(x, view.to);
  const bar = (i, left, right) => ({
    i,
    left,
    right,
    paint: lane.paint(i),
    size: size(i),
    filled: filled(i),
  });
  if (end - first <= view.width / 2)
    return range(first, end).map((i) => bar(i, pixelOf(view, x[i]), pixelOf(view, lane.end(i))));
  const bars = [];
  for (let i = first; i < end;) {
    const left = Math.floor(pixelOf(view, x[i]));
    const stop = Math.max(i + 1, bisect(x, columnAt(view, left + 1)));
    const merged = bar(i, left, Math.max(left + 1, Math.floor(pixelOf(view, lane.end(stop - 1)))));
    const [counts, total] = [new Map(), stop - i];
    while (i < stop) {
      const [paint, start] = [lane.paint(i), i];
      do merged.size = Math.max(merged.size, size(i));
      while (++i < stop && lane.paint(i) === paint);
      counts.set(paint, (counts.get(paint) ?? 0) + i - start);
    }
    const paints = [...counts.keys()].sort((a, b) => PRECEDENCE[a] - PRECEDENCE[b]);
    const isMixed = paints.length > 1 && COLOURS[paints[0]] !== "bad";
    const mix = isMixed && paints.map((paint) => [paint, counts.get(paint) / total]);
    bars.push({ ...merged, i: undefined, paint: paints[0], filled: 1, mix });
  }
  return bars;
}

/** Draws the first of `texts` that fits. */
function drawLabel(pen, texts, left, right, middle) {
  const [from, to] = [Math.max(left, gutter), Math.min(right, pen.canvas.width / devicePixelRatio)];
  const shown = [texts].flat().find((text) => text && pen.measureText(text).width + 3 <= to - from);
  if (shown) pen.fillText(visible(shown), (from + to) / 2, middle);
}

function drawBar(pen, theme, lane, bar, top, largest) {
  const isAlarm = COLOURS[bar.paint] === "bad";
  const width = Math.max(isAlarm ? 3 : 1, bar.right - bar.left - (bar.right - bar.left > 4 ? 1 : 0));
  // Sizes span orders of magnitude, so height is logarithmic. Waits are linear, to make a stall tower.
  const share = !lane.size
    ? 1
    : lane.isPlain
      ? bar.size / largest
      : bar.size && 0.55 + (0.45 * Math.log1p(bar.size)) / Math.log1p(largest);
  const height = Math.max(lane.isPlain ? 1 : 3, lane.height * share);
  const y = top + lane.height - height;
  pen.fillStyle = pen.strokeStyle = theme.colour(bar.paint);
  if (bar.paint === "missing") {
    pen.strokeRect(bar.left + 0.5, y + 0.5, width - 1, height - 1);
  } else if (bar.mix) {
    // Each colour by its share, and none thinner than RAREST, so that one odd step still shows.
    let edge = y;
    for (const [paint, part] of bar.mix) {
      const thickness = RAREST + Math.max(0, height - RAREST * bar.mix.length) * part;
      pen.fillStyle = theme.colour(paint);
      pen.fillRect(bar.left, edge, width, thickness);
      edge += thickness;
    }
  } else {
    pen.globalAlpha = 0.35;
    pen.fillRect(bar.left, y, width, height);
    pen.globalAlpha = lane.isPlain && !isAlarm ? 0 : 1;
    const solid =
      width > 4
        ? [y, width * bar.filled, height]
        : [y + height * (1 - bar.filled), width, height * bar.filled];
    pen.fillRect(bar.left, ...solid);
    pen.globalAlpha = 1;
  }
  if (bar.i === undefined) return;
  pen.fillStyle =
    bar.paint === "missing"
      ? theme.bad
      : isAlarm
        ? theme["on-bad"]
        : lane.isPlain
          ? theme.ink
          : theme["on-bar"];
  const middle = lane.isPlain ? top + lane.height / 2 : y + height / 2 + 0.5;
  if (lane.label && width > 10) drawLabel(pen, lane.label(bar.i), bar.left, bar.left + width, middle);
}

function drawLane(pen, theme, view, lane, top) {
  const bars = barsOf(view, lane);
  const largest = bars.reduce((most, bar) => Math.max(most, bar.size), 1);
  for (const bar of bars) {
    for (const [paint] of bar.mix || [[bar.paint]]) view.paints.add(paint);
    if (bar.filled < 1) view.paints.add("padding");
    drawBar(pen, theme, lane, bar, top, largest);
    if (bar.i === undefined) continue;
    if (lane.jump?.(bar.i) > 0) {
      pen.fillStyle = theme.ink;
      for (let y = 0; y < lane.height; y += 5) pen.fillRect(bar.left - 2, top + y, 2, 3);
      view.paints.add("jump");
    }
    for (const mark of bar.right - bar.left > 20 ? (lane.marks?.(bar.i) ?? []) : []) {
      pen.fillStyle = bar.paint === "faulty" ? theme["on-bad"] : mark.event === "failed" ? theme.bad : theme["on-bar"];
      pen.fillText(MARKS[mark.event], pixelOf(view, mark.x), top + lane.height / 2);
      view.paints.add(mark.event);
    }
  }
  pen.fillStyle = theme.link;
  for (const { from, to } of view.marked.filter(({ engine }) => engine === lane.engine)) {
    pen.fillRect(
      pixelOf(view, from),
      top + lane.height - 1,
      Math.max(2, pixelOf(view, to) - pixelOf(view, from) - 1),
      3,
    );
    view.paints.add("marked");
  }
  if (view.selected?.lane === lane) {
    const [left, right] = [lane.x[view.selected.i], lane.end(view.selected.i)].map((x) => pixelOf(view, x));
    pen.strokeStyle = theme.ink;
    pen.strokeRect(left - 0.5, top - 0.5, Math.max(2, right - left), lane.height + 1);
  }
}

function drawRuler(pen, theme, view) {
  pen.fillStyle = theme.page;
  pen.fillRect(0, 0, view.width, RULER - 2);
  pen.fillStyle = theme.dim;
  pen.textAlign = "left";
  const [engine] = view.run.engines;
  const stepped = engine?.axis.x.length > 0;
  pen.fillText(
    !stepped ? `Time (${zoneAt(view.run.columns.time[0] ?? 0)})` : view.run.engines.length > 1 ? `Step of engine ${engine.number}` : "Step",
    14,
    10,
  );
  const { x, step } = stepped ? engine.axis : {};
  const { time } = view.run.columns;
  const room = stepped ? 14 + 7 * String(step.at(-1)).length : 100;
  const wanted = ((view.to - view.from) * room) / (view.width - gutter) / (view.run.engines.length || 1);
  const magnitude = 10 ** Math.max(0, Math.floor(Math.log10(wanted)));
  const stride = [1, 2, 5, 10].map((n) => n * magnitude).find((n) => n >= wanted);
  const [first, end] = stepped
    ? [bisect(x, Math.floor(view.from)), bisect(x, view.to)]
    : [Math.max(0, Math.floor(view.from)), Math.min(time.length, view.to)];
  for (let i = first, free = gutter; i < end; i++) {
    if ((stepped ? step[i] : i) % stride) continue;
    const left = Math.max(gutter, pixelOf(view, stepped ? x[i] : i));
    if (left < free) continue;
    pen.fillRect(left, 4, 1, RULER - 6);
    pen.fillText(stepped ? step[i] : clock(time[i]), left + 4, 10);
    free = left + room - 1;
  }
}

/** Wide enough for the names that tell a run's groups apart. */
function fitGutter(pen, lanes) {
  pen.font = FONT;
  const widths = lanes.map(({ name, note = "" }) => pen.measureText(visible(name) + visible(note).slice(0, 18)).width);
  gutter = clamp(Math.ceil(Math.max(0, ...widths)) + 34, 190, Math.max(190, Math.floor(innerWidth / 4)));
}

function drawGutter(pen, theme, view, lanes) {
  pen.fillStyle = theme.page;
  pen.fillRect(0, 0, gutter, view.height);
  for (const lane of lanes) {
    const middle = lane.top - view.scroll + lane.height / 2;
    const note = visible(lane.note ?? "").slice(0, 18);
    [pen.textAlign, pen.fillStyle] = ["right", theme.dim];
    pen.fillText(note, gutter - 8, middle);
    [pen.textAlign, pen.fillStyle] = ["left", theme.ink];
    pen.fillText(visible(lane.name), 14, middle, gutter - 28 - pen.measureText(note).width);
  }
}

function draw(canvas, view) {
  const [pen, theme] = [canvas.getContext("2d"), readTheme()];
  [canvas.width, canvas.height] = [view.width, view.height].map((size) =>
    Math.round(size * devicePixelRatio),
  );
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, { font: FONT, textBaseline: "middle", textAlign: "center" });
  view.paints = new Set();
  const band = (x, colour) => {
    pen.fillStyle = colour;
    pen.fillRect(pixelOf(view, x), 0, Math.max(2, pixelOf(view, x + 1) - pixelOf(view, x) - 1), view.height);
  };
  if (view.at !== undefined) band(view.at, theme.chosen);
  for (const x of unique(view.run.found.map((each) => each.x))) band(x, theme["bad-soft"]);
  const lanes = view.lanes.filter(
    ({ top, height }) => top + height > view.scroll && top < view.scroll + view.height,
  );
  for (const lane of lanes) drawLane(pen, theme, view, lane, lane.top - view.scroll);
  drawGutter(pen, theme, view, lanes);
  drawRuler(pen, theme, view);
  return theme;
}

function showLegend(paints, theme) {
  const swatch = (text, background, border) => {
    const box = el("i");
    Object.assign(box.style, { background, border: border ? `1px solid ${border}` : "" });
    return el("span", box, text);
  };
  const names = Object.keys(COLOURS).filter(
    (name) => paints.has(name) && name !== "wait" && name !== "violation",
  );
  fill(
    $("legend"),
    names.map((name) =>
      name === "missing" ? swatch(name, "", theme.bad) : swatch(name, theme.colour(name)),
    ),
    paints.has("padding") &&
      swatch("pale: padding", `linear-gradient(90deg, ${theme.dim} 50%, ${theme.line} 50%)`),
    Object.entries(MARKS)
      .filter(([event]) => paints.has(event))
      .map(([event, mark]) => el("span", `${mark} ${eventText({ event })}`)),
    paints.has("jump") && el("span", "┆ steps left out"),
    paints.has("marked") && swatch("request ran", `linear-gradient(transparent 65%, ${theme.link} 65%)`),
  );
}
