// Renders one message of a chat. storage.js describes a message's fields.

import { element, markdown } from "./markdown.js";
import { textOf } from "./storage.js";

const thinkingNodes = new WeakMap();

// Fills `article` with the message, and returns it. With `showDrafts`, a reply is shown as plain text in which the
// accepted draft tokens are coloured, with its statistics below.
export function renderMessage(article, message, { showDrafts, isStreaming }) {
  article.className = message.role;

  // The thinking stays in the page during a render, so that a tap on it is not lost while the reply streams.
  const thinking = message.thinking ? renderThinking(message) : null;
  for (const child of [...article.childNodes]) {
    if (child !== thinking) child.remove();
  }
  if (thinking && !article.firstChild) article.append(thinking);

  article.append(renderText(message, showDrafts, isStreaming));
  if (message.figures && showDrafts) article.append(element("footer", formatFigures(message.figures)));
  if (message.cut) article.append(element("footer", "This chat has filled the model's context. Start a new one."));
  if (message.alone) article.append(element("footer", "Written by this device's small model alone."));
  return article;
}

function renderText(message, showDrafts, isStreaming) {
  const text = textOf(message);
  if (message.role === "user") return text;
  if (!text && isStreaming) return "…";
  if (!showDrafts) return element("div", markdown(text));
  const pieces = message.pieces.map(([piece, drafted]) => (drafted ? element("mark", piece) : piece));
  const node = element("div", pieces);
  node.className = "pieces";
  return node;
}

// A message keeps the same node across renders, so that the node stays expanded if the user has opened it.
function renderThinking(message) {
  if (!thinkingNodes.has(message)) {
    thinkingNodes.set(message, element("details", element("summary", "Thinking"), element("p")));
  }
  const node = thinkingNodes.get(message);
  node.lastChild.textContent = message.thinking;
  return node;
}

function formatFigures({ tokens, accepted, tokens_per_s, rtt_s, uplink_bytes, energy_j }) {
  const figures = [
    `${tokens_per_s.toFixed(1)} tokens/s`,
    `${Math.round((100 * accepted) / tokens)}% drafted`,
    `${Math.round(1e3 * rtt_s)} ms round trip`,
    `${(uplink_bytes / 1e3).toFixed(1)} kB up`,
  ];
  if (energy_j) figures.push(`${energy_j.toFixed(1)} J`);
  // Non-breaking spaces keep each figure on one line.
  return figures.map((figure) => figure.replaceAll(" ", "\u00a0")).join(" · ");
}
