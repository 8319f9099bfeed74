// Runs before the page is drawn, so that it never flashes in the other theme.
if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;

addEventListener("click", ({ target }) => {
  if (target.id !== "theme") return;
  const now = localStorage.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  document.documentElement.dataset.theme = localStorage.theme = now === "dark" ? "light" : "dark";
});
