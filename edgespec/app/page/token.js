// Keeps the user's access token, which comes from the link that `edgespec pair` prints: https://HOST:PORT/#TOKEN.

const TOKEN_KEY = "edgespec.token";
const REPLACE_QUESTION =
  "This link signs you in with a different key from the one that you use here now. " +
  "If it is someone else's link, they may be able to find out what you write.\n\n" +
  "Switch only if this link was made for you. Switch now?";

// This settles once every link that was opened has been taken or turned down.
let linksSettled = Promise.resolve();

export async function authorization() {
  await linksSettled;
  return bearer(localStorage.getItem(TOKEN_KEY) ?? "");
}

// Whether the server wants a token, and this browser has none that it accepts.
export async function lacksToken() {
  await linksSettled;
  return isRefused(localStorage.getItem(TOKEN_KEY) ?? "");
}

// Moves a token from the address bar to the storage, so that a bookmark or a shared address does not carry it.
// Returns false if the server refuses it. The token from before is then kept, since the link may be an old one.
export async function takeTokenFromLink() {
  const token = location.hash.match(/^#([\w-]+)$/)?.[1];
  if (!token) return true;
  history.replaceState(null, "", location.pathname + location.search);
  const outcome = linksSettled.then(() => offerToken(token));
  linksSettled = Promise.allSettled([outcome]);
  return outcome;
}

// Anyone can send the user a link. Chats under its token would enter its owner's prefix cache, so a token that may
// still work is replaced only if the user agrees.
async function offerToken(token) {
  if (await isRefused(token)) return false;
  const previous = localStorage.getItem(TOKEN_KEY);
  const mustAsk = previous && previous !== token && !(await isRefused(previous));
  if (!mustAsk || confirm(REPLACE_QUESTION)) localStorage.setItem(TOKEN_KEY, token);
  return true;
}

// A server that is busy or out of reach has not refused the token.
async function isRefused(token) {
  const response = await fetch("v1/models", { headers: bearer(token) }).catch(() => null);
  return response?.status === 401;
}

function bearer(token) {
  return { authorization: `Bearer ${token}` };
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
