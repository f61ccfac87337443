// The totals, the rows of jobs and datasets, and the gauges.

import { TIERS } from "./charts.js";
import { bar, html, name, note, pill, show, small } from "./dom.js";
import { ago, duration, percent, plural, size, sum, usd } from "./format.js";
import { table } from "./sorting.js";
import { cachedCell } from "./warming.js";

const ADVICE = {
  store: "Warm the data, or raise the disk limit.",
  disk: "Raise the RAM limit, or use a faster disk.",
  decode: "Add cores, or lighten the transform.",
  copy: "Read fewer fields, or keep batches as uint8.",
  none: "The loader keeps up.",
};
const UNKNOWN = "–";

const served = (usage) => sum(Object.values(usage.served_bytes));
const hitRate = (usage) => (served(usage) ? percent(usage.hit_rate) : UNKNOWN);

export function showTotals(parent, usage) {
  const reads = sum(Object.values(usage.served_reads));
  const ofReads = reads ? `of bytes; ${percent((usage.served_reads.ram + usage.served_reads.disk) / reads)} of reads` : "no reads yet";
  const fromPeers = usage.peer ? `, ${size(usage.peer.received_bytes)} from peers` : "";
  const tiers = bar(...TIERS.filter(([tier]) => tier in usage.served_bytes).map(([tier]) => [tier, usage.served_bytes[tier] / (served(usage) || 1)]));
  const card = (term, figure, ...rest) =>
    html("div", { class: "card" }, html("dt", {}, term), html("dd", {}, html("strong", {}, figure), ...rest));
  show(
    parent,
    card("Hit rate", hitRate(usage), small(ofReads), tiers),
    card("Served to jobs", size(served(usage)), small(`${size(usage.origin.bytes)} fetched from the store${fromPeers}`)),
    card("Spent", usd(usage.cost_usd), small(`on ${plural(usage.requests, "request")} to the store`)),
    card("Saved", usd(usage.saved_usd), small(`against ${usd(usage.saved_usd + usage.cost_usd)} without the cache`)),
  );
}

/** The ledger has a time, or for older rows only a day or a month. */
function lastSeenCell({ last_use: text, is_active: isActive }, now) {
  if (isActive) return "active";
  if (!text.includes("T")) return text || UNKNOWN;
  const at = new Date(text);
  return html("time", { datetime: text, title: at.toLocaleString() }, ago(now - at / 1000));
}

const usageColumns = (now) => [
  { key: "hit_rate", title: "Hit rate", cell: ({ usage }) => hitRate(usage) },
  { key: "served", title: "Served", cell: ({ usage }) => size(served(usage)) },
  {
    key: "fetched",
    title: "Fetched",
    cell: ({ usage }) => [size(usage.origin.bytes), small(plural(usage.requests, "request"))],
  },
  { key: "cost", title: "Spent", cell: ({ usage }) => usd(usage.cost_usd) },
  { key: "saved", title: "Saved", cell: ({ usage }) => usd(usage.saved_usd) },
  { key: "seen", title: "Last seen", cell: (row) => lastSeenCell(row, now) },
];

const rowName = (row, noun) => (row.count ? `The rest: ${plural(row.count, noun)}` : name(row.name));

function waitingCell({ waiting }) {
  if (!waiting) return UNKNOWN;
  const value = waiting.usd === null ? "" : `, ${usd(waiting.usd)} of GPU`;
  const total = small(`${duration(waiting.seconds)} in all${value}`);
  return [`${percent(waiting.share)} of the time`, bar(["origin", waiting.share]), total];
}

/** Only a job that still runs gets advice. */
function bottleneckCell({ waiting, is_active: isActive }) {
  if (!waiting) return UNKNOWN;
  const { bottleneck, stalled_seconds: stalled, has_loader: hasLoader } = waiting;
  if (!isActive) return [pill("", bottleneck), small("over its whole run")];
  if (stalled) return [pill("bad", bottleneck), small(`Stalled for ${duration(stalled)}: see Stores.`)];
  if (bottleneck !== "none") return [pill("warn", bottleneck), small(ADVICE[bottleneck])];
  return hasLoader ? [pill("good", bottleneck), small(ADVICE.none)] : [pill("", bottleneck), small("Only its reads are timed.")];
}

export function showJobs(parent, { jobs, other_jobs: rest, prices, now }) {
  const columns = [
    { key: "name", title: "Job", cell: (job) => rowName(job, "job") },
    { key: "waiting", title: "Waiting", cell: waitingCell, kind: "wide" },
    { key: "bottleneck", title: "Bottleneck", cell: bottleneckCell, kind: "wide" },
    ...usageColumns(now),
  ];
  const price =
    prices.gpu_usd_an_hour === null
      ? note("Set ", html("code", {}, "TIERCACHE_GPU_PRICE"), " for the daemon to see waiting in dollars.")
      : note(`Waiting is valued at ${usd(prices.gpu_usd_an_hour)} an hour for each rank's GPU.`);
  show(parent, table("jobs", columns, jobs, rest), price);
}

export function showDatasets(parent, { datasets, other_datasets: rest, now }) {
  const columns = [
    { key: "name", title: "Dataset", cell: (row) => [rowName(row, "dataset"), row.is_pinned && pill("", "pinned")] },
    { key: "cached", title: "Cached", cell: cachedCell, kind: "wide" },
    ...usageColumns(now),
  ];
  show(parent, table("datasets", columns, datasets, rest));
}
