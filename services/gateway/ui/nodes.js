// A card for each node, a map of them all in a large cluster, and the details of one.

import { byName, el, fill, find, gauge, Section, say } from "./dom.js";

/** @import {Cluster, Machine, Pod} from "./feed.js" */
/** @import {Usage} from "./usage.js" */

const PAGE = 24;
const MAX_DOTS = 60;
const GIBIBYTE = 2 ** 30;

const section = new Section("nodes", PAGE);
const map = find("#map", HTMLElement);
const dialog = find("#node", HTMLDialogElement);
const legend = find("#legend", HTMLElement);
legend.append(
  ...["Ready", "Starting", "Failing", "Lost", "Ready spare"].flatMap((state) => [
    el("span", `dot ${state}`),
    state.replace("Ready spare", "Spare"),
  ]),
);
legend.append(el("span", "bars", "Bars show what pods request"));

/** @returns {string} the node whose details are shown, if any */
export function openNode() {
  return dialog.open ? (dialog.dataset.name ?? "") : "";
}

/** @param {() => void} opened */
export function onOpen(opened) {
  find("#nodes", HTMLElement).addEventListener("click", ({ target }) => {
    const chosen = target instanceof Element ? target.closest("[data-node]") : null;
    if (!chosen) return;
    dialog.dataset.name = chosen.getAttribute("data-node") ?? "";
    dialog.showModal();
    opened();
  });
}

export function closeNode() {
  dialog.close();
  find("#node-facts", HTMLElement).replaceChildren();
}

/**
 * @param {Cluster} cluster
 * @param {Map<string, Usage>} usage
 * @param {string} namespace
 */
export function drawNodes(cluster, usage, namespace) {
  const nodes = [...cluster.nodes].sort(([one], [other]) => byName(one, other));
  const placed = Map.groupBy(
    [...cluster.pods].filter(([, pod]) => pod.state !== "Finished"),
    ([, pod]) => pod.node,
  );
  const podsOn = (/** @type {string} */ name) => (cluster.has("pods") ? (placed.get(name) ?? []) : undefined);
  const ready = nodes.filter(([, node]) => node.state === "Ready").length;
  say(
    section.count,
    cluster.has("nodes") ? `${ready} of ${nodes.length} Ready` : "",
    ready < nodes.length ? "bad" : "good",
  );
  const partial = namespace && nodes.length ? `Pods and requests are those of the namespace ${namespace}.` : "";
  say(section.note, cluster.refused.get("nodes") ?? cluster.refused.get("pods") ?? partial);
  legend.hidden = nodes.length === 0;
  map.hidden = nodes.length <= PAGE;
  fill(map, map.hidden ? [] : nodes.map(square));
  section.show(
    nodes.map(([name, node]) => ({
      key: name,
      text: `${name} ${stateOf(node)}`,
      urgent: node.state !== "Ready",
      draw: (item) => drawCard(item, name, node, podsOn(name), usage.get(name)),
    })),
  );
  const name = openNode();
  if (name) {
    say(find("#node-title", HTMLElement), name);
    fill(find("#node-facts", HTMLElement), details(cluster.nodes.get(name), podsOn(name), usage.get(name)));
  }
}

/**
 * @param {Machine} node
 * @returns {string}
 */
function stateOf({ state, cordoned }) {
  return state.replace("NotReady", "Not Ready") + (cordoned ? ", cordoned" : "");
}

/**
 * @param {Machine} node
 * @returns {string}
 */
function toneOf({ state, cordoned }) {
  if (state !== "Ready") return "bad";
  return cordoned ? "busy" : "good";
}

/**
 * @param {[string, Machine]} entry
 * @returns {HTMLElement}
 */
function square([name, node]) {
  const mark = el("span", toneOf(node));
  mark.dataset.node = name;
  mark.title = `${name}: ${stateOf(node)}`;
  return mark;
}

/**
 * The button outlives its content, and so keeps the focus.
 * @param {HTMLElement} item
 * @param {string} name
 * @param {Machine} node
 * @param {[string, Pod][] | undefined} pods
 * @param {Usage | undefined} usage
 */
function drawCard(item, name, node, pods, usage) {
  const card = item.firstElementChild ?? item.appendChild(el("button", ""));
  card.className = `card ${node.state}`;
  card.setAttribute("data-node", name);
  const dots = (pods ?? []).slice(0, MAX_DOTS).map(([key, pod]) => {
    const dot = el("span", `dot ${pod.state}${pod.covers ? " spare" : ""}`);
    dot.title = `${key}: ${describe(pod)}`;
    return dot;
  });
  fill(card, [
    el("span", "line", el("strong", "", name), el("span", toneOf(node), stateOf(node))),
    ...gauges(node, pods, usage),
    el("span", "dots", ...dots),
  ]);
}

/**
 * @param {Machine} node
 * @param {[string, Pod][] | undefined} pods unless they may not be seen
 * @param {Usage | undefined} usage
 * @returns {HTMLElement[]}
 */
function gauges({ allocatable, state }, pods, usage) {
  /** @type {(name: string, amount: "cpuMillis" | "memory" | "pods", unit: number, suffix: string) => HTMLElement} */
  const taken = (name, amount, unit, suffix) => {
    const sum = (pods ?? []).reduce((total, [, pod]) => total + pod.requests[amount], 0);
    const share = sum / allocatable[amount];
    return gauge(
      name,
      `${pods ? round(sum / unit) : "?"} / ${round(allocatable[amount] / unit)}${suffix}`,
      share,
      share > 0.9 ? "busy" : "faint",
    );
  };
  const measured =
    usage && state === "Ready"
      ? `In use: ${round(usage.cpuMillis / 1000)} CPU, ${round(usage.memory / GIBIBYTE)} GiB`
      : "";
  return [
    taken("CPU", "cpuMillis", 1000, ""),
    taken("Memory", "memory", GIBIBYTE, " GiB"),
    taken("Pods", "pods", 1, ""),
    el("span", "small faint", measured),
  ];
}

/**
 * @param {Machine | undefined} node
 * @param {[string, Pod][] | undefined} pods
 * @param {Usage | undefined} usage
 * @returns {HTMLElement[]}
 */
function details(node, pods, usage) {
  if (!node) return [el("p", "", "This node is gone.")];
  return [
    el("p", "", el("strong", toneOf(node), `${stateOf(node)}. `), node.message),
    el("h3", "", "Requested, of what is allocatable"),
    ...gauges(node, pods, usage),
    el("h3", "", "Pods"),
    el("ul", "", ...(pods ?? []).map(([key, pod]) => el("li", "", `${key}: ${describe(pod)}`))),
    el("h3", "", "Labels"),
    el("ul", "small", ...Object.entries(node.labels).map(([key, value]) => el("li", "", `${key}=${value}`))),
  ];
}

/**
 * @param {Pod} pod
 * @returns {string}
 */
function describe({ state, covers }) {
  return covers ? `${state}, a spare for ${covers}` : state;
}

/**
 * @param {number} number
 * @returns {number}
 */
function round(number) {
  return Number(number.toFixed(number < 10 ? 2 : 1));
}
