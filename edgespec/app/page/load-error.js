// Says why the page is dead, if its modules do not load.
//
// A browser sends an Origin header when it fetches a module. Behind a proxy that the server was not told about, the
// server refuses those requests. This file is a classic script, so it loads all the same.

/** @param {Event} event */
async function explainLoadError({ target }) {
  if (!(target instanceof HTMLScriptElement)) return;
  // A POST has the same Origin header, and unlike with a module, its refusal can be read.
  const response = await fetch("v1/chat/completions", { method: "POST" }).catch(() => null);
  const refusal = response?.status === 403 ? await response.json().catch(() => null) : null;
  const problem = /** @type {HTMLElement} */ (document.getElementById("problem"));
  problem.textContent = refusal?.error
    ? `The server refuses this page. Tell its operator: ${refusal.error.message}.`
    : "The page did not load completely. Reload it.";
  problem.hidden = false;
}

// An element's error does not bubble, so it is caught on the way down.
window.addEventListener("error", explainLoadError, { capture: true });
