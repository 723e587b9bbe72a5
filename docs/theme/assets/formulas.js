// A formula that is wider than the page scrolls. Say so, since a phone draws no scroll bar.
"use strict";
const formulas = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    const isCut = target.scrollWidth > target.clientWidth + 1;
    target.classList.toggle("cut", isCut);
    target.tabIndex = isCut ? 0 : -1;
  }
});
document.fonts.ready.then(() => {
  for (const formula of document.querySelectorAll("div.formula")) formulas.observe(formula);
});
