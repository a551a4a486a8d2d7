// The entry point: tab navigation, table sorting, and the start of the tree explorer.

const tabs = [...document.querySelectorAll("[role=tab]")];

function selectTab(selectedTab) {
  for (const tab of tabs) {
    tab.setAttribute("aria-selected", tab === selectedTab);
    tab.tabIndex = tab === selectedTab ? 0 : -1;
    getById(tab.getAttribute("aria-controls")).hidden = tab !== selectedTab;
  }
}

for (const [index, tab] of tabs.entries()) {
  tab.addEventListener("click", () => {
    selectTab(tab);
    saveViewState(false);
  });
  tab.addEventListener("keydown", (event) => {
    const nextIndex = { ArrowLeft: index - 1, ArrowRight: (index + 1) % tabs.length, Home: 0, End: -1 }[event.key];
    if (nextIndex === undefined) return;
    event.preventDefault();
    selectTab(tabs.at(nextIndex));
    tabs.at(nextIndex).focus();
    saveViewState(true);
  });
}

/** Sort a table by the column of the cell `header`: descending, or ascending if it is already descending. */
function sortByColumn(header) {
  const body = header.closest("table").tBodies[0];
  const sign = header.getAttribute("aria-sort") === "descending" ? 1 : -1;
  for (const cell of header.parentElement.cells) cell.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const getValue = (cell) => Number(cell.dataset.value.replace("inf", "Infinity"));
  const compareCells = (a, b) =>
    a.dataset.value ? getValue(a) - getValue(b) : a.textContent.localeCompare(b.textContent);
  const column = header.cellIndex;
  setChildren(body, [...body.rows].sort((a, b) => sign * compareCells(a.cells[column], b.cells[column])));
}

function saveViewState(replacesEntry) {
  const tab = document.querySelector("[role=tab][aria-selected=true]").id.slice("tab-".length);
  const node = explorer.tree.nodes.indexOf(explorer.selectedNode);
  writeFragment({ tab, tree: explorer.treeIndex, node }, replacesEntry);
}

/** Show the tab, tree and node in the address. A missing or invalid one gives the first. */
function restoreViewState() {
  const { tab, tree, node } = readFragment();
  selectTab(tabs[0]); // the tree's layout needs a visible viewport
  const treeIndex = explorer.data.trees[tree] ? tree : 0;
  if (treeIndex !== explorer.treeIndex) explorer.loadTree(treeIndex);
  const selectedNode = explorer.tree.nodes[node] ?? explorer.tree.root;
  if (selectedNode !== explorer.selectedNode) explorer.goToNode(selectedNode, false, true);
  selectTab(getById(`tab-${tab}`) ?? tabs[0]);
}

selectTab(tabs[0]);
const explorer = new Explorer(JSON.parse(getById("data").textContent), saveViewState);
addEventListener("popstate", restoreViewState);

// A notebook may create its iframe before giving it a size, and the tree's layout needs that size.
const initialSizeObserver = new ResizeObserver(() => {
  if (!getById("viewport").offsetWidth) return;
  initialSizeObserver.disconnect();
  restoreViewState();
});
initialSizeObserver.observe(getById("viewport"));

document.addEventListener("click", ({ target }) => {
  if (target.matches(".sortable th button")) sortByColumn(target.parentElement);
  if (target.dataset.node) {
    selectTab(tabs[0]);
    explorer.jumpToNode(explorer.tree.nodes[target.dataset.node]);
  }
});
