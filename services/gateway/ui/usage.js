// What the nodes measure. It cannot be watched, and each question costs a call to a kubelet, so a large cluster is asked
// only about the node that is open.

import { get } from "./session.js";

/** @typedef {{cpuMillis: number, memory: number}} Usage */
/** @typedef {{metadata: {name: string}, usage: {cpu: string, memory: string}}} Metrics */

const MAX_NODES = 50;
const DEADLINE_MS = 15_000;
const BINARY_SUFFIXES = ["Ki", "Mi", "Gi", "Ti", "Pi"];

/**
 * @param {number} nodes how many there are
 * @param {string} open the name of the one that is open, if any
 * @returns {Promise<Map<string, Usage>>} empty if it is not to be had
 */
export async function measure(nodes, open) {
  const all = nodes <= MAX_NODES;
  if (nodes === 0 || !(all || open)) return new Map();
  try {
    const path = `apis/metrics.k8s.io/v1beta1/nodes${all ? "" : `/${encodeURIComponent(open)}`}`;
    const body = await (await get(path, AbortSignal.timeout(DEADLINE_MS))).json();
    /** @type {Metrics[]} */
    const items = body.items ?? [body];
    return new Map(
      items.map(({ metadata, usage }) => [
        metadata.name,
        { cpuMillis: Number.parseFloat(usage.cpu) / 1e6, memory: bytes(usage.memory) },
      ]),
    );
  } catch {
    return new Map();
  }
}

/**
 * @param {string} quantity
 * @returns {number}
 */
function bytes(quantity) {
  return Number.parseFloat(quantity) * 1024 ** (BINARY_SUFFIXES.indexOf(quantity.slice(-2)) + 1);
}
