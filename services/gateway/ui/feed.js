// Keeps a copy of the cluster current. The lines are described in src/overview/feed.rs, and the summaries in
// muster_objects::summary.

import { get } from "./session.js";

/**
 * @typedef {{cpuMillis: number, memory: number, pods: number}} Amounts
 * @typedef {{state: string, message: string, cordoned: boolean, allocatable: Amounts, labels: Record<string, string>}} Machine
 * @typedef {{state: string, node: string, owner: string, covers?: string, requests: Amounts}} Pod
 * @typedef {{kind: string, uid: string, partOf: string, runOf: string, created: string, wanted: number, ready: number, isShort: boolean, isStalled: boolean}} Workload
 * @typedef {{limits: Record<string, {used: string, hard: string, percent: number}>}} Quota
 * @typedef {{time: string, version: number, isWarning: boolean, about: string, reason: string, message: string, count: number}} Happening
 * @typedef {{user?: string, home?: string, resources?: string[], of?: string, refused?: string, whole?: boolean, changes?: [string, unknown][]}} Line
 */

/** The server sends a line at least every five seconds. */
const SILENCE_MS = 15_000;
const MAX_EVENTS = 500;
const OTHER_THAN_WORKLOADS = ["nodes", "pods", "resourcequotas", "events"];

export class Cluster {
  user = "";
  home = "";
  /** @type {Map<string, string>} why a resource may not be seen */
  refused = new Map();
  /** @type {Map<string, Map<string, unknown>>} by resource and key */
  #whole = new Map();
  /** @type {Map<string, Map<string, unknown>>} what this connection has sent, which is shown once it is whole */
  #arriving = new Map();
  /** @type {Set<string> | undefined} the resources that this connection has yet to send whole, once it has named them */
  #awaited;

  /** @returns {boolean} */
  get isCurrent() {
    return this.#awaited?.size === 0;
  }

  get nodes() {
    return /** @type {Map<string, Machine>} */ (this.#of("nodes"));
  }

  get pods() {
    return /** @type {Map<string, Pod>} */ (this.#of("pods"));
  }

  get quotas() {
    return /** @type {Map<string, Quota>} */ (this.#of("resourcequotas"));
  }

  /** @returns {[string, Happening][]} the newest first */
  get events() {
    return newestFirst(this.#of("events"));
  }

  get workloads() {
    const kinds = [...this.#whole].filter(([resource]) => !OTHER_THAN_WORKLOADS.includes(resource));
    return /** @type {[string, Workload][]} */ (kinds.flatMap(([, objects]) => [...objects]));
  }

  /** @returns {string[]} */
  get refusedWorkloads() {
    return [...this.refused.keys()].filter((resource) => !OTHER_THAN_WORKLOADS.includes(resource));
  }

  /**
   * @param {string} resource
   * @returns {boolean}
   */
  has(resource) {
    return this.#whole.has(resource);
  }

  /**
   * Returns when the server ends the feed, and throws if it breaks.
   * @param {string} namespace
   * @param {AbortSignal} stop
   * @param {() => void} changed
   */
  async follow(namespace, stop, changed) {
    const silence = new AbortController();
    const watch = () => setTimeout(() => silence.abort(new Error("the server is silent")), SILENCE_MS);
    let timer = watch();
    try {
      const answer = await get(
        `muster/v1/feed?${new URLSearchParams({ namespace })}`,
        AbortSignal.any([stop, silence.signal]),
      );
      const reader = answer.body?.pipeThrough(new TextDecoderStream()).getReader();
      let rest = "";
      this.#arriving = new Map();
      this.#awaited = undefined;
      for (let piece = await reader?.read(); piece && !piece.done; piece = await reader?.read()) {
        clearTimeout(timer);
        timer = watch();
        const lines = (rest + piece.value).split("\n");
        rest = lines.pop() ?? "";
        for (const line of lines) this.#take(JSON.parse(line));
        changed();
      }
    } finally {
      clearTimeout(timer);
      silence.abort();
    }
  }

  /** @param {Line} line */
  #take({ user, home, resources, of, refused, whole, changes = [] }) {
    if (user) [this.user, this.home] = [user, home ?? ""];
    if (resources) this.#awaited = new Set(resources);
    if (!of) return;
    if (refused || whole) this.#awaited?.delete(of);
    if (refused) {
      this.refused.set(of, refused);
      this.#whole.delete(of);
      return;
    }
    const objects = this.#arriving.get(of) ?? new Map();
    this.#arriving.set(of, objects);
    for (const [key, summary] of changes) {
      if (summary) objects.set(key, summary);
      else objects.delete(key);
    }
    if (of === "events") for (const [key] of newestFirst(objects).slice(MAX_EVENTS)) objects.delete(key);
    if (whole) {
      this.refused.delete(of);
      this.#whole.set(of, objects);
    }
  }

  /**
   * @param {string} resource
   * @returns {Map<string, unknown>}
   */
  #of(resource) {
    return this.#whole.get(resource) ?? new Map();
  }
}

/**
 * @param {Map<string, unknown>} events
 * @returns {[string, Happening][]}
 */
function newestFirst(events) {
  return /** @type {[string, Happening][]} */ ([...events]).sort(([, one], [, other]) => other.version - one.version);
}
