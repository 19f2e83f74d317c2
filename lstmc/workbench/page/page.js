// Draws what content.py gathered. Text from the model is only ever put into text nodes and titles.

const $ = (id) => document.getElementById(id);
const content = JSON.parse($("content").textContent);
const { passes, kernels, origins, links, lines } = content;
const ROW_HEIGHT = 18; // as in page.css
const LONGEST_LINE = 2000;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

const cell = (text, className = "") => Object.assign(element("span", className, text), { title: text });
const bold = (text) => element("b", "", text);
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const percent = (share) => (share == null ? "" : share < 0.005 ? "<1%" : `${Math.round(100 * Math.min(share, 1))}%`);

function duration(seconds) {
  if (seconds == null) return "";
  const [unit, scale] = seconds >= 1 ? ["s", 1] : seconds >= 1e-3 ? ["ms", 1e-3] : ["µs", 1e-6];
  const number = seconds / scale;
  return `${number.toFixed(number >= 100 ? 0 : number >= 10 ? 1 : 2)} ${unit}`;
}

function shareCell(share) {
  const made = cell(percent(share), "share");
  made.style.setProperty("--share", `${100 * (share ?? 0)}%`);
  return made;
}

function highlighted(number) {
  const [text, colours] = lines[number];
  const characters = [...text.slice(0, LONGEST_LINE)]; // the lengths count code points
  const runs = [...colours.matchAll(/(\D)(\d+)/g)].map(([, name, length]) =>
    element("span", name, characters.splice(0, length).join("")),
  );
  return [...runs, characters.join(""), text.length > LONGEST_LINE ? "…" : ""];
}

// Selection. links.py says what keys and origins mean.

let selected = { keys: new Set(), origins: new Set() };

function markOf(link) {
  if (link == null) return "";
  const [keys, own] = links[link];
  if (keys.some((key) => selected.keys.has(key))) return "same";
  if (!own.some((origin) => selected.origins.has(origin))) return "";
  return keys.length && selected.keys.size ? "kin" : "same";
}

/** Marks these links in every pane, and scrolls to them in all but the one that they were chosen `from`. */
function select(chosen, from = null) {
  const pairs = chosen.filter((link) => link != null).map((link) => links[link]);
  selected = { keys: new Set(pairs.flatMap((x) => x[0])), origins: new Set(pairs.flatMap((x) => x[1])) };
  for (const pane of [sourceList, kernelList, irList, codeList, graph]) pane.mark(pane !== from);
  describeSelection();
}

function describeSelection() {
  const [same, kin] = ["same", "kin"].map((mark) => slowestFirst.filter((x) => markOf(x.link) === mark));
  const found = same.length ? same : kin;
  const named = [...(same.length === 1 ? links[same[0].link][1] : []), ...selected.origins];
  const [first, ...others] = [...new Set(named)].map((origin) => origins[origin]);
  const parts = [];
  if (same.length === 1) {
    const [kernel] = same;
    parts.push(isTimed && kernel === slowestFirst[0] ? "Slowest kernel: " : "Kernel ", bold(kernel.name));
    if (first) parts.push(", from ", bold(first));
  } else if (first) {
    const names = [...new Set(found.map((x) => x.name))];
    parts.push(bold(first), found.length ? ` became ${names.slice(0, 4).join(", ")}` : " has no kernel of its own");
    if (names.length > 4) parts.push(` and ${names.length - 4} more`);
  }
  if (parts.length && isTimed && found.length) {
    parts.push(`. It takes ${duration(secondsOf(found))}, ${percent(secondsOf(found) / total)} of the kernels' time`);
    if (found.length === 1 && found[0].share_of_limit != null) {
      parts.push(`, at ${percent(found[0].share_of_limit)} of the machine's limit`);
    }
  }
  if (others.length) parts.push(element("span", "faint", `. With ${others.slice(0, 20).join(", ")}`));
  if (!parts.length) parts.push("Click a kernel, a box or a line to mark it in every pane");
  $("selection").replaceChildren(...parts, ".");
  $("selection").title = $("selection").textContent;
}

/** A list that holds only the rows in view, so that its length costs nothing. */
class List {
  constructor(id, choose = (row) => select([row.link], this)) {
    this.view = $(id);
    this.choose = choose;
    this.rows = [];
    this.cursor = -1;
    Object.assign(this.view, { tabIndex: 0, role: "listbox" });
    this.body = this.view.appendChild(element("div", ""));
    this.view.addEventListener("scroll", () => this.draw());
    this.view.addEventListener("keydown", (event) => this.press(event));
    this.view.addEventListener("click", (event) => {
      const row = event.target.closest(".row");
      if (row && getSelection().isCollapsed) this.go(Number(row.dataset.index));
    });
    new ResizeObserver(() => this.draw()).observe(this.view);
  }

  /** Each row may have a `link` and a `className`. `cells` makes a row's contents. */
  show(rows, cells, whenEmpty = "") {
    Object.assign(this, { rows, cells, whenEmpty, cursor: -1 });
    this.view.scrollTo(0, 0);
    this.draw();
  }

  draw() {
    const first = Math.max(0, Math.floor(this.view.scrollTop / ROW_HEIGHT) - 5);
    const shown = this.rows.slice(first, first + this.view.clientHeight / ROW_HEIGHT + 12).map((row, offset) => {
      const made = element("div", `row ${markOf(row.link)} ${row.className ?? ""}`, ...this.cells(row));
      made.dataset.index = first + offset;
      return Object.assign(made, { role: "option", ariaSelected: first + offset === this.cursor });
    });
    this.body.style.cssText = `height: ${this.rows.length * ROW_HEIGHT}px; padding-top: ${first * ROW_HEIGHT}px`;
    this.body.replaceChildren(...(this.rows.length ? shown : [element("p", "empty", this.whenEmpty ?? "")]));
  }

  mark(scrolls) {
    if (scrolls) {
      const find = (mark) => this.rows.findIndex((row) => markOf(row.link) === mark);
      const index = [find("same"), find("kin")].find((found) => found >= 0);
      if (index !== undefined) this.reveal(index, 2);
    }
    this.draw();
  }

  /** A row that is out of view, or near its end, is brought in with `context` rows above it, or else just in. */
  reveal(index, context = null) {
    const { scrollTop, clientHeight } = this.view;
    const top = index * ROW_HEIGHT;
    if (context === null) this.view.scrollTop = Math.min(top, Math.max(scrollTop, top + ROW_HEIGHT - clientHeight));
    else if (top < scrollTop || top > scrollTop + 0.7 * clientHeight) this.view.scrollTop = top - context * ROW_HEIGHT;
    this.cursor = index;
    this.draw();
  }

  go(index) {
    if (!this.rows.length) return;
    this.reveal(Math.max(0, Math.min(index, this.rows.length - 1)));
    this.choose(this.rows[this.cursor], this.cursor);
  }

  press(event) {
    const page = Math.floor(this.view.clientHeight / ROW_HEIGHT);
    const moves = { ArrowUp: -1, ArrowDown: 1, PageUp: -page, PageDown: page, Home: -Infinity, End: Infinity, Enter: 0 };
    if (event.key in moves) {
      event.preventDefault();
      this.go(this.cursor + moves[event.key]);
    } else if (event.key === "n" || event.key === "N") {
      const starts = [...this.rows.keys()].filter(
        (index) => markOf(this.rows[index].link) && this.rows[index].link !== this.rows[index - 1]?.link,
      );
      const [next, previous] = [starts.find((x) => x > this.cursor), starts.findLast((x) => x < this.cursor)];
      if (starts.length) this.reveal(event.key === "n" ? (next ?? starts[0]) : (previous ?? starts.at(-1)), 2);
    }
  }
}

/** Graphviz's picture of one pass. Its element `n3` stands for the links in `parts[3]`. */
class Graph {
  constructor() {
    this.view = $("graph");
    this.parts = [];
    this.view.addEventListener("pointerdown", () => (this.dragged = 0));
    this.view.addEventListener("pointermove", (event) => {
      if (event.buttons !== 1) return;
      this.dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
      this.view.scrollBy(-event.movementX, -event.movementY);
    });
    this.view.addEventListener("click", (event) => {
      const shape = event.target.closest(".linked");
      if (!(this.dragged > 4)) this.go(this.parts.findIndex((part) => part.shape === shape), false);
    });
    this.view.addEventListener("wheel", (event) => {
      if (!event.ctrlKey) return;
      event.preventDefault();
      this.zoom(Math.exp(-event.deltaY / 300));
    });
    this.view.addEventListener("keydown", (event) => {
      const move = { ArrowUp: -1, ArrowDown: 1 }[event.key];
      if (!move || !this.parts.length) return;
      event.preventDefault();
      this.go(Math.max(0, Math.min(this.cursor + move, this.parts.length - 1)), true);
    });
  }

  show(picture) {
    if (picture === this.picture) return;
    Object.assign(this, { picture, parts: [], svg: null, cursor: -1 });
    if (!picture.svg) return this.view.replaceChildren(element("p", "empty", picture.problem));
    this.svg = new DOMParser().parseFromString(picture.svg, "image/svg+xml").documentElement;
    for (const title of this.svg.querySelectorAll("title")) title.textContent = "";
    for (const shape of this.svg.querySelectorAll(".node, .cluster")) {
      const own = picture.parts[shape.id.slice(1)];
      if (!own.length) continue;
      shape.classList.add("linked");
      shape.querySelector("title").textContent = origins[links[own[0]][1][0]] ?? "";
      this.parts.push({ shape, links: own });
    }
    this.parts.sort((a, b) => a.shape.id.slice(1) - b.shape.id.slice(1));
    this.view.replaceChildren(this.svg);
    this.fit(0.85); // smaller text cannot be read
  }

  fit(least = 0) {
    if (!this.svg) return;
    this.scale = Math.max(least, Math.min(1.3, (this.view.clientWidth - 16) / this.svg.viewBox.baseVal.width));
    this.zoom(1);
  }

  zoom(factor) {
    if (!this.svg) return;
    const { scrollLeft, scrollTop, clientWidth, clientHeight } = this.view;
    this.scale *= factor;
    this.svg.style.width = `${this.scale * this.svg.viewBox.baseVal.width}px`;
    const kept = (start, size) => (start + size / 2) * factor - size / 2;
    this.view.scrollTo(kept(scrollLeft, clientWidth), kept(scrollTop, clientHeight));
  }

  go(index, scrolls) {
    select(this.parts[index]?.links ?? [], this);
    this.cursor = index;
    if (scrolls) this.reveal(this.parts[index].shape);
  }

  reveal(shape) {
    const [box, view] = [shape, this.view].map((x) => x.getBoundingClientRect());
    if (box.top >= view.top && box.bottom <= view.bottom && box.left >= view.left && box.right <= view.right) return;
    const offset = (start, size) => box[start] + box[size] / 2 - view[start] - view[size] / 2;
    this.view.scrollBy(offset("left", "width"), offset("top", "height"));
  }

  mark(scrolls) {
    for (const { shape, links } of this.parts) {
      const marks = links.map(markOf);
      shape.classList.toggle("same", marks.includes("same"));
      shape.classList.toggle("kin", marks.includes("kin"));
    }
    const shape = [".node.same", ".same", ".node.kin", ".kin"].map((x) => this.view.querySelector(x)).find(Boolean);
    if (!shape || !scrolls) return;
    this.cursor = this.parts.findIndex((part) => part.shape === shape);
    this.reveal(shape);
  }
}

// The panes.

const secondsOf = (some) => some.reduce((sum, kernel) => sum + (kernel.seconds ?? 0), 0);
const total = secondsOf(kernels);
const isTimed = total > 0;
const slowestFirst = kernels.toSorted((a, b) => (b.seconds ?? 0) - (a.seconds ?? 0));
const originOf = (link) => origins[links[link][1][0]] ?? "";

/** Where there is too little room, the middle of the name goes, as its end tells most. */
function originCell(link) {
  const characters = [...originOf(link)];
  const end = characters.splice(-20).join("");
  const made = element("span", "origin", element("span", "", characters.join("")), element("span", "end", end));
  return Object.assign(made, { title: originOf(link) });
}

const graph = new Graph();
const [sourceList, kernelList, irList, codeList] = ["sources", "kernels", "ir", "code"].map((id) => new List(id));
const passList = new List("passes", showPass);
const tabs = [...document.querySelectorAll("[data-tab]")];

const SIGNS = { "+": "added", "-": "removed" };
const textRows = (rows) => rows.map((x) => ({ line: x?.[0], link: x?.[1], sign: x?.[2], className: SIGNS[x?.[2]] }));
const textCells = ({ line, sign }) =>
  line === undefined ? [cell("⋯", "faint")] : [sign ? `${sign} ` : "", ...highlighted(line)];
const remarkCells = (x) => [
  element("span", "k", x.subject),
  `: ${x.text}${x.count > 1 ? ` (${x.count} times)` : ""}`,
  element("span", "c", x.origin && `  # ${x.origin}`),
];

/** The latest pass, up to the chosen one, that has a listing and a graph of its own. */
const shownPass = () => passes.slice(0, passList.cursor + 1).findLast((pass) => pass.listing);

function showPass(pass, index) {
  const place = index === 0 ? "the source" : pass === passes.at(-1) ? "as compiled" : `after ${pass.name}`;
  const picture = shownPass().graph;
  const error = content.errors[index]?.[1];
  $("graph-note").textContent = place + (picture.isCompact ? ", without views and constants" : "");
  $("ir-note").textContent = place + (error && index ? `; error since the source: ${error}` : "");
  tabs[2].textContent = `Remarks${pass.remarks.length ? ` (${pass.remarks.length})` : ""}`;
  graph.show(picture);
  graph.mark(true);
  showTab(irList.view.dataset.shows ?? "listing");
}

function showTab(name) {
  const tab = tabs.find((x) => x.dataset.tab === name);
  for (const x of tab.parentNode.children) Object.assign(x, { role: "tab", ariaSelected: x === tab });
  const list = name in content.code ? codeList : irList;
  const pass = passes[passList.cursor];
  list.view.dataset.shows = name;
  if (name === "remarks") list.show(pass.remarks, remarkCells, "No remarks here. A dot marks each pass that has some.");
  else if (name === "diff") list.show(textRows(pass.diff), textCells, "No change here. Choose a pass that is not greyed.");
  else list.show(textRows(content.code[name] ?? shownPass().listing), textCells);
  list.mark(true);
}

function passCells(pass) {
  const index = passes.indexOf(pass);
  const error = index ? (content.errors[index]?.[0] ?? "") : "";
  const isIdle = index > 0 && !pass.diff.length && pass !== passes.at(-1);
  const texts = [pass.name + (pass.remarks.length ? " •" : ""), pass.nodes.toLocaleString("en")];
  texts.push(pass.seconds ? duration(pass.seconds) : "", error);
  return texts.map((text) => cell(text, isIdle || text === "0" ? "faint" : ""));
}

function kernelCells(x) {
  const source = originCell(x.link);
  source.append(cell(x.description, "faint"));
  const times = [cell(x.calls?.toLocaleString("en") ?? ""), cell(duration(x.seconds))];
  return [cell(x.name), source, ...times, shareCell(isTimed ? x.seconds / total : null), shareCell(x.share_of_limit)];
}

// Search.

function hitsFor(query) {
  const has = (text) => text.toLowerCase().includes(query);
  const hits = [];
  const add = (place, rows, textOf, open) =>
    rows.forEach((row, index) => has(textOf(row)) && hits.push({ place, text: textOf(row), open: () => open(index) }));
  const opening = (list, tab) => (index) => {
    if (tab) showTab(tab);
    list.reveal(index, 2);
    list.go(index);
    list.view.focus();
  };
  const lineOf = (row) => lines[row[0]][0].trim();
  add("Kernel", slowestFirst, (x) => `${x.name}: ${x.description}, from ${originOf(x.link)}`, opening(kernelList));
  add("Source", content.sources, originOf, opening(sourceList));
  add("Pass", passes, (pass) => pass.name, opening(passList));
  passes.forEach((pass, number) =>
    add("Remark", pass.remarks, (x) => `${pass.name}: ${x.subject}: ${x.text}`, (index) => {
      passList.go(number);
      opening(irList, "remarks")(index);
    }),
  );
  for (const { dataset, textContent } of [tabs[0], ...tabs.slice(3)]) {
    const code = content.code[dataset.tab];
    add(textContent, code ?? shownPass().listing, lineOf, opening(code ? codeList : irList, dataset.tab));
  }
  return hits;
}

const hitList = new List("hits", (hit) => {
  hitList.view.hidden = true;
  hit.open();
});

function search() {
  const query = $("search").value.trim().toLowerCase();
  hitList.view.hidden = !query;
  hitList.show(query ? hitsFor(query) : [], (hit) => [cell(hit.place, "faint"), cell(hit.text)], "Nothing matches.");
  hitList.reveal(0);
}

$("search").addEventListener("input", search);
$("search").addEventListener("focus", search);
$("finder").addEventListener("focusout", (event) => (hitList.view.hidden = !$("finder").contains(event.relatedTarget)));
$("search").addEventListener("keydown", (event) => {
  const move = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (move) hitList.reveal(Math.max(0, Math.min(hitList.cursor + move, hitList.rows.length - 1)));
  else if (event.key === "Enter") hitList.go(hitList.cursor);
  else if (event.key === "Escape") kernelList.view.focus();
  else return;
  event.preventDefault();
});

// Buttons and keys.

function changeTheme() {
  const { style } = document.documentElement;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
}

function toggleFull(pane) {
  for (const x of document.querySelectorAll("section")) x.classList.toggle("full", x === pane && !x.matches(".full"));
}

const KEYS = {
  "/": () => $("search").select(),
  "?": () => $("keys").togglePopover(),
  "[": () => passList.go(passList.cursor - 1),
  "]": () => passList.go(passList.cursor + 1),
  "+": () => graph.zoom(1.25),
  "=": () => graph.zoom(1.25),
  "-": () => graph.zoom(0.8),
  0: () => graph.fit(),
  f: () => toggleFull(document.activeElement.closest("section")),
  t: changeTheme,
  Escape: () => {
    if ($("keys").matches(":popover-open")) $("keys").hidePopover();
    else if (document.querySelector(".full")) toggleFull(null);
    else select([]);
  },
  ...Object.fromEntries(tabs.map((tab, index) => [index + 1, () => showTab(tab.dataset.tab)])),
};

document.addEventListener("keydown", (event) => {
  if (event.target === $("search") || event.ctrlKey || event.metaKey || !(event.key in KEYS)) return;
  event.preventDefault();
  KEYS[event.key]();
});
for (const [id, key] of Object.entries({ theme: "t", "zoom-in": "+", "zoom-out": "-", "zoom-fit": 0 })) {
  $(id).addEventListener("click", KEYS[key]);
}
for (const tab of tabs) tab.addEventListener("click", () => showTab(tab.dataset.tab));
for (const pane of document.querySelectorAll("section")) {
  const button = Object.assign(element("button", "", "⤢"), { title: "Fill the window (f)", tabIndex: -1 });
  pane.querySelector(".bar").appendChild(button).addEventListener("click", () => toggleFull(pane));
}

// The first view: the compiled module, with its slowest kernel marked.

document.title = `${content.title} · lstmc`;
$("title").textContent = $("title").title = content.title;
const timing = [`${duration(content.seconds)} a call`, `${duration(content.fixedSeconds)} of it outside the kernels`];
const facts = [...(isTimed ? timing : ["not timed"]), content.cpu, content.inputs.slice(0, 8).join(", ")];
$("facts").textContent = $("facts").title = facts.filter(Boolean).join("  ·  ");
Object.assign($("problem"), { textContent: content.problem, hidden: !content.problem });
$("passes-note").textContent = `${duration(secondsOf(passes))} in all`;
$("kernels-note").textContent = count(kernels.length, "step") + (isTimed ? ", the slowest first" : ", in the plan's order");

const kernelsFrom = Map.groupBy(kernels, (kernel) => originOf(kernel.link));
const sourceCells = ({ link }) => {
  const own = kernelsFrom.get(originOf(link));
  return [originCell(link), shareCell(own && isTimed ? secondsOf(own) / total : null)];
};
sourceList.show(content.sources.map((link) => ({ link })), sourceCells, "No node of this model has an origin.");
kernelList.show(slowestFirst, kernelCells, "This model needs no kernel.");
passList.show(passes, passCells);
passList.go(passes.length - 1);
showTab("plan");
select(isTimed ? [slowestFirst[0].link] : []);
kernelList.view.focus({ focusVisible: false });
