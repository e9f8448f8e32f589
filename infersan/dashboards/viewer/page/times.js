// Writes and reads times. They are microseconds since the epoch, and are shown in the chosen zone.

const [SECOND, MINUTE, DAY] = [1e6, 6e7, 864e8];
let isLocal = false;

const pad = (n) => String(n).padStart(2, "0");
/** Minutes east of UTC at that time, so that a trace from summer is right in winter. */
const offsetAt = (time) => (isLocal ? -new Date(time / 1000).getTimezoneOffset() : 0);

function zoneAt(time) {
  const offset = offsetAt(time);
  const size = Math.abs(offset);
  return offset ? `UTC${offset < 0 ? "-" : "+"}${pad(Math.floor(size / 60))}:${pad(size % 60)}` : "UTC";
}

const wall = (time) => new Date(Math.floor(time / 1000) + offsetAt(time) * 6e4).toISOString();
const day = (time) => wall(time).slice(0, -14);
const clock = (time) => wall(time).slice(-13, -1);
const moment = (time) => `${day(time)} ${clock(time)} ${zoneAt(time)}`;
/** For a table's cell. */
const dated = (time) => time > 0 && el("span.tight", el("span.dim", day(time)), " ", clock(time));
const period = (first, last) =>
  `${day(first)} ${clock(first)} – ${day(last) === day(first) ? "" : `${day(last)} `}${clock(last)} ${zoneAt(last)}`;

function duration(microseconds) {
  const size = Math.abs(microseconds);
  if (size < 1000) return `${microseconds} µs`;
  if (size < SECOND) return `${(microseconds / 1000).toFixed(size < 1e4 ? 1 : 0)} ms`;
  const [unit, length] = [["days", DAY], ["h", 60 * MINUTE], ["min", MINUTE]].find(
    ([, each]) => size >= 2 * each,
  ) ?? ["s", SECOND];
  return `${(microseconds / length).toFixed(1)} ${unit}`;
}

const DATE = String.raw`(?:(?<year>\d{4})[-/])?(?<month>\d\d?)[-/](?<date>\d\d?)`;
const TIME =
  String.raw`(?<hour>\d\d?):(?<minute>\d\d)(?::(?<second>\d\d)(?:[.,](?<fraction>\d{1,9}))?)?` +
  String.raw`(?:\s*(?<half>[ap])\.?m\b)?` +
  String.raw`(?:\s*(?<utc>z|utc|gmt)(?![a-z]))?(?:\s?(?<sign>[-+−])(?<hours>\d\d?)(?::?(?<minutes>\d\d))?)?`;
const TIMESTAMP = String.raw`(?:${DATE}(?:t|,?\s+))?${TIME}`;
const ONLY_A_TIME = new RegExp(`^${TIMESTAMP}$`, "i");
const A_TIME_IN_A_LINE = new RegExp(String.raw`(?<![\w:.])${TIMESTAMP}(?![\d:])`, "i");
const ONLY_A_DATE = /^(?<year>\d{4})[-/](?<month>\d\d?)[-/](?<date>\d\d?)$/;

/**
 * The spans `[from, to)` that a typed time can mean, each as long as its last digit: a minute for
 * `14:02`. What it leaves out of the date is taken from `days`, which are times. Null for no time.
 */
function spansOf(text, days, { inLine = false, local = isLocal } = {}) {
  if (/^1\d{9}(\d{3}){0,3}$/.test(text)) {
    const length = text.length > 10 ? 1000 : SECOND; // since the epoch, as in a response's `created`
    const from = Number(text.slice(0, 13)) * length;
    return [[from, from + length]];
  }
  const typed = (ONLY_A_DATE.exec(text) ?? (inLine ? A_TIME_IN_A_LINE : ONLY_A_TIME).exec(text))?.groups;
  if (!typed) return null;
  const [minute, second] = [typed.minute, typed.second].map((each) => Number(each ?? 0));
  const hour = typed.half ? (typed.hour % 12) + 12 * /p/i.test(typed.half) : Number(typed.hour ?? 0);
  if (typed.hour > (typed.half ? 12 : 23) || minute > 59 || second > 59) return null;
  if (typed.month < 1 || typed.month > 12 || typed.date < 1 || typed.date > 31) return null;
  const digits = (typed.fraction ?? "").slice(0, 3);
  const length = typed.second ? SECOND / 10 ** digits.length : typed.hour ? MINUTE : DAY;
  const east = typed.sign ? (typed.sign === "+" ? 1 : -1) * (typed.hours * 60 + Number(typed.minutes ?? 0)) : 0;
  const isFixed = typed.utc || typed.sign || !local;
  const starts = days.flatMap((time) => {
    const near = new Date(time / 1000 + 6e4 * (isFixed ? east : -new Date(time / 1000).getTimezoneOffset()));
    const [year, month, date] = [
      Number(typed.year ?? near.getUTCFullYear()),
      typed.month ? typed.month - 1 : near.getUTCMonth(),
      Number(typed.date ?? near.getUTCDate()),
    ];
    const parts = [year, month, date, hour, minute, second, Number(digits.padEnd(3, "0"))];
    const asUtc = Date.UTC(...parts);
    if (new Date(asUtc).getUTCDate() !== date) return [];
    if (isFixed) return [(asUtc - east * 6e4) * 1000];
    // When clocks go back, an hour happens twice.
    const offsets = [-864e5, 864e5].map((shift) => new Date(asUtc + shift).getTimezoneOffset());
    const fitting = offsets.filter((west) => new Date(asUtc + west * 6e4).getTimezoneOffset() === west);
    return fitting.map((west) => (asUtc + west * 6e4) * 1000);
  });
  return starts.length ? unique(starts).sort((a, b) => a - b).map((from) => [from, from + length]) : null;
}
