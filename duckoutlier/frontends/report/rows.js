// Sorts, filters and saves each table of flagged rows.
const compareTexts = new Intl.Collator(undefined, { numeric: true }).compare;
// Unicode does not decompose these letters into a base letter and an accent.
const PLAIN_LETTERS = { ø: "o", ł: "l", đ: "d", ı: "i", ß: "ss", æ: "ae", œ: "oe" };

const formatCount = (count) => count.toLocaleString("en");
const getCellText = (cell) => (cell.matches(".finding") ? cell.title : cell.textContent);

// Returns `text` without case, accents, and repeated or surrounding spaces.
function normalizeForSearch(text) {
  const unaccented = text.normalize("NFKD").replace(/\p{Mn}/gu, "").toLowerCase();
  const plain = unaccented.replace(/\P{ASCII}/gu, (letter) => PLAIN_LETTERS[letter] ?? letter);
  return plain.replace(/\s+/g, " ").trim();
}

function sortByColumn(table, header) {
  const direction = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  table.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
  const entries = [...table.tBodies[0].rows].map((row) => {
    const cell = row.cells[header.cellIndex];
    const text = getCellText(cell);
    const value = text && header.matches(".number") ? Number(cell.dataset.key ?? text) : NaN;
    // In both directions, values come before other texts, and empty cells come last.
    const tier = Number.isNaN(value) + (text === "");
    return { row, text, value, tier };
  });
  entries.sort(
    (a, b) => a.tier - b.tier || direction * (a.value - b.value || compareTexts(a.text, b.text)),
  );
  table.tBodies[0].append(...entries.map((entry) => entry.row));
}

function setUpRowTable(section) {
  const table = section.querySelector(".rows");
  const headers = [...table.tHead.rows[0].cells];
  const rows = table.tBodies[0].rows;
  const searchInput = section.querySelector("[type=search]");
  const problemSelect = section.querySelector("select");
  const status = section.querySelector(".shown");
  const searchTexts = new Map();

  const getVisibleRows = () => [...rows].filter((row) => !row.hidden);
  const getSuspectSelector = () =>
    problemSelect.value ? `[data-problem-index="${problemSelect.value}"]` : ".finding";

  function matchesQuery(row, query) {
    if (!searchTexts.has(row)) {
      searchTexts.set(row, [...row.cells].map(getCellText).map(normalizeForSearch));
    }
    return searchTexts.get(row).some((text) => text.includes(query));
  }

  function applyFilters() {
    const query = normalizeForSearch(searchInput.value);
    for (const row of rows) {
      row.hidden = !row.querySelector(getSuspectSelector()) || (query && !matchesQuery(row, query));
    }
    const scope = problemSelect.value ? problemSelect.selectedOptions[0] : status;
    const omittedCount = Number(scope?.dataset.omitted ?? 0);
    status.textContent = `${formatCount(getVisibleRows().length)} of ${formatCount(rows.length)} shown`;
    if (omittedCount) {
      const noun = problemSelect.value ? "with this problem" : "flagged";
      status.textContent += `. Not in this file: ${formatCount(omittedCount)} more ${noun}`;
    }
  }

  function saveVisibleRows() {
    const cellRows = [headers, ...getVisibleRows().map((row) => [...row.cells])];
    downloadCsv("flagged rows.csv", cellRows.map((cells) => cells.map(getCellText)));
  }

  // Ticks the shown cells of the selected problem, or clears them if all are ticked.
  function toggleVisibleCells() {
    const selector = `${getSuspectSelector()} input`;
    const checkboxes = getVisibleRows().flatMap((row) => [...row.querySelectorAll(selector)]);
    const isChecked = checkboxes.some((checkbox) => !checkbox.checked);
    checkboxes.forEach((checkbox) => (checkbox.checked = isChecked));
    updateSaveButtons();
  }

  // On narrow screens and in print, the style sheet labels each cell with its column's name.
  for (const row of rows) {
    [...row.cells].forEach((cell, index) => (cell.dataset.name = headers[index].textContent));
  }
  for (const link of document.querySelectorAll(`[data-select="${problemSelect.id}"]`)) {
    link.addEventListener("click", () => {
      problemSelect.value = link.dataset.problem;
      searchInput.value = "";
      applyFilters();
    });
  }
  searchInput.addEventListener("input", applyFilters);
  problemSelect.addEventListener("change", applyFilters);
  headers.forEach((header) => header.addEventListener("click", () => sortByColumn(table, header)));
  section.querySelector(".save-rows").addEventListener("click", saveVisibleRows);
  section.querySelector(".tick-shown")?.addEventListener("click", toggleVisibleCells);
  applyFilters();
}

document.querySelectorAll(".flagged-rows").forEach(setUpRowTable);
window.addEventListener("beforeprint", () => {
  document.querySelectorAll("details").forEach((details) => (details.open = true));
});
