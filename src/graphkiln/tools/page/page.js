// The renderer for the data that report.py embeds. Strings from the model go into text nodes, never into markup.
"use strict";

const report = JSON.parse(document.getElementById("report").textContent);
const { kernels, profile } = report;
const MAX_LISTED_ITEMS = 60;
const PALETTE = ["#2a7de1", "#e07b1a", "#22a06b", "#b14fd1", "#d9435b", "#8a8f1d", "#17a2b8"];
const kinds = [...new Set(kernels.map(kernel => kernel.kind))].sort();
const getColor = launch => PALETTE[kinds.indexOf(kernels[launch].kind) % PALETTE.length];
const getElement = id => document.getElementById(id);
const sum = values => values.reduce((a, b) => a + b, 0);

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) element.append(child);
  return element;
}
const createHtml = (tag, attributes, ...children) => populateElement(document.createElement(tag), attributes, children);
const createSvg = (tag, attributes, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const createButton = (text, click) => createHtml("button", { click }, text);
const formatTensor = tensor => `${tensor.name}: ${tensor.dtype}(${tensor.shape.join(", ")})`;

function renderTruncatedList(items, renderItem, maxCount = MAX_LISTED_ITEMS) {
  const rest = items.length - maxCount;
  return [items.slice(0, maxCount).map(renderItem), rest > 0 ? createHtml("small", {}, ` and ${rest} more`) : []];
}

/** Return a table of `rows`. A "#" prefix in `headers` marks a numeric column, which is aligned right. */
function createTable(headers, rows) {
  const getCellAttributes = column => ({ class: headers[column].startsWith("#") ? "numeric" : "" });
  const createRow = (tag, cells) => createHtml("tr", {}, cells.map((cell, column) => createHtml(tag, getCellAttributes(column), cell)));
  return createHtml("table", {}, createRow("th", headers.map(text => text.replace("#", ""))), rows.map(cells => createRow("td", cells)));
}

function showTab(name) {
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== name;
  for (const tab of document.querySelectorAll("nav button")) tab.setAttribute("aria-current", tab.textContent === name);
}

/** The view of one graph. A partition is drawn when it scrolls into view. */
class Pane {
  constructor(id, title) {
    Object.assign(this, report[id], { title, marked: new Set(), shapes: new Map(), zoom: 0.85 });
    this.svgs = this.partitions.map(({ width, height }) => createSvg("svg", { viewBox: `-8 -8 ${width + 16} ${height + 16}` }));
    this.canvas = createHtml("div", { class: "canvas", tabindex: 0 }, this.svgs);
    const zoomButtons = [createButton("−", () => this.applyZoom(0.8)), createButton("+", () => this.applyZoom(1.25))];
    const bar = createHtml("div", { class: "bar" }, createHtml("strong", {}, title), createHtml("small", {}, `${this.nodes.length} nodes`), zoomButtons);
    getElement(id).append(bar, this.canvas);
    const drawVisible = entries => entries.forEach(entry => entry.isIntersecting && this.drawPartition(this.svgs.indexOf(entry.target)));
    const observer = new IntersectionObserver(drawVisible, { root: this.canvas, rootMargin: "600px 100000px" });
    this.svgs.forEach(picture => observer.observe(picture));
    this.applyZoom(1);
  }

  applyZoom(factor) {
    const { scrollLeft, scrollTop, clientWidth, clientHeight } = this.canvas;
    this.zoom *= factor;
    this.partitions.forEach(({ width, height }, partition) =>
      populateElement(this.svgs[partition], { width: (width + 16) * this.zoom, height: (height + 16) * this.zoom }, []));
    const scaleOffset = (offset, size) => (offset + size / 2) * factor - size / 2;
    this.canvas.scrollTo(scaleOffset(scrollLeft, clientWidth), scaleOffset(scrollTop, clientHeight));
  }

  drawPartition(partition) {
    if (this.svgs[partition].firstChild) return;
    const { clusters, edges, boxes } = this.partitions[partition];
    populateElement(this.svgs[partition], {}, [
      edges.map(d => createSvg("path", { class: "edge", d })),
      clusters.map(([launch, [x, y, width, height]]) =>
        createSvg("g", { class: "cluster", click: () => showLaunch(launch) },
          createSvg("rect", { x, y, width, height, rx: 6, fill: getColor(launch), stroke: getColor(launch) }),
          createSvg("text", { x: x + 6, y: y + 13, class: "title" }, formatLaunchTitle(launch)))),
      boxes.map(box => this.drawBox(...box)),
    ]);
  }

  drawBox(index, isLink, lines, [x, y, width, height]) {
    const node = this.nodes[index];
    const role = isLink ? "link" : node.inputs.length + node.outputs.length ? "io" : "";
    const shape = createSvg("g", { class: `node ${role}`, click: () => showNode(this, index, isLink) },
      createSvg("rect", { x, y, width, height, rx: 3 }),
      lines.map((line, row) => createSvg("text", { x: x + 5, y: y + 14 * (row + 1), class: row ? "" : "title" }, line)));
    if (!isLink) {
      this.shapes.set(index, shape);
      shape.classList.toggle("marked", this.marked.has(index));
    }
    return shape;
  }

  findNodes(test) {
    return this.nodes.flatMap((node, index) => (test(node) ? [index] : []));
  }

  markNodes(indices, scroll = true) {
    this.marked = new Set(indices);
    for (const [index, shape] of this.shapes) shape.classList.toggle("marked", this.marked.has(index));
    if (scroll && indices.length) this.scrollToNode(indices[0]);
  }

  scrollToNode(index) {
    this.drawPartition(this.nodes[index].partition);
    this.shapes.get(index).scrollIntoView({ block: "center", inline: "center" });
  }

  createNodeLink(index) {
    const node = this.nodes[index];
    const name = node.inputs[0] ?? node.outputs[0] ?? node.sources.at(-1) ?? "";
    return createButton(`${node.kind} %${index} ${name}`, () => showNode(this, index, true));
  }
}

const formatMilliseconds = seconds => (seconds * 1e3).toFixed(seconds < 1e-5 ? 5 : 3);
const formatLaunchTitle = launch => kernels[launch].name + (profile ? ` ${formatMilliseconds(profile.launches[launch][0])} ms` : "");
const createLaunchLink = launch => createButton(kernels[launch].name, () => showLaunch(launch));
const createSourceLink = name => createButton(name, () => showSource(name));
const hasAnySource = names => node => node.sources.some(name => names.includes(name));

function showDetails(title, fields) {
  const entries = Object.entries(fields).filter(([, items]) => items.length);
  const list = entries.map(([name, items]) => [createHtml("dt", {}, name), renderTruncatedList(items, item => createHtml("dd", {}, item))]);
  getElement("details").replaceChildren(createHtml("h2", {}, title), createHtml("dl", {}, list));
}

function showNode(pane, index, scroll) {
  const node = pane.nodes[index], other = pane === before ? after : before;
  const isSameInputOrOutput = x => ["inputs", "outputs"].some(side => x[side].some(name => node[side].includes(name)));
  pane.markNodes([index], scroll);
  other.markNodes(other.findNodes(x => hasAnySource(node.sources)(x) || isSameInputOrOutput(x)));
  showDetails(`${node.kind} %${index}`, {
    "type": [node.type], "input": node.inputs, "output": node.outputs, "attributes": node.attributes,
    "constants": node.constants, "kernel": node.launches.map(createLaunchLink), "original nodes": node.sources.map(createSourceLink),
    "operands": node.operands.map(x => pane.createNodeLink(x)), "users": node.users.map(x => pane.createNodeLink(x)),
  });
}

function showLaunch(launch) {
  const kernel = kernels[launch];
  showTab("graph");
  after.markNodes(after.findNodes(node => node.launches.includes(launch)));
  before.markNodes(before.findNodes(hasAnySource(kernel.sources)));
  showDetails(formatLaunchTitle(launch), {
    "launch": [`${launch + 1} of ${kernels.length}`], "format": [kernel.number_format], "shape": [kernel.shape],
    "operations": [kernel.operations.join(", ")], "original nodes": kernel.sources.map(createSourceLink),
  });
}

function showSource(name) {
  showTab("graph");
  const found = panes.map(pane => [pane, pane.findNodes(hasAnySource([name]))]);
  for (const [pane, indices] of found) pane.markNodes(indices);
  const listLinks = ([pane, indices]) => [pane.title, indices.length ? indices.map(x => pane.createNodeLink(x)) : ["no node"]];
  showDetails(name, Object.fromEntries(found.map(listLinks)));
}

function searchNodes(text) {
  if (!text) return showDetails("Signature", { inputs: report.inputs.map(formatTensor), outputs: report.outputs.map(formatTensor) });
  const listKeywords = node => [node.kind, node.sources, node.inputs, node.outputs, node.launches.map(x => kernels[x].name)].flat();
  const isMatch = node => listKeywords(node).some(word => word.toLowerCase().includes(text.toLowerCase()));
  const found = panes.toReversed().map(pane => [pane.title, pane.findNodes(isMatch).map(x => pane.createNodeLink(x))]);
  showDetails(`${sum(found.map(([, links]) => links.length))} found`, Object.fromEntries(found));
}

function renderPassesTable() {
  const renderRule = ([name, nodeNames]) => createHtml("details", {}, createHtml("summary", {}, `${name} (${nodeNames.length})`),
    renderTruncatedList([...new Set(nodeNames)].filter(Boolean), createSourceLink));
  return createTable(["pass", "summary", "#rewrites", "#nodes before", "#after", "rules and rewritten nodes"],
    report.passes.map(pass => [pass.name, pass.summary, pass.disabled ? "off" : sum(Object.values(pass.rules).map(x => x.length)),
      pass.before, pass.after, Object.entries(pass.rules).map(renderRule)]));
}

const formatRates = (seconds, flops, bytes) => [formatMilliseconds(seconds), ...[flops, bytes].map(x => (x / 1e9 / (seconds || Infinity)).toFixed(1))];

function renderKernelsTable() {
  const formatTiming = launch => (([seconds, , flops, bytes]) => formatRates(seconds, flops, bytes))(profile.launches[launch]);
  const headers = ["#launch", "kernel", "format", "shape", ...(profile ? ["#ms", "#GFLOP/s", "#GB/s"] : []), "operations", "original nodes"];
  return createTable(headers, kernels.map((kernel, launch) => [
    launch + 1, createLaunchLink(launch), kernel.number_format, kernel.shape, ...(profile ? formatTiming(launch) : []),
    renderTruncatedList(kernel.operations, name => `${name} `, 8), renderTruncatedList(kernel.sources, name => [createSourceLink(name), " "], 2)]));
}

/** Return the profile totals of each kernel over its launches, slowest first. */
function sumByKernel() {
  const groups = Map.groupBy(kernels.keys(), launch => kernels[launch].name);
  return [...groups.values()].map(launches => {
    const [seconds, , flops, bytes] = [0, 1, 2, 3].map(column => sum(launches.map(x => profile.launches[x][column])));
    return { first: launches[0], count: launches.length, seconds, flops, bytes };
  }).sort((a, b) => b.seconds - a.seconds);
}

function renderTimeTable(groups, total) {
  const renderBar = group => createHtml("div", { class: "share", style: `width: ${120 * group.seconds / groups[0].seconds}px; background: ${getColor(group.first)}` });
  return createTable(["kernel", "#launches", "#ms", "#GFLOP/s", "#GB/s", "#share", ""], groups.map(group => [
    createLaunchLink(group.first), group.count, ...formatRates(group.seconds, group.flops, group.bytes),
    `${(100 * group.seconds / total).toFixed(1)}%`, renderBar(group)]));
}

function renderRoofline(groups, total) {
  const { gflop_per_s: peak, gb_per_s: bandwidth } = profile.peaks, ridge = peak / bandwidth;
  const points = groups.filter(x => x.seconds && x.flops && x.bytes)
    .map(x => ({ ...x, intensity: x.flops / x.bytes, rate: x.flops / x.seconds / 1e9 }));
  const [left, right, top, bottom] = [56, 620, 16, 400];
  const createAxis = (values, from, to) => {
    const low = Math.floor(Math.log10(Math.min(...values))), high = Math.ceil(Math.log10(Math.max(...values)) + 0.1);
    const ticks = Array.from({ length: high - low + 1 }, (_, step) => Number(`1e${low + step}`));
    return [value => from + (to - from) * (Math.log10(value) - low) / (high - low), ticks];
  };
  const [x, columns] = createAxis([ridge / 10, ridge * 2, ...points.map(point => point.intensity)], left, right);
  const [y, rows] = createAxis([peak, bandwidth * columns[0], ...points.map(point => point.rate)], bottom, top);
  const createLabel = (text, x, y, anchor, more = {}) => createSvg("text", { x, y, "text-anchor": anchor, ...more }, text);
  return createSvg("svg", { id: "roofline", width: right + 24, height: bottom + 44 },
    columns.map(tick => [createSvg("line", { x1: x(tick), x2: x(tick), y1: top, y2: bottom }), createLabel(tick, x(tick), bottom + 16, "middle")]),
    rows.map(tick => [createSvg("line", { x1: left, x2: right, y1: y(tick), y2: y(tick) }), createLabel(tick, left - 6, y(tick) + 4, "end")]),
    createLabel("operations per byte", (left + right) / 2, bottom + 36, "middle"),
    createLabel("GFLOP/s", -(top + bottom) / 2, 12, "middle", { transform: "rotate(-90)" }),
    createSvg("polyline", { points: `${left},${y(bandwidth * columns[0])} ${x(ridge)},${y(peak)} ${right},${y(peak)}` }),
    points.map(point => createSvg("circle", {
      cx: x(point.intensity), cy: y(point.rate), r: 3 + 20 * Math.sqrt(point.seconds / total), fill: getColor(point.first),
      click: () => showLaunch(point.first),
    }, createSvg("title", {}, `${kernels[point.first].name}: ${formatMilliseconds(point.seconds)} ms`))));
}

function renderProfile() {
  const groups = sumByKernel(), total = sum(groups.map(group => group.seconds));
  const inputs = renderTruncatedList(profile.inputs, (tensor, position) => (position ? ", " : "") + formatTensor(tensor), 4);
  const legend = kinds.map(kind => createHtml("span", { style: `color: ${getColor(kernels.findIndex(x => x.kind === kind))}` }, `● ${kind} `));
  const caption = `Measured peaks: ${profile.peaks.gflop_per_s.toFixed(0)} GFLOP/s in a large GEMM, ` +
    `${profile.peaks.gb_per_s.toFixed(0)} GB/s from memory. Cache hits, integer arithmetic and Winograd convolution can exceed them.`;
  return [
    createHtml("p", {}, `${formatMilliseconds(total)} ms in kernels on ${profile.threads} threads, for `, inputs),
    createHtml("div", {}, createHtml("h2", {}, "Roofline"), legend, createHtml("br", {}), renderRoofline(groups, total), createHtml("p", { style: "width: 620px" }, caption)),
    createHtml("div", {}, createHtml("h2", {}, "Time by kernel"), renderTimeTable(groups, total)),
  ];
}

document.title = document.querySelector("h1").textContent = report.title;
getElement("facts").textContent = `${kernels.length} kernel launches, ${report.precision}, ${report.cpu}`;
const tabs = ["graph", "passes", "kernels", ...(profile ? ["profile"] : [])];
populateElement(document.querySelector("nav"), {}, tabs.map(name => createButton(name, () => showTab(name))));
document.body.append(createSvg("svg", { width: 0, height: 0 },
  createSvg("marker", { id: "tip", markerWidth: 7, markerHeight: 6, refX: 7, refY: 3, orient: "auto" }, createSvg("path", { d: "M0,0L7,3L0,6z" }))));
showTab("graph");
const before = new Pane("before", "As imported"), after = new Pane("after", "Optimized, by kernel"), panes = [before, after];
for (const pane of panes) {
  const topmost = pane.partitions[0].boxes.filter(box => !box[1]).sort((a, b) => a[3][1] - b[3][1])[0];
  pane.scrollToNode(topmost[0]);
}
getElement("search").addEventListener("input", event => searchNodes(event.target.value));
searchNodes("");
getElement("passes").append(renderPassesTable());
getElement("kernels").append(renderKernelsTable());
if (profile) populateElement(getElement("profile"), {}, renderProfile());
