// The viewer's token. It lasts as long as the tab, and never stays in the address bar.

const KEY = "muster-token";

export class SignedOut extends Error {}

/** @returns {boolean} */
export function isSignedIn() {
  return sessionStorage.getItem(KEY) !== null;
}

/** @param {string} token */
export function signIn(token) {
  sessionStorage.setItem(KEY, token);
}

export function signOut() {
  sessionStorage.removeItem(KEY);
}

/**
 * Takes the token from a link of `muster ui`, or trades its one-time code for that.
 * @returns {Promise<URLSearchParams>} all that the link says
 */
export async function followLink() {
  const link = new URLSearchParams(location.hash.slice(1));
  history.replaceState(null, "", location.pathname);
  const token = link.get("token") ?? link.get("code");
  if (token) signIn(token);
  if (link.has("code"))
    await get("ui/session", AbortSignal.timeout(10_000))
      .then((answer) => answer.text())
      .then(signIn, signOut);
  return link;
}

/**
 * @param {string} path from the root of the API
 * @param {AbortSignal} signal
 * @returns {Promise<Response>} only a successful one
 */
export async function get(path, signal) {
  const token = sessionStorage.getItem(KEY) ?? "";
  if (!/^[!-~]+$/.test(token)) throw new SignedOut();
  const answer = await fetch(`../${path}`, {
    headers: { authorization: `Bearer ${token}` },
    signal,
    cache: "no-store",
  });
  if (answer.status === 401) throw new SignedOut();
  if (answer.ok) return answer;
  const status = await answer.json().catch(() => ({}));
  throw new Error(status.message ?? `the server answered ${answer.status}`);
}
