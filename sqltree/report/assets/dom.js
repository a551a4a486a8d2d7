// DOM helpers. All the scripts are concatenated into one module, in the order listed in html/page.py.

const getById = (id) => document.getElementById(id);

/** Create an element. String children become text nodes and are never parsed as HTML; falsy ones are skipped. */
function createElement(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter(Boolean));
  return element;
}

/** Replace the children of `parent` and return it. Unlike replaceChildren, this has no limit on their number. */
function setChildren(parent, children) {
  parent.replaceChildren();
  for (const child of children) parent.append(child);
  return parent;
}

const createSwatch = (color) => createElement("span", { class: "swatch", style: `background: ${color}` });
