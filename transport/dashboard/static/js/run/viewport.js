// Pans and zooms a drawing inside its box. It moves the drawing itself, so a drag draws nothing again.

const MARGIN = 24;
const LEGIBLE = 0.55;
const DRAG_AFTER = 4;

export class Viewport {
  #box;
  #x = 0;
  #y = 0;
  #scale = 1;
  #touched = false;

  /** `start` gives the point to open on when the whole would be too small to read. */
  constructor(width, height, start) {
    Object.assign(this, { width, height, start });
  }

  /** `box` is an svg whose first child is the drawing. */
  attach(box) {
    this.#box = box;
    new ResizeObserver(() => this.#touched || this.#open()).observe(box);
    box.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    box.addEventListener("pointerdown", (event) => this.#drag(event));
  }

  #fitting() {
    const { clientWidth, clientHeight } = this.#box;
    return Math.max(
      Math.min((clientWidth - 2 * MARGIN) / this.width, (clientHeight - 2 * MARGIN) / this.height, 1),
      0.005,
    );
  }

  #open() {
    if (this.#fitting() >= LEGIBLE) this.fit();
    else this.#centre(this.start(), 0.85);
    this.#touched = false;
  }

  fit() {
    this.#centre({ x: this.width / 2, y: this.height / 2 }, this.#fitting());
  }

  /** Centres a point, as far as it can without showing space beyond the drawing's edge. */
  #centre({ x, y }, scale) {
    const place = (at, whole, room) =>
      whole * scale + 2 * MARGIN <= room + 1
        ? (room - whole * scale) / 2
        : Math.min(Math.max(room / 2 - at * scale, room - whole * scale - MARGIN), MARGIN);
    this.#move(
      place(x, this.width, this.#box.clientWidth),
      place(y, this.height, this.#box.clientHeight),
      scale,
    );
  }

  /** Brings a rectangle, given by its centre, into view. */
  reveal({ x, y }, width, height) {
    const within = (at, size, shift, room) =>
      (at - size / 2) * this.#scale + shift >= 0 && (at + size / 2) * this.#scale + shift <= room;
    if (
      within(x, width, this.#x, this.#box.clientWidth) &&
      within(y, height, this.#y, this.#box.clientHeight)
    )
      return;
    this.#centre({ x, y }, this.#scale);
  }

  zoom(factor, x = this.#box.clientWidth / 2, y = this.#box.clientHeight / 2) {
    const scale = Math.min(Math.max(this.#scale * factor, this.#fitting() / 2), 2);
    const ratio = scale / this.#scale;
    this.#move(x - (x - this.#x) * ratio, y - (y - this.#y) * ratio, scale);
  }

  #move(x, y, scale) {
    [this.#x, this.#y, this.#scale, this.#touched] = [x, y, scale, true];
    this.#box.firstChild.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
    this.#box.toggleAttribute("data-far", scale < 0.35);
  }

  /** A plain turn of the wheel is left to scroll the page. A pinch comes with ctrlKey. */
  #wheel(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const { left, top } = this.#box.getBoundingClientRect();
    this.zoom(
      Math.exp(-Math.max(Math.min(event.deltaY, 30), -30) / 100),
      event.clientX - left,
      event.clientY - top,
    );
  }

  #drag(down) {
    if (down.button !== 0) return;
    const [x, y, ended] = [this.#x, this.#y, new AbortController()];
    const follow = ({ clientX, clientY }) => {
      const [dx, dy] = [clientX - down.clientX, clientY - down.clientY];
      if (!this.#box.hasPointerCapture(down.pointerId) && Math.hypot(dx, dy) < DRAG_AFTER) return;
      // Capturing the pointer stops the click that ends a drag from selecting a step.
      this.#box.setPointerCapture(down.pointerId);
      this.#move(x + dx, y + dy, this.#scale);
    };
    addEventListener("pointermove", follow, { signal: ended.signal });
    for (const name of ["pointerup", "pointercancel"])
      addEventListener(name, () => ended.abort(), { signal: ended.signal });
  }
}
