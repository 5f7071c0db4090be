// Looks one piece of text up as an id, an idempotency key, a workflow's name and a task's name.

import { get, listById } from "../core/api.js";
import { h } from "../core/dom.js";
import { link } from "../core/router.js";
import { card, empty, pageHead, table } from "../parts/pieces.js";
import { JOB_COLUMNS } from "./jobs.js";
import { RUN_COLUMNS } from "./runs.js";

const MOST = 10;

async function find(source, nameKey, text) {
  if (!text) return [];
  const matching = async (key) => (await get(source, { [key]: text, limit: MOST })).items;
  const found = await Promise.all([
    listById(source, text.toLowerCase(), MOST),
    matching("idempotency_key"),
    matching(nameKey),
  ]);
  return [...new Map(found.flat().map((item) => [item.id, item])).values()];
}

function view([runs, jobs], { q }) {
  const all = (found, href) =>
    found.filter(({ name, task }) => (name ?? task) === q).length >= MOST && h("a", { href }, "See all");
  const advice = "Search takes an id or its start, or a whole idempotency key, workflow name or task name.";
  return [
    pageHead({ title: "Search", lead: q }),
    runs.length > 0 &&
      card("Runs", all(runs, link("runs", { name: q, children: 1 })), table(RUN_COLUMNS, runs)),
    jobs.length > 0 && card("Jobs", all(jobs, link("jobs", { task: q })), table(JOB_COLUMNS, jobs)),
    !runs.length && !jobs.length && h("div.card", empty("search", "Nothing found", advice)),
  ];
}

export const searchPage = () => ({
  title: () => "Search",
  every: () => 5000,
  load: ({ q }) => Promise.all([find("workflows", "name", q), find("jobs", "task_name", q)]),
  view,
});
