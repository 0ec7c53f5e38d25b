// Signs the viewer in, follows the cluster, and draws it a few times a second at most.

import { find, say } from "./dom.js";
import { drawEvents } from "./events.js";
import { Cluster } from "./feed.js";
import { closeNode, drawNodes, onOpen, openNode } from "./nodes.js";
import { followLink, isSignedIn, SignedOut, signIn, signOut } from "./session.js";
import { measure } from "./usage.js";
import { drawQuotas, drawWorkloads } from "./workloads.js";

const REDRAW_MS = 100;
const RETRY_MS = 1000;
const MEASURE_MS = 5000;

const main = find("#cluster", HTMLElement);
const link = find("#link", HTMLElement);
const namespaceInput = find("#namespace", HTMLInputElement);
const tokenInput = find("#token", HTMLInputElement);

let cluster = new Cluster();
let namespace = "";
let following = new AbortController();
/** @type {Map<string, import("./usage.js").Usage>} */
let usage = new Map();
let measuredAt = -MEASURE_MS;
let isDrawDue = false;
let drawMs = 0;

function draw() {
  const began = performance.now();
  isDrawDue = false;
  say(find("#user", HTMLElement), cluster.user);
  drawNodes(cluster, usage, namespace);
  drawWorkloads(cluster);
  drawQuotas(cluster);
  drawEvents(cluster);
  drawMs = performance.now() - began;
}

/** A large cluster is drawn less often, so that the page keeps answering the keyboard. */
function drawSoon() {
  if (!isDrawDue) setTimeout(draw, Math.max(REDRAW_MS, 4 * drawMs));
  isDrawDue = true;
}

async function measureIfDue() {
  if (document.hidden || !cluster.has("nodes") || performance.now() < measuredAt + MEASURE_MS) return;
  measuredAt = Number.POSITIVE_INFINITY;
  usage = await measure(cluster.nodes.size, openNode());
  measuredAt = performance.now();
  drawSoon();
}

/**
 * Forgets what is shown, and follows a namespace, or all, if the viewer is signed in.
 * @param {string} chosen
 * @param {string} [home] where to go if the viewer may not see all namespaces. Unset if they have chosen
 */
async function start(chosen, home) {
  following.abort();
  following = new AbortController();
  const { signal } = following;
  [cluster, usage, namespace, namespaceInput.value] = [new Cluster(), new Map(), chosen, chosen];
  closeNode();
  draw();
  const signedIn = isSignedIn();
  main.hidden = !signedIn;
  find("#viewer", HTMLElement).hidden = !signedIn;
  find("#sign-in", HTMLElement).hidden = signedIn;
  say(link, signedIn ? "Connecting" : "", "busy");
  if (!signedIn) return tokenInput.focus();

  const changed = () => {
    const fallback = cluster.home || home;
    if (home !== undefined && fallback && !chosen && cluster.refused.has("pods")) return void start(fallback);
    if (cluster.isCurrent) {
      say(link, "Live", "good");
      main.classList.remove("stale");
    }
    drawSoon();
  };
  while (!signal.aborted) {
    try {
      await cluster.follow(chosen, signal, changed);
    } catch (error) {
      if (signal.aborted) return;
      if (error instanceof SignedOut) return leave("That token is wrong, or has expired.");
      say(link, `Out of date, and trying again: ${error instanceof Error ? error.message : error}`, "bad");
      main.classList.add("stale");
    }
    await new Promise((resume) => setTimeout(resume, RETRY_MS));
  }
}

/** @param {string} why */
function leave(why) {
  signOut();
  say(find("#refusal", HTMLElement), why, "bad");
  void start("");
}

async function arrive() {
  const given = await followLink();
  void start(given.get("namespace") ?? "", given.get("home") ?? "");
}

find("#sign-in", HTMLFormElement).addEventListener("submit", (event) => {
  event.preventDefault();
  signIn(tokenInput.value.trim());
  tokenInput.value = "";
  void start("", "");
});
find("#scope", HTMLFormElement).addEventListener("submit", (event) => {
  event.preventDefault();
  void start(namespaceInput.value.trim());
});
find("#sign-out", HTMLButtonElement).addEventListener("click", () => leave(""));
onOpen(() => {
  if (Number.isFinite(measuredAt)) measuredAt = -MEASURE_MS;
  draw();
});
addEventListener("hashchange", arrive);
setInterval(measureIfDue, 500);
await arrive();
