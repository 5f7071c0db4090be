import { h } from "../core/dom.js";
import { link } from "../core/router.js";
import { scheduleActions } from "../parts/actions.js";
import { listPage } from "../parts/list.js";
import { dash, when } from "../parts/pieces.js";
import { badge } from "../parts/states.js";

function target({ task, workflow }) {
  const href = task ? link("jobs", { task }) : link("runs", { name: workflow });
  return [h("span.faint", task ? "Task " : "Workflow "), h("a", { href }, task ?? workflow)];
}

function lastFired({ task, last_started_id: id, last_fired_at: time }) {
  return id ? h("a", { href: link(`${task ? "jobs" : "runs"}/${id}`) }, when(time)) : when(time);
}

function state({ enabled, paused, dormant }) {
  if (!dormant) return badge(enabled ? "active" : paused ? "paused" : "ended");
  const title = "The newest running release of its app does not declare it.";
  return h("span", { title }, badge("dormant"), paused && [" ", badge("paused")]);
}

export const schedulesPage = () =>
  listPage({
    title: "Schedules",
    noun: "schedule",
    shape: "calendar",
    advice: ["Declare one with ", h("code", "app.schedule(name, cron, target)"), "."],
    source: "cron",
    columns: [
      ["Name", (schedule) => h("strong", schedule.name), "name"],
      ["State", state],
      [
        "Cron",
        (schedule) => [h("code", schedule.cron), h("span.faint", ` ${schedule.timezone}`)],
        "optional",
      ],
      [
        "Starts",
        (schedule) => [
          target(schedule),
          schedule.overlap === "skip" && h("span.faint", ", unless the last is unfinished"),
        ],
        "wide wraps optional",
      ],
      ["Last", lastFired, "number optional"],
      ["Next", (schedule) => (schedule.enabled ? when(schedule.next_run_at) : dash()), "number"],
      ["", (schedule) => h("div.actions.end", scheduleActions(schedule))],
    ],
  });
