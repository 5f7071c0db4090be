// The user's token. It is kept only while a tab is open, and a new tab asks the others for it.

import { redraw } from "./dom.js";

const KEY = `callboard token ${location.pathname}`;
const tabs = new BroadcastChannel(KEY);
const ANSWER_MS = 200;

export const session = { token: sessionStorage.getItem(KEY), tenant: null, readOnly: true, notice: null };

export function keepToken(token) {
  session.token = token;
  sessionStorage.setItem(KEY, token);
}

export function forgetToken(notice = null) {
  Object.assign(session, { token: null, tenant: null, readOnly: true, notice });
  sessionStorage.removeItem(KEY);
  redraw();
}

export function signOut() {
  tabs.postMessage({ signedOut: session.token });
  forgetToken();
}

/** Takes the token out of a sign-in link, so that it is neither shown nor shared. */
export function tokenFromLink() {
  if (!location.hash.startsWith("#token=")) return null;
  const token = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token");
  history.replaceState(null, "", "#/");
  return token;
}

let answer = () => {};

export function tokenFromOtherTabs() {
  tabs.postMessage({ asking: true });
  return new Promise((resolve) => {
    answer = resolve;
    setTimeout(resolve, ANSWER_MS, null);
  });
}

tabs.onmessage = ({ data }) => {
  if (data.asking && session.tenant) tabs.postMessage({ token: session.token });
  if (data.token) answer(data.token);
  if (data.signedOut && data.signedOut === session.token) forgetToken();
};
