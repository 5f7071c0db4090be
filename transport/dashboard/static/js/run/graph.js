// A run's steps as a graph, which the arrow keys move through.

import { h, printable } from "../core/dom.js";
import { number } from "../core/format.js";
import { SHAPES } from "../parts/icons.js";
import { tool } from "../parts/pieces.js";
import { look } from "../parts/states.js";
import { arrange, HEIGHT, WIDTH } from "./layout.js";
import { caption, shownState } from "./steps.js";
import { Viewport } from "./viewport.js";

const ZOOM = 1.3;
const TEXT_LEFT = 34;
// Past this many long edges, they would only hide the steps.
const MOST_LONG_EDGES = 150;
const LONG_EDGE = 1.5 * WIDTH;
const MOST_CHOSEN_EDGES = 24;
const DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const ruler = new OffscreenCanvas(1, 1).getContext("2d");

function shortened(name) {
  const fits = (text) => ruler.measureText(text).width <= WIDTH - TEXT_LEFT - 8;
  const letters = [...printable(name)];
  if (fits(letters.join(""))) return name;
  // Cut from the middle, since similar names usually differ at their ends.
  const cut = (kept) => `${letters.slice(0, kept).join("")}…${letters.slice(-4).join("")}`;
  let kept = Math.min(letters.length - 5, 24);
  while (kept > 1 && !fits(cut(kept))) kept -= 1;
  return cut(kept);
}

function itemsBar({ total, completed, failed }) {
  const [room, y] = [WIDTH - TEXT_LEFT - 12, HEIGHT - 7];
  const part = (tone, from, amount) =>
    amount > 0 &&
    h(`path.items.${tone}`, {
      d: `M${TEXT_LEFT + (room * from) / total} ${y}h${Math.max((room * amount) / total, 2)}`,
    });
  return [part("track", 0, total), part("good", 0, completed), part("bad", completed, failed)];
}

export class RunGraph {
  #selected;

  constructor(levels, select) {
    Object.assign(this, arrange(levels), { select });
    this.viewport = new Viewport(this.width, this.height, () => this.places.get(this.#selected));
    this.tangled =
      this.edges.filter((edge) => !edge.through && edge.length > LONG_EDGE).length > MOST_LONG_EDGES;
    ruler.font = `600 13px ${getComputedStyle(document.body).fontFamily}`;
    this.labels = new Map([...this.places.keys()].map((name) => [name, shortened(name)]));
  }

  #node(step) {
    const { name, fan_out: items } = step;
    const { x, y } = this.places.get(name);
    const { tone, shape, label } = look(shownState(step));
    const chosen = name === this.#selected;
    const props = {
      key: name,
      transform: `translate(${x - WIDTH / 2} ${y - HEIGHT / 2})`,
      role: "button",
      tabindex: chosen ? 0 : -1,
      "aria-label": `${name}: ${label}`,
      "aria-pressed": String(chosen),
      "data-state": step.state,
      onclick: () => this.select(name),
    };
    const lift = items ? 2 : 0;
    return h(
      `g.node.${tone}`,
      props,
      h("title", name),
      (step.kind === "fan_out" || step.kind === "sub_workflow") &&
        h("rect.behind", { x: 4, y: -4, width: WIDTH - 8, height: HEIGHT, rx: 8 }),
      h("rect", { width: WIDTH, height: HEIGHT, rx: 8 }),
      h("path.shape", { d: SHAPES[shape], transform: `translate(11 ${10 - lift})` }),
      h("text.title", { x: TEXT_LEFT, y: 22.5 - lift }, this.labels.get(name)),
      h("text", { x: TEXT_LEFT, y: 39.5 - lift * 1.5 }, caption(step)),
      items && itemsBar(items),
    );
  }

  #nearest([dx, dy]) {
    const from = this.places.get(this.#selected);
    let [best, least] = [null, Infinity];
    for (const [name, { x, y }] of this.places) {
      const ahead = (x - from.x) * dx + (y - from.y) * dy;
      const distance = ahead + 2 * Math.abs((x - from.x) * dy + (y - from.y) * dx);
      if (ahead > 0 && distance < least) [best, least] = [name, distance];
    }
    return best;
  }

  #onKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const { key, currentTarget: box } = event;
    if (key === "+" || key === "=") this.viewport.zoom(ZOOM);
    else if (key === "-") this.viewport.zoom(1 / ZOOM);
    else if (key === "0") this.viewport.fit();
    else if (DIRECTIONS[key]) {
      this.select(this.#nearest(DIRECTIONS[key]) ?? this.#selected);
      queueMicrotask(() => box.querySelector('[aria-pressed="true"]').focus({ preventScroll: true }));
    } else return;
    event.preventDefault();
  }

  /** `steps` is a Map by name. Edges of the same style share a path, since there may be very many. */
  view(steps, selected) {
    if (this.#selected !== undefined && selected !== this.#selected)
      this.viewport.reveal(this.places.get(selected), WIDTH, HEIGHT);
    this.#selected = selected;
    const paths = { ahead: "", passed: "", chosen: "" };
    let [chosen, drawn] = [0, 0];
    for (const { from, to, d, length } of this.edges) {
      const isChosen = from === selected || to === selected;
      if (this.tangled && (isChosen ? (chosen += 1) > MOST_CHOSEN_EDGES : length > LONG_EDGE)) continue;
      paths[isChosen ? "chosen" : steps.get(to).state === "pending" ? "ahead" : "passed"] += d;
      drawn += 1;
    }
    const props = {
      role: "group",
      "aria-label": "Steps",
      ref: (box) => this.viewport.attach(box),
      onkeydown: (event) => this.#onKey(event),
    };
    return h(
      "div.card.graph",
      { key: "graph", style: { "--drawing": `${this.height}px` } },
      h(
        "svg",
        props,
        h(
          "g",
          Object.entries(paths).map(([style, d]) => h(`path.edge.${style}`, { d })),
          [...steps.values()].map((step) => this.#node(step)),
        ),
      ),
      this.tangled &&
        h(
          "p.omitted",
          `${number(drawn)} of ${number(this.edges.length)} edges are drawn. Select a step to see its own.`,
        ),
      h(
        "div.zoom",
        tool("Zoom in", "plus", () => this.viewport.zoom(ZOOM)),
        tool("Zoom out", "minus", () => this.viewport.zoom(1 / ZOOM)),
        tool("Fit", "fit", () => this.viewport.fit()),
      ),
    );
  }
}
