// Small parts that every section is built from. Text only ever goes in as text nodes.

const byId = (id) => document.getElementById(id);

// An attribute named "--x" is a style variable, and one named "onx" a listener.
function el(tagAndClasses, attributes = {}, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (value === undefined) continue;
    if (key.startsWith("--")) element.style.setProperty(key, value);
    else if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else element.setAttribute(key, value);
  }
  return fill(element, ...children);
}

function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

function formatTime(us) {
  if (us >= 1e6) return `${(us / 1e6).toFixed(3)} s`;
  return us >= 1e3 ? `${(us / 1e3).toFixed(2)} ms` : `${us.toFixed(1)} \u00b5s`;
}

function formatBytes(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  let unit = 0;
  for (; bytes >= 1024 && unit + 1 < units.length; ++unit) bytes /= 1024;
  return `${unit === 0 ? bytes : bytes.toFixed(2)} ${units[unit]}`;
}

const formatCount = (count) => count.toLocaleString("en-US");
const formatShare = (part, whole, digits = 1) => `${(whole > 0 ? (100 * part) / whole : 0).toFixed(digits)}%`;
const formatChange = (amount, format) => (amount < 0 ? "\u2212" : "+") + format(Math.abs(amount));
const formatShape = (shape) => (shape.length ? shape.join("\u00d7") : "scalar");
const spaced = (name) => name.replaceAll("_", " ");
const dashed = (name) => name.replaceAll("_", "-");
const sumOf = (items, amount) => items.reduce((sum, item) => sum + amount(item), 0);
const mostOf = (items, amount) => items.reduce((most, item) => Math.max(most, amount(item)), 0);

// A colour is the name of one of the theme's variables.
const tint = (colour) => ({ "--tint": `var(--${colour})` });
const chip = (colour, text, title) => el("span.chip", { ...tint(colour), title }, text);
const swatch = (colour) => el("span.swatch", tint(colour));
const legendItems = (colours, words) => colours.map((colour) => el("li", {}, swatch(colour), words(colour)));

// `parts` are [colour, amount] pairs, and `whole` fills the width.
function bar(parts, whole, title) {
  const pieces = parts.filter(([, amount]) => amount > 0).map(([colour, amount]) => {
    const piece = el("i", tint(colour));
    piece.style.width = formatShare(amount, whole, 2);
    return piece;
  });
  return el("div.bar", { title }, pieces);
}

// A heading that starts with ">" is over numbers. A row is its cells, or {kind, cells}.
function table(headings, rows) {
  const kinds = headings.map((heading) => (heading.startsWith(">") ? ".number" : ""));
  const head = headings.map((heading, column) => el(`th${kinds[column]}`, { scope: "col" }, heading.replace(">", "")));
  const body = rows.map((row) =>
    el(row.kind ? `tr.${row.kind}` : "tr", {}, (row.cells ?? row).map((cell, column) => el(`td${kinds[column]}`, {}, cell))));
  return el("table", {}, el("thead", {}, el("tr", {}, head)), el("tbody", {}, body));
}

const announce = (text) => fill(byId("announcer"), text);

// `actions` maps the names of keys to what they do. With a modifier, a key is the browser's.
function onKeys(element, actions) {
  element.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  });
}
