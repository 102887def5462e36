// Shows a reply's text: the blocks that the server has formatted, and then as plain text what has come since.

import { textOf } from "./chat.js";
import { colour, sourcesOf } from "./colouring.js";
import { copyText, element, patchChildren } from "./dom.js";

/** @import { Message, Source } from "./store.js" */

// Plain text that continues the last block goes inside the last of these.
const LINES = "p, li, td, th, pre, h1, h2, h3, h4, h5, h6";

export class TextView {
  node = element("div", { className: "text" });
  /**
   * What each child of the node was made from.
   * @type {string[]}
   */
  #shown = [];

  constructor() {
    this.node.onclick = ({ target }) => {
      if (target instanceof HTMLButtonElement) copyText(target.nextElementSibling?.textContent ?? "", target);
    };
  }

  /**
   * @param {Message} reply
   * @param {boolean} showsDrafts
   */
  show(reply, showsDrafts) {
    const text = textOf(reply);
    const formatted = reply.formatted?.blocks.length ? reply.formatted : null;
    const blocks = formatted?.blocks ?? [{ html: "", start: 0 }];
    const rest = text.slice(formatted?.length ?? 0).trimEnd();
    /** @type {Source[] | undefined} */
    let sources;

    for (const [index, { html, start }] of blocks.entries()) {
      const plain = index === blocks.length - 1 ? rest : "";
      const origin = `${showsDrafts} ${html} ${plain}`;
      if (this.#shown[index] === origin) continue;
      this.#shown[index] = origin;
      const block = makeBlock(html, plain);
      if (showsDrafts) {
        const end = blocks[index + 1]?.start;
        sources ??= sourcesOf(reply.pieces);
        colour(block, text.slice(start, end), sources.slice(start, end));
      }
      if (this.node.children[index]) patchChildren(this.node.children[index], block);
      else this.node.append(block);
    }
    this.#shown.length = blocks.length;
    for (const extra of [...this.node.children].slice(blocks.length)) extra.remove();
  }
}

/**
 * @param {string} html From the server's renderer, which has escaped all of the model's text
 * @param {string} plain
 */
function makeBlock(html, plain) {
  const block = element("div", { innerHTML: html.trim() });
  if (plain) {
    const line = [...block.querySelectorAll(LINES)].at(-1) ?? block.appendChild(element("p", { dir: "auto" }));
    line.append(element("span", { className: "plain" }, plain));
  }
  for (const code of block.querySelectorAll("pre")) {
    code.before(element("button", { type: "button", className: "copy-code", ariaLabel: "Copy code" }));
  }
  return block;
}
