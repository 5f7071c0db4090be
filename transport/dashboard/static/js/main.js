// Signs in, and shows the page that the address names.

import { count, signIn } from "./core/api.js";
import { h, mount, printable, redraw } from "./core/dom.js";
import { Live, refreshAll, watched } from "./core/live.js";
import { currentRoute, link } from "./core/router.js";
import { forgetToken, session, tokenFromLink, tokenFromOtherTabs } from "./core/session.js";
import { applyTheme } from "./core/theme.js";
import { frame } from "./frame.js";
import { onKey } from "./keys.js";
import { signInView } from "./pages/sign-in.js";
import { clearOverlays, overlays } from "./parts/notices.js";
import { callout, empty } from "./parts/pieces.js";
import { pageFor } from "./sections.js";

let entering = true;
let route = null;
let page = null;

function leave() {
  for (const name of Object.keys(watched)) {
    watched[name]?.stop();
    watched[name] = null;
  }
  route = page = null;
  clearOverlays();
}

async function enter(token) {
  leave();
  try {
    if (token) await signIn(token);
  } catch (error) {
    forgetToken(error.message);
  }
  // Another sign-in may have ended meanwhile, and its loads would go on for ever.
  leave();
  entering = false;
  if (session.tenant) {
    const load = async () => ({
      gates: await count("gates"),
      "dead-letters": await count("dlq", { replayed: false }),
    });
    watched.counts = new Live(load, () => 5000);
    watched.counts.refresh();
    navigate();
  }
  redraw();
}

const placeOf = ({ section, id }) => `${section}/${id}`;

function navigate() {
  const token = tokenFromLink();
  if (token) return enter(token);
  if (!session.tenant) return;
  const before = route;
  route = currentRoute();
  if (!before || placeOf(before) !== placeOf(route)) {
    const opened = (page = pageFor(route));
    watched.page?.stop();
    watched.page = opened && new Live(() => opened.load(route.query), opened.every);
    scrollTo(0, 0);
    // A screen reader starts at the new page, and Tab goes on from there.
    if (before)
      queueMicrotask(() =>
        queueMicrotask(() => document.querySelector("main").focus({ preventScroll: true })),
      );
  }
  watched.page?.refresh();
  redraw();
}

function content() {
  const back = h("a.button", { href: link(page ? route.section : "") }, "Go back");
  if (!page) return empty("search", "There is no such page", null, back);
  const { data, error } = watched.page;
  const again = h("button.button", { onclick: refreshAll }, "Try again");
  if (data) {
    const stale =
      error && callout("warn", "warning", "This page is out of date", h("p", error.message), again);
    return [h("div.stale", { role: "alert" }, stale), page.view(data, route.query)];
  }
  if (!error)
    return h("div.loading", { role: "status", "aria-label": "Loading" }, h("span"), h("span"), h("span"));
  if (error.status === 404)
    return empty(
      "search",
      error.message.replace(/^Workflow/, "Run"),
      "It may belong to another tenant, or retention may have deleted it.",
      back,
    );
  return empty(
    "warning",
    "This page could not be loaded",
    error.message,
    error.status === 400 ? back : again,
  );
}

function view() {
  // Without it, a large integer would be shown rounded.
  if (!JSON.rawJSON)
    return empty("warning", "This browser is too old", "The dashboard needs one that has JSON.rawJSON.");
  if (entering) return null;
  if (!session.tenant || !route) {
    if (route) leave();
    document.title = "Sign in · Callboard";
    return signInView(enter);
  }
  const data = watched.page?.data;
  document.title = data ? `${printable(page.title(data))} · Callboard` : "Callboard";
  return [frame(route.section, h("main", { key: placeOf(route), tabindex: -1 }, content())), overlays()];
}

const token = tokenFromLink() ?? session.token;
applyTheme();
mount(document.querySelector("#app"), view);
addEventListener("hashchange", navigate);
addEventListener("keydown", onKey);
enter(token ?? (await tokenFromOtherTabs()));
