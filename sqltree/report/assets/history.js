// The view's state in the address, such as #tab=tree&tree=0&node=5, so that Back, reload and links keep it.

/** Return the `tab` name and the `tree` and `node` indices in the address. An absent index is 0. */
function readFragment() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  return { tab: parameters.get("tab"), tree: Number(parameters.get("tree")), node: Number(parameters.get("node")) };
}

/** Record `state` in a new history entry, or in the current one. In a notebook's frame the history is the notebook's. */
function writeFragment(state, replacesEntry) {
  const fragment = `#${new URLSearchParams(state)}`;
  if (window !== top || fragment === location.hash) return;
  history[replacesEntry ? "replaceState" : "pushState"](null, "", fragment);
}
