// Finds the request whose id was shortened on arrival, by the whole id. See infersan/ids.py.

const SHORTENED = /^(.{64})\.\.\.([0-9a-f]{16})$/su;

/** As hex. The browser's own is asynchronous, and absent from a page served over plain HTTP. */
function sha256(text) {
  const primes = [];
  for (let n = 2; primes.length < 64; n++) if (primes.every((p) => n % p)) primes.push(n);
  const fraction = (x) => ((x % 1) * 2 ** 32) | 0;
  const constants = primes.map((p) => fraction(Math.cbrt(p)));
  let state = primes.slice(0, 8).map((p) => fraction(Math.sqrt(p)));
  const bytes = new TextEncoder().encode(text);
  const padded = new Uint8Array(Math.ceil((bytes.length + 9) / 64) * 64);
  const view = new DataView(padded.buffer);
  padded.set(bytes);
  padded[bytes.length] = 0x80;
  view.setBigUint64(padded.length - 8, BigInt(bytes.length * 8));
  const turn = (x, n) => (x >>> n) | (x << (32 - n));
  const words = new Int32Array(64);
  for (let at = 0; at < padded.length; at += 64) {
    let [a, b, c, d, e, f, g, h] = state;
    for (let i = 0; i < 64; i++) {
      if (i < 16) words[i] = view.getInt32(at + 4 * i);
      else {
        const [x, y] = [words[i - 15], words[i - 2]];
        const mixed = (turn(x, 7) ^ turn(x, 18) ^ (x >>> 3)) + (turn(y, 17) ^ turn(y, 19) ^ (y >>> 10));
        words[i] = words[i - 16] + words[i - 7] + mixed;
      }
      const one = h + (turn(e, 6) ^ turn(e, 11) ^ turn(e, 25)) + ((e & f) ^ (~e & g)) + constants[i] + words[i];
      const two = (turn(a, 2) ^ turn(a, 13) ^ turn(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
      [h, g, f, e, d, c, b, a] = [g, f, e, (d + one) | 0, c, b, a, (one + two) | 0];
    }
    state = [a, b, c, d, e, f, g, h].map((word, i) => (state[i] + word) | 0);
  }
  return state.map((word) => (word >>> 0).toString(16).padStart(8, "0")).join("");
}

/**
 * The shortened names that `text` may stand for. An API server puts `cmpl-` or the like before the
 * client's id, and the prompt's number after it. Where a digest tells, only its name is given.
 */
function shortenedFrom(text, names) {
  const candidates = names.flatMap((name) => {
    const [, head, digest] = SHORTENED.exec(name) ?? [];
    const starts = head ? [0, ...[...head.matchAll(/[-_]/g)].map((each) => each.index + 1)] : [];
    const fitting = starts.filter((at) => at < 32 && text.startsWith(head.slice(at)));
    return fitting.map((at) => ({ name, digest, prefix: head.slice(0, at) }));
  });
  const digests = new Set(
    unique(candidates.map((each) => each.prefix)).flatMap((prefix) =>
      ["", "-0"].map((suffix) => sha256(prefix + text + suffix).slice(0, 16)),
    ),
  );
  const exact = candidates.filter((each) => digests.has(each.digest));
  return unique((exact.length ? exact : candidates).map((each) => each.name));
}
