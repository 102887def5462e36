// Streams a reply from /v1/chat/completions, and asks the user for a token if the server needs one.

import { askForToken, authorization } from "./token.js";

// Yields each chunk of the reply, in OpenAI's format. Throws an Error with the backend's message if the reply fails.
export async function* streamReply(messages, signal) {
  // With `edgespec`, each chunk also says which of its text was drafted, and carries the reply's statistics.
  const body = JSON.stringify({ messages, stream: true, edgespec: true });
  let response = await post(body, signal);
  if (response.status === 401 && askForToken()) {
    response = await post(body, signal);
  }
  if (!response.ok) throw new Error(await describeRefusal(response));
  for await (const event of readEvents(response)) {
    if (event.error) throw new Error(event.error.message);
    yield event;
  }
}

async function post(body, signal) {
  return fetch("v1/chat/completions", { method: "POST", body, headers: await authorization(), signal });
}

// A proxy in front of the server words its own errors in HTML.
async function describeRefusal(response) {
  // The server's own words for this are meant for its operator.
  if (response.status === 401) return "This browser has no valid token. Ask whoever runs the server for a new link.";
  const body = await response.json().catch(() => null);
  return body?.error?.message ?? `The server cannot be reached (status ${response.status}). Try again in a moment.`;
}

// Parses server-sent events. EventSource cannot be used, because it cannot POST.
async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let incomplete = "";
  while (true) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The reply was cut off.");
    const events = (incomplete + value).split("\n\n");
    incomplete = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      // Any other event is a comment, which keeps a proxy from closing a silent stream.
      if (event.startsWith("data: ")) yield JSON.parse(event.slice("data: ".length));
    }
  }
}
