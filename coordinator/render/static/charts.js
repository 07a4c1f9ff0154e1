// Draws each element that has a `data-figure`, and keeps it as wide as its box.
(() => {
  const config = { displayModeBar: false, typesetMath: false };
  const charts = (root) => [...root.querySelectorAll("[data-figure]")];

  function fit(chart) {
    // Plotly throws at a width under 10, which a box can pass through as the page is resized.
    if (chart.clientWidth >= 10 && chart.layout.width !== chart.clientWidth) {
      Plotly.relayout(chart, { width: chart.clientWidth });
    }
  }

  const resized = new ResizeObserver((boxes) => boxes.forEach((box) => fit(box.target)));
  function draw(root) {
    // Plotly computes with colours, so it needs the value of each one that the stylesheet names.
    const theme = getComputedStyle(document.documentElement);
    const coloured = (_, value) => {
      const name = typeof value === "string" && value.match(/^var\((--[\w-]+)\)$/);
      return (name && theme.getPropertyValue(name[1])) || value;
    };
    for (const chart of charts(root)) {
      const { data, layout } = JSON.parse(chart.dataset.figure, coloured);
      layout.width = chart.clientWidth;
      Plotly.newPlot(chart, data, layout, config).then(() => chart.layout && resized.observe(chart));
    }
  }
  draw(document);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => draw(document));

  // The console replaces parts of its pages as the fleet changes.
  addEventListener("arrived", (event) => draw(event.target));
  addEventListener("leaving", (event) => {
    for (const chart of charts(event.target)) {
      resized.unobserve(chart);
      Plotly.purge(chart);
    }
  });

  // No script runs once a page is laid out for paper, so take the paper's width beforehand.
  for (const event of ["beforeprint", "afterprint"]) {
    addEventListener(event, () => {
      document.documentElement.classList.toggle("paper", event === "beforeprint");
      draw(document);
    });
  }
})();
