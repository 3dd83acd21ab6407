"use strict";
const table = document.getElementById("utterance-table");
if (table) {
  const PAGE_SIZE = 10;
  const [search, reason, count, more] = ["search", "reason", "count", "more"].map((id) =>
    document.getElementById(id),
  );
  const body = table.tBodies[0];
  const normalize = (text) => text.normalize("NFKC").toLowerCase().replace(/\s+/g, " ");
  const rows = [...body.rows];
  const texts = new Map(rows.map((row) => [row, normalize(row.textContent)]));
  let limit = PAGE_SIZE;

  const renderRows = () => {
    const terms = normalize(search.value).split(" ");
    let matchCount = 0;
    for (const row of rows) {
      const matches =
        (!reason.value || row.dataset.reasons.split(" ").includes(reason.value)) &&
        terms.every((term) => texts.get(row).includes(term));
      row.hidden = !matches || ++matchCount > limit;
    }
    count.textContent = matchCount
      ? `Showing ${Math.min(matchCount, limit)} of ${matchCount}`
      : "No utterance in this table matches";
    more.hidden = matchCount <= limit;
  };
  for (const control of [search, reason]) {
    control.addEventListener("input", () => {
      limit = PAGE_SIZE;
      renderRows();
    });
  }
  more.addEventListener("click", () => {
    const previousLimit = limit;
    limit *= 5;
    renderRows();
    rows.filter((row) => !row.hidden)[previousLimit].querySelector("button, summary").focus();
  });

  table.tHead.addEventListener("click", ({ target }) => {
    const key = target.dataset.sort;
    if (!key) return;
    const previous = target.parentNode.getAttribute("aria-sort");
    const ascending = previous ? previous === "descending" : key === "order" || key === "text";
    for (const cell of table.tHead.rows[0].cells) cell.removeAttribute("aria-sort");
    target.parentNode.setAttribute("aria-sort", ascending ? "ascending" : "descending");
    const compare = key === "text" ? new Intl.Collator().compare : (a, b) => a - b;
    rows.sort((a, b) => (ascending ? 1 : -1) * compare(a.dataset[key], b.dataset[key]));
    body.append(...rows);
    renderRows();
  });

  const player = document.body.appendChild(new Audio());
  let playing = null;
  const stopPlayback = () => {
    player.pause();
    playing?.setAttribute("aria-pressed", "false");
    playing = null;
  };
  player.addEventListener("ended", stopPlayback);
  player.addEventListener("error", () => {
    playing?.replaceWith("no file");
    stopPlayback();
  });
  body.addEventListener("click", ({ target }) => {
    if (!target.dataset.audio) return;
    const wasPlaying = target === playing;
    stopPlayback();
    if (wasPlaying) return;
    playing = target;
    target.setAttribute("aria-pressed", "true");
    player.src = target.dataset.audio;
    player.play().catch(() => {}); // It was stopped, or the error event handles it.
  });

  for (const control of document.querySelectorAll(".controls, .play")) control.hidden = false;
  renderRows();
}
