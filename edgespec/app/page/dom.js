// The few DOM helpers that every view uses. A string only ever becomes a text node.

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {...(Node | string)} children
 */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/**
 * @param {string} label
 * @param {() => unknown} onclick
 * @param {Partial<HTMLButtonElement>} properties
 */
export function button(label, onclick, properties = {}) {
  return element("button", { type: "button", onclick, ...properties }, label);
}

/**
 * @template {HTMLElement} Kind
 * @param {string} id
 * @param {new () => Kind} kind
 */
export function find(id, kind) {
  const node = document.getElementById(id);
  if (!(node instanceof kind)) throw new Error(`index.html has no ${kind.name} #${id}`);
  return node;
}

/**
 * Shows a problem above the message box, or with "" hides it.
 * @param {string} text
 */
export function showProblem(text) {
  const problem = find("problem", HTMLParagraphElement);
  problem.textContent = text;
  problem.hidden = !text;
}

/**
 * Makes the children of `shown` like those of `wanted`, and keeps every node that it can. So while a reply streams, a
 * code block stays where it was scrolled to, and a selection stays selected.
 * @param {Node} shown
 * @param {Node} wanted
 */
export function patchChildren(shown, wanted) {
  const wantedChildren = [...wanted.childNodes];
  for (const [index, child] of wantedChildren.entries()) {
    const old = shown.childNodes[index];
    if (!old) {
      shown.appendChild(child);
    } else if (old instanceof Text && child instanceof Text) {
      if (child.data.startsWith(old.data)) old.appendData(child.data.slice(old.length));
      else old.data = child.data;
    } else if (old.cloneNode().isEqualNode(child.cloneNode())) {
      patchChildren(old, child);
    } else {
      old.replaceWith(child);
    }
  }
  for (const extra of [...shown.childNodes].slice(wantedChildren.length)) extra.remove();
}

/**
 * Copies the text, and has the button say so for a moment.
 * @param {string} text
 * @param {HTMLElement} pressed
 */
export async function copyText(text, pressed) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {
    // A page that is served without TLS has only the older way.
    const box = document.createElement("textarea");
    box.value = text;
    box.readOnly = true;
    document.body.append(box);
    box.select();
    document.execCommand("copy");
    box.remove();
  }
  pressed.classList.add("done");
  setTimeout(() => pressed.classList.remove("done"), 1500);
}

/** @param {number} milliseconds */
export function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}
