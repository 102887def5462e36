// Streams a reply from /v1/chat/completions, and asks the user for a token if the backend needs one.

const TOKEN_KEY = "edgespec.token";

// Yields each chunk of the reply, in OpenAI's format. Throws an Error with the backend's message if the reply fails.
export async function* streamReply(messages, signal) {
  // With `edgespec`, each chunk also says which of its text was drafted, and carries the reply's statistics.
  const body = JSON.stringify({ messages, stream: true, edgespec: true });
  let response = await post(body, signal);
  if (response.status === 401 && askForToken()) {
    response = await post(body, signal);
  }
  const events = response.ok ? readEvents(response) : [await response.json()];
  for await (const event of events) {
    if (event.error) throw new Error(event.error.message);
    yield event;
  }
}

function post(body, signal) {
  const headers = { authorization: `Bearer ${localStorage.getItem(TOKEN_KEY) ?? ""}` };
  return fetch("v1/chat/completions", { method: "POST", body, headers, signal });
}

// Stores the token that the user gives, and returns whether there was one.
function askForToken() {
  const answer = prompt("Paste the URL that edgespec pair printed for you.") ?? "";
  // The user may paste the token alone, or the whole URL, which has it before the @.
  const token = answer.match(/([\w-]+)(?:@|\s*$)/)?.[1];
  if (!token) return false;
  localStorage.setItem(TOKEN_KEY, token);
  return true;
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
      yield JSON.parse(event.slice("data: ".length));
    }
  }
}
