// A session's answers, for reading one frame of them and for saving all.

import { columnNames } from "./tensors.js";

/** Each output of a point as [name, value], labels too. */
export function cellsOf(model, point) {
  return model.outputs.flatMap((tensor) => {
    const values = point.outputs.get(tensor.name) ?? [];
    const prefix = model.outputs.length > 1 ? `${tensor.name}.` : "";
    const label = point.labels.has(tensor.name) ? [[`${prefix}label`, point.labels.get(tensor.name)]] : [];
    return [...label, ...columnNames(tensor, values.length).map((name, index) => [prefix + name, values[index]])];
  });
}

/** A spreadsheet would run a text that starts like a formula. */
const cell = (value) => (typeof value === "string" ? `"${value.replace(/^[\s]*[=+\-@]/, "'$&").replaceAll('"', '""')}"` : (value ?? ""));

/** `rows` are lists of [name, value]. */
export function download(name, rows) {
  const titles = [...new Set(rows.flatMap((row) => row.map(([title]) => title)))];
  const lines = [titles, ...rows.map((row) => new Map(row)).map((row) => titles.map((title) => row.get(title)))];
  const file = new Blob([lines.map((line) => `${line.map(cell).join(",")}\n`).join("")], { type: "text/csv" });
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: `${name}.csv` });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60000);
}
