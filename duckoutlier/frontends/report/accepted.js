// Saves the ticked cells of all tables in the form that the option `accepted` takes.
const CELL_COLUMNS = ["outlier_column", "outlier_value"];
const getTickedBoxes = () => [...document.querySelectorAll(".finding input:checked")];
// DuckDB compares column names without the case of their ASCII letters.
const normalizeName = (name) => name.replace(/[A-Z]/g, (letter) => letter.toLowerCase());

// Returns the pairs of a column name and a text that the saved file has for a ticked cell.
function describeTickedCell(checkbox) {
  const label = checkbox.closest("label");
  const row = checkbox.closest("tr");
  const tableName = row.closest("[data-table]")?.dataset.table;
  const keyHeaders = [...row.closest("table").querySelectorAll("th[data-is-key]")];
  return [
    ...(tableName === undefined ? [] : [["table_name", tableName]]),
    ...keyHeaders.map((header) => [header.textContent, row.cells[header.cellIndex].textContent]),
    ["outlier_column", label.querySelector("b").textContent],
    ["outlier_value", label.querySelector("mark").textContent],
  ];
}

// Returns the same pairs for each cell that the run had accepted already.
function listEarlierCells() {
  const [header, ...rows] = JSON.parse(document.querySelector("#earlier-cells").textContent);
  return rows.map((row) => row.map((text, index) => [header[index], text]));
}

function saveAcceptedCells() {
  const records = [...listEarlierCells(), ...getTickedBoxes().map(describeTickedCell)];
  const namesByKey = new Map(records.flat().map(([name]) => [normalizeName(name), name]));
  CELL_COLUMNS.forEach((name) => namesByKey.delete(name));
  const header = [...namesByKey.values(), ...CELL_COLUMNS];
  const rows = records.map((record) => {
    const texts = new Map(record.map(([name, text]) => [normalizeName(name), text]));
    return header.map((name) => texts.get(normalizeName(name)) ?? "");
  });
  downloadCsv("accepted.csv", [header, ...rows]);
}

function updateSaveButtons() {
  const count = getTickedBoxes().length;
  for (const button of document.querySelectorAll(".save-accepted")) {
    button.disabled = !count;
    button.textContent = `Save ${count || ""} ticked cell${count === 1 ? "" : "s"}`;
  }
}

for (const button of document.querySelectorAll(".save-accepted")) {
  button.addEventListener("click", saveAcceptedCells);
}
document.addEventListener("change", updateSaveButtons);
// A browser may restore the ticks when the page is reloaded.
window.addEventListener("pageshow", updateSaveButtons);
