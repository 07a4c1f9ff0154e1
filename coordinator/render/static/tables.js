// Gives each cell of a `.list` its column's name, so that a phone can show rows without the header.
(() => {
  function label(root) {
    for (const table of root.querySelectorAll("table.list:has(thead)")) {
      const names = [...table.tHead.rows[0].cells].map((cell) =>
        cell.querySelector(".unseen") ? "" : cell.textContent.trim(),
      );
      for (const cell of table.querySelectorAll("tbody td:not([colspan])")) {
        if (names[cell.cellIndex] && cell.innerHTML.trim()) cell.dataset.label = names[cell.cellIndex];
        cell.classList.toggle("long", cell.textContent.trim().length > 28);
      }
      table.classList.add("labelled");
    }
  }
  label(document);
  addEventListener("arrived", (event) => label(event.target));
})();
