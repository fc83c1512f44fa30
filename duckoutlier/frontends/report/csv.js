// Saves rows of text as a CSV file.
const formulaPattern = RegExp(document.body.dataset.formula);
const safePattern = RegExp(document.body.dataset.safe);

function quoteField(text) {
  // A leading apostrophe stops a spreadsheet from running the text as a formula.
  const prefix = formulaPattern.test(text) && !safePattern.test(text) ? "'" : "";
  return text ? `"${prefix}${text.replaceAll('"', '""')}"` : "";
}

function downloadCsv(fileName, rows) {
  const lines = rows.map((fields) => fields.map(quoteField).join(",") + "\r\n");
  const link = document.createElement("a");
  // The byte order mark makes a spreadsheet read the file as UTF-8.
  link.href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  link.download = fileName;
  link.click();
}
