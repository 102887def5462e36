// Runs the page's drafting code under Node, for the tests beside this file. A job comes as JSON on standard input.

import { readFileSync } from "node:fs";
import { Calibration } from "../../edgespec/app/page/drafter/calibration.js";
import { Effort } from "../../edgespec/app/page/drafter/effort.js";
import { DraftModel } from "../../edgespec/app/page/drafter/model.js";
import { childKey, noiseAt } from "../../edgespec/app/page/drafter/noise.js";
import { DraftTree } from "../../edgespec/app/page/drafter/tree.js";

const JOBS = {
  keys: (rows) => rows.map(([key, token]) => childKey(key, token)),

  noise: (rows) => rows.map(([seed, position, token]) => noiseAt(BigInt(seed), position)(token)),

  trees: (traces) =>
    traces.map(({ text, calls }) => {
      const tree = new DraftTree(text, new Calibration(), 64);
      return calls.map(([method, ...parameters]) => tree[method](...parameters) ?? null);
    }),

  redundancy(commits) {
    const effort = new Effort();
    return commits.map((accepted) => {
      effort.noteServersModel(accepted);
      return effort.isRedundant;
    });
  },

  async scores({ packed, batches }) {
    const code = readFileSync(new URL("../../edgespec/app/page/drafter/forward.wasm", import.meta.url));
    const weights = readFileSync(packed);
    const model = await DraftModel.load(code, weights.length, async (memory) => memory.set(weights));
    return batches.map(([tokens, paths]) => {
      let results = [];
      while (!results.length) results = model.score(tokens, paths, Number.POSITIVE_INFINITY);
      return results;
    });
  },
};

console.log(JSON.stringify(await JOBS[process.argv[2]](JSON.parse(readFileSync(0, "utf8")))));
