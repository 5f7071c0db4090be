import { h } from "../core/dom.js";
import { between, shortId } from "../core/format.js";
import { link } from "../core/router.js";
import {
  linkedFilter,
  listPage,
  nameFilter,
  periodFilter,
  segmentFilter,
  selectFilter,
} from "../parts/list.js";
import { oneLine, when } from "../parts/pieces.js";
import { badge } from "../parts/states.js";

const STATUSES = [
  ["", "All"],
  ["running", "In progress"],
  ["failed", "Failed"],
  ["partially_failed", "Partly failed"],
  ["completed", "Completed"],
  ["cancelled", "Cancelled"],
];

export const RUN_COLUMNS = [
  ["Workflow", (run) => h("a.main", { href: link(`runs/${run.id}`) }, run.name), "name"],
  ["State", (run) => badge(run.state)],
  ["Run", (run) => h("span.mono.faint", { title: run.id }, shortId(run.id)), "optional"],
  [
    "Detail",
    (run) =>
      run.error ? oneLine(run.error) : h("span.faint", oneLine(run.idempotency_key ?? run.parent_step)),
    "wide optional",
  ],
  ["Started", (run) => when(run.created_at), "number"],
  ["Duration", (run) => between(run.created_at, run.ended_at), "number optional"],
];

export const runsPage = () =>
  listPage({
    title: "Runs",
    noun: "run",
    shape: "flow",
    advice: [
      "Start one with ",
      h("code", "engine.submit(workflow)"),
      " or ",
      h("code", "callboard workflow create"),
      ".",
    ],
    source: "workflows",
    parameters: ({ status, name, parent, children }) => ({
      status,
      name,
      parent_id: parent,
      top_level: !parent && !children,
    }),
    filters: [
      segmentFilter("status", "Status", STATUSES),
      nameFilter("name", "Workflow name", (run) => run.name),
      periodFilter,
      (query) =>
        !query.parent &&
        selectFilter("children", "Child runs", [
          ["", "Top-level runs"],
          ["1", "With child runs"],
        ])(query),
      linkedFilter("parent", "Children of"),
    ],
    columns: RUN_COLUMNS,
  });
