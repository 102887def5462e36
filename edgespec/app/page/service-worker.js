// Serves the copy that offline.js keeps of the page's files, but only when the server does not serve them itself.

const ANSWER_MS = 5000;
const PAGE_FILE = /(\/|\.js|\.css)$/;

/** @param {Request} request */
async function fromServerOrCopy(request) {
  const copy = await caches.match(request, { ignoreSearch: true, ignoreVary: true });
  if (!copy) return fetch(request);
  const timeout = new Promise((resolve) => setTimeout(resolve, ANSWER_MS));
  const response = await Promise.race([fetch(request).catch(() => null), timeout]);
  // A proxy answers with a status from 500 on while its server is away.
  return response instanceof Response && response.status < 500 ? response : copy;
}

self.addEventListener("fetch", (/** @type {any} */ event) => {
  const { request } = event;
  if (request.method === "GET" && PAGE_FILE.test(new URL(request.url).pathname)) {
    event.respondWith(fromServerOrCopy(request));
  }
});
