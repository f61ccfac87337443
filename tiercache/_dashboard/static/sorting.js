// A table whose headings sort it. The daemon does the sorting, since it has the rows that are left out too.

import { FOLDED_ROWS, choose, chosen, isFolded, phone } from "./choices.js";
import { html, note } from "./dom.js";

const ASCENDING_AT_FIRST = ["name"];

function heading(id, { key, title, kind = "" }) {
  const [column, way] = chosen(id).split(".");
  const order = column === key ? { "aria-sort": way === "up" ? "ascending" : "descending" } : {};
  return html("th", { scope: "col", class: kind, ...order }, html("button", { type: "button", "data-sort": key }, title));
}

/** A column is `{key, title, cell(row), kind}`, and the first heads its row. `rest` adds up what is not in `rows`. */
export function table(id, columns, rows, rest) {
  const cells = (row) =>
    columns.map(({ title, cell, kind = "" }, index) =>
      index ? html("td", { class: kind, "data-label": title }, cell(row)) : html("th", { scope: "row" }, cell(row)),
    );
  const foldable = isFolded(id) ? rest : phone.matches && rows.length > FOLDED_ROWS;
  return [
    html(
      "table",
      { "aria-labelledby": `${id}-title` },
      html("thead", {}, html("tr", {}, columns.map((column) => heading(id, column)))),
      html("tbody", {}, rows.map((row) => html("tr", {}, cells(row))), rest && html("tr", { class: "rest" }, cells(rest))),
    ),
    foldable && html("button", { type: "button", "data-fold": "" }, isFolded(id) ? "Show more" : "Show fewer"),
    rest && note("The latest rows are always shown. ", html("code", {}, "tiercache cost"), " lists them all."),
  ];
}

/** Handle the buttons of the table in `parent`, and call `changed` after each. */
export function listen(parent, changed) {
  parent.addEventListener("click", ({ target }) => {
    const { sort, fold } = (target.closest("th")?.querySelector("button") ?? target).dataset;
    if (sort) {
      const [column, way] = chosen(parent.id).split(".");
      const isUp = column === sort ? way !== "up" : ASCENDING_AT_FIRST.includes(sort);
      choose(parent.id, `${sort}.${isUp ? "up" : "down"}`);
    } else if (fold !== undefined) choose("unfolded", isFolded(parent.id) ? parent.id : "");
    else return;
    // The heading is drawn anew, and the keyboard should stay on it.
    changed().then(() => sort && parent.querySelector(`[data-sort=${sort}]`).focus({ preventScroll: true }));
  });
}
