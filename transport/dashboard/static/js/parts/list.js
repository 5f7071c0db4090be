// A page that is a filtered, paged table. Its filters and cursor are in its address.

import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { plural, seconds } from "../core/format.js";
import { amended, currentRoute, go, link } from "../core/router.js";
import { icon } from "./icons.js";
import { choices, empty, pageHead, table } from "./pieces.js";

const PERIODS = [
  ["", "Any time"],
  ["900", "Last 15 minutes"],
  ["3600", "Last hour"],
  ["86400", "Last 24 hours"],
  ["604800", "Last 7 days"],
];

const filtered = (changes) => amended({ ...changes, cursor: null });

export const segmentFilter = (key, label, list) => (query) =>
  choices(label, list, query[key] ?? "", (value) => filtered({ [key]: value }));

export const selectFilter = (key, label, list) => (query) =>
  h(
    "select",
    {
      "aria-label": label,
      value: query[key] ?? "",
      onchange: ({ target }) => go(filtered({ [key]: target.value })),
    },
    list.map(([value, text]) => h("option", { value }, text)),
  );

export const periodFilter = selectFilter("within", "Created", PERIODS);

/** The API matches whole names only, so the field suggests the names seen so far. */
export function nameFilter(key, label, nameOf) {
  const seen = new Set();
  return (query, items) => {
    for (const item of items) seen.add(nameOf(item));
    const onchange = ({ target }) => go(filtered({ [key]: target.value.trim() }));
    return [
      h("input", {
        type: "search",
        list: `${key}-names`,
        placeholder: label,
        "aria-label": label,
        value: query[key] ?? "",
        onchange,
      }),
      h(
        "datalist",
        { id: `${key}-names` },
        [...seen].sort().map((name) => h("option", { key: name, value: name })),
      ),
    ];
  };
}

/** For a filter that only a link from elsewhere sets. */
export const linkedFilter = (key, label) => (query) =>
  query[key] &&
  h(
    "a.chip",
    { href: filtered({ [key]: null }), title: "Remove this filter" },
    `${label} `,
    h("span.mono", query[key]),
    icon("close"),
  );

export function createdAfter(within) {
  const start = new Date((seconds() - within) * 1000);
  return within > 0 && start > 0 ? start.toISOString() : undefined;
}

/** `parameters` turns the address's query into the API's. */
export function listPage({
  title,
  noun,
  shape,
  lead,
  advice,
  source,
  parameters,
  filters = [],
  columns,
  key,
  actions,
}) {
  // The API's cursors only lead forward, so the way back is remembered.
  const cursorBefore = new Map();
  return {
    title: () => title,
    every: () => 2000,
    load: (query) =>
      get(source, {
        ...parameters?.(query),
        created_after: createdAfter(query.within),
        cursor: query.cursor,
      }),
    view({ items, next_cursor: next }, query) {
      if (next && next !== query.cursor) cursorBefore.set(next, query.cursor);
      const turn = (label, cursor) =>
        h("a.button", { href: amended({ cursor }), onclick: () => scrollTo(0, 0) }, label);
      const nothing = Object.keys(query).length
        ? empty(
            "search",
            `No ${noun}s match`,
            "Names must match in full.",
            h("a.button", { href: link(currentRoute().section) }, "Clear the filters"),
          )
        : empty(shape, `No ${noun}s`, advice);
      const pager = h(
        "footer.pager",
        h("span.faint", plural(items.length, noun), next || query.cursor ? " on this page" : ""),
        h(
          "div.actions",
          query.cursor &&
            turn(cursorBefore.has(query.cursor) ? "Previous" : "First page", cursorBefore.get(query.cursor)),
          next && turn("Next", next),
        ),
      );
      return [
        pageHead({ title, lead, actions: actions?.(query, items) }),
        filters.length > 0 &&
          h(
            "div.filters",
            filters.map((filter) => filter(query, items)),
          ),
        h("div.card", items.length ? [table(columns, items, key), pager] : nothing),
      ];
    },
  };
}
