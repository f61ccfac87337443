// The totals, the rows of jobs and datasets, and the gauges.

import { TIERS } from "./charts.js";
import { bar, html, note, show } from "./dom.js";
import { count, duration, percent, plural, size, sum, usd } from "./format.js";

const ADVICE = {
  store: "Warm the data, or raise the disk limit.",
  disk: "Raise the RAM limit, or use a faster disk.",
  decode: "Add cores, or lighten the transform.",
  copy: "Read fewer fields, or keep batches as uint8.",
  none: "The loader keeps up.",
};
const UNKNOWN = "–";

const small = (...children) => html("small", {}, ...children);
const name = (text) => html("span", { class: "name" }, text || "(no name)");
const pill = (kind, text) => html("span", { class: `pill ${kind}` }, text);
const served = (usage) => sum(Object.values(usage.served_bytes));
const hitRate = (usage) => (served(usage) ? percent(usage.hit_rate) : UNKNOWN);

export function showTotals(parent, usage) {
  const reads = sum(Object.values(usage.served_reads));
  const ofReads = reads ? `of bytes; ${percent(1 - usage.served_reads.origin / reads)} of requests` : "no reads yet";
  const tiers = bar(...TIERS.map(([tier]) => [tier, usage.served_bytes[tier] / (served(usage) || 1)]));
  const card = (term, figure, ...rest) =>
    html("div", { class: "card" }, html("dt", {}, term), html("dd", {}, html("strong", {}, figure), ...rest));
  show(
    parent,
    card("Hit rate", hitRate(usage), small(ofReads), tiers),
    card("Served to jobs", size(served(usage)), small(`${size(usage.origin.bytes)} fetched from the store`)),
    card("Spent", usd(usage.cost_usd), small(`on ${plural(usage.requests, "request")} and their bytes`)),
    card("Saved", usd(usage.saved_usd), small(`against ${usd(usage.saved_usd + usage.cost_usd)} without the cache`)),
  );
}

/** A column is `[title, cell(row), class]`. The first heads its row. */
function table(id, columns, rows) {
  const head = columns.map(([title, , kind = ""]) => html("th", { scope: "col", class: kind }, title));
  const cells = (row) =>
    columns.map(([title, cell, kind = ""], index) =>
      index ? html("td", { class: kind, "data-label": title }, cell(row)) : html("th", { scope: "row" }, cell(row)),
    );
  return html(
    "table",
    { "aria-labelledby": `${id}-title` },
    html("thead", {}, html("tr", {}, head)),
    html("tbody", {}, rows.map((row) => html("tr", {}, cells(row)))),
  );
}

const USAGE_COLUMNS = [
  ["Hit rate", ({ usage }) => hitRate(usage)],
  ["Served", ({ usage }) => size(served(usage))],
  ["Fetched", ({ usage }) => [size(usage.origin.bytes), small(plural(usage.requests, "request"))]],
  ["Spent", ({ usage }) => usd(usage.cost_usd)],
  ["Saved", ({ usage }) => usd(usage.saved_usd)],
];

const leftOut = (rows, total) =>
  total > rows.length &&
  note(`The latest ${rows.length} of ${count(total)}. `, html("code", {}, "tiercache cost"), " lists them all.");

function waitingCell({ waiting }) {
  if (!waiting) return UNKNOWN;
  const value = waiting.usd === null ? "" : `, ${usd(waiting.usd)} of GPU`;
  const total = small(`${duration(waiting.seconds)} in all${value}`);
  return [`${percent(waiting.share)} of the time`, bar(["origin", waiting.share]), total];
}

function bottleneckCell({ waiting }) {
  if (!waiting) return small("No loader reports.");
  const { bottleneck } = waiting;
  return [pill(bottleneck === "none" ? "good" : "warn", bottleneck), small(ADVICE[bottleneck])];
}

export function showJobs(parent, { jobs, job_count: total, prices }) {
  const columns = [
    ["Job", (job) => [name(job.name), small(job.is_active ? "active" : "idle")]],
    ["Waiting", waitingCell, "wide"],
    ["Bottleneck", bottleneckCell, "wide"],
    ...USAGE_COLUMNS,
  ];
  const price =
    prices.gpu_usd_an_hour === null
      ? note("Set ", html("code", {}, "TIERCACHE_GPU_PRICE"), " for the daemon to see waiting in dollars.")
      : note(`Waiting is valued at ${usd(prices.gpu_usd_an_hour)} an hour for each rank's GPU.`);
  // By name, or the active ones would change places at every refresh.
  const rows = [...jobs].sort((one, other) => other.is_active - one.is_active || one.name.localeCompare(other.name));
  show(parent, table("jobs", columns, rows), leftOut(jobs, total), price);
}

function cachedCell({ size_bytes: whole, cached_bytes: cached }) {
  if (!whole) return cached ? [size(cached), small("Its size is known once a job opens it.")] : UNKNOWN;
  return [`${percent(cached / whole)} of ${size(whole)}`, bar(["disk", cached / whole])];
}

export function showDatasets(parent, { datasets, dataset_count: total }) {
  const columns = [
    ["Dataset", (dataset) => [name(dataset.name), dataset.is_pinned && pill("", "pinned")]],
    ["Cached", cachedCell, "wide"],
    ...USAGE_COLUMNS,
  ];
  show(parent, table("datasets", columns, datasets), leftOut(datasets, total));
}

const gauge = (title, text, kind, share) =>
  html("div", { class: "gauge" }, html("div", {}, title, html("span", { class: "muted" }, text)), bar([kind, share]));

export function showTiers(parent, tiers) {
  const gauges = TIERS.slice(0, 2).map(([tier, title]) => {
    const { used_bytes: used, limit_bytes: limit } = tiers[tier];
    return gauge(name(title), limit ? `${size(used)} of ${size(limit)}` : "off", tier, limit && used / limit);
  });
  show(parent, gauges);
}

export function showWarmings(parent, warmings) {
  const gauges = warmings.map(({ datasets, done_bytes: done, total_bytes: total, is_silent: isSilent }) => {
    const progress = `${percent(done / total)} of ${size(total)}${isSilent ? ", stopped or slow" : ""}`;
    return gauge(name(datasets.join(", ")), done < total ? progress : `finished, ${size(total)}`, "disk", done / total);
  });
  const none = note("Nothing is warming. ", html("code", {}, "tiercache warm URL"), " fills the cache before a job.");
  show(parent, gauges.length ? gauges : none);
}
