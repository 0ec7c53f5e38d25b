// Workloads with their wanted and ready pods, and quotas with what is used of them.

import { byName, el, fill, gauge, Section, say } from "./dom.js";

/** @import {Cluster, Pod, Workload} from "./feed.js" */

const workloads = new Section("workloads", 20);
const quotas = new Section("quotas", 10);

/** @param {Cluster} cluster */
export function drawWorkloads(cluster) {
  const all = cluster.workloads;
  const uids = new Set(all.map(([, workload]) => workload.uid));
  const parents = new Map(all.filter(([, { partOf }]) => uids.has(partOf)).map(([, { uid, partOf }]) => [uid, partOf]));
  const owned = Map.groupBy(cluster.pods.values(), ({ owner }) => parents.get(owner) ?? owner);
  const runs = all.map(([, workload]) => workload).filter(({ runOf }) => runOf);
  const newest = new Map(
    runs.sort((one, other) => byName(one.created, other.created)).map(({ runOf, uid }) => [runOf, uid]),
  );
  const shown = all
    .filter(([, { uid, runOf }]) => !parents.has(uid) && (newest.get(runOf) ?? uid) === uid)
    .sort(([one], [other]) => byName(one, other));
  const short = shown.filter(([, workload]) => workload.isShort).length;
  say(
    workloads.count,
    shown.length ? `${shown.length - short} of ${shown.length} at full strength` : "",
    short ? "bad" : "good",
  );
  const hidden = cluster.refusedWorkloads;
  const empty = shown.length || !cluster.isCurrent ? "" : "There are none.";
  say(workloads.note, hidden.length ? `You may not watch ${hidden.join(", ")} here.` : empty);
  workloads.show(
    shown.map(([key, workload]) => ({
      key: workload.uid,
      text: `${key} ${workload.kind}`,
      urgent: workload.isShort,
      draw: (item) => fill(item, row(key, workload, owned.get(workload.uid) ?? [])),
    })),
  );
}

/**
 * @param {string} key
 * @param {Workload} workload
 * @param {Pod[]} pods
 * @returns {HTMLElement[]}
 */
function row(key, { kind, wanted, ready, isShort, isStalled }, pods) {
  const notes = ["Lost", "Waiting", "Starting", "Failing"].flatMap((state) => {
    const count = pods.filter((pod) => pod.state === state).length;
    return count ? [`${count} ${state.toLowerCase()}`] : [];
  });
  if (isStalled) notes.unshift("rollout stalled");
  const spares = pods.filter((pod) => pod.covers && pod.state !== "Stopping").length;
  if (spares) notes.push(`${spares} ${spares === 1 ? "spare" : "spares"}`);
  return [
    el("span", "", el("strong", "", key), " ", el("span", "small faint", kind)),
    gauge(
      notes.join(", "),
      `${ready} / ${wanted} ${kind === "Job" ? "done" : "ready"}`,
      ready / wanted,
      isShort ? "bad" : "good",
    ),
  ];
}

/** @param {Cluster} cluster */
export function drawQuotas(cluster) {
  const all = [...cluster.quotas].sort(([one], [other]) => byName(one, other));
  say(
    quotas.note,
    cluster.refused.get("resourcequotas") ?? (all.length || !cluster.has("resourcequotas") ? "" : "There is none."),
  );
  quotas.show(
    all.map(([key, quota]) => {
      const limits = Object.entries(quota.limits);
      const bars = () =>
        limits.map(([name, { used, hard, percent }]) =>
          gauge(name, `${used} / ${hard}`, percent / 100, percent >= 90 ? "busy" : "faint"),
        );
      return {
        key,
        text: key,
        urgent: limits.some(([, limit]) => limit.percent >= 90),
        draw: (item) => fill(item, [el("strong", "", key), el("span", "limits", ...bars())]),
      };
    }),
  );
}
