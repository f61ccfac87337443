// What the cache holds: each dataset's cached share, the tiers, the warms, and the size advice.

import { frame, roundUp, TIERS } from "./charts.js";
import { bar, html, name, note, pill, show, small, svg } from "./dom.js";
import { duration, percent, plural, size, speed } from "./format.js";

const KINDS = { listing: "", running: "", finished: "good", partial: "warn", interrupted: "warn" };

export function cachedCell({ size_bytes: whole, cached_bytes: cached, is_waiting: isWaiting }) {
  if (!whole) return cached ? [size(cached), small("Its size is known once a job opens it.")] : "–";
  const waits = isWaiting && cached > 0 && small("Warmed, and waits for its job.");
  return [`${percent(cached / whole)} of ${size(whole)}`, bar(["disk", cached / whole]), waits];
}

const gauge = (title, text, kind, share, ...rest) =>
  html(
    "div",
    { class: "gauge" },
    html("div", {}, title, html("span", { class: "muted" }, text)),
    bar([kind, share]),
    ...rest,
  );

export function showTiers(parent, tiers) {
  const gauges = TIERS.slice(0, 2).map(([tier, title]) => {
    const { used_bytes: used, limit_bytes: limit } = tiers[tier];
    return gauge(name(title), limit ? `${size(used)} of ${size(limit)}` : "off", tier, limit && used / limit);
  });
  show(parent, gauges);
}

function pace({ state, done_bytes: done, total_bytes: total, bytes_a_second: rate, seconds_left: left }) {
  if (state === "listing") return "Finding the objects, and what is cached of them.";
  if (state === "interrupted") return "The command was stopped. Run it again to fetch the rest.";
  if (state !== "running") return "";
  if (done >= total) return "Everything has been fetched.";
  return rate ? `${speed(rate)}, about ${duration(left)} left` : "Waiting for the store: nothing has arrived lately.";
}

export function showWarmings(parent, warmings) {
  const gauges = warmings.toReversed().map((warming) => {
    const { datasets, state, detail, done_bytes: done, total_bytes: total } = warming;
    const title = html("span", {}, name(datasets.join(", ")), pill(KINDS[state] ?? "bad", state));
    const progress = total && state !== "listing" ? `${size(done)} of ${size(total)}, ${percent(done / total)}` : "";
    const words = detail || pace(warming);
    return gauge(title, progress, "disk", total && done / total, words && note(words));
  });
  const none = note("Nothing is warming. ", html("code", {}, "tiercache warm URL"), " fills the cache before a job.");
  show(parent, gauges.length ? gauges : none);
}

export function showSizing(parent, sizing) {
  if (!sizing) return show(parent, note("This model needs a dataset that was read or warmed in the last hour."));
  const { curve, datasets, setting, value, present_bytes: present, hit_rate: rate, is_enough: isEnough } = sizing;
  const needed = curve.at(-1)[0];
  const end = roundUp(Math.max(needed, Math.min(present, 3 * needed)));
  const plot = frame(parent, (share) => size(share * end), percent);
  const line = [...curve.map(([bytes, share]) => [bytes / end, share]), [1, 1]];
  const across = Math.min(1, present / end);
  const [x, isRight] = [plot.x(across), across > 0.5];
  const [before, advice, after] = isEnough
    ? ["The cache holds everything. ", `${setting}=${value}`, " is enough."]
    : ["To hold everything, set ", `${setting}=${value}`, " and restart the daemon."];
  const chart = plot.draw(
    `Modelled hit rate: ${percent(rate)} at the present ${size(present)}. ${before}${advice}${after}`,
    svg("polygon", { class: "faint disk", points: plot.points([[0, 0], ...line, [1, 0]]) }),
    svg("polyline", { class: "line disk", points: plot.points(line) }),
    svg("line", { class: "present", x1: x, x2: x, y1: plot.y(0), y2: plot.y(1) }),
    svg("circle", { cx: x, cy: plot.y(rate), r: 4 }),
    svg(
      "text",
      { class: "strong", x: x + (isRight ? -8 : 8), y: plot.y(0) - 8, "text-anchor": isRight ? "end" : "start" },
      `Now ${size(present)}: ${percent(rate)}${present > end ? " →" : ""}`,
    ),
  );
  const basis = `A model, not a measurement: epochs after the first, over ${plural(datasets, "active dataset")}.`;
  show(
    parent,
    chart,
    html("p", {}, before, html("code", {}, advice), after),
    note(`${basis} Each keeps what it has in a fair share of the cache, and objects that they share count once.`),
  );
}
