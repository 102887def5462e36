import { element, markdown } from "./markdown.js";

// Each chat is stored under a key of its own, so that two tabs do not overwrite each other's.
// A message's `pieces` are [text, whether it was drafted].
const PREFIX = "edgespec.chat.1.";
const TOKEN = "edgespec.token";
const $ = (id) => document.getElementById(id);
const textOf = (message) => message.pieces.map(([text]) => text).join("");

let chat = stored(sessionStorage.getItem("chat")) ?? blank();
let running = null;
const folds = new WeakMap();

function blank() {
  return { id: `${Date.now()}.${Math.random().toString(36).slice(2)}`, messages: [] };
}

function stored(id) {
  try {
    const found = JSON.parse(localStorage.getItem(PREFIX + id));
    return found.messages.map(textOf).length ? found : null;
  } catch {
    return null;
  }
}

function save(which) {
  try {
    if (which.messages.length && !which.deleted) localStorage.setItem(PREFIX + which.id, JSON.stringify(which));
    else localStorage.removeItem(PREFIX + which.id);
  } catch {
    complain("This chat cannot be saved, since the browser's storage is full. Delete an old one.");
  }
}

function complain(text) {
  Object.assign($("problem"), { textContent: text, hidden: !text });
}

function figures({ tokens, accepted, tokens_per_s, rtt_s, uplink_bytes, energy_j }) {
  const parts = [
    `${tokens_per_s.toFixed(1)} tokens/s`,
    `${Math.round((100 * accepted) / tokens)}% drafted`,
    `${Math.round(1e3 * rtt_s)} ms round trip`,
    `${(uplink_bytes / 1e3).toFixed(1)} kB up`,
  ];
  if (energy_j) parts.push(`${energy_j.toFixed(1)} J`);
  return parts.map((part) => part.replaceAll(" ", "\u00a0")).join(" · ");
}

function article(message, node = element("article")) {
  const fold = message.thinking && thinking(message), parts = [];
  if (message.role === "user") parts.push(textOf(message));
  else if (!textOf(message) && running && message === chat.messages.at(-1)) parts.push("…");
  else if (!$("details").checked) parts.push(element("div", markdown(textOf(message))));
  else {
    const pieces = message.pieces.map(([text, drafted]) => (drafted ? element("mark", text) : text));
    parts.push(Object.assign(element("div", pieces), { className: "pieces" }));
  }
  if (message.figures && $("details").checked) parts.push(element("footer", figures(message.figures)));
  if (message.cut) parts.push(element("footer", "This chat has filled the model's context. Start a new one."));
  if (message.alone) parts.push(element("footer", "Written by this device's small model alone."));
  for (const child of [...node.childNodes]) if (child !== fold) child.remove();
  if (fold && !node.firstChild) node.append(fold);
  node.append(...parts);
  return Object.assign(node, { className: message.role });
}

function thinking(message) {
  // One node lasts for as long as the message does, so that it can be unfolded while it streams.
  if (!folds.has(message)) folds.set(message, element("details", element("summary", "Thinking"), element("p")));
  folds.get(message).lastChild.textContent = message.thinking;
  return folds.get(message);
}

function show(onlyLast = false) {
  const list = $("messages"), following = list.scrollHeight - list.scrollTop - list.clientHeight < 60;
  if (onlyLast) article(chat.messages.at(-1), list.lastChild);
  else list.replaceChildren(...chat.messages.map((message) => article(message)));
  if (following || !onlyLast) list.scrollTop = list.scrollHeight;
  $("send").textContent = running ? "Stop" : "Send";
  sessionStorage.setItem("chat", chat.id);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The reply was cut off.");
    const parts = (held + value).split("\n\n");
    held = parts.pop();
    for (const part of parts) {
      if (part === "data: [DONE]") return;
      yield JSON.parse(part.slice("data: ".length));
    }
  }
}

async function ask(text) {
  const mine = chat, reply = { role: "assistant", pieces: [] }, request = (running = new AbortController());
  mine.messages.push({ role: "user", pieces: [[text, false]] });
  const messages = mine.messages.map((message) => ({ role: message.role, content: textOf(message) }));
  mine.messages.push(reply);
  show();
  try {
    const body = JSON.stringify({ messages, stream: true, edgespec: true });
    const post = () => {
      const headers = { authorization: `Bearer ${localStorage.getItem(TOKEN) ?? ""}` };
      return fetch("v1/chat/completions", { method: "POST", body, headers, signal: request.signal });
    };
    let response = await post();
    if (response.status === 401) {
      // The token alone, or the whole URL that holds it.
      const [, token] = prompt("Paste the URL that edgespec pair printed for you.")?.match(/([\w-]+)(?:@|\s*$)/) ?? [];
      if (token) localStorage.setItem(TOKEN, token);
      if (token) response = await post();
    }
    for await (const { error, choices, edgespec } of response.ok ? events(response) : [await response.json()]) {
      if (error) throw new Error(error.message);
      if (choices[0].finish_reason === "length") reply.cut = true;
      if (!edgespec?.tokens) continue;
      const { accepted_text: drafted, alone, ...numbers } = edgespec, { content, reasoning_content } = choices[0].delta;
      if (reasoning_content) reply.thinking = (reply.thinking ?? "") + reasoning_content;
      if (drafted) reply.pieces.push([drafted, true]);
      reply.pieces.push([content.slice(drafted.length), false]);
      Object.assign(reply, { figures: numbers, alone });
      if (mine === chat) show(true);
    }
  } catch (error) {
    if (!request.signal.aborted) complain(error instanceof TypeError ? "The backend does not answer. Check that edgespec app runs." : error.message);
  }
  if (!reply.pieces.length) {
    // Nothing came, so the message goes back to where it can be sent again.
    mine.messages.length -= 2;
    $("text").value = [text, $("text").value].filter(Boolean).join("\n");
  }
  if (running === request) running = null;
  save(mine);
  if (mine !== chat) return;
  const top = $("messages").scrollTop;
  show();
  $("messages").scrollTop = top;
}

function open(other) {
  running?.abort();
  running = null;
  chat = other.id === chat.id ? chat : other;
  complain("");
  show();
}

function listChats() {
  const ids = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX)).map((key) => key.slice(PREFIX.length));
  const rows = ids.sort().reverse().map(stored).filter(Boolean).map((each) => {
    const title = element("button", textOf(each.messages[0]).slice(0, 100)), remove = element("button", "Delete");
    title.onclick = () => {
      open(each);
      $("history").close();
    };
    remove.onclick = () => {
      if (!confirm("Delete this chat?")) return;
      save(Object.assign(each.id === chat.id ? chat : each, { deleted: true }));
      if (chat.deleted) open(blank());
      listChats();
    };
    return element("li", title, remove);
  });
  $("chats").replaceChildren(...rows);
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  const text = $("text").value.trim();
  if (running) running.abort();
  else if (text) {
    $("text").value = "";
    complain("");
    ask(text);
  }
};
$("text").onkeydown = (event) => {
  // A phone's keyboard needs Enter for new lines.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  if (!running) $("composer").requestSubmit();
};
$("new").onclick = () => open(blank());
$("details").onchange = () => show();
$("open-history").onclick = () => {
  listChats();
  $("history").showModal();
};
// A phone may close a page that is out of sight.
document.onvisibilitychange = () => running && save(chat);
show();
