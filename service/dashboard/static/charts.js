// Draws each `.chart` from the JSON in its `data-chart`. The kinds are defined in charts.py.

const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// Plotly reads labels as HTML, and links among them. Every text passes through here to stay text.
const plain = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const lines = (texts) => texts.map(plain).join("<br>");

const ROLES = {
  winner: { colour: "accent", size: 9 },
  peer: { colour: "peer", size: 7, symbol: "diamond" },
  default: { colour: "muted", size: 7, symbol: "circle-open" },
  trial: { colour: "faint", size: 6, opacity: 0.6 },
  best: { colour: "accent", size: 7, mode: "lines+markers" },
  limit: { colour: "muted", mode: "lines", dash: "dot" },
  era: { size: 8, mode: "lines+markers" },
};
// For series whose role has no colour of its own.
const PALETTE = ["accent", "peer", "good", "warn", "faint"];

// Ticks at 1, 2 and 5 times a power of ten; fewer over a wide range, and even steps over a narrow one.
function logTicks(values) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const decades = Math.log10(high / low) || 2; // Plotly shows a decade either side of a lone value
  if (decades < 0.7) return { tickformat: ",.3~r" };
  const steps = decades > 3.5 ? [1] : decades > 1.4 ? [1, 2, 5] : [1, 1.5, 2, 3, 5, 7];
  const tickvals = [];
  for (let power = Math.floor(Math.log10(low)) - 1; power <= Math.log10(high) + 1; power++) {
    tickvals.push(...steps.map((step) => step * 10 ** power));
  }
  return { tickvals, tickformat: low < 1e-3 || high >= 1e6 ? ".2~e" : ",.2~r" };
}

// An axis with `labels` is one of categories, and values along it are indices into them.
function axis({ title, scale, labels }, values = []) {
  const common = {
    title: { text: plain(title), standoff: 8, font: { size: 12 } },
    gridcolor: css("line"),
    zeroline: false,
    automargin: true,
  };
  if (scale === "log") return { ...common, type: scale, ...logTicks(values) };
  // From zero, so that noise does not look like a change.
  if (!labels) return { ...common, type: scale, rangemode: "tozero" };
  const ticks = { tickvals: [...labels.keys()], ticktext: labels.map(plain), range: [-0.5, labels.length - 0.5] };
  return { ...common, ...ticks, ticks: "", showgrid: false, fixedrange: true };
}

function scatter(chart) {
  const crowded = chart.series.some((series) => series.points.length > 100);
  const traces = chart.series.map(({ name, role, points }, index) => {
    const { colour = PALETTE[index % PALETTE.length], size = 0, symbol, opacity = 0.9, mode = "markers", dash } = ROLES[role];
    return {
      name: plain(name),
      mode,
      x: points.map((point) => point.x),
      y: points.map((point) => point.y),
      customdata: points.map((point) => point.link),
      hovertext: points.map((point) => lines(point.notes)),
      hoverinfo: role === "limit" ? "skip" : "text",
      cliponaxis: role === "limit",
      marker: { color: css(colour), size: crowded ? size * 0.7 : size, symbol, opacity },
      line: { color: css(colour), width: 1.5, dash },
    };
  });
  const along = (name) => axis(chart[name], traces.flatMap((trace) => trace[name]));
  return [traces, { xaxis: along("x"), yaxis: along("y"), showlegend: true }];
}

function heatmap(chart) {
  const grid = (read) => chart.cells.map((row) => row.map((cell) => (cell ? read(cell) : null)));
  const slowest = Math.min(Math.max(1.1, ...grid((cell) => cell.slowdown).flat()), 3);
  const trace = {
    type: "heatmap",
    z: grid((cell) => cell.slowdown && Math.log(cell.slowdown)),
    zmin: 0,
    zmax: Math.log(slowest),
    colorscale: [[0, css("heat-fast")], [0.4, css("heat-middle")], [1, css("heat-slow")]],
    showscale: false,
    xgap: 3,
    ygap: 3,
    hovertext: grid((cell) => lines(cell.notes)),
    hoverinfo: "text",
  };
  const ink = ({ slowdown }) => css(!slowdown ? "bad" : slowdown < slowest ** 0.28 ? "heat-ink" : "text");
  const label = (cell, x, y) => ({ x, y, text: plain(cell.label), showarrow: false, font: { color: ink(cell) } });
  const roomy = chart.x.labels.length <= 12 && chart.y.labels.length <= 14;
  const annotations = chart.cells.flatMap((row, y) => row.flatMap((cell, x) => (roomy && cell ? [label(cell, x, y)] : [])));
  const shapes = chart.cells.flatMap((row, y) => row.flatMap((cell, x) => (cell?.winner ? [outline(x, y)] : [])));
  return [[trace], { xaxis: axis(chart.x), yaxis: axis(chart.y), annotations, shapes }];
}

function outline(x, y) {
  return { type: "rect", x0: x - 0.49, x1: x + 0.49, y0: y - 0.48, y1: y + 0.48, line: { color: css("peer"), width: 3 } };
}

async function draw(element) {
  const chart = JSON.parse(element.dataset.chart);
  const [traces, layout] = chart.cells ? heatmap(chart) : scatter(chart);
  const look = {
    font: { family: css("sans"), size: 11.5, color: css("muted") },
    margin: { l: 56, r: 16, t: 8, b: 44 },
    paper_bgcolor: css("card"),
    plot_bgcolor: css("card"),
    legend: { orientation: "h", x: 0, y: 1.01, yanchor: "bottom" },
    hovermode: "closest",
    // A finger that crosses a chart means to scroll the page.
    dragmode: matchMedia("(any-pointer: coarse)").matches ? false : "zoom",
    hoverlabel: { align: "left", bgcolor: css("card"), bordercolor: css("faint"), font: { color: css("text") } },
  };
  await Plotly.newPlot(element, traces, { ...look, ...layout }, { displayModeBar: false, responsive: true });
  element.on("plotly_click", ({ points }) => points[0].customdata && location.assign(points[0].customdata));
}

const drawAll = () => document.querySelectorAll(".chart").forEach(draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
drawAll();
