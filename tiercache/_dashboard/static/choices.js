// What the reader has chosen: the charts' span and measure, and each table's order and length.
// They are kept in the address, so that a reload or a copied link shows the same.

const DEFAULTS = { window: "300", measure: "bytes", jobs: "cost.down", datasets: "cost.down", unfolded: "" };
export const [FOLDED_ROWS, MOST_ROWS] = [5, 50];
export const phone = matchMedia("(max-width: 640px)");

const stored = () => new URLSearchParams(location.hash.slice(1));

export const chosen = (name) => stored().get(name) ?? DEFAULTS[name];

export function choose(name, value) {
  const choices = stored();
  if (value === DEFAULTS[name]) choices.delete(name);
  else choices.set(name, value);
  history.replaceState(null, "", String(choices) ? `#${choices}` : location.pathname);
}

/** On a phone, one table at most shows all of its rows. */
export const isFolded = (table) => phone.matches && chosen("unfolded") !== table;

/** The choices that the daemon needs to know. */
export function query() {
  const view = (table) => `${chosen(table)}.${isFolded(table) ? FOLDED_ROWS : MOST_ROWS}`;
  return new URLSearchParams({ window: chosen("window"), jobs: view("jobs"), datasets: view("datasets") });
}
