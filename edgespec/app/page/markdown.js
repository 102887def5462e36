// Markdown to DOM nodes. Text only ever becomes text nodes, so none of it can be markup. Images are not fetched.

const INLINE = /`([^`\n]+)`|\*\*([^\n]{1,2000}?)\*\*(?!\*)|(?<![\w*])\*(?!\s)([^*\n]+)(?<!\s)\*(?!\w)|\[([^\][\n]+)\]\((https?:\/\/[^\s()]+)\)/g;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +(.*)/;
const FENCE = /^ *```/;
const RULER = /^(?=.*\|)[:| ]*-[-:| ]*$/;
const BREAK = /^ *([-*_])(?: *\1){2,} *$/;
const MAX_DEPTH = 8;

export function element(tag, ...children) {
  const node = document.createElement(tag);
  for (const child of children.flat()) node.append(child);
  return node;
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
    else nodes.push(Object.assign(element("a", label), { href, target: "_blank", rel: "noopener noreferrer" }));
    end = match.index + whole.length;
  }
  return [...nodes, text.slice(end)];
}

export function markdown(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const lines = text.split("\n"), nodes = [];
  let at = 0;
  const take = (wanted) => {
    const start = at;
    while (at < lines.length && wanted(lines[at])) at++;
    return lines.slice(start, at);
  };
  const nested = (parts) => markdown(parts.join("\n"), depth + 1);
  const row = (tag) => (line) =>
    element("tr", line.trim().replace(/^\||\|$/g, "").split("|").map((cell) => element(tag, inline(cell.trim()))));

  while (at < lines.length) {
    const line = lines[at++], item = ITEM.exec(line);
    if (FENCE.test(line)) {
      // A fence that is still open, as it is while the reply streams, runs to the end.
      nodes.push(element("pre", take((next) => !FENCE.test(next)).join("\n")));
      at++;
    } else if (BREAK.test(line)) {
      nodes.push(element("hr"));
    } else if (/^#{1,6} /.test(line)) {
      nodes.push(element("h2", inline(line.replace(/^#+ /, ""))));
    } else if (line.startsWith(">")) {
      const quoted = [line, ...take((next) => next.startsWith(">"))];
      nodes.push(element("blockquote", nested(quoted.map((each) => each.replace(/^> ?/, "")))));
    } else if (item) {
      const [, indent, number, first] = item, tag = number ? "ol" : "ul";
      const rest = take((next) => !next.trim() || next.startsWith(`${indent}  `));
      if (nodes.at(-1)?.localName !== tag) nodes.push(Object.assign(element(tag), { start: Number(number ?? 1) }));
      const outdent = new RegExp(`^ {0,${line.length - first.length}}`);
      nodes.at(-1).append(element("li", nested([first, ...rest.map((each) => each.replace(outdent, ""))])));
    } else if (line.includes("|") && RULER.test(lines[at] ?? "")) {
      at++;
      nodes.push(element("table", row("th")(line), take((next) => next.includes("|")).map(row("td"))));
    } else if (line.trim()) {
      const rest = take((next) => next.trim() && ![FENCE, ITEM, BREAK, /^[#>|]/].some((form) => form.test(next)));
      nodes.push(element("p", inline([line, ...rest].join("\n"))));
    }
  }
  return nodes;
}
