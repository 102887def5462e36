// Marks the drafted parts of formatted text, by who drafted them.
//
// The Markdown library does not say where a word came from. But formatting only leaves characters out, so each line of
// the formatted text can be found in the source, in order.

import { element } from "./dom.js";

/** @import { Piece, Source } from "./store.js" */

/**
 * Returns who drafted each UTF-16 unit of the pieces' text.
 * @param {Piece[]} pieces
 */
export function sourcesOf(pieces) {
  return pieces.flatMap(([text, source]) => /** @type {Source[]} */ (Array(text.length).fill(source)));
}

/**
 * @param {Node} root What was made from `markdown`
 * @param {string} markdown
 * @param {Source[]} sources One for each unit of `markdown`
 */
export function colour(root, markdown, sources) {
  let cursor = 0;

  /**
   * @param {string} text
   * @returns {Source[]}
   */
  function locate(text) {
    const found = markdown.indexOf(text, cursor);
    if (found >= 0) {
      cursor = found + text.length;
      return sources.slice(found, cursor);
    }
    // The line had an escape or an entity in it.
    return text.length === 1 ? [false] : text.split("").flatMap(locate);
  }

  for (const node of textNodesIn(root)) {
    // The line breaks between two tags are the library's own.
    if (/^\n*$/.test(node.data)) continue;
    const found = node.data.split(/(\n)/).flatMap((line) => (line === "\n" ? [false] : locate(line)));
    node.replaceWith(...markRuns(node.data, found));
  }
}

/** @param {Node} root */
function textNodesIn(root) {
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (walker.nextNode()) nodes.push(/** @type {Text} */ (walker.currentNode));
  return nodes;
}

/**
 * @param {string} text
 * @param {Source[]} sources
 */
function markRuns(text, sources) {
  const runs = [];
  let start = 0;
  for (let end = 1; end <= text.length; end++) {
    const source = sources[start];
    if (end < text.length && sources[end] === source) continue;
    const run = text.slice(start, end);
    runs.push(source ? element("mark", { className: source === true ? "" : source }, run) : run);
    start = end;
  }
  return runs;
}
