// Keeps the user's access token, which comes from the link that `edgespec pair` prints: https://HOST:PORT/#TOKEN.

const TOKEN_KEY = "edgespec.token";
const CHECK_MS = 10_000;
const REPLACE_QUESTION =
  "This link signs you in with a different key from the one that you use here now. " +
  "If it is someone else's link, they may be able to find out what you write.\n\n" +
  "Switch only if this link was made for you. Switch now?";

/**
 * This settles once every link that was opened has been taken or turned down.
 * @type {Promise<unknown>}
 */
let linksSettled = Promise.resolve();

export async function authorization() {
  await linksSettled;
  return `Bearer ${localStorage.getItem(TOKEN_KEY) ?? ""}`;
}

/**
 * Moves a token from the address bar to the storage, so that a bookmark or a shared address does not carry it.
 * Returns false if the server refuses it. The token from before is then kept, since the link may be an old one.
 */
export async function takeTokenFromLink() {
  const token = location.hash.match(/^#([\w-]+)$/)?.[1];
  if (!token) return true;
  history.replaceState(null, "", location.pathname + location.search);
  const outcome = linksSettled.then(() => offerToken(token));
  linksSettled = Promise.allSettled([outcome]);
  return outcome;
}

/**
 * Stores the token in what the user has pasted, and returns false if there is none that the server takes.
 * @param {string} text A token, a link that ends in one, or a device's URL, which has it before the @
 */
export async function takePastedToken(text) {
  const token = text.match(/([\w-]+)(?:@|\s*$)/)?.[1];
  if (!token || (await isRefused(token))) return false;
  localStorage.setItem(TOKEN_KEY, token);
  return true;
}

/**
 * Anyone can send the user a link. Chats under its token would enter its owner's prefix cache, so a token that may
 * still work is replaced only if the user agrees.
 * @param {string} token
 */
async function offerToken(token) {
  if (await isRefused(token)) return false;
  const previous = localStorage.getItem(TOKEN_KEY);
  const mustAsk = previous && previous !== token && !(await isRefused(previous));
  if (!mustAsk || confirm(REPLACE_QUESTION)) localStorage.setItem(TOKEN_KEY, token);
  return true;
}

/**
 * A server that is busy or out of reach has not refused the token.
 * @param {string} token
 */
async function isRefused(token) {
  const settings = { headers: { authorization: `Bearer ${token}` }, signal: AbortSignal.timeout(CHECK_MS) };
  const response = await fetch("page/info", settings).catch(() => null);
  return response?.status === 401;
}
