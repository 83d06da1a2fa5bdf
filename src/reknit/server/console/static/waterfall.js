// Folding a span's children away.

const folded = new Set();

function applyFolds() {
  let under = Infinity;
  for (const row of document.querySelectorAll("#waterfall tbody tr")) {
    const depth = Number(row.dataset.depth);
    const button = row.querySelector(".fold");
    row.hidden = depth > under;
    if (!row.hidden) under = button && folded.has(row.id) ? depth : Infinity;
    button?.setAttribute("aria-expanded", !folded.has(row.id));
  }
}

document.addEventListener("click", (event) => {
  const row = event.target.closest("#waterfall tbody tr");
  if (row && event.target.closest(".fold")) {
    if (!folded.delete(row.id)) folded.add(row.id);
    applyFolds();
  } else if (row && getComputedStyle(document.getElementById("detail")).position === "static") {
    document.getElementById("detail").scrollIntoView(); // on a narrow screen it is under the list
  }
});
document.addEventListener("updated", applyFolds);
