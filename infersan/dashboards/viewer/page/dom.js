// Making elements and words. Every string reaches the page through `visible`, as a text node.

const $ = (id) => document.getElementById(id);
const NAMED_ESCAPES = { "\n": "\\n", "\r": "\\r", "\t": "\\t" };

/** Spells out control and invisible characters as logs and alerts do, so an id can be pasted. */
function visible(text) {
  return String(text).replace(/(?! )[\p{C}\p{Z}]/gu, (char) => {
    const code = char.codePointAt(0);
    const [letter, digits] = code < 0x100 ? ["x", 2] : code < 0x10000 ? ["u", 4] : ["U", 8];
    return NAMED_ESCAPES[char] ?? `\\${letter}${code.toString(16).padStart(digits, "0")}`;
  });
}

function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child || child === 0) node.append(child instanceof Node ? child : visible(child));
  }
  return node;
}

/** `el("td.dim", ...)`. Children may be nested arrays; false, null and "" are left out. */
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  return fill(node, children);
}

// The round trip through UTF-8 replaces a lone surrogate, which has no percent-encoding.
const wellFormed = (text) => new TextDecoder().decode(new TextEncoder().encode(text));
const address = (route) => "#" + route.map((part) => encodeURIComponent(wellFormed(part))).join("/");
const link = (route, ...children) => Object.assign(el("a", children), { href: address(route) });
const joined = (items, glue = ", ") =>
  items.filter(Boolean).flatMap((item, i) => (i ? [glue, item] : [item]));
const section = (title, ...body) => [el("h2", title), body];
const bullets = (items) => el("ul", items.map((item) => el("li", item)));
/** A section that is left out if it has no items. */
const listed = (title, items, show = bullets) => items.length > 0 && section(title, show(items));
const halves = (...columns) => el("div.halves", columns.map((column) => el("div", column)));

/** Rows of `[label, value, class]`; those with no value are left out. */
function facts(rows) {
  const pairs = rows.filter(([, value]) => value && value.length !== 0);
  return el(
    "dl.facts",
    pairs.map(([label, value, style = "plain"]) => [el(`dt.${style}`, label), el(`dd.${style}`, value)]),
  );
}

/** Makes its rows a page at a time. `cells(item)` gives an array, or `{cells, culprit}`. */
function table(heads, items, cells, page = 50) {
  const body = el("tbody");
  const more = el("button");
  body.extendTo = (length) => {
    for (const item of items.slice(body.rows.length, length ?? 0)) {
      const row = cells(item);
      body.append(
        el(
          row.culprit ? "tr.culprit" : "tr",
          (row.cells ?? row).map((cell) => el("td", cell)),
        ),
      );
    }
    const left = items.length - body.rows.length;
    more.hidden = !left;
    fill(more, `Show more (${number(left)} left)`);
  };
  more.onclick = () => body.extendTo(body.rows.length + 500);
  body.extendTo(page);
  return [
    el(
      "div.table",
      el(
        "table",
        el(
          "thead",
          el(
            "tr",
            heads.map((head) => el("th", head)),
          ),
        ),
        body,
      ),
    ),
    more,
  ];
}

const NUMBERS = new Intl.NumberFormat("en-US");
const number = (n) => NUMBERS.format(n);
const counted = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
const span = (first, last) => (first === last ? `${first}` : `${first}–${last}`);
const sum = (numbers) => numbers.reduce((total, n) => total + n, 0);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const range = (first, end) => Array.from({ length: Math.max(0, end - first) }, (_, i) => first + i);
const unique = (items) => [...new Set(items)];

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (groups.has(key)) groups.get(key).push(item);
    else groups.set(key, [item]);
  }
  return groups;
}
