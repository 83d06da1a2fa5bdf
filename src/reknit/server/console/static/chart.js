// The incident's chart, as SVG: the measure over time, its limit, the cure, and treated against holdout.
// The server sends the lines with their figures as text, and pages.css has the colours.

const SIDES = { all: "All traffic", holdout: "Holdout", treated: "Treated" };
const TIME_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200, 86_400];
const DAY = 86_400;
const ROW = 15; // pixels from one row of labels to the next
const LETTER = 6.6; // pixels, about

let drawn = ""; // what the chart was last drawn from
let pointer = null; // kept, so that the figures under it outlast an update

function svg(parent, tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function html(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

// In the reader's own zone.
function timeText(chart, seconds) {
  const detail = chart.end - chart.start > DAY / 2 ? { day: "numeric", month: "short" } : { second: "2-digit" };
  return new Date(seconds * 1000).toLocaleString([], { hour: "2-digit", minute: "2-digit", hourCycle: "h23", ...detail });
}

// Where each mark's label goes. One that would collide takes the row above.
function placeMarks(chart, x, narrow) {
  const rowEnds = [];
  return chart.marks.map((mark) => {
    const text = (narrow && { cure: "Cure", change: "Change" }[mark.kind]) || mark.text;
    const at = x(mark.time);
    const length = text.length * LETTER + 8;
    const leftwards = (!rowEnds.length && at > length + 10) || at + length > x(chart.end);
    const free = rowEnds.findIndex((end) => end <= (leftwards ? at - length : at));
    const row = free < 0 ? rowEnds.length : free;
    rowEnds[row] = leftwards ? at : at + length;
    return { kind: mark.kind, text, at, leftwards, row };
  });
}

// The plot's edges in pixels, and the scales from times and values to pixels.
function layOut(chart, width, height) {
  const narrow = width < 560;
  const heights = chart.lines.flatMap(({ side, dots }) => dots.map((dot) => (side === "all" ? dot.value : dot.high)));
  const highest = Math.max(Math.min(1, chart.limit * 1.5), ...heights) * 1.05 || 1;
  const left = highest < 10_000 ? 40 : 56;
  const right = width - (narrow ? 8 : 62);
  const x = (time) => left + ((time - chart.start) / (chart.end - chart.start)) * (right - left);
  const marks = placeMarks(chart, x, narrow);
  const top = 16 + ROW * (1 + Math.max(0, ...marks.map((mark) => mark.row)));
  const bottom = height - 30;
  const y = (value) => bottom - ((value / highest + 0.03) / 1.03) * (bottom - top);
  return { width, narrow, left, right, top, bottom, highest, marks, x, y };
}

function drawValueAxis(root, chart, { left, right, highest, y }) {
  const shares = chart.limit !== null;
  const power = 10 ** Math.floor(Math.log10(highest / 6));
  const round = [1, 2, 5, 10].map((times) => times * power).find((step) => step * 6 >= highest);
  const step = shares ? round : Math.max(1, round);
  const format = new Intl.NumberFormat("en-US", { style: shares ? "percent" : "decimal", maximumFractionDigits: 2 });
  for (let value = 0; value <= highest; value += step) {
    svg(root, "line", { class: "grid", x1: left, x2: right, y1: y(value), y2: y(value) });
    svg(root, "text", { class: "tick", x: left - 7, y: y(value) + 4, "text-anchor": "end" }, format.format(value));
  }
}

function drawTimeAxis(root, chart, { width, narrow, bottom, x }) {
  const least = (chart.end - chart.start) / (narrow ? 3 : 8);
  const step = TIME_STEPS.find((seconds) => seconds >= least) ?? DAY * Math.ceil(least / DAY);
  const zone = new Date(chart.start * 1000).getTimezoneOffset() * 60;
  for (let time = Math.ceil((chart.start - zone) / step) * step + zone; time <= chart.end; time += step) {
    const text = timeText(chart, time);
    const at = Math.min(x(time), width - (text.length * LETTER) / 2);
    svg(root, "text", { class: "tick", x: at, y: bottom + 14, "text-anchor": "middle" }, text);
  }
}

function drawMarks(root, { marks, top, bottom }) {
  for (const { kind, text, at, leftwards, row } of marks) {
    const group = svg(root, "g", { class: `mark-${kind}` });
    const baseline = top - 5 - ROW * row;
    svg(group, "line", { class: "moment", x1: at, x2: at, y1: bottom, y2: baseline - 12 });
    svg(group, "text", { x: at + (leftwards ? -6 : 6), y: baseline, "text-anchor": leftwards ? "end" : "start" }, text);
  }
}

function drawLimit(root, chart, { left, right, y }) {
  const group = svg(root, "g", { class: "limit" });
  svg(group, "line", { x1: left, x2: right, y1: y(chart.limit), y2: y(chart.limit) });
  svg(group, "text", { x: left + 2, y: y(chart.limit) - 5 }, chart.limit_text);
}

function drawLines(root, chart, { x, y }) {
  const points = (dots, key) => dots.map((dot) => `${x(dot.time)},${y(dot[key])}`);
  const before = chart.lines[0].side === "all" ? chart.lines[0].dots.at(-1) : null;
  for (const { side, dots } of chart.lines) {
    const group = svg(root, "g", { class: side });
    if (side !== "all") {
      svg(group, "polygon", { class: "band", points: [...points(dots, "low"), ...points(dots, "high").reverse()].join(" ") });
      // The line before the cure forks into the two sides.
      if (before?.time < dots[0].time) svg(group, "polyline", { class: "fork", points: points([before, dots[0]], "value").join(" ") });
    }
    if (dots.length > 1) svg(group, "polyline", { class: "curve", points: points(dots, "value").join(" ") });
    else svg(group, "circle", { cx: x(dots[0].time), cy: y(dots[0].value), r: 3 });
  }
}

function drawLineNames(root, chart, { x, y }) {
  let taken = Infinity;
  for (const side of ["treated", "holdout"]) {
    const last = chart.lines.find((line) => line.side === side)?.dots.at(-1);
    if (!last) continue;
    const level = Math.abs(y(last.value) - taken) < ROW ? taken - ROW : y(last.value);
    svg(svg(root, "g", { class: side }), "text", { class: "name", x: x(last.time) + 6, y: level + 4 }, SIDES[side]);
    taken = level;
  }
}

// Each line's figures at the time nearest to the pointer.
function drawTooltip(element, chart, { width, top, bottom, x, y }) {
  element.querySelectorAll(".cursor, .tooltip").forEach((old) => old.remove());
  if (pointer === null) return;
  const dots = chart.lines.flatMap((line) => line.dots.map((dot) => ({ side: line.side, ...dot })));
  const distance = (dot) => Math.abs(x(dot.time) - pointer);
  const { time } = dots.reduce((nearest, dot) => (distance(dot) < distance(nearest) ? dot : nearest));
  const at = x(time);
  const cursor = svg(element.firstChild, "g", { class: "cursor" });
  svg(cursor, "line", { x1: at, x2: at, y1: top, y2: bottom });
  const tooltip = html(element, "div", "tooltip", timeText(chart, time));
  for (const dot of dots.filter((one) => Math.abs(x(one.time) - at) < 1).reverse()) {
    svg(cursor, "circle", { class: dot.side, cx: at, cy: y(dot.value), r: 3.5 });
    const row = html(tooltip, "div", "");
    html(row, "i", `key ${dot.side}`);
    row.append(`${SIDES[dot.side]}: ${dot.text}`);
  }
  const fits = at + 10 + tooltip.offsetWidth <= width;
  tooltip.style.left = `${fits ? at + 10 : Math.max(0, at - 10 - tooltip.offsetWidth)}px`;
  tooltip.style.top = `${top + 8}px`;
}

function draw() {
  const element = document.getElementById("chart");
  if (!element) return;
  const state = `${element.clientWidth} ${element.dataset.chart}`;
  if (state === drawn && element.firstChild) return;
  drawn = state;
  const chart = JSON.parse(element.dataset.chart);
  const plot = layOut(chart, element.clientWidth, element.clientHeight);
  element.replaceChildren();
  const root = svg(element, "svg", { width: "100%", height: "100%" });
  drawValueAxis(root, chart, plot);
  drawTimeAxis(root, chart, plot);
  drawLines(root, chart, plot);
  drawMarks(root, plot);
  if (chart.limit !== null) drawLimit(root, chart, plot);
  if (!plot.narrow) drawLineNames(root, chart, plot);
  drawTooltip(element, chart, plot);

  const point = (position) => {
    pointer = position;
    drawTooltip(element, chart, plot);
  };
  element.onpointermove = (event) => point(event.clientX - element.getBoundingClientRect().left);
  element.onpointerdown = element.onpointermove;
  element.onpointercancel = () => point(null);
  // A finger leaves as it lifts, which is when its owner wants to read.
  element.onpointerleave = (event) => event.pointerType === "touch" || point(null);
}

document.addEventListener("updated", draw);
addEventListener("resize", draw);
draw();
