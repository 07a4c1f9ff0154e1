// Draws each element that has a `data-figure`, and keeps it as wide as its box.
(() => {
  const charts = [...document.querySelectorAll("[data-figure]")];
  const config = { displayModeBar: false, typesetMath: false };

  function fit(chart) {
    if (chart.layout.width !== chart.clientWidth) {
      Plotly.relayout(chart, { width: chart.clientWidth });
    }
  }

  const resized = new ResizeObserver((boxes) => boxes.forEach((box) => fit(box.target)));
  for (const chart of charts) {
    const { data, layout } = JSON.parse(chart.dataset.figure);
    layout.width = chart.clientWidth;
    Plotly.newPlot(chart, data, layout, config).then(() => resized.observe(chart));
  }

  // No script runs once a page is laid out for paper, so take the paper's width beforehand.
  for (const event of ["beforeprint", "afterprint"]) {
    addEventListener(event, () => {
      document.documentElement.classList.toggle("paper", event === "beforeprint");
      charts.forEach(fit);
    });
  }
})();
