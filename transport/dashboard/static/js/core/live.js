// Keeps one thing up to date by loading it again, except while the tab is hidden or the user is busy with it.

import { redraw } from "./dom.js";

const RECHECK_MS = 400;
const AIMING_MS = 2500;
// A load that is slow is repeated less often, so that an open tab never takes much of the server's time.
const REST_PER_WORK = 6;

let aimedAt = -Infinity;
addEventListener("pointermove", ({ target }) => {
  aimedAt = target.closest?.("[data-shifts]") ? performance.now() : -Infinity;
});

/** New rows would move the one that is being pointed at, or push out one that has the focus or a selection. */
function readerIsBusy() {
  const selection = getSelection();
  return (
    performance.now() - aimedAt < AIMING_MS ||
    document.querySelector("[data-shifts] :focus-visible") !== null ||
    (!selection.isCollapsed && document.querySelector("main")?.contains(selection.anchorNode))
  );
}

export class Live {
  data = null;
  error = null;
  held = false;
  #timer;
  #round = 0;

  /** `every` gives the milliseconds until the next load, from the data. */
  constructor(load, every) {
    this.load = load;
    this.every = every;
  }

  async refresh() {
    this.stop();
    const round = this.#round;
    const began = performance.now();
    const outcome = await this.load().then(
      (data) => ({ data, error: null }),
      (error) => ({ error }),
    );
    if (round !== this.#round) return;
    if (outcome.error && outcome.error.status === undefined) reportError(outcome.error);
    Object.assign(this, outcome, { held: false });
    redraw();
    const status = this.error?.status;
    if (status >= 400 && status < 500) this.data = null;
    else
      this.#later(
        this.error ? 3000 : Math.max(this.every(this.data), (performance.now() - began) * REST_PER_WORK),
      );
  }

  stop() {
    this.#round += 1;
    clearTimeout(this.#timer);
  }

  #later(delay) {
    this.#timer = setTimeout(() => {
      if (document.hidden) return;
      if (!readerIsBusy()) return this.refresh();
      if (!this.held) redraw();
      this.held = true;
      this.#later(RECHECK_MS);
    }, delay);
  }
}

/** What is on the screen: the page, and the counts in the navigation. */
export const watched = { page: null, counts: null };

export function refreshAll() {
  return Promise.all(Object.values(watched).map((live) => live?.refresh()));
}

document.addEventListener("visibilitychange", () => {
  if (!document.hidden) refreshAll();
});
