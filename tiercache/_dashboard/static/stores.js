// How the stores answer, and the warning about jobs that are stalled on them.

import { html, name, note, pill, show, small } from "./dom.js";
import { ago, count, duration, latency, plural, sum } from "./format.js";

const SILENT_SECONDS = 3;
const NOTABLE_SHARE = 0.01;
const NAMED_STALLS = 3;
const SLOWEST_BOUND_SECONDS = 30;

function condition({ health, answers, failures, silent_seconds: silent }) {
  const failed = sum(Object.values(failures));
  const isNotable = failed > NOTABLE_SHARE * (answers + failed);
  if (health.is_throttled || (isNotable && 2 * failures.throttled > failed)) return ["warn", "throttled"];
  if (silent >= SILENT_SECONDS) return ["bad", failed && health.retrying ? "failing" : "not answering"];
  if (isNotable) return failed >= answers ? ["bad", "failing"] : ["warn", "some errors"];
  return answers ? ["good", "answering"] : ["", "idle"];
}

const fact = (term, ...value) => html("div", {}, html("dt", {}, term), html("dd", {}, ...value));

function store(view, now) {
  const { health, failures, mean_seconds: mean, tail_seconds: tail, silent_seconds: silent } = view;
  const errors = ({ throttled, ...others }) => sum(Object.values(others));
  const tailText = tail < SLOWEST_BOUND_SECONDS ? `99% within ${latency(tail)}` : "some over 10 s";
  const waiting = silent >= SILENT_SECONDS ? `no answer for ${duration(silent)}` : `${count(health.queued)} queued`;
  return html(
    "div",
    { class: "store" },
    html("div", {}, name(health.endpoint), pill(...condition(view))),
    html(
      "dl",
      { class: "facts" },
      fact("Latency", mean === null ? "–" : [latency(mean), small(tailText)]),
      fact("Errors", count(errors(failures)), small(`${count(errors(health.failures))} in all`)),
      fact("Throttled", count(failures.throttled), small(`${count(health.failures.throttled)} in all`)),
      fact("In flight", count(health.in_flight), small(waiting)),
    ),
    health.last_error && note(`Last error, ${ago(now - health.last_error_at)}: `, name(health.last_error)),
  );
}

export function showStores(parent, { stores, now }) {
  if (!stores.length) return show(parent, note("This daemon has not asked a store yet."));
  const basis = note("Requests of the last minute, timed to their last byte. “In all” is since the daemon started.");
  show(parent, stores.map((view) => store(view, now)), basis);
}

export function showStalls(parent, jobs) {
  const stalled = jobs.filter((job) => job.waiting?.stalled_seconds);
  const lines = stalled
    .slice(0, NAMED_STALLS)
    .map((job) => html("p", {}, name(job.name), ` has been waiting for ${duration(job.waiting.stalled_seconds)}.`));
  const more = stalled.length > NAMED_STALLS && html("p", {}, `And ${plural(stalled.length - NAMED_STALLS, "other job")}.`);
  parent.hidden = !stalled.length;
  show(parent, stalled.length > 0 && html("h2", {}, "Stalled on the store"), lines, more);
}
