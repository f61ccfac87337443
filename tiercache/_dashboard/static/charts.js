// The charts, as SVG at the size of their card. Each says in words what it shows.

import { html, show, svg } from "./dom.js";
import { duration, moment, percent, plural, size, speed, sum, usd } from "./format.js";

export const TIERS = [["ram", "RAM"], ["disk", "Disk"], ["peer", "Peers"], ["origin", "Store (miss)"]];
const [HEIGHT, TOP, BOTTOM, RIGHT] = [176, 8, 22, 4];

/** Axes, and the functions that place shares of them on the screen. */
export function frame(parent, xLabel, yLabel) {
  const shares = [0, 0.5, 1];
  const width = Math.max(200, parent.clientWidth);
  const left = 10 + 7.5 * Math.max(...shares.map((share) => yLabel(share).length));
  const x = (share) => Number((left + share * (width - left - RIGHT)).toFixed(1));
  const y = (share) => Number((TOP + (1 - share) * (HEIGHT - TOP - BOTTOM)).toFixed(1));
  const axes = shares.flatMap((share, index) => [
    svg("line", { class: "rule", x1: x(0), x2: x(1), y1: y(share), y2: y(share) }),
    svg("text", { x: left - 8, y: y(share) + 4, "text-anchor": "end" }, yLabel(share)),
    svg("text", { x: x(share), y: HEIGHT - 4, "text-anchor": ["start", "middle", "end"][index] }, xLabel(share)),
  ]);
  return {
    x,
    y,
    points: (pairs) => pairs.map(([across, up]) => `${x(across)},${y(up)}`).join(" "),
    draw: (label, ...marks) => svg("svg", { width, height: HEIGHT, role: "img", "aria-label": label }, axes, ...marks),
  };
}

/** A frame whose steps each tell their figures to the pointer. */
function timeFrame(parent, history, yLabel, describe) {
  const steps = history.rates.bytes.length;
  const { starts_at: start, step_seconds: seconds } = history;
  const when = (step) => (start ? moment(start + step * seconds, seconds) : `${duration((steps - step) * seconds)} ago`);
  const plot = frame(parent, (share) => (share < 1 ? when(share * steps) : "now"), yLabel);
  const box = (step) => ({ x: plot.x(step / steps), width: plot.x(1 / steps) - plot.x(0) });
  const hovers = history.rates.bytes.map((_, step) =>
    svg(
      "rect",
      { class: "hover", ...box(step), y: plot.y(1), height: plot.y(0) - plot.y(1) },
      svg("title", {}, `${when(step)}: ${describe(step)}`),
    ),
  );
  const idle = svg("text", { x: plot.x(0.5), y: plot.y(0.7), "text-anchor": "middle" }, "No reads in this span");
  /** The path of one step's column, between two shares of the height. */
  const column = (step, low, high) => {
    const { x, width } = box(step);
    return `M${x},${plot.y(low)}V${plot.y(high)}h${Math.max(1, width - 1)}V${plot.y(low)}z`;
  };
  return { ...plot, steps, column, hovers, idle };
}

/** What a step of the ledger is called, or undefined for the live span. */
const stepName = (history) => history.starts_at && { 60: "minute", 3600: "hour", 86400: "day" }[history.step_seconds];

const amounts = (history, rates) => rates.map((rate) => rate * history.step_seconds);

/** A column for each step. One that is too low to see is still drawn. */
const columns = (plot, values, top) =>
  values.map((value, step) => (value > 0 ? plot.column(step, 0, Math.max(0.01, value / top)) : "")).join("");

const legend = (items) => html("ul", { class: "legend" }, items.map(([kind, text]) => html("li", { class: kind }, text)));

export function showHits(parent, history, measure) {
  const tiers = TIERS.filter(([tier]) => tier !== "peer" || sum(history.rates.peer_bytes));
  const series = tiers.map(([tier]) => history.rates[`${tier}_${measure}`]);
  const words = (values) => tiers.map(([, name], tier) => `${name} ${percent(values[tier] / (sum(values) || 1))}`);
  const at = (step) => series.map((rates) => rates[step]);
  const plot = timeFrame(parent, history, percent, (step) => (sum(at(step)) ? words(at(step)).join(", ") : "no reads"));
  const areas = tiers.map(([kind], tier) => {
    const shares = (step) => [tier, tier + 1].map((end) => sum(at(step).slice(0, end)) / sum(at(step)));
    const parts = series[tier].map((rate, step) => (rate ? plot.column(step, ...shares(step)) : ""));
    return svg("path", { class: `area ${kind}`, d: parts.join("") });
  });
  const totals = series.map(sum);
  const label = `Share of ${measure} by tier: ${words(totals).join(", ")}`;
  const key = legend(words(totals).map((text, tier) => [tiers[tier][0], text]));
  show(parent, plot.draw(label, areas, !sum(totals) && plot.idle, plot.hovers), key);
}

/** The next round number of bytes whose half is round too. */
export function roundUp(bytes) {
  const unit = 1024 ** Math.floor(Math.log2(Math.max(1024, bytes)) / 10);
  return unit * [1, 2, 4, 6, 10, 20, 40, 60, 100, 200, 400, 600, 1024].find((step) => step * unit >= bytes);
}

/** Over the ledger's steps, an amount says more than a rate that is averaged over idle time. */
function showAmounts(parent, history, served, fetched) {
  const peak = Math.max(...served, ...fetched);
  const top = roundUp(peak);
  const words = (toJobs, fromStore) => [`To jobs ${size(toJobs)}`, `From the store ${size(fromStore)}`];
  const plot = timeFrame(parent, history, (share) => size(share * top), (step) => words(served[step], fetched[step]).join(", "));
  const all = words(sum(served), sum(fetched));
  const chart = plot.draw(
    `Bytes by ${stepName(history)}: ${all.join(", ")}`,
    svg("path", { class: "area ram", d: columns(plot, served, top) }),
    svg("path", { class: "area origin", d: columns(plot, fetched, top) }),
    // Where more was fetched than served, the lower column must be the one in front.
    svg("path", { class: "area ram", d: columns(plot, served.map((bytes, step) => (bytes < fetched[step] ? bytes : 0)), top) }),
    !peak && plot.idle,
    plot.hovers,
  );
  show(parent, chart, legend([["ram", all[0]], ["origin", all[1]], ["plain", `by ${stepName(history)}`]]));
}

export function showSpending(parent, history) {
  const [dollars, requests] = [history.rates.cost_usd, history.rates.requests].map((rates) => amounts(history, rates));
  const peak = Math.max(...dollars);
  const unit = 10 ** Math.floor(Math.log10(Math.max(peak, 1e-6)));
  const top = peak ? unit * [1, 2, 4, 6, 10].find((step) => step * unit >= 0.999 * peak) : 1;
  const words = (spent, sent) => `${usd(spent)} on ${plural(Math.round(sent), "request")}`;
  const plot = timeFrame(parent, history, (share) => usd(share * top), (step) => words(dollars[step], requests[step]));
  const [all, by] = [words(sum(dollars), sum(requests)), `by ${stepName(history) || duration(history.step_seconds)}`];
  const marks = svg("path", { class: "area origin", d: columns(plot, dollars, top) });
  show(parent, plot.draw(`Spending ${by}: ${all}`, marks, plot.hovers), legend([["origin", all], ["plain", by]]));
}

export function showThroughput(parent, history) {
  const { rates } = history;
  const served = rates.bytes.map((_, step) => sum(TIERS.map(([tier]) => rates[`${tier}_bytes`][step])));
  if (stepName(history)) return showAmounts(parent, history, amounts(history, served), amounts(history, rates.bytes));
  const peak = Math.max(...served, ...rates.bytes);
  const top = roundUp(peak);
  const words = (step) => [`To jobs ${speed(served.at(step))}`, `From the store ${speed(rates.bytes.at(step))}`];
  const plot = timeFrame(parent, history, (share) => speed(share * top), (step) => words(step).join(", "));
  const line = (values) => values.map((value, step) => [step / (plot.steps - 1), value / top]);
  const chart = plot.draw(
    `Throughput now: ${words(-1).join(", ")}. Peak ${speed(peak)}`,
    svg("polygon", { class: "faint ram", points: plot.points([[0, 0], ...line(served), [1, 0]]) }),
    svg("polyline", { class: "line ram", points: plot.points(line(served)) }),
    svg("polyline", { class: "line origin", points: plot.points(line(rates.bytes)) }),
    !peak && plot.idle,
    plot.hovers,
  );
  show(parent, chart, legend([["ram", words(-1)[0]], ["origin", words(-1)[1]]]));
}
