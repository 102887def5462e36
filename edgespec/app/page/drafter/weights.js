// Gets the packed draft model piece by piece: from the browser's database where it has them, or else from the server.
// So a download that was cut off goes on where it stopped, and the whole file is never in memory twice.

import { loadPiece, storePiece } from "../store.js";

/** @typedef {{id: string, bytes: number}} Description */

const PIECE_BYTES = 2 << 20;

/**
 * @param {Uint8Array} memory
 * @param {Description} model
 * @param {string} authorization
 * @param {(share: number) => void} onProgress
 */
export async function fillWithWeights(memory, model, authorization, onProgress) {
  for (let start = 0; start < model.bytes; start += PIECE_BYTES) {
    const end = Math.min(model.bytes, start + PIECE_BYTES);
    const key = `${model.id}/${start}`;
    let piece = await loadPiece(key).catch(() => undefined);
    if (piece?.byteLength !== end - start) {
      piece = await download(model.id, start, end, authorization);
      // Where the storage is full, the model still works until the page is closed.
      await storePiece(key, piece).catch(() => {});
      onProgress(end / model.bytes);
    }
    memory.set(new Uint8Array(piece), start);
  }
}

/**
 * @param {string} id
 * @param {number} start
 * @param {number} end
 * @param {string} authorization
 */
async function download(id, start, end, authorization) {
  const url = new URL(`../page/draft-model/${id}`, import.meta.url);
  const headers = { authorization, range: `bytes=${start}-${end - 1}` };
  const response = await fetch(url, { headers, cache: "no-store", priority: "low" });
  const piece = response.ok ? await response.arrayBuffer() : null;
  if (piece?.byteLength !== end - start) throw new Error(`the download was refused (status ${response.status})`);
  return piece;
}
