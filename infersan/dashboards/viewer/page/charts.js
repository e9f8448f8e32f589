// Charts of errors, which span orders of magnitude. A null value is one that was not finite.

const PLOT = { width: 640, height: 210, left: 52, right: 44, top: 10, bottom: 22 };
const errorText = (value) =>
  value === null ? "not finite" : value && Math.abs(value) < 1e-3 ? value.toExponential(1) : `${Number(value.toPrecision(3))}`;

function svg(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries({ class: classes.join(" "), ...attributes })) node.setAttribute(name, value);
  return fill(node, children);
}

const median = (values) => Float64Array.from(values).sort()[values.length >> 1];

/** Gives a value's height from 0 to 1, by whole powers of ten. Zero is at the bottom. */
function logScale(values) {
  const powers = values.filter((value) => value > 0).map(Math.log10);
  const high = Math.floor(powers.reduce((a, b) => Math.max(a, b), powers[0] ?? 0)) + 1;
  const low = Math.max(high - 12, Math.ceil(powers.reduce((a, b) => Math.min(a, b), high)) - 1);
  const share = (value) => (value === null ? 1 : value > 0 ? clamp((Math.log10(value) - low) / (high - low), 0, 1) : 0);
  const stride = Math.ceil((high - low) / 7);
  return { share, ticks: range(low, high + 1).filter((n) => (high - n) % stride === 0).map((n) => Number(`1e${n}`)) };
}

/**
 * `dots` are `{time, value, series, colour, isBad, route, hint()}`, oldest first. `lines` has, by
 * name, the `{time, value}` that each dot is to be read against.
 */
function timeChart(title, dots, lines) {
  const { width, height, left, right, top, bottom } = PLOT;
  const { share, ticks } = logScale([dots, ...Object.values(lines)].flat().map(({ value }) => value));
  const [first, last] = [dots[0].time, dots.at(-1).time];
  const x = (time) => left + 8 + (last > first ? (time - first) / (last - first) : 0.5) * (width - left - right - 16);
  const y = (value) => top + (1 - share(value)) * (height - top - bottom);
  const grid = ticks.map((tick) => [
    svg("line.grid", { x1: left, x2: width - right, y1: y(tick), y2: y(tick) }),
    svg("text", { x: left - 5, y: y(tick) + 4, "text-anchor": "end" }, errorText(tick).replace(".0e", "e")),
  ]);
  const paths = Object.entries(lines).map(([name, points]) => {
    const bins = groupBy(points.filter(({ value }) => value > 0), ({ time }) => Math.round(x(time) / 6) * 6);
    const levels = [...bins].map(([at, own]) => [at, y(median(own.map(({ value }) => value)))]);
    if (!levels.length) return null;
    const whole = [[left, levels[0][1]], ...levels, [width - right, levels.at(-1)[1]]];
    return [
      svg(`polyline.${name}`, { points: whole.join(" ") }),
      svg(`text.${name}`, { x: width - right + 4, y: levels.at(-1)[1] + 4 }, name),
    ];
  });
  // Dots that would cover each other are drawn once, and the bad ones on top.
  const cell = (dot) => [dot.series, dot.isBad, Math.round(x(dot.time) / 3), Math.round(y(dot.value) / 3)].join();
  const distinct = [...new Map(dots.map((dot) => [cell(dot), dot])).values()].sort((a, b) => a.isBad - b.isBad);
  const marks = distinct.map((dot) =>
    svg(
      "a",
      { href: address(dot.route), tabindex: -1 },
      svg(
        dot.isBad ? "circle.mismatch" : "circle",
        { cx: x(dot.time), cy: y(dot.value), r: dot.isBad ? 4.5 : 2.5, fill: dot.colour },
        svg("title", {}, dot.hint()),
      ),
    ),
  );
  const ends = [
    svg("text", { x: left, y: height - 5 }, moment(first)),
    last > first && svg("text", { x: width - right, y: height - 5, "text-anchor": "end" }, moment(last)),
  ];
  return svg("svg.chart", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title }, grid, marks, paths, ends);
}

/** A bar for each `[name, value]`, in their order. */
function barTable(heads, pairs, marked) {
  const { share } = logScale(pairs.map(([, value]) => value));
  const cells = (pair) => {
    const bar = el("div.bar");
    bar.style.width = `${100 * share(pair[1])}%`;
    return { culprit: pair === marked, cells: [pair[0], errorText(pair[1]), el("div.track", bar)] };
  };
  return table(heads, pairs, cells, 200);
}
