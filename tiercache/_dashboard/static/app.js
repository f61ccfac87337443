// Asks the daemon for its state every few seconds, while the page is visible, and shows it.

import { showHits, showSizing, showThroughput } from "./charts.js";
import { byId, show } from "./dom.js";
import { duration, plural } from "./format.js";
import { showDatasets, showJobs, showTiers, showTotals, showWarmings } from "./tables.js";

const POLL_MS = 2000;
const PATIENCE_MS = 10000;

let state = null;
let isPaused = false;
let timer;
let latestAsk = 0;

function render() {
  if (!state) return;
  const { daemon, prices, totals, history } = state;
  const isEmpty = !state.jobs.length && !state.datasets.length && !state.warmings.length;
  byId("empty").hidden = !isEmpty;
  byId("figures").hidden = isEmpty;
  show(byId("daemon"), `v${daemon.version} · up ${duration(daemon.uptime_seconds)} · ${plural(daemon.clients, "client")}`);
  if (isEmpty) return;
  showTotals(byId("totals"), totals);
  show(
    byId("prices"),
    `Totals cover the whole ledger. Dollars are estimates from list prices of ${prices.date}, on the ${prices.network} ` +
      "network. Savings are against each read sent straight to the store.",
  );
  byId("guessed").hidden = !totals.prices_guessed;
  showHits(byId("hits"), history, byId("measure").querySelector(":checked").value);
  showThroughput(byId("throughput"), history);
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
    const response = await fetch(`state.json?window=${byId("window").value}`, { signal: AbortSignal.timeout(PATIENCE_MS) });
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

byId("pause").addEventListener("click", () => {
  isPaused = !isPaused;
  show(byId("pause"), isPaused ? "Resume" : "Pause");
  if (!isPaused) return refresh();
  clearTimeout(timer);
  latestAsk += 1;
  showLink("", "Paused");
});
byId("window").addEventListener("change", refresh);
byId("measure").addEventListener("change", render);
window.addEventListener("resize", render);
document.addEventListener("visibilitychange", () => document.hidden || isPaused || refresh());
refresh();
