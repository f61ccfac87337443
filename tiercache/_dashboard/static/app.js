// Asks the daemon for its state every second, while the page is visible, and shows it.

import { showHits, showSpending, showThroughput } from "./charts.js";
import { choose, chosen, phone, query } from "./choices.js";
import { byId, show } from "./dom.js";
import { duration, plural } from "./format.js";
import { listen } from "./sorting.js";
import { showStalls, showStores } from "./stores.js";
import { showDatasets, showJobs, showTotals } from "./tables.js";
import { showSizing, showTiers, showWarmings } from "./warming.js";

const POLL_MS = 1000;
const KEEPALIVE_MS = 2000;
const PATIENCE_MS = 5000;

let state = null;
let isPaused = false;
let timer;
let latestAsk = 0;

function render() {
  if (!state) return;
  const { daemon, prices, totals, history } = state;
  const isEmpty = !state.jobs.length && !state.datasets.length && !state.warmings.length && !state.stores.length;
  byId("empty").hidden = !isEmpty;
  byId("figures").hidden = isEmpty;
  show(byId("daemon"), `v${daemon.version} · up ${duration(daemon.uptime_seconds)} · ${plural(daemon.clients, "client")}`);
  show(byId("dir"), daemon.dir);
  showStalls(byId("stalls"), byId("gone").hidden ? state.jobs : []);
  if (isEmpty) return;
  showTotals(byId("totals"), totals);
  show(byId("prices"), state.dates && `Totals cover the whole ledger, ${state.dates}. `, prices.note);
  byId("guessed").hidden = !prices.guess_note;
  show(byId("guessed"), prices.guess_note);
  byId("gap").hidden = !history.note;
  show(byId("gap"), history.note);
  showHits(byId("hits"), history, byId("measure").querySelector(":checked").value);
  showThroughput(byId("throughput"), history);
  showSpending(byId("spending"), history);
  showStores(byId("stores"), state);
  showJobs(byId("jobs"), state);
  showDatasets(byId("datasets"), state);
  showSizing(byId("sizing"), state.sizing);
  showTiers(byId("tiers"), state.tiers);
  showWarmings(byId("warmings"), state.warmings);
}

function showLink(kind, text) {
  byId("link").className = `pill ${kind}`;
  show(byId("link"), text);
}

async function ask() {
  try {
    const response = await fetch(`state.json?${query()}`, { signal: AbortSignal.timeout(PATIENCE_MS) });
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
}

async function refresh() {
  clearTimeout(timer);
  const thisAsk = ++latestAsk;
  const answer = await ask();
  if (thisAsk !== latestAsk) return;
  state = answer ?? state;
  byId("gone").hidden = answer !== null;
  if (!isPaused) {
    showLink(...(answer ? ["good", "Live"] : ["bad", "No answer"]));
    timer = setTimeout(() => document.hidden || refresh(), POLL_MS);
  }
  render();
}

function applyChoices() {
  for (const option of byId("window").options) option.selected = option.value === chosen("window");
  byId("measure").querySelector(chosen("measure") === "reads" ? "[value=reads]" : "[value=bytes]").checked = true;
  refresh();
}

byId("pause").addEventListener("click", () => {
  isPaused = !isPaused;
  show(byId("pause"), isPaused ? "Resume" : "Pause");
  if (!isPaused) return refresh();
  clearTimeout(timer);
  latestAsk += 1;
  showLink("", "Paused");
});
byId("window").addEventListener("change", ({ target }) => {
  choose("window", target.value);
  refresh();
});
byId("measure").addEventListener("change", ({ target }) => {
  choose("measure", target.value);
  render();
});
for (const id of ["jobs", "datasets"]) listen(byId(id), refresh);
phone.addEventListener("change", refresh);
window.addEventListener("hashchange", applyChoices);
window.addEventListener("resize", render);
document.addEventListener("visibilitychange", () => document.hidden || isPaused || refresh());
// A page that asks for no figures is still open, and an idle daemon should stay for it.
setInterval(() => {
  if (isPaused || document.hidden) fetch(document.hidden ? "keepalive?hidden" : "keepalive").catch(() => {});
}, KEEPALIVE_MS);
applyChoices();
