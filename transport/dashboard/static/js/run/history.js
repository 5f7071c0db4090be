// A run's events: loading only those that are new, and listing them.

import { get, path } from "../core/api.js";
import { h } from "../core/dom.js";
import { duration, fullTime, seconds } from "../core/format.js";
import { dash, idLink, oneLine, table } from "../parts/pieces.js";
import { badge } from "../parts/states.js";

const PAGE = 10_000;

export class History {
  events = [];
  whole = false;

  constructor(runId) {
    this.runId = runId;
  }

  /** Reads one more page, unless it has `wanted` already. */
  async load(wanted) {
    const after = this.events.length;
    const limit = Math.min(wanted - after, PAGE);
    // At the limit there may be more events, so the history does not count as complete.
    this.whole &&= limit > 0;
    if (limit <= 0) return;
    const { events } = await get(path`workflows/${this.runId}/history`, { after, limit });
    // Another load may have overtaken this one.
    this.events = this.events.concat(events.filter((event) => event.number > this.events.length));
    this.whole = events.length < limit;
  }
}

function subject({ subject: kind, step, item }) {
  if (kind === "run") return h("strong", "The run");
  return [step, item !== null && `[${item}]`, kind === "compensation" && h("span.faint", " (undo)")];
}

export function historyView({ events, whole }, run, most, more) {
  const columns = [
    [
      "After",
      (event) =>
        h(
          "time",
          { datetime: event.at, title: fullTime(event.at) },
          duration(seconds(event.at) - seconds(run.created_at)),
        ),
      "number",
    ],
    ["What", subject, "name"],
    ["Became", (event) => badge(event.state)],
    [
      "Detail",
      (event) => oneLine([event.by && `By ${event.by}`, event.error].filter(Boolean).join(": ")),
      "wide",
    ],
    [
      "Job or run",
      (event) =>
        event.job_id
          ? idLink("jobs", event.job_id)
          : event.child_id
            ? idLink("runs", event.child_id)
            : dash(),
      "optional",
    ],
  ];
  return [
    table(columns, events.slice(0, most), (event) => event.number),
    (events.length > most || !whole) && h("div.inside", more("Show later events")),
  ];
}
