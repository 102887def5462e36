// The draft tree: which nodes the draft model expands, and which of them are sent as hints.
//
// It is drafting/tree.py, which has the theory of operation, without prompt lookup and with no sampling settings but
// the seed and the temperature. A test replays that module's traces here.

import { sum } from "./calibration.js";
import { childKey, noiseAt, PROMPT_KEY } from "./noise.js";

/**
 * @import { Calibration, Scores } from "./calibration.js"
 * @typedef {{ids: number[], logits: number[]}} Candidates
 * @typedef {{draft_length: number, probability_floor: number}} Plan
 * @typedef {[position: number, parentKey: number, token: number, chance: number]} Hint
 * @typedef {{key: number, chance: number, isSent: boolean, children: Map<number, Node>, scores: Scores | null}} Node
 * @typedef {{probability: number, path: number[], node: Node, parentKey: number}} Visit
 *
 * @typedef {object} Text
 * @property {number[]} tokens The prompt, and the reply so far
 * @property {number} prompt_length
 * @property {number} end_position
 * @property {number} seed
 * @property {number} temperature
 */

const MIN_CHANCE = 0.03;
const MIN_PASS_VALUE_IN_FLOORS = 12;
const DECAY = 0.7;
const MESSAGE_WORTH = 0.2;

/**
 * @param {number} key
 * @returns {Node}
 */
function makeNode(key, chance = 1) {
  return { key, chance, isSent: false, children: new Map(), scores: null };
}

export class DraftTree {
  #text;
  #calibration;
  #maxDepth;
  #root;

  /**
   * The tree appends to `text.tokens` as it advances.
   * @param {Text} text
   * @param {Calibration} calibration
   * @param {number} maxDepth
   */
  constructor(text, calibration, maxDepth) {
    this.#text = text;
    this.#calibration = calibration;
    this.#maxDepth = maxDepth;
    this.#root = makeNode(text.tokens.slice(text.prompt_length).reduce(childKey, PROMPT_KEY));
  }

  /**
   * Returns the paths to the leaves that are most worth expanding, or none if they are not worth a pass.
   * @param {Plan} plan
   * @param {number} lateness
   * @param {number} maxPaths
   */
  frontier(plan, lateness, maxPaths) {
    const depth = this.#depth(plan, lateness);
    const best = this.#walk(plan, depth)
      .filter(({ node, path }) => !node.scores && path.length < depth)
      .map(({ probability, path }) => ({ path, value: probability * DECAY ** Math.max(0, lateness - path.length) }))
      .sort((first, second) => second.value - first.value)
      .slice(0, maxPaths);
    const passValue = sum(best.map(({ value }) => value));
    if (this.#root.scores && passValue < MIN_PASS_VALUE_IN_FLOORS * plan.probability_floor) return [];
    return best.map(({ path }) => path);
  }

  /**
   * Gives children to the leaf at `path`.
   * @param {number[]} path
   * @param {Candidates} candidates
   */
  grow(path, { ids, logits }) {
    const { tokens, seed, temperature } = this.#text;
    const noise = noiseAt(BigInt(seed), tokens.length + path.length);
    const scores = logits.map((logit, index) => logit + temperature * noise(ids[index]));
    const highest = Math.max(...scores);
    const gaps = scores.map((score) => score - highest);

    const leaf = path.reduce((node, token) => /** @type {Node} */ (node.children.get(token)), this.#root);
    leaf.scores = { ids, gaps };
    for (const [index, chance] of this.#calibration.chances(gaps).entries()) {
      if (chance >= MIN_CHANCE) leaf.children.set(ids[index], makeNode(childKey(leaf.key, ids[index]), chance));
    }
  }

  /**
   * Returns the hints that the server lacks and can still use, likeliest first, and marks them as sent.
   * @param {Plan} plan
   * @param {number} lateness
   * @returns {Hint[]}
   */
  takeHints(plan, lateness) {
    const unsent = this.#walk(plan, this.#depth(plan, lateness))
      .filter(({ node, path }) => !node.isSent && path.length > lateness)
      .sort((first, second) => second.probability - first.probability);
    if (sum(unsent.map(({ probability }) => probability)) < MESSAGE_WORTH) return [];
    const rootPosition = this.#text.tokens.length - 1;
    return unsent.map(({ node, path, parentKey }) => {
      node.isSent = true;
      return [rootPosition + path.length, parentKey, path[path.length - 1], node.chance];
    });
  }

  /**
   * Moves the root past committed tokens, which drops every branch that disagrees with them.
   * @param {number[]} tokens
   */
  advance(tokens) {
    for (const token of tokens) {
      this.#calibration.learn(this.#root.scores, token);
      this.#root = this.#root.children.get(token) ?? makeNode(childKey(this.#root.key, token));
      this.#text.tokens.push(token);
    }
  }

  /**
   * @param {Plan} plan
   * @param {number} lateness
   */
  #depth(plan, lateness) {
    const positionsLeft = this.#text.end_position - this.#text.tokens.length - 1;
    return Math.min(this.#maxDepth, (lateness + 1) * plan.draft_length, positionsLeft);
  }

  /**
   * Lists the nodes down to `depth` that are above the floor, or have been sent.
   * @param {Plan} plan
   * @param {number} depth
   */
  #walk(plan, depth) {
    /** @type {Visit[]} */
    const visits = [{ probability: 1, path: [], node: this.#root, parentKey: 0 }];
    // The loop also reaches the visits that it appends.
    for (const { probability, path, node } of visits) {
      if (path.length >= depth) continue;
      for (const [token, child] of node.children) {
        const visit = { probability: probability * child.chance, path: [...path, token], node: child };
        if (visit.probability >= plan.probability_floor || child.isSent) visits.push({ ...visit, parentKey: node.key });
      }
    }
    return visits;
  }
}
