// The prefix keys and the sampling noise that the page shares with the server. protos/README.md specifies both.

const GOLDEN = 0x9e3779b9;

export const PROMPT_KEY = 0;

/** @param {number} x */
function mix(x) {
  const first = Math.imul(x ^ (x >>> 16), 0x85ebca6b);
  const second = Math.imul(first ^ (first >>> 13), 0xc2b2ae35);
  return (second ^ (second >>> 16)) >>> 0;
}

/**
 * @param {number} parentKey
 * @param {number} token
 */
export function childKey(parentKey, token) {
  return mix(mix(parentKey + GOLDEN) ^ token);
}

/**
 * Returns a function that gives each token's Gumbel noise at `position`.
 * @param {bigint} seed
 * @param {number} position
 * @returns {(token: number) => number}
 */
export function noiseAt(seed, position) {
  const stream = mix(mix(mix(position + GOLDEN) ^ Number(seed & 0xffffffffn)) ^ Number(seed >> 32n));
  return (token) => -Math.log(-Math.log((mix(mix(token) ^ stream) + 0.5) / 2 ** 32));
}
