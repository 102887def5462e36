// Renders Markdown as DOM nodes. Text only ever becomes text nodes, so it cannot inject HTML. Images are not fetched.

// In `inline`, the groups are read in this order.
const INLINE_FORMS = [
  /`([^`\n]+)`/, // `code`
  /\*\*([^\n]{1,2000}?)\*\*(?!\*)/, // **strong**
  /(?<![\w*])\*(?!\s)([^*\n]+)(?<!\s)\*(?!\w)/, // *emphasis*
  /\[([^\][\n]+)\]\((https?:\/\/[^\s()]+)\)/, // [label](href)
];
const INLINE = new RegExp(INLINE_FORMS.map((form) => form.source).join("|"), "g");

const FENCE = /^ *```/;
const HEADING = /^#{1,6} /;
const HORIZONTAL_RULE = /^ *([-*_])(?: *\1){2,} *$/;
const LIST_ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +(.*)/;
const TABLE_DIVIDER = /^(?=.*\|)[:| ]*-[-:| ]*$/;
const ENDS_PARAGRAPH = [FENCE, LIST_ITEM, HORIZONTAL_RULE, /^[#>|]/];
// Lists and quotes that are nested deeper than this stay plain text.
const MAX_DEPTH = 8;

// Each child is a node, a string, or an array of those.
export function element(tag, ...children) {
  const node = document.createElement(tag);
  for (const child of children.flat()) node.append(child);
  return node;
}

// Returns the nodes of the text's blocks.
export function markdown(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const lines = new LineReader(text);
  const nodes = [];
  while (!lines.isAtEnd()) {
    const line = lines.take();
    if (FENCE.test(line)) {
      nodes.push(codeBlock(lines));
    } else if (HORIZONTAL_RULE.test(line)) {
      nodes.push(element("hr"));
    } else if (HEADING.test(line)) {
      nodes.push(element("h2", inline(line.replace(HEADING, ""))));
    } else if (line.startsWith(">")) {
      nodes.push(quote(line, lines, depth));
    } else if (LIST_ITEM.test(line)) {
      addListItem(nodes, line, lines, depth);
    } else if (line.includes("|") && TABLE_DIVIDER.test(lines.peek())) {
      nodes.push(table(line, lines));
    } else if (line.trim()) {
      nodes.push(paragraph(line, lines));
    }
  }
  return nodes;
}

class LineReader {
  constructor(text) {
    this.lines = text.split("\n");
    this.index = 0;
  }

  isAtEnd() {
    return this.index >= this.lines.length;
  }

  peek() {
    return this.lines[this.index] ?? "";
  }

  take() {
    return this.lines[this.index++];
  }

  takeWhile(isWanted) {
    const taken = [];
    while (!this.isAtEnd() && isWanted(this.peek())) taken.push(this.take());
    return taken;
  }
}

// While a reply streams, its code block may have no closing fence yet. The block then runs to the end.
function codeBlock(lines) {
  const code = lines.takeWhile((line) => !FENCE.test(line));
  lines.take();
  return element("pre", code.join("\n"));
}

function quote(firstLine, lines, depth) {
  const quoted = [firstLine, ...lines.takeWhile((line) => line.startsWith(">"))];
  const text = quoted.map((line) => line.replace(/^> ?/, "")).join("\n");
  return element("blockquote", markdown(text, depth + 1));
}

// Adds the item to the list at the end of `nodes`, or starts a list if there is none of its kind.
function addListItem(nodes, firstLine, lines, depth) {
  const [, indent, number, firstText] = LIST_ITEM.exec(firstLine);
  const tag = number ? "ol" : "ul";
  if (nodes.at(-1)?.localName !== tag) {
    const list = element(tag);
    if (number) list.start = Number(number);
    nodes.push(list);
  }
  const continued = lines.takeWhile((line) => !line.trim() || line.startsWith(`${indent}  `));
  const itemIndent = new RegExp(`^ {0,${firstLine.length - firstText.length}}`);
  const text = [firstText, ...continued.map((line) => line.replace(itemIndent, ""))].join("\n");
  nodes.at(-1).append(element("li", markdown(text, depth + 1)));
}

function table(headerLine, lines) {
  lines.take(); // The divider.
  const bodyRows = lines.takeWhile((line) => line.includes("|")).map((line) => tableRow("td", line));
  return element("table", tableRow("th", headerLine), bodyRows);
}

function tableRow(cellTag, line) {
  const texts = line.trim().replace(/^\||\|$/g, "").split("|");
  const cells = texts.map((text) => element(cellTag, inline(text.trim())));
  return element("tr", cells);
}

function paragraph(firstLine, lines) {
  const continued = lines.takeWhile((line) => line.trim() && !ENDS_PARAGRAPH.some((form) => form.test(line)));
  return element("p", inline([firstLine, ...continued].join("\n")));
}

function inline(text) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    const [whole, code, strong, emphasis, label, href] = match;
    nodes.push(text.slice(end, match.index));
    if (code) nodes.push(element("code", code));
    else if (strong) nodes.push(element("strong", inline(strong)));
    else if (emphasis) nodes.push(element("em", emphasis));
    else nodes.push(link(label, href));
    end = match.index + whole.length;
  }
  return [...nodes, text.slice(end)];
}

function link(label, href) {
  const node = element("a", label);
  node.href = href;
  node.target = "_blank";
  node.rel = "noopener noreferrer";
  return node;
}
