// Line drawings on a 16-unit grid.

import { h } from "../core/dom.js";

const RING = "M8 1.75a6.25 6.25 0 1 0 0 12.5a6.25 6.25 0 0 0 0-12.5Z";

export const SHAPES = {
  check: `${RING}M5.3 8.2l1.9 1.9 3.5-4`,
  cross: `${RING}M5.8 5.8l4.4 4.4m0-4.4l-4.4 4.4`,
  ring: RING,
  clock: `${RING}M8 4.7V8l2.2 1.4`,
  ban: `${RING}M3.6 3.6l8.8 8.8`,
  pause: `${RING}M6.4 5.8v4.4m3.2-4.4v4.4`,
  play: `${RING}M6.7 5.6v4.8L10.5 8Z`,
  skip: "M3 4l4 4-4 4m5.5-8l4 4-4 4",
  warning: "M8 2l6.5 11.5h-13ZM8 6.5v3m0 2v.01",
  gate: "M8 1.5L14.5 8 8 14.5 1.5 8ZM8 5.2v3.2m0 2.2v.01",
  moon: "M13.5 9.7A6 6 0 0 1 6.3 2.5a6 6 0 1 0 7.2 7.2Z",
  sun: "M8 5.3a2.7 2.7 0 1 0 0 5.4a2.7 2.7 0 0 0 0-5.4ZM8 1.5v1.2m0 10.6v1.2M1.5 8h1.2m10.6 0h1.2M3.4 3.4l.9.9m7.4 7.4l.9.9m0-9.2l-.9.9m-7.4 7.4l-.9.9",
  bolt: "M9 1.5L3.5 9H8l-1 5.5L12.5 7H8Z",
  undo: "M5.5 3L2.5 6l3 3M2.5 6h7a3.75 3.75 0 0 1 0 7.5H6",
  again: "M13.3 9.5A5.5 5.5 0 1 1 12 4.2l1.5 1.5m0-3.4v3.4h-3.4",
  chart: "M2 2v12h12M5 10.5l3-4 2.5 2L14 4",
  flow: "M1.5 6h4v4h-4Zm9-4h4v4h-4Zm0 8h4v4h-4ZM5.5 8H8m2.5-4H8v8h2.5",
  list: "M6 4h8M6 8h8m-8 4h8M2.5 4h.5m-.5 4h.5m-.5 4h.5",
  layers: "M8 2l6 3-6 3-6-3ZM2 8l6 3 6-3M2 11l6 3 6-3",
  server: "M2 2.5h12v4.5H2ZM2 9h12v4.5H2ZM4.5 4.75h.5m-.5 6.5h.5",
  letter: "M2 3.5h12v9H2Zm0 .5l6 5 6-5",
  calendar: "M2.5 3.5h11v10h-11Zm0 3.5h11M5.5 2v3m5-3v3",
  search: "M7 2.5a4.5 4.5 0 1 0 0 9a4.5 4.5 0 0 0 0-9Zm3.3 7.8L14 14",
  copy: "M5.5 5.5h8v8h-8Zm5-3h-8v8",
  download: "M8 2v8.5M4.5 7L8 10.5 11.5 7M3 13.5h10",
  close: "M4 4l8 8m0-8l-8 8",
  plus: "M8 3v10M3 8h10",
  minus: "M3 8h10",
  fit: "M2.5 6V2.5H6m4 0h3.5V6m0 4v3.5H10m-4 0H2.5V10",
  exit: "M6.5 2.5h-4v11h4M10 5l3 3-3 3m3-3H6",
  keys: "M1.5 4h13v8h-13ZM4 6.5h.1m2.5 0h.1m2.6 0h.1m2.6 0h.1M5 9.5h6",
  lock: "M3.5 7h9v6.5h-9Zm2 0V5a2.5 2.5 0 0 1 5 0v2",
};

export function icon(name) {
  return h("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": "true" }, h("path", { d: SHAPES[name] }));
}
