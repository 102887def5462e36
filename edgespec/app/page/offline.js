// Keeps a copy of the page's files, so that saved chats open while the server is away. service-worker.js serves it.
// A browser allows that only on loopback, or under a certificate that it trusts.

const CACHE = "edgespec.page";

export async function keepForOffline() {
  try {
    await navigator.serviceWorker.register("service-worker.js");
    const loaded = performance.getEntriesByType("resource").map(({ name }) => name);
    const files = new Set([new URL(".", location.href).href, ...loaded.filter((url) => /\.(js|css)$/.test(url))]);
    // These have just been loaded, so the browser's own cache has them, and all are from one release.
    await (await caches.open(CACHE)).addAll([...files].map((url) => new Request(url, { cache: "force-cache" })));
  } catch {
    // The page then needs its server in order to load.
  }
}
