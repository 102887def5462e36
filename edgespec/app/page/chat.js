// The page's entry point. It holds the open chat and the running request, and handles the controls.

import { streamReply } from "./api.js";
import { element } from "./markdown.js";
import { renderMessage } from "./message.js";
import { loadAllChats, loadChat, newChat, storeChat, textOf } from "./storage.js";
import { lacksToken, takeTokenFromLink } from "./token.js";

// The list follows a streaming reply only while it is scrolled to within this distance of its end.
const FOLLOW_WITHIN_PX = 60;

const $ = (id) => document.getElementById(id);

let currentChat = loadChat(sessionStorage.getItem("chat")) ?? newChat();
// The AbortController of the reply that is streaming into the current chat, if there is one.
let runningRequest = null;

function showError(text) {
  $("problem").textContent = text;
  $("problem").hidden = !text;
}

function saveChat(chat) {
  try {
    storeChat(chat);
  } catch {
    showError("This chat cannot be saved, since the browser's storage is full. Delete an old one.");
  }
}

function render(article, message) {
  const isStreaming = Boolean(runningRequest) && message === currentChat.messages.at(-1);
  return renderMessage(article, message, { showDrafts: $("details").checked, isStreaming });
}

function showChat() {
  const list = $("messages");
  list.replaceChildren(...currentChat.messages.map((message) => render(element("article"), message)));
  list.scrollTop = list.scrollHeight;
  $("send").textContent = runningRequest ? "Stop" : "Send";
  sessionStorage.setItem("chat", currentChat.id);
}

function showChatWithoutScrolling() {
  const top = $("messages").scrollTop;
  showChat();
  $("messages").scrollTop = top;
}

function showLastMessage() {
  const list = $("messages");
  const isAtEnd = list.scrollHeight - list.scrollTop - list.clientHeight < FOLLOW_WITHIN_PX;
  render(list.lastChild, currentChat.messages.at(-1));
  if (isAtEnd) list.scrollTop = list.scrollHeight;
}

// The user may open another chat while the reply streams, so this keeps hold of the one that it began with.
async function sendMessage(text) {
  const chat = currentChat;
  const request = new AbortController();
  runningRequest = request;

  chat.messages.push({ role: "user", pieces: [[text, false]] });
  const messages = chat.messages.map((message) => ({ role: message.role, content: textOf(message) }));
  const reply = { role: "assistant", pieces: [] };
  chat.messages.push(reply);
  showChat();

  try {
    for await (const chunk of streamReply(messages, request.signal)) {
      addChunk(reply, chunk);
      if (chat === currentChat) showLastMessage();
    }
  } catch (error) {
    if (!request.signal.aborted) showError(describeError(error));
  }

  if (!reply.pieces.length) {
    // No reply came, so the user's message goes back into the text box, to be sent again.
    chat.messages.splice(-2);
    $("text").value = [text, $("text").value].filter(Boolean).join("\n");
  }
  if (runningRequest === request) runningRequest = null;
  saveChat(chat);
  if (chat === currentChat) showChatWithoutScrolling();
}

function addChunk(reply, { choices, edgespec }) {
  const { delta, finish_reason } = choices[0];
  if (finish_reason === "length") reply.cut = true;
  // The chunk that gives the finish reason has no text and no statistics.
  if (!edgespec?.tokens) return;

  // A chunk's text starts with that of its accepted draft tokens.
  const { accepted_text: draftedText, alone, ...figures } = edgespec;
  if (draftedText) reply.pieces.push([draftedText, true]);
  reply.pieces.push([delta.content.slice(draftedText.length), false]);
  if (delta.reasoning_content) reply.thinking = (reply.thinking ?? "") + delta.reasoning_content;
  reply.figures = figures;
  reply.alone = alone;
}

function describeError(error) {
  // fetch reports a network failure as a TypeError.
  return error instanceof TypeError ? "The server does not answer. Check your network, or that it runs." : error.message;
}

function openChat(chat) {
  runningRequest?.abort();
  runningRequest = null;
  // The current chat may be newer than its stored copy.
  if (chat.id !== currentChat.id) currentChat = chat;
  showError("");
  showChat();
}

function deleteChat(listedChat) {
  const chat = listedChat.id === currentChat.id ? currentChat : listedChat;
  // The mark keeps a reply that is still streaming from saving the chat again.
  chat.deleted = true;
  saveChat(chat);
  if (chat === currentChat) openChat(newChat());
}

function showHistory() {
  $("chats").replaceChildren(...loadAllChats().map(renderHistoryRow));
}

function renderHistoryRow(chat) {
  const openButton = element("button", textOf(chat.messages[0]).slice(0, 100));
  openButton.onclick = () => {
    openChat(chat);
    $("history").close();
  };
  const deleteButton = element("button", "Delete");
  deleteButton.onclick = () => {
    if (!confirm("Delete this chat?")) return;
    deleteChat(chat);
    showHistory();
  };
  return element("li", openButton, deleteButton);
}

// The Send button is the Stop button while a reply streams.
$("composer").onsubmit = (event) => {
  event.preventDefault();
  const text = $("text").value.trim();
  if (runningRequest) {
    runningRequest.abort();
  } else if (text) {
    $("text").value = "";
    showError("");
    sendMessage(text);
  }
};

// Enter sends the message, except on a touch screen, whose keyboard needs it for new lines.
$("text").onkeydown = (event) => {
  const isPlainEnter = event.key === "Enter" && !event.shiftKey && !event.isComposing;
  if (!isPlainEnter || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  if (!runningRequest) $("composer").requestSubmit();
};

$("new").onclick = () => openChat(newChat());
$("details").onchange = showChat;
$("open-history").onclick = () => {
  showHistory();
  $("history").showModal();
};

// A phone may close a page that is in the background, so a reply in progress is saved first.
document.onvisibilitychange = () => {
  if (runningRequest) saveChat(currentChat);
};

async function followLink() {
  const isAccepted = await takeTokenFromLink();
  showError(isAccepted ? "" : "This link is no longer valid. Ask for a new one.");
}

async function warnIfNoToken() {
  if (!(await lacksToken())) return;
  showError("To chat here, scan your QR code or open your link. Whoever runs the server can give you one.");
}

// A link that is opened in a tab which already shows the page does not load it again.
window.onhashchange = followLink;

showChat();
if (location.hash) followLink();
else warnIfNoToken();
