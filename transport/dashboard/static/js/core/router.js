// Addresses such as #/runs/ID?step=charge. All that a page shows is in its address, so links can be shared.

export function currentRoute() {
  const [path, search] = location.hash.replace(/^#\/?/, "").split(/\?(.*)/s);
  const [section, id] = path.split("/");
  return { section, id, query: Object.fromEntries(new URLSearchParams(search)) };
}

/** `where` is such as "runs" or "runs/ID". Empty values are left out. */
export function link(where, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value || value === 0));
  return `#/${where}${search.size ? `?${search}` : ""}`;
}

/** The current address, with these parts of its query changed. */
export function amended(changes) {
  const { section, id, query } = currentRoute();
  return link(id ? `${section}/${id}` : section, { ...query, ...changes });
}

export function go(address) {
  location.hash = address;
}

/** Changes the address without adding to the browser's history. */
export function amend(changes) {
  history.replaceState(null, "", amended(changes));
  dispatchEvent(new HashChangeEvent("hashchange"));
}
