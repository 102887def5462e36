// Drives the forward pass in forward.wasm, whose source is in draft_models/browser/, and keeps its KV cache's books.
//
// Like the server's draft model, it reads only a window of the text: the first few tokens, and the latest. The cache
// holds a trunk, which is the window without its last token, and tails, which are that token and a drafted path.

/**
 * @import { Candidates } from "./tree.js"
 * @typedef {{token: number, trunk: number, slots: number[]}} Row
 *
 * @typedef {object} Exports
 * @property {WebAssembly.Memory} memory
 * @property {(bytes: number) => number} reserve
 * @property {() => number} start
 * @property {() => number} input_rows
 * @property {(rows: number, outputs: number) => void} forward
 * @property {(output: number, limit: number) => number} candidates
 * @property {(from: number, to: number) => void} copy_slot
 */

// These must equal the constants of the same names in forward.c and model.h.
export const MAX_DEPTH = 16;
const TREE_SLOTS = 96;
const CANDIDATES = 48;
const MAX_ROWS = 16;
const BLOCK = 32;
// The places of two fields of `struct model`, in 32-bit words.
const VOCABULARY_SIZE_FIELD = 6;
const WINDOW_FIELD = 7;

const FIRST_TOKENS = 4;
const NEW_WINDOW_TOKENS = 64;
// A pass that only prefills is kept short, since no commit is read during it.
const PREFILL_ROWS = 12;
// Up to this many rows that need no logits ride along with those that do.
const MAX_CATCH_UP_ROWS = 5;
// The output head is pruned as in models/vocab_pruning.py.
const PRUNING_TOKENS = 2048;
const RECENT_TOKENS = 128;
const MAX_MISS_RATE = 0.15;

export class DraftModel {
  #wasm;
  #activeBlocks;
  #vocabularySize;
  #maxWindow;
  /** The number of tokens that the window leaves out, after the first ones. */
  #skipped = 0;
  /** @type {number[]} */
  #trunk = [];
  /**
   * The slot of each tail's last token, by the tail's tokens with commas between them.
   * @type {Map<string, number>}
   */
  #tails = new Map();

  /**
   * @param {BufferSource} code The content of forward.wasm
   * @param {number} bytes The size of the packed model
   * @param {(memory: Uint8Array) => Promise<void>} fill Copies the packed model into the memory
   */
  static async load(code, bytes, fill) {
    const { instance } = await WebAssembly.instantiate(code);
    const wasm = /** @type {Exports} */ (instance.exports);
    const place = wasm.reserve(bytes);
    await fill(new Uint8Array(wasm.memory.buffer, place, bytes));
    return new DraftModel(wasm, place);
  }

  /**
   * @param {Exports} wasm
   * @param {number} place
   */
  constructor(wasm, place) {
    this.#wasm = wasm;
    // This is the last call that grows the memory, which would detach any view of it.
    const flags = wasm.start();
    const header = new Uint32Array(wasm.memory.buffer, place);
    this.#vocabularySize = header[VOCABULARY_SIZE_FIELD];
    this.#maxWindow = header[WINDOW_FIELD];
    this.#activeBlocks = new Uint8Array(wasm.memory.buffer, flags, Math.ceil(this.#vocabularySize / BLOCK));
  }

  /**
   * Runs one pass. Returns the candidates below `limit` that follow each path, or none if the pass could only prefill.
   * @param {number[]} tokens The committed text
   * @param {number[][]} paths
   * @param {number} limit
   * @returns {Candidates[]}
   */
  score(tokens, paths, limit) {
    const window = this.#moveWindow(tokens);
    const tails = paths.map((path) => [window[window.length - 1], ...path]);
    this.#moveTrunk(window.slice(0, -1));
    if (this.#tails.size > TREE_SLOTS - MAX_ROWS) this.#tails.clear();

    const rows = this.#catchUp(window.slice(this.#trunk.length, -1), tails);
    if (rows.length > MAX_CATCH_UP_ROWS) {
      this.#run(rows, 0);
      return [];
    }
    this.#prune(tokens);
    this.#run([...rows, ...tails.map((tail) => this.#addTail(tail))], tails.length);
    return tails.map((_, output) => this.#candidates(output, Math.min(limit, this.#vocabularySize)));
  }

  /**
   * Returns the window. It starts afresh if it would be too long or too short, or too much of it is not cached.
   * @param {number[]} tokens
   */
  #moveWindow(tokens) {
    const cut = () => [...tokens.slice(0, FIRST_TOKENS), ...tokens.slice(FIRST_TOKENS + this.#skipped)];
    const window = cut();
    const isLongEnough = window.length >= Math.min(tokens.length, NEW_WINDOW_TOKENS);
    const uncached = window.length - commonLength(window, this.#trunk);
    if (isLongEnough && window.length <= this.#maxWindow && uncached <= NEW_WINDOW_TOKENS) return window;
    this.#skipped = Math.max(0, tokens.length - NEW_WINDOW_TOKENS);
    return cut();
  }

  /**
   * Makes the trunk the longest cached start of `prefix`. Accepted tokens move there from the tails.
   * @param {number[]} prefix
   */
  #moveTrunk(prefix) {
    const shared = commonLength(prefix, this.#trunk);
    if (shared < this.#trunk.length) {
      this.#trunk.length = shared;
      this.#tails.clear();
    }
    for (const token of prefix.slice(shared)) {
      const slot = this.#tails.get(String(token));
      const start = `${token},`;
      const surviving = [...this.#tails].filter(([tail]) => tail.startsWith(start));
      this.#tails = new Map(surviving.map(([tail, itsSlot]) => [tail.slice(start.length), itsSlot]));
      if (slot === undefined) return;
      this.#wasm.copy_slot(slot, this.#trunk.length);
      this.#trunk.push(token);
    }
  }

  /**
   * Returns rows for what the cache lacks of the trunk, and then of the tails' ancestors, as many as one pass takes.
   * @param {number[]} uncached
   * @param {number[][]} tails
   */
  #catchUp(uncached, tails) {
    /** @type {Row[]} */
    const rows = [];
    for (const token of uncached.slice(0, PREFILL_ROWS)) {
      rows.push({ token, trunk: this.#trunk.length, slots: [this.#trunk.length] });
      this.#trunk.push(token);
    }
    for (const ancestor of tails.flatMap((tail) => startsOf(tail).slice(0, -1))) {
      if (rows.length < PREFILL_ROWS && !this.#tails.has(ancestor.join())) rows.push(this.#addTail(ancestor));
    }
    return rows;
  }

  /**
   * Gives a slot to the last token of a tail whose ancestors have theirs, and returns its row.
   * @param {number[]} tail
   * @returns {Row}
   */
  #addTail(tail) {
    if (!this.#tails.has(tail.join())) {
      const taken = new Set(this.#tails.values());
      let slot = this.#maxWindow;
      while (taken.has(slot)) slot++;
      this.#tails.set(tail.join(), slot);
    }
    const slots = startsOf(tail).map((start) => /** @type {number} */ (this.#tails.get(start.join())));
    return { token: tail[tail.length - 1], trunk: this.#trunk.length, slots };
  }

  /** @param {number[]} tokens */
  #prune(tokens) {
    const active = this.#activeBlocks;
    active.fill(0).fill(1, 0, Math.floor(active.length / 3));
    const latest = tokens.slice(-PRUNING_TOKENS);
    let recentMisses = 0;
    for (const [index, token] of latest.entries()) {
      const block = Math.floor(Math.min(token, this.#vocabularySize - 1) / BLOCK);
      if (!active[block] && index >= latest.length - RECENT_TOKENS) recentMisses++;
      active[block] = 1;
    }
    if (recentMisses > MAX_MISS_RATE * Math.min(RECENT_TOKENS, latest.length)) active.fill(1);
  }

  /**
   * @param {Row[]} rows
   * @param {number} outputs
   */
  #run(rows, outputs) {
    const words = new Uint32Array(this.#wasm.memory.buffer, this.#wasm.input_rows());
    for (const [index, { token, trunk, slots }] of rows.entries()) {
      // The target's added tokens, which the draft model lacks, become token 0. That only costs accuracy.
      words.set([token < this.#vocabularySize ? token : 0, trunk, slots.length, ...slots], index * (3 + MAX_DEPTH));
    }
    this.#wasm.forward(rows.length, outputs);
  }

  /**
   * @param {number} output
   * @param {number} limit
   */
  #candidates(output, limit) {
    const { buffer } = this.#wasm.memory;
    const place = this.#wasm.candidates(output, limit);
    return {
      ids: [...new Uint32Array(buffer, place, CANDIDATES)],
      logits: [...new Float32Array(buffer, place + 4 * CANDIDATES, CANDIDATES)],
    };
  }
}

/**
 * @param {number[]} first
 * @param {number[]} second
 */
function commonLength(first, second) {
  const differsAt = first.findIndex((token, index) => token !== second[index]);
  return differsAt < 0 ? first.length : differsAt;
}

/**
 * Returns the tail's first token, its first two, and so on up to all of it.
 * @param {number[]} tail
 */
function startsOf(tail) {
  return tail.map((_, index) => tail.slice(0, index + 1));
}
