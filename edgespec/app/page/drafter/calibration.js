// Turns the draft model's scores into the chance that the target picks each token, and learns that from commits.
// It is core/calibration.py without prompt lookup, which the server does for the page.

/**
 * The candidates after one node, and how far the score of each trails the best.
 * @typedef {{ids: number[], gaps: number[]}} Scores
 */

const LEARNING_RATE = 0.02;
const FADE = 0.995;
const PRIOR_GUESSES = 3;
const PRIOR_ACCEPTANCE = 0.9;

/** @param {number[]} values */
export function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}

/** chance = softmax(sharpness * gap), with one more class for when the target picks none of the candidates. */
export class Calibration {
  #sharpness = 1.05;
  #missLogit = -2.95;
  #hits = 0;
  #guesses = 0;

  /** How often the best guess has lately been right. */
  get acceptance() {
    return (this.#hits + PRIOR_GUESSES * PRIOR_ACCEPTANCE) / (this.#guesses + PRIOR_GUESSES);
  }

  /** @param {number[]} gaps */
  chances(gaps) {
    const weights = gaps.map((gap) => Math.exp(this.#sharpness * gap));
    const total = sum(weights) + Math.exp(this.#missLogit);
    return weights.map((weight) => weight / total);
  }

  /**
   * Learns that the target picked `token`, after a node that may not have been scored.
   * @param {Scores | null} scores
   * @param {number} token
   */
  learn(scores, token) {
    this.#guesses *= FADE;
    this.#hits *= FADE;
    if (!scores) return;
    const { ids, gaps } = scores;
    this.#guesses += 1;
    if (ids[gaps.indexOf(0)] === token) this.#hits += 1;

    const errors = this.chances(gaps).map((chance, index) => (ids[index] === token ? 1 : 0) - chance);
    const gradient = Math.min(3, Math.max(-3, sum(errors.map((error, index) => error * gaps[index]))));
    this.#sharpness = Math.min(10, Math.max(0.05, this.#sharpness + LEARNING_RATE * gradient));
    this.#missLogit -= 4 * LEARNING_RATE * sum(errors);
  }
}
