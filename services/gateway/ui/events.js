// The timeline, newest first.

import { el, fill, Section, say } from "./dom.js";

/** @import {Cluster, Happening} from "./feed.js" */

const section = new Section("events", 30);
const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });

/** @param {Cluster} cluster */
export function drawEvents(cluster) {
  const events = cluster.events;
  const warnings = events.filter(([, event]) => event.isWarning).length;
  say(section.count, warnings ? `${warnings} ${warnings === 1 ? "warning" : "warnings"}` : "", "busy");
  say(
    section.note,
    cluster.refused.get("events") ?? (events.length || !cluster.has("events") ? "" : "There are none."),
  );
  section.show(
    events.map(([key, event]) => ({
      key,
      text: `${event.isWarning ? "warning" : ""} ${key} ${event.about} ${event.reason} ${event.message}`,
      urgent: false,
      draw: (item) => fill(item, entry(event)),
    })),
  );
}

/**
 * @param {Happening} event
 * @returns {HTMLElement[]}
 */
function entry({ time, isWarning, about, reason, message, count }) {
  const what = el(
    "strong",
    isWarning ? "bad" : "",
    `${isWarning ? "Warning: " : ""}${reason}${count > 1 ? ` ×${count}` : ""}`,
  );
  const date = new Date(time);
  const when = el("span", "faint", Number.isNaN(date.getTime()) ? time : clock.format(date));
  when.title = time;
  return [
    el("p", "line small", el("span", "", what, " ", el("span", "", about)), when),
    el("p", "small faint", message),
  ];
}
