// Keeps the user's access token, which comes from the link that `edgespec pair` prints: https://HOST:PORT/#TOKEN.

const TOKEN_KEY = "edgespec.token";

export function authorization() {
  return { authorization: `Bearer ${localStorage.getItem(TOKEN_KEY) ?? ""}` };
}

// Moves a token from the address bar to the storage, so that a bookmark or a shared address does not carry it.
// Returns false if the server refuses it. The token from before is then kept, since the link may be an old one.
export async function takeTokenFromLink() {
  const token = location.hash.match(/^#([\w-]+)$/)?.[1];
  if (!token) return true;
  const previous = localStorage.getItem(TOKEN_KEY);
  localStorage.setItem(TOKEN_KEY, token);
  history.replaceState(null, "", location.pathname + location.search);

  const response = await fetch("v1/models", { headers: authorization() }).catch(() => null);
  if (response?.status !== 401) return true;
  localStorage.setItem(TOKEN_KEY, previous ?? "");
  return false;
}

// Stores the token that the user gives, and returns whether there was one.
export function askForToken() {
  const answer = prompt("Scan your QR code again, or paste the link that you were given.") ?? "";
  // The token is alone, or at the end of a link, or before the @ of a device's URL.
  const token = answer.match(/([\w-]+)(?:@|\s*$)/)?.[1];
  if (!token) return false;
  localStorage.setItem(TOKEN_KEY, token);
  return true;
}
