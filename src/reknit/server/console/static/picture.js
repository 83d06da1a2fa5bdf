// The incident's picture: the measure over time, its limit, the cure, and treated against holdout.

const SIDES = {
  all: { name: "All traffic", colour: "faint", width: 2, dash: "solid" },
  holdout: { name: "Holdout", colour: "holdout", width: 2.25, dash: "7px,4px" },
  treated: { name: "Treated", colour: "accent", width: 3, dash: "solid" },
};
let drawn = "";

// Plotly wants plain colours, and the style sheet's depend on the theme.
function colour(name, opacity = 1) {
  const probe = document.body.appendChild(document.createElement("i"));
  probe.style.color = `var(--${name})`;
  const [red, green, blue] = getComputedStyle(probe).color.match(/[\d.]+/g);
  probe.remove();
  return `rgba(${red},${green},${blue},${opacity})`;
}

// Plotly has no time zones, so it is given the reader's wall clock.
function wall(seconds) {
  const time = new Date(seconds * 1000);
  return new Date(time - time.getTimezoneOffset() * 60_000).toISOString().slice(0, -1);
}

function traces({ side, dots }, shares) {
  const { name, width, dash, colour: tone } = SIDES[side];
  const x = dots.map((dot) => wall(dot.time));
  const edge = (key) => ({ x, y: dots.map((dot) => dot[key]), mode: "lines", line: { width: 0 }, hoverinfo: "skip" });
  const line = {
    x,
    y: dots.map((dot) => dot.value),
    name,
    mode: dots.length > 1 ? "lines" : "markers",
    line: { color: colour(tone), width, dash },
    marker: { color: colour(tone) },
    text: dots.map((dot) => `${dot.bad} of ${dot.events}`),
    hovertemplate: `${name}: <b>${shares ? "%{y:.0%}</b> (%{text})" : "%{y:,.0f}</b> a minute"}<extra></extra>`,
  };
  return shares && side !== "all" ? [edge("low"), { ...edge("high"), fill: "tonexty", fillcolor: colour(tone, 0.1) }, line] : [line];
}

function layout(picture, element) {
  const shares = picture.limit !== null;
  const narrow = element.clientWidth < 560;
  const heights = picture.lines.flatMap(({ side, dots }) => dots.map((dot) => (side === "all" ? dot.value : dot.high)));
  const top = Math.max(Math.min(1, picture.limit * 1.5), ...heights) * 1.05 || 1;
  const shapes = [];
  const annotations = [];
  const label = (text, tone, more) => annotations.push({ text, showarrow: false, font: { color: colour(tone) }, ...more });

  // Labels that would collide take the row above.
  const ends = [];
  for (const { kind, time, text: whole } of picture.marks) {
    const text = narrow && kind === "cure" ? "Cure" : whole;
    const x = wall(time);
    const [room, length] = [element.clientWidth - (narrow ? 48 : 102), text.length * 6.6 + 8];
    const at = ((time - picture.start) / (picture.end - picture.start)) * room;
    const leftwards = (!ends.length && at > length - 30) || at + length > room;
    const free = ends.findIndex((end) => end <= at - (leftwards ? length : 0));
    const row = free < 0 ? ends.length : free;
    ends[row] = at + (leftwards ? 0 : length);
    const line = { color: colour(kind === "cure" ? "ink" : "faint", 0.75), width: 1, dash: kind === "cure" ? "solid" : "3px,3px" };
    shapes.push({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1 + (18 + 15 * row) / (element.clientHeight - 60), line });
    const side = { xanchor: leftwards ? "right" : "left", xshift: leftwards ? -4 : 4 };
    label(text, kind === "cure" ? "ink" : "quiet", { x, yref: "paper", y: 1, yanchor: "bottom", yshift: 1 + 15 * row, ...side });
  }
  if (shares) {
    const y = picture.limit;
    shapes.push({ type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line: { color: colour("bad"), width: 1.5, dash: "2px,4px" } });
    label(`Limit ${+(100 * y).toFixed(1)}%`, "bad", { xref: "paper", x: 0, y, xanchor: "left", yanchor: "bottom" });
  }
  // The line before the cure forks into the two sides.
  const before = picture.lines[0].side === "all" && picture.lines[0].dots.at(-1);
  for (const { side, dots } of picture.lines.filter((line) => line.side !== "all" && before?.time < line.dots[0].time)) {
    const line = { color: colour(SIDES[side].colour, 0.4), width: 1.25 };
    shapes.push({ type: "line", x0: wall(before.time), y0: before.value, x1: wall(dots[0].time), y1: dots[0].value, line });
  }
  let below = -Infinity;
  for (const side of narrow ? [] : ["treated", "holdout"]) {
    const last = picture.lines.find((line) => line.side === side)?.dots.at(-1);
    if (!last) continue;
    const y = Math.abs(last.value - below) < top * 0.06 ? below + top * 0.06 : last.value;
    label(`<b>${SIDES[side].name}</b>`, SIDES[side].colour, { x: wall(last.time), y, xanchor: "left", xshift: 5 });
    below = y;
  }

  const axis = { fixedrange: true, zeroline: false, tickfont: { size: 11 } };
  return {
    width: element.clientWidth,
    height: element.clientHeight,
    margin: { l: 40, r: narrow ? 8 : 62, t: 16 + 15 * Math.max(1, ends.length), b: 30 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: getComputedStyle(element).fontFamily, size: 12, color: colour("quiet") },
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("edge"), font: { color: colour("ink"), size: 12 } },
    xaxis: {
      ...axis,
      type: "date",
      range: [wall(picture.start), wall(picture.end)],
      showgrid: false,
      nticks: narrow ? 4 : 9,
      tickformat: picture.end - picture.start > 43_200 ? "%e %b %H:%M" : "%H:%M:%S",
      spikecolor: colour("edge"),
      spikethickness: -1,
      spikedash: "solid",
    },
    yaxis: { ...axis, range: [-top * 0.03, top], gridcolor: colour("line"), nticks: 6, tickformat: shares ? ".0%" : ",.0f", ticklabelstandoff: 6 },
    shapes,
    annotations,
  };
}

function draw() {
  const element = document.getElementById("picture");
  const state = element && `${element.clientWidth} ${colour("ink")} ${element.dataset.picture}`;
  if (!element || (state === drawn && element.firstChild)) return;
  drawn = state;
  const picture = JSON.parse(element.dataset.picture);
  const lines = picture.lines.flatMap((line) => traces(line, picture.limit !== null));
  Plotly.react(element, lines, layout(picture, element), { displayModeBar: false });
}

document.addEventListener("updated", draw);
addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
draw();
