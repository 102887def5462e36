// Drafts for one reply in stream mode, as drafting/stream.py does. It has no I/O, and is told the time in seconds.

import { MAX_DEPTH } from "./model.js";
import { DraftTree } from "./tree.js";

/**
 * @import { Calibration } from "./calibration.js"
 * @import { Effort } from "./effort.js"
 * @import { DraftModel } from "./model.js"
 * @import { Plan, Text } from "./tree.js"
 * @typedef {Text & {vocabulary_size: number, step_s: number, images: [start: number, end: number][]}} Opened
 * @typedef {{tokens: number[], drafted_here: number, drafted_by_server: number, step_s: number}} Commit
 */

// In WebAssembly each further row costs most of what the first does, so a pass is narrower than a native one.
const NODES_PER_PASS = 3;
const DEFAULT_FLOOR = 0.02;
const MIN_FLOOR = 0.002;
const MIN_STEP_S = 1e-4;
const STEP_TIME_MARGIN = 1.2;

export class Proposer {
  rttS = 0;
  /** @type {Plan} */
  #plan = { draft_length: 0, probability_floor: DEFAULT_FLOOR };
  /** @type {number | null} */
  #committedAt = null;
  #opened;
  #effort;
  #tree;
  #stepS;

  /**
   * `calibration` and `effort` last from reply to reply.
   * @param {Opened} opened
   * @param {Calibration} calibration
   * @param {Effort} effort
   */
  constructor(opened, calibration, effort) {
    this.#opened = opened;
    this.#effort = effort;
    this.#tree = new DraftTree(opened, calibration, MAX_DEPTH);
    this.#stepS = Math.max(MIN_STEP_S, opened.step_s);
  }

  /** @param {Plan} plan */
  adopt(plan) {
    this.#plan = { ...plan, probability_floor: Math.max(MIN_FLOOR, plan.probability_floor || DEFAULT_FLOOR) };
  }

  /**
   * @param {Commit} commit
   * @param {number} arrivedAt
   */
  advance(commit, arrivedAt) {
    // The first step also prefills the prompt, so its time says nothing about the next.
    if (this.#committedAt !== null) {
      this.#stepS = Math.max(MIN_STEP_S, this.#stepS + 0.25 * (commit.step_s - this.#stepS));
    }
    this.#committedAt = arrivedAt;
    this.#effort.earn(commit.drafted_here, this.#stepS, arrivedAt);
    this.#effort.noteServersModel(commit.drafted_by_server);
    this.#tree.advance(commit.tokens);
  }

  /**
   * Runs one pass of the draft model, if one is worth running, and returns whether it did.
   * @param {DraftModel} model
   * @param {() => number} clock
   */
  runPass(model, clock) {
    const beganAt = clock();
    const paths =
      this.#effort.isResting || this.#effort.isRedundant
        ? []
        : this.#tree.frontier(this.#plan, this.#lateness(beganAt), NODES_PER_PASS);
    if (!paths.length) return false;
    const results = model.score(this.#textAlone(), paths, this.#opened.vocabulary_size);
    for (const [index, candidates] of results.entries()) this.#tree.grow(paths[index], candidates);
    // Until the first commit, the passes overlap the server's prefill.
    const kind = { isTimed: results.length > 0, isCharged: this.#committedAt !== null };
    this.#effort.spend(clock() - beganAt, this.#stepS, kind);
    return true;
  }

  /** The page's draft model is blind, so it skips the tokens that stand for images. */
  #textAlone() {
    const { tokens, images } = this.#opened;
    return tokens.filter((_, position) => !images.some(([start, end]) => start <= position && position < end));
  }

  /** @param {number} now */
  takeHints(now) {
    return this.#tree.takeHints(this.#plan, this.#lateness(now));
  }

  /**
   * Returns how many steps the server will have begun since the last commit, when a hint sent now arrives.
   * @param {number} now
   */
  #lateness(now) {
    if (this.#committedAt === null) return 1;
    const sinceCommitS = Math.max(0, Math.min(now - this.#committedAt, this.#stepS));
    return 1 + Math.floor((sinceCommitS + this.rttS) / (STEP_TIME_MARGIN * this.#stepS));
  }
}
